//! The optimizer state of a whole model whose weights the caller owns.

use std::collections::HashMap;

use super::clip::{Clip, check_scale};
use super::format::WeightFormat;
use super::optimizer::Optimizer;
use super::param::{Buffers, Param};
use super::step::Step;
use super::tensor::TensorState;
use crate::error::{Error, Result};
use crate::simd::{InstructionSet, Values};
use crate::sync::Threads;

/// The moments, step counts and settings of a model whose weights you own. One call steps all of
/// it in place, with the same bits as a [`Store`](crate::params::Store) and no second copy.
///
/// Groups and tensors are numbered from 0 in the order that they are added. It saves as one
/// [section of a checkpoint](crate::checkpoint::Checkpoint::model_state).
///
/// ```
/// use paceline::optim::{AdamW, Buffers, Clip, ModelState, WeightFormat};
///
/// let (mut weight, mut bias) = (vec![1.0; 6], vec![0.0; 2]);
/// let mut state = ModelState::new();
/// let decayed = state.add_group(AdamW::new(1e-3))?;
/// let plain = state.add_group(AdamW::new(1e-3).weight_decay(0.0))?;
/// let w = state.add_tensor("fc.weight", 6, WeightFormat::F32, decayed)?;
/// let b = state.add_tensor("fc.bias", 2, WeightFormat::F32, plain)?;
/// state.set_clip(Clip::GlobalNorm(1.0))?;
///
/// let norm = state.step([
///     (w, Buffers::new(&mut weight, &[0.0; 6])),
///     (b, Buffers::new(&mut bias, &[3.0, 4.0])),
/// ])?;
/// assert_eq!((norm, state.steps(b)?), (5.0, 1));
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Debug)]
pub struct ModelState {
    groups: Vec<Optimizer>,
    pub(crate) tensors: Vec<ModelTensor>,
    indices: HashMap<String, usize>,
    clip: Option<Clip>,
    scale: f64,
    guarded: bool,
    threads: Threads,
}

#[derive(Debug)]
pub(crate) struct ModelTensor {
    pub(crate) name: String,
    /// What errors call it.
    label: String,
    pub(crate) group: usize,
    pub(crate) state: TensorState,
}

/// What [`ModelState::add_tensor`] was given for one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelTensorInfo<'a> {
    /// Its name.
    pub name: &'a str,
    /// Its number of weights.
    pub len: usize,
    /// How its weights are stored.
    pub format: WeightFormat,
    /// The number of its group.
    pub group: usize,
}

impl Default for ModelState {
    fn default() -> Self {
        Self::new()
    }
}

impl ModelState {
    /// One with no groups and no tensors.
    pub fn new() -> Self {
        let (groups, tensors, indices, threads) = Default::default();
        Self { groups, tensors, indices, clip: None, scale: 1.0, guarded: true, threads }
    }

    /// Adds a group of tensors that share a rule and its settings, and gives its number.
    pub fn add_group(&mut self, optimizer: impl Into<Optimizer>) -> Result<usize> {
        let optimizer = optimizer.into();
        optimizer.check()?;
        InstructionSet::active()?;
        self.groups.push(optimizer);
        Ok(self.groups.len() - 1)
    }

    /// Adds a tensor of `len` weights to `group`, at any time, and gives its number.
    pub fn add_tensor(
        &mut self,
        name: impl Into<String>,
        len: usize,
        format: WeightFormat,
        group: usize,
    ) -> Result<usize> {
        let state = TensorState::new(self.group(group)?, len, format)?;
        self.insert(name.into(), group, state)
    }

    pub(crate) fn insert(
        &mut self,
        name: String,
        group: usize,
        state: TensorState,
    ) -> Result<usize> {
        if self.indices.contains_key(&name) {
            return Err(Error::DuplicateName { what: "tensor", name });
        }
        self.indices.insert(name.clone(), self.tensors.len());
        self.tensors.push(ModelTensor { label: format!("{name:?}"), name, group, state });
        Ok(self.tensors.len() - 1)
    }

    /// Steps the tensors that are named, by their numbers and in any order. The others sit the step
    /// out: no decay, no momentum and no step is counted.
    ///
    /// It gives the L2 norm of all the gradients together, after the scale and before clipping. If
    /// a gradient is not finite, or would make a weight or a moment overflow, nothing changes.
    pub fn step<'a>(
        &mut self,
        tensors: impl IntoIterator<Item = (usize, Buffers<'a>)>,
    ) -> Result<f64> {
        let (step, params) = self.params(tensors)?;
        step.run(params)
    }

    /// The first half of a [`step`](Self::step), as [`Step::measure`].
    pub fn measure<'a, V: Into<Values<'a>>>(
        &self,
        gradients: impl IntoIterator<Item = (usize, V)>,
    ) -> Result<Vec<f64>> {
        let labelled = gradients.into_iter().map(|(tensor, values)| {
            let values: Values<'_> = values.into();
            Ok((&*self.at(tensor)?.label, values))
        });
        Step::new().threads(&self.threads).measure(labelled.collect::<Result<Vec<_>>>()?)
    }

    /// The second half of a [`step`](Self::step), as [`Step::apply`].
    pub fn apply<'a>(
        &mut self,
        tensors: impl IntoIterator<Item = (usize, Buffers<'a>)>,
        squares: f64,
    ) -> Result<f64> {
        let (step, params) = self.params(tensors)?;
        step.apply(params, squares)
    }

    /// Each group's rule and settings.
    pub fn groups(&self) -> &[Optimizer] {
        &self.groups
    }

    /// Changes any settings of a group for later steps. The rule must keep the same moments as the
    /// old one; if it stores them in another format, they are converted.
    pub fn set_group(&mut self, group: usize, optimizer: impl Into<Optimizer>) -> Result<()> {
        let optimizer = optimizer.into();
        self.group(group).and_then(|_| optimizer.check())?;
        let members = self.tensors.iter().filter(|tensor| tensor.group == group);
        let converted = members.map(|tensor| tensor.state.converted(optimizer, &tensor.name));
        let converted = converted.collect::<Result<Vec<_>>>()?;
        let members = self.tensors.iter_mut().filter(|tensor| tensor.group == group);
        members.zip(converted).for_each(|(it, columns)| it.state.set_optimizer(optimizer, columns));
        self.groups[group] = optimizer;
        Ok(())
    }

    /// The tensors, as they were added.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = ModelTensorInfo<'_>> {
        self.tensors.iter().map(|ModelTensor { name, group, state, .. }| ModelTensorInfo {
            name,
            len: state.packing.len,
            format: state.packing.weights,
            group: *group,
        })
    }

    /// The number of the tensor with this name.
    pub fn index(&self, name: &str) -> Result<usize> {
        self.indices.get(name).copied().ok_or_else(|| Error::UnknownTensor { name: name.into() })
    }

    /// The steps that a tensor has taken.
    pub fn steps(&self, tensor: usize) -> Result<u64> {
        Ok(self.at(tensor)?.state.steps())
    }

    /// Sets the steps that a tensor has taken, which its bias corrections go by.
    pub fn set_steps(&mut self, tensor: usize, steps: u64) -> Result<()> {
        self.at(tensor)?;
        self.tensors[tensor].state.set_steps(steps);
        Ok(())
    }

    /// A copy of a tensor's moments as `f32`, in the order of its rule's
    /// [columns](Optimizer::columns).
    pub fn moments(&self, tensor: usize) -> Result<Vec<Vec<f32>>> {
        self.at(tensor)?.state.moments()
    }

    /// Sets all moments of a tensor, rounded to their format. They must be finite, and squares must
    /// not be negative.
    pub fn set_moments(&mut self, tensor: usize, moments: &[impl AsRef<[f32]>]) -> Result<()> {
        self.at(tensor)?;
        let ModelTensor { label, state, .. } = &mut self.tensors[tensor];
        state.set_moments(label, &moments.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    /// The moving average of a tensor's weights, once it has taken a step with an `average_decay`.
    pub fn averaged_weights(&self, tensor: usize) -> Result<Option<&[f32]>> {
        Ok(self.at(tensor)?.state.averaged_weights())
    }

    /// The clip of later steps.
    pub fn clip(&self) -> Option<Clip> {
        self.clip
    }

    /// Clips the gradients of every later step. Default none.
    pub fn set_clip(&mut self, clip: impl Into<Option<Clip>>) -> Result<()> {
        let clip = clip.into();
        clip.map_or(Ok(()), Clip::check)?;
        self.clip = clip;
        Ok(())
    }

    /// What the gradients of later steps are multiplied by.
    pub fn gradient_scale(&self) -> f64 {
        self.scale
    }

    /// Multiplies every later gradient by `scale`, before clipping. Default 1.
    pub fn set_gradient_scale(&mut self, scale: f64) -> Result<()> {
        check_scale(scale)?;
        self.scale = scale;
        Ok(())
    }

    /// Whether later steps are [guarded](Step::guarded).
    pub fn is_guarded(&self) -> bool {
        self.guarded
    }

    /// Turns the [guard](Step::guarded) of later steps off or on. Default on.
    pub fn set_guarded(&mut self, guarded: bool) {
        self.guarded = guarded;
    }

    /// Shares later steps with `threads`, across and within tensors.
    pub fn set_threads(&mut self, threads: &Threads) {
        self.threads = threads.clone();
    }

    fn group(&self, group: usize) -> Result<Optimizer> {
        let unknown = || Error::setting("group", group, "a number that `add_group` gave");
        self.groups.get(group).copied().ok_or_else(unknown)
    }

    fn at(&self, tensor: usize) -> Result<&ModelTensor> {
        self.tensors.get(tensor).ok_or_else(|| unknown_tensor(tensor))
    }

    /// In the order of the tensors' numbers, so that the norm does not depend on the caller's.
    fn params<'s, 'a: 's>(
        &'s mut self,
        tensors: impl IntoIterator<Item = (usize, Buffers<'a>)>,
    ) -> Result<(Step<'s>, Vec<Param<'s>>)> {
        let mut given: Vec<_> = tensors.into_iter().collect();
        given.sort_unstable_by_key(|(tensor, _)| *tensor);
        if let Some(pair) = given.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            let name = self.at(pair[0].0)?.name.clone();
            return Err(Error::DuplicateName { what: "tensor", name });
        }
        let (mut params, mut next) = (Vec::with_capacity(given.len()), 0);
        let mut rest = self.tensors.iter_mut();
        for (tensor, buffers) in given {
            let found = rest.nth(tensor - next).ok_or_else(|| unknown_tensor(tensor))?;
            params.push(found.state.param(&found.label, buffers)?);
            next = tensor + 1;
        }
        let step = Step::new().clip(self.clip).gradient_scale(self.scale).guarded(self.guarded);
        Ok((step.threads(&self.threads), params))
    }
}

fn unknown_tensor(tensor: usize) -> Error {
    Error::setting("tensor", tensor, "a number that `add_tensor` gave")
}
