//! What comes of a push, and what is done about batches whose gradients are refused.

use super::{PodError, Shared};
use crate::error::{Error, Result};
use crate::params::{Outcome, Push, Snapshot};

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

/// Commits `push`. The inner error says that the gradient is at fault.
#[inline]
pub(super) fn attempt(push: Push<'_>) -> Result<Result<Commit>> {
    match push.commit() {
        Ok(Outcome::Applied(_)) => Ok(Ok(Commit::Applied)),
        Ok(Outcome::Duplicate) => Ok(Ok(Commit::Duplicate)),
        Err(Error::Incarnation | Error::KeyConflict { .. }) => Ok(Ok(Commit::Redo)),
        Err(cause @ (Error::NonFinite { .. } | Error::Overflow { .. })) => Ok(Err(cause)),
        Err(error) => Err(error),
    }
}

impl Shared {
    /// Counts a refusal of batch `number`, computed on `basis`. `Skipped` tells the caller to skip it.
    pub(super) fn refuse(&self, number: u64, basis: &Snapshot, cause: &Error) -> Result<Commit> {
        let (now, plan) = (self.store.snapshot(), &self.dealer.plan);
        if now.incarnation() != basis.incarnation() {
            return Ok(Commit::Redo);
        } else if now.ledger().contains(plan.key(number)) {
            return Ok(Commit::Duplicate);
        }
        let mut attempts = 0;
        self.refusals.update(|refusals| {
            let mut refusals = refusals.clone();
            refusals.retain(|&number, _| !now.ledger().contains(plan.key(number)));
            attempts = *refusals.entry(number).and_modify(|count| *count += 1).or_insert(1);
            refusals
        });
        match self.settings.refusal {
            _ if attempts <= self.settings.retries.into() => Ok(Commit::Refused),
            OnRefusal::Skip => Ok(Commit::Skipped),
            OnRefusal::Stop => {
                let message = cause.to_string();
                Err(self.halt(PodError::BatchRefused { batch: number, attempts, message }))
            }
        }
    }

    /// Commits `push()`, and notes the batches that it skips in the same atomic step. The note is
    /// left out if the ledger has no room for it.
    pub(super) fn attempt_skipping<'a>(
        &self,
        skipped: impl Iterator<Item = u64>,
        push: impl Fn() -> Push<'a>,
    ) -> Result<Result<Commit>> {
        let notes = self.dealer.plan.skipped_source();
        match attempt(push().keys(skipped.map(|number| (notes, number)))) {
            Err(Error::LedgerFull { source, .. }) if source == notes => attempt(push()),
            result => result,
        }
    }
}
