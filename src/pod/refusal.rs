//! What comes of a commit, and what is done about batches whose gradients are refused.

use std::collections::BTreeMap;

use crate::ledger::Ledger;
use crate::shards::BatchPlan;
use crate::sync::Swap;

/// What happens to a batch whose gradient has been refused more often than the retries allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OnRefusal {
    /// The run stops with an error, and saves a checkpoint.
    Stop,
    /// It counts as done with no gradient, and [`Pod::skipped`](super::Pod::skipped) lists it.
    Skip,
}

/// What a commit did with its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Commit {
    /// It is in the store's weights.
    Applied,
    /// It waits in a step, or among the worker's accumulated batches, for the rest.
    Held,
    /// Another commit of the batch came first, so this one does not count.
    Duplicate,
    /// It does not count, and the batch will be issued again: it missed its step, the store was
    /// restored, or it was accumulated with a batch that another worker has done.
    Redo,
    /// Its gradient is not finite, or too large to apply. The batch will be issued again.
    Refused,
    /// Its gradient was refused once too often, and the batch is skipped.
    Skipped,
}

/// How often each batch that is not done has been refused.
pub(super) struct RefusalCounts(Swap<BTreeMap<u64, u64>>);

impl RefusalCounts {
    pub(super) fn new() -> Self {
        Self(Swap::new(BTreeMap::new()))
    }

    /// Counts one more for batch `number`, and gives its count.
    pub(super) fn count(&self, number: u64, plan: &BatchPlan, ledger: &Ledger) -> u64 {
        let mut attempts = 0;
        self.0.update(|refusals| {
            let mut refusals = refusals.clone();
            refusals.retain(|&number, _| !ledger.contains(plan.key(number)));
            attempts = *refusals.entry(number).and_modify(|count| *count += 1).or_insert(1);
            refusals
        });
        attempts
    }

    pub(super) fn clear(&self) {
        self.0.update(|_| BTreeMap::new());
    }
}
