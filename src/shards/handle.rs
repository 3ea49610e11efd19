//! The handle through which threads share shards.

use std::fmt;
use std::sync::Arc;

use super::dealer::Dealer;
use super::plan::Batch;
use super::progress::Progress;
use super::row::WorkerStats;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::sync::Swap;

/// The batches of a run, their workers, and the record of what is done. Clones share them.
#[derive(Clone)]
pub struct Shards(pub(super) Arc<ShardsInner>);

pub(super) struct ShardsInner {
    pub(super) dealer: Dealer,
    pub(super) ledger: Swap<Ledger>,
}

impl Shards {
    pub(super) fn new(dealer: Dealer, progress: &Progress) -> Result<Self> {
        dealer.plan.check(progress.ledger(), progress)?;
        dealer.restore(progress);
        Ok(Self(Arc::new(ShardsInner { dealer, ledger: Swap::new(progress.ledger().clone()) })))
    }

    /// The batch with this number, if the run has so many.
    pub fn batch(&self, number: u64) -> Option<Batch<'_>> {
        (number < self.batches()).then(|| self.0.dealer.plan.batch(number))
    }

    /// The batches of all epochs.
    pub fn batches(&self) -> u64 {
        self.0.dealer.plan.total
    }

    /// How many of them are done.
    pub fn batches_done(&self) -> u64 {
        self.0.dealer.plan.done(&self.ledger())
    }

    /// The first epoch that is not complete, or the number of epochs once all are.
    pub fn epoch(&self) -> u64 {
        let plan = &self.0.dealer.plan;
        plan.floor(&self.ledger()) / plan.per_epoch
    }

    /// The figures of every rank that has had a worker, in order.
    pub fn workers(&self) -> Vec<WorkerStats> {
        self.0.dealer.stats(|_, status| status)
    }

    /// What [`resume`](super::ShardsBuilder::resume) needs. It stops no worker.
    pub fn progress(&self) -> Progress {
        self.0.dealer.save(self.ledger())
    }

    pub(super) fn ledger(&self) -> Ledger {
        Ledger::clone(&self.0.ledger.load())
    }
}

impl fmt::Debug for Shards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shards({} of {} batches done)", self.batches_done(), self.batches())
    }
}
