//! The one writer of a segment, and the version that it is writing.

#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::areas::SlotMemory;
use super::board::Stamp;
use super::copy::copy;
use super::layout::TensorLayout;
use super::name::Role;
use super::segment::Segment;
use super::slots::Slots;
use super::{PublishError, system};
use crate::clock::Clock;
use crate::error::{Error, Result, require};
use crate::params::{DataType, Snapshot};
use crate::simd::{Values, ValuesMut};
use crate::sync::random;

pub(super) const NAME: &str = "the publisher";

/// Publishes whole versions of some tensors under a name. It never waits for a follower, and starts
/// no thread.
///
/// Dropping it frees the name, and followers keep the versions that they hold. A forked child gets
/// [`Error::Forked`], and its drop leaves the parent publishing.
pub struct Publisher {
    pub(super) segment: Arc<Segment>,
    slots: Slots,
    newest: Stamp,
    /// The incarnation and version of the newest publication.
    label: Option<(u64, u64)>,
    /// The incarnation and next version of drafts, which are no store's.
    own: (u64, u64),
    /// For each tensor, the publication that first had its present values, or 0.
    contents: Vec<u64>,
    /// For each tensor, whether the open draft has it.
    written: Vec<bool>,
}

impl Publisher {
    pub(super) fn new(segment: Segment, clock: Clock) -> Result<Self> {
        let tensors = segment.layout.tensors.len();
        let mut this = Self {
            slots: Slots::new(segment.slots.count(), clock),
            segment: Arc::new(segment),
            newest: Stamp::default(),
            label: None,
            own: (random(), 0),
            contents: vec![0; tensors],
            written: vec![false; tensors],
        };
        this.slots.choose(&this.segment, this.newest)?;
        Ok(this)
    }

    /// Its tensors, in the order that they were added.
    pub fn tensors(&self) -> &[TensorLayout] {
        &self.segment.layout.tensors
    }

    /// Publishes a copy of these values, and gives its version: 0 at first. A tensor that is not
    /// named keeps its values.
    pub fn publish<'a, K: AsRef<str>, V: Into<Values<'a>>>(
        &mut self,
        values: impl IntoIterator<Item = (K, V)>,
    ) -> Result<u64> {
        let mut draft = self.draft()?;
        values.into_iter().try_for_each(|(name, values)| draft.set(name.as_ref(), values))?;
        draft.commit()
    }

    /// Publishes `snapshot` under its own version and incarnation, unless it is the one published
    /// or an older one. It must have each published tensor, in the same shape. It gives the version
    /// that followers can now take.
    pub fn publish_snapshot(&mut self, snapshot: &Snapshot) -> Result<u64> {
        self.segment.process.require(NAME)?;
        let since = self.label.filter(|it| it.0 == snapshot.incarnation()).map(|it| it.1);
        if let Some(published) = since.filter(|&it| it >= snapshot.version()) {
            return Ok(published);
        }
        let segment = self.segment.clone();
        let mut draft = self.draft()?;
        for tensor in &segment.layout.tensors {
            let source = snapshot.info(tensor.name())?;
            if since >= Some(snapshot.changed_at(source.id())?) {
                continue;
            }
            let shapes = (tensor.name(), tensor.shape(), source.shape());
            require(shapes.1 == shapes.2, "a tensor, with its two shapes,", shapes, "one shape")?;
            if source.data_type() == DataType::F32 {
                draft.convert(tensor, snapshot.get(source.id())?.into())?;
            } else if tensor.element_type() == source.data_type().into() {
                draft.open(tensor).copy_from_slice(snapshot.tensor_bytes(source.id())?);
            } else {
                return Err(tensor.wrong_type("the snapshot's"));
            }
        }
        draft.commit_as((snapshot.incarnation(), snapshot.version()))?;
        Ok(snapshot.version())
    }

    /// Opens the next version, to write in place: as the `copy` of an optimizer's step, say.
    pub fn draft(&mut self) -> Result<Draft<'_>> {
        self.segment.process.require(NAME)?;
        let slot = self.slots.choose(&self.segment, self.newest)?;
        self.written.fill(false);
        Ok(Draft { publisher: self, slot })
    }

    /// Gives back the memory of all versions but those held, the newest and one spare. Publishing
    /// does that too, for memory that has been unused for a second or two.
    pub fn trim(&mut self) {
        if self.segment.process.is_current() {
            self.slots.tidy(&self.segment, self.newest, false);
        }
    }

    /// Gives unused memory back if that is due, and says whether it was.
    pub(super) fn tidy_if_due(&mut self) -> bool {
        self.slots.tidy_if_due(&self.segment, self.newest)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let Segment { process, locks, .. } = &*self.segment;
        if process.is_current() {
            self.segment.board().end();
            system::wake(self.segment.board().newest());
            // Followers keep the file alive, and now need only the slots that they can reach.
            self.slots.tidy(&self.segment, self.newest, false);
            locks.remove();
            locks.unlock(Role::Publisher);
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.segment.locks.path).finish()
    }
}

/// A version that no follower sees yet, from [`Publisher::draft`]. A tensor that it does not write
/// keeps its values. Dropping it publishes nothing.
#[derive(Debug)]
#[must_use = "a draft does nothing until it is committed"]
pub struct Draft<'a> {
    publisher: &'a mut Publisher,
    slot: usize,
}

impl Draft<'_> {
    /// Copies a tensor's values, rounded to its type.
    pub fn set<'v>(&mut self, name: &str, values: impl Into<Values<'v>>) -> Result<()> {
        let segment = self.publisher.segment.clone();
        let tensor = segment.layout.find(name)?;
        if self.publisher.written[tensor.index] {
            return Err(Error::DuplicateName { what: "tensor", name: name.into() });
        }
        self.convert(tensor, values.into())
    }

    /// The room for a tensor of `F32`, `Bf16` or `F16`. It holds anything, so write all of it.
    pub fn values_mut(&mut self, name: &str) -> Result<ValuesMut<'_>> {
        let segment = self.publisher.segment.clone();
        let tensor = segment.layout.find(name)?.require_values()?;
        tensor.values_mut(self.open(tensor))
    }

    /// As [`values_mut`](Self::values_mut), for a tensor of any type.
    pub fn bytes_mut(&mut self, name: &str) -> Result<&mut [u8]> {
        let segment = self.publisher.segment.clone();
        Ok(self.open(segment.layout.find(name)?))
    }

    /// The room for all tensors, of which the caller then writes every one before the commit.
    pub fn memory(&mut self) -> SlotMemory {
        self.publisher.written.fill(true);
        self.publisher.slots.contents(self.slot).fill(0);
        self.publisher.segment.slots.memory(self.slot)
    }

    /// Makes this the newest version, and gives its number.
    pub fn commit(mut self) -> Result<u64> {
        let (incarnation, version) = self.publisher.own;
        self.commit_as((incarnation, version))?;
        self.publisher.own.1 += 1;
        Ok(version)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `Slots::choose` gave this slot, so it has memory and no follower can reach it.
        unsafe { self.publisher.segment.slots.write(self.slot) }
    }

    /// The room for `tensor`, which from now on counts as written.
    fn open(&mut self, tensor: &TensorLayout) -> &mut [u8] {
        self.publisher.written[tensor.index] = true;
        // In case the draft is dropped.
        self.publisher.slots.contents(self.slot)[tensor.index] = 0;
        &mut self.bytes()[tensor.in_slot.clone()]
    }

    fn convert(&mut self, tensor: &TensorLayout, values: Values<'_>) -> Result<()> {
        tensor.require_values()?.require_len(values.len(), "data")?;
        match (values, tensor.values_mut(self.open(tensor))?) {
            (Values::F32(from), ValuesMut::F32(to)) => copy(from, to),
            (Values::F32(from), to) => to.narrow(from),
            (from, ValuesMut::F32(to)) => from.widen(to),
            (Values::Bf16(from), ValuesMut::Bf16(to)) | (Values::F16(from), ValuesMut::F16(to)) => {
                to.copy_from_slice(from);
            }
            (from, mut to) => {
                let mut stage = [0.0; 1024];
                for start in (0..from.len()).step_by(stage.len()) {
                    let len = stage.len().min(from.len() - start);
                    from.slice(start..start + len).widen(&mut stage[..len]);
                    to.take_front(len).narrow(&stage[..len]);
                }
            }
        }
        Ok(())
    }

    fn commit_as(&mut self, label: (u64, u64)) -> Result<()> {
        let Publisher { segment, slots, newest, contents, written, .. } = &mut *self.publisher;
        segment.process.require(NAME)?;
        if newest.sequence() == 0
            && let Some(index) = written.iter().position(|written| !written)
        {
            let tensor = segment.layout.tensors[index].name().into();
            return Err(segment.error(PublishError::Unwritten { tensor }));
        }
        let (stamp, here) = (newest.next(self.slot), slots.contents(self.slot));
        // SAFETY: as in `bytes`.
        let to = unsafe { segment.slots.write(self.slot) };
        for TensorLayout { index, in_slot, .. } in &segment.layout.tensors {
            if written[*index] {
                contents[*index] = stamp.sequence();
            } else if here[*index] != contents[*index] {
                // SAFETY: the newest slot is another, and nobody writes it.
                let from = unsafe { segment.slots.read(newest.slot()) };
                to[in_slot.clone()].copy_from_slice(&from[in_slot.clone()]);
            }
        }
        here.copy_from_slice(contents);
        to[..24].copy_from_slice(bytemuck::bytes_of(&[stamp.sequence(), label.0, label.1]));
        segment.board().publish(stamp);
        system::wake(segment.board().newest());
        (self.publisher.newest, self.publisher.label) = (stamp, Some(label));
        Ok(())
    }
}
