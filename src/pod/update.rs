//! The way to fill a commit with more than gradients.

use std::fmt;

use super::buffer::Buffer;
use super::extras::{Assignment, Extras, try_copy};
use super::state::RunState;
use crate::error::{Error, Result, require_len};
use crate::params::{Bags, DataType, Snapshot, TensorInfo, TensorKey};
use crate::simd::{self, Values, all_finite};

/// What a [lease](super::Lease::split) will commit. All of it counts once, or none of it does.
///
/// A tensor that no batch of a step asks a gradient for sits that step out, as in a push: no decay,
/// no momentum and no step is counted. If only some batches do, it counts as zero in the others.
///
/// A wrong name, type or length is an error at once. A NaN or an infinity that the store or a table
/// cannot take makes the commit [`Refused`](super::Commit::Refused).
///
/// ```
/// use paceline::params::Store;
/// use paceline::pod::{Mode, Pod};
/// use paceline::shards::Shards;
///
/// let store = Store::builder()
///     .tensor("w", [], [0.0])
///     .tensor("unused", [], [1.0])
///     .tensor("running_mean", [], [0.0])
///     .build()?;
/// let pod = Pod::builder(&store, Shards::builder(2).batch_size(1)).mode(Mode::sync(2)).build()?;
/// pod.run(|worker| {
///     while let Some(mut lease) = worker.take()? {
///         let (batch, snapshot, mut update) = lease.split();
///         update.gradient_mut("w")?[0] = snapshot.get("w")?[0] - 1.0;
///         update.assign("running_mean", &[batch.number() as f32])?;
///         update.figure("loss", 0.25)?;
///         worker.commit(lease)?;
///     }
///     Ok(())
/// })?;
/// assert_eq!(store.snapshot().get("running_mean")?, [0.5]);
/// assert_eq!(store.snapshot().changed_at("unused")?, 0);
/// assert_eq!(pod.figures()[0].mean, 0.25);
/// # Ok::<(), paceline::Error>(())
/// ```
pub struct Update<'a> {
    pub(super) buffer: &'a mut Buffer,
    pub(super) snapshot: &'a Snapshot,
    pub(super) state: &'a RunState,
}

impl Update<'_> {
    /// The place for a tensor's gradient of the batch's mean loss. It starts all zero.
    pub fn gradient_mut(&mut self, tensor: impl TensorKey) -> Result<&mut [f32]> {
        self.gradients_mut([tensor]).map(|[values]| values)
    }

    /// The same for several different tensors, to write at once.
    pub fn gradients_mut<const N: usize>(
        &mut self,
        tensors: [impl TensorKey; N],
    ) -> Result<[&mut [f32]; N]> {
        let Buffer { gradients, named, extras, .. } = &mut *self.buffer;
        let ids = tensors.each_ref().map(|tensor| self.snapshot.info(tensor));
        for tensor in ids.iter().flatten() {
            let assigned =
                extras.as_ref().is_some_and(|it| it.assignments.contains_key(&tensor.id()));
            require_alone(tensor, assigned)?;
        }
        let places = gradients.get_disjoint_mut(tensors)?;
        named.extend(ids.into_iter().flatten().map(TensorInfo::id));
        Ok(places)
    }

    /// Sets a tensor of floats, such as a batch-norm statistic, which then takes no gradient in
    /// this step. It gets the mean over the step's batches that assign it, weighted by sample
    /// count. A frozen tensor may get infinities and NaN.
    pub fn assign<'v>(
        &mut self,
        tensor: impl TensorKey,
        values: impl Into<Values<'v>>,
    ) -> Result<()> {
        let (tensor, values) = (self.snapshot.info(tensor)?, values.into());
        let len = self.snapshot.get(tensor.id())?.len();
        require_len(values.len(), len, || describe(tensor))?;
        self.assign_floats(tensor, |floats| values.widen(floats))
    }

    /// As [`assign`](Self::assign) for a tensor of any type, in the bytes that
    /// [`tensor_bytes`](Snapshot::tensor_bytes) gives. Integers and booleans have no mean: they
    /// get the values of the step's last batch that assigns them.
    pub fn assign_bytes(&mut self, tensor: impl TensorKey, bytes: &[u8]) -> Result<()> {
        let tensor = self.snapshot.info(tensor)?;
        let len = self.snapshot.tensor_bytes(tensor.id())?.len();
        require_len(bytes.len(), len, || format!("{}, in bytes,", describe(tensor)))?;
        if tensor.data_type() == DataType::F32 {
            let fill = |floats: &mut [f32]| bytemuck::cast_slice_mut(floats).copy_from_slice(bytes);
            return self.assign_floats(tensor, fill);
        }
        self.insert(tensor, Assignment::Bytes(try_copy(bytes)?))
    }

    /// Adds `amount` to every element of a tensor of integers, such as a count of batches. Unlike
    /// an assignment, it loses nothing to other workers' commits.
    pub fn increment(&mut self, tensor: impl TensorKey, amount: i64) -> Result<()> {
        let tensor = self.snapshot.info(tensor)?.require_integers()?;
        let extras = self.extras();
        require_alone(tensor, extras.assignments.contains_key(&tensor.id()))?;
        extras.increments.push((tensor.id(), amount));
        Ok(())
    }

    /// Adds a [push](crate::params::Embedding::push) to one of the pod's
    /// [tables](super::PodBuilder::embedding). The pushes of a step's batches are applied whole,
    /// one after another, and are not averaged.
    pub fn sparse_gradient<'b>(
        &mut self,
        table: &str,
        bags: impl Into<Bags<'b>>,
        gradient: &[f32],
    ) -> Result<()> {
        let within = |what| format!("{what} for table {table:?}");
        let fault = match self.state.tables.find(table)?.stage(bags.into(), gradient) {
            Ok(rows) => {
                self.extras().rows.push(rows);
                return Ok(());
            }
            Err(Error::NonFinite { what }) => Error::NonFinite { what: within(what) },
            Err(Error::Overflow { what }) => Error::Overflow { what: within(what) },
            Err(mistake) => return Err(mistake),
        };
        self.extras().fault.get_or_insert(fault);
        Ok(())
    }

    /// Reports the batch's mean of something, such as its loss, for [`Pod::figures`]. A pod takes
    /// up to 64 names of up to 128 bytes. A value that is not finite is left out of the means.
    ///
    /// [`Pod::figures`]: super::Pod::figures
    pub fn figure(&mut self, name: &str, value: f64) -> Result<()> {
        let name = self.state.figures.register(name)?;
        let figures = &mut self.extras().figures;
        figures.retain(|(other, _)| *other != name);
        figures.extend(value.is_finite().then_some((name, value)));
        Ok(())
    }

    fn assign_floats(&mut self, tensor: &TensorInfo, fill: impl FnOnce(&mut [f32])) -> Result<()> {
        let mut floats = simd::Buffer::zeroed(tensor.elements())?;
        fill(&mut floats);
        let refused = !tensor.is_frozen() && !all_finite(&floats);
        self.insert(tensor, Assignment::Floats(floats))?;
        if refused {
            self.extras().fault.get_or_insert(Error::NonFinite { what: describe(tensor) });
        }
        Ok(())
    }

    fn insert(&mut self, tensor: &TensorInfo, assignment: Assignment) -> Result<()> {
        let id = tensor.id();
        require_alone(tensor, self.buffer.named.contains(&id))?;
        let extras = self.extras();
        require_alone(tensor, extras.increments.iter().any(|(other, _)| *other == id))?;
        extras.assignments.insert(id, assignment);
        Ok(())
    }

    fn extras(&mut self) -> &mut Extras {
        self.buffer.extras.get_or_insert_default()
    }
}

/// Refuses a tensor that is both assigned and changed in another way.
fn require_alone(tensor: &TensorInfo, clashes: bool) -> Result<()> {
    match clashes {
        true => Err(Error::DuplicateName { what: "tensor", name: tensor.name().into() }),
        false => Ok(()),
    }
}

fn describe(tensor: &TensorInfo) -> String {
    format!("assignment for {:?}", tensor.name())
}

impl fmt::Debug for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update")
            .field("gradients", &self.buffer.named.len())
            .finish_non_exhaustive()
    }
}
