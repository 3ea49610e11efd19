//! One step: a snapshot, and a slot for each batch that may be computed on it. A value, and pure
//! functions that change it.

use std::sync::Arc;
use std::time::Duration;

use super::buffer::Buffer;
use crate::clock::Time;
use crate::params::Snapshot;
use crate::shards::{BatchPlan, Limit, RankRow};
use crate::sync::{Spares, unique};

/// A worker's claim on a slot, or on closing the step. It is advice: it only saves work.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlotClaim {
    pub(super) holder: u64,
    /// Tells this claim from all others.
    pub(super) serial: u64,
    pub(super) since: Time,
}

impl SlotClaim {
    pub(super) fn is_overdue(&self, now: Time, timeout: Duration) -> bool {
        now.since(self.since) > timeout
    }
}

/// A finite gradient for a slot.
pub(super) struct Offer {
    /// Taken only by the drop.
    pub(super) buffer: Option<Box<Buffer>>,
    pub(super) spares: Arc<Spares<Box<Buffer>>>,
    pub(super) peak: u32,
    /// Who is credited with it.
    pub(super) row: Arc<RankRow>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            self.spares.give(buffer);
        }
    }
}

#[derive(Clone)]
pub(super) enum Slot {
    Open,
    Claimed(SlotClaim),
    Offered(Arc<Offer>),
    Skipped,
}

impl Slot {
    fn is_filled(&self) -> bool {
        matches!(self, Self::Offered(_) | Self::Skipped)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct StepShape {
    /// The filled slots that close a step.
    pub(super) size: usize,
    /// Whether a step gains a slot for each worker that finds none open, and so may cross epochs.
    pub(super) grows: bool,
}

#[derive(Clone)]
pub(super) struct SlottedStep {
    /// No other step has it, so an offer can only land in its own.
    pub(super) id: u64,
    pub(super) snapshot: Snapshot,
    /// By batch number, ascending.
    pub(super) slots: Vec<(u64, Slot)>,
    pub(super) needed: usize,
    /// No batch from this number on may join it.
    pub(super) end: u64,
    pub(super) closer: Option<SlotClaim>,
}

impl SlottedStep {
    /// The step that follows `snapshot`: the first batches that its ledger lacks, within `limit`.
    pub(super) fn open(
        snapshot: Snapshot,
        plan: &BatchPlan,
        shape: StepShape,
        limit: Limit,
    ) -> Self {
        let floor = plan.floor(snapshot.ledger());
        let epoch_end = (floor - floor % plan.per_epoch).saturating_add(plan.per_epoch);
        let end = if shape.grows { plan.total } else { epoch_end.min(plan.total) };
        let (end, room) = match limit {
            Limit::None => (end, u64::MAX),
            Limit::Below(below) => (end.min(below), u64::MAX),
            Limit::Count(count) => (end, count.saturating_sub(plan.done(snapshot.ledger()))),
            Limit::Closed => (end, 0),
        };
        let size = room.min(shape.size as u64) as usize;
        let numbers = plan.gaps(snapshot.ledger(), floor..end).flatten().take(size);
        let slots: Vec<_> = numbers.map(|number| (number, Slot::Open)).collect();
        Self { id: unique(), snapshot, needed: slots.len(), end, slots, closer: None }
    }

    /// Whether this is still the step to work on, with the store at `now`. One that has been begun
    /// outlives pushes from outside the pod.
    pub(super) fn follows(&self, now: &Snapshot, plan: &BatchPlan) -> bool {
        let begun = || self.slots.iter().any(|(_, slot)| !matches!(slot, Slot::Open));
        self.snapshot.incarnation() == now.incarnation()
            && !self.slots.iter().any(|(number, _)| now.ledger().contains(plan.key(*number)))
            && (self.snapshot.version() == now.version() || begun())
    }

    /// Once full, a step takes no more offers, so everyone who closes it pushes the same.
    pub(super) fn is_full(&self) -> bool {
        self.slots.iter().filter(|(_, slot)| slot.is_filled()).count() >= self.needed
    }

    /// The batch that an idle worker should compute: an open one, a further one, or an overdue one.
    pub(super) fn choose(
        &self,
        plan: &BatchPlan,
        shape: StepShape,
        late: impl Fn(&SlotClaim) -> bool,
    ) -> Option<u64> {
        let find = |wanted: &dyn Fn(&Slot) -> bool| {
            self.slots.iter().find(|(_, slot)| wanted(slot)).map(|(number, _)| *number)
        };
        let further = || {
            let after = self.slots.last().filter(|_| shape.grows)?.0 + 1;
            plan.gaps(self.snapshot.ledger(), after..self.end).next().map(|gap| gap.start)
        };
        find(&|slot| matches!(slot, Slot::Open))
            .or_else(further)
            .or_else(|| find(&|slot| matches!(slot, Slot::Claimed(hold) if late(hold))))
    }

    /// This step with `slot` for batch `number`.
    pub(super) fn with(&self, number: u64, slot: Slot) -> Self {
        let mut next = self.clone();
        match self.position(number) {
            Ok(at) => next.slots[at].1 = slot,
            Err(at) => next.slots.insert(at, (number, slot)),
        }
        next
    }

    pub(super) fn slot(&self, number: u64) -> Option<&Slot> {
        self.position(number).ok().map(|at| &self.slots[at].1)
    }

    pub(super) fn has_filled(&self, number: u64) -> bool {
        self.slot(number).is_some_and(Slot::is_filled)
    }

    /// This step with each claim changed by `change`, or given up for `None`.
    pub(super) fn with_holds(&self, change: impl Fn(SlotClaim) -> Option<SlotClaim>) -> Self {
        let mut next = Self { closer: self.closer.and_then(&change), ..self.clone() };
        for (_, slot) in &mut next.slots {
            if let Slot::Claimed(hold) = slot {
                *slot = change(*hold).map_or(Slot::Open, Slot::Claimed);
            }
        }
        next
    }

    /// In slot order.
    pub(super) fn offers(&self) -> impl Iterator<Item = (u64, &Arc<Offer>)> {
        self.slots.iter().filter_map(|(number, slot)| match slot {
            Slot::Offered(offer) => Some((*number, offer)),
            _ => None,
        })
    }

    pub(super) fn skipped(&self) -> impl Iterator<Item = u64> {
        self.slots.iter().filter(|(_, slot)| matches!(slot, Slot::Skipped)).map(|it| it.0)
    }

    fn position(&self, number: u64) -> Result<usize, usize> {
        self.slots.binary_search_by_key(&number, |(number, _)| *number)
    }
}
