//! Who reads which samples, so that each counts once an epoch whoever fails.
//!
//! An epoch is a seeded permutation, cut into numbered batches. Each [`Worker`] owns a range of
//! them and takes a [`Lease`] on one at a time. Batches move to faster workers, a lease that is
//! dropped or expires is issued again, and a [`Ledger`] lets only one commit of a batch count.
//!
//! ```
//! use paceline::shards::Shards;
//!
//! let shards = Shards::builder(1000).batch_size(64).epochs(2).workers(3).build()?;
//! std::thread::scope(|scope| {
//!     for rank in 0..3 {
//!         let worker = shards.join(rank).unwrap();
//!         scope.spawn(move || {
//!             while let Some(lease) = worker.take().unwrap() {
//!                 assert!(lease.batch().samples().all(|index| index < 1000));
//!                 lease.commit().unwrap();
//!             }
//!         });
//!     }
//! });
//! assert_eq!(shards.workers().iter().map(|worker| worker.samples).sum::<u64>(), 2000);
//! # Ok::<(), paceline::Error>(())
//! ```

mod balance;
mod board;
mod builder;
mod dealer;
mod order;
mod plan;
mod progress;
mod row;
mod worker;

use std::fmt;
use std::sync::Arc;

pub use crate::error::shards::ShardsError;
pub(crate) use board::Grant;
pub use builder::ShardsBuilder;
pub(crate) use dealer::{Dealer, Place};
pub use plan::Batch;
pub(crate) use plan::{Limit, Plan};
pub use progress::Progress;
pub(crate) use row::Row;
pub use row::{WorkerStats, WorkerStatus};
pub use worker::{Lease, Worker};

use crate::error::Result;
use crate::ledger::Ledger;
use crate::sync::Swap;
use plan::Data;

pub(crate) const MAX_WORKERS: usize = 1024;

/// The batches of a run, their workers, and the record of what is done. Clones share them.
#[derive(Clone)]
pub struct Shards(Arc<Shared>);

struct Shared {
    dealer: Dealer,
    ledger: Swap<Ledger>,
}

impl Shards {
    /// Begins shards over the indices `0..samples`. They take the same memory for any number.
    pub fn builder(samples: usize) -> ShardsBuilder {
        ShardsBuilder::new(Data::Count(samples))
    }

    /// Begins shards over lists of indices. Each list is shuffled and cut into batches by itself.
    ///
    /// List `r` starts each epoch with rank `r`. If there are more lists than workers, each starts
    /// with a run of neighbouring lists. An index that is listed twice counts twice. Lists that do
    /// not fit in memory are refused by `build`.
    pub fn of_lists(
        lists: impl IntoIterator<Item = impl IntoIterator<Item = usize>>,
    ) -> ShardsBuilder {
        ShardsBuilder::new(Data::lists(lists))
    }

    fn new(dealer: Dealer, progress: &Progress) -> Result<Self> {
        dealer.plan.check(progress.ledger(), progress)?;
        dealer.restore(progress);
        Ok(Self(Arc::new(Shared { dealer, ledger: Swap::new(progress.ledger().clone()) })))
    }

    /// Adds a worker, at any time, under a rank below 1,024 that is free or whose worker has failed.
    pub fn join(&self, rank: usize) -> Result<Worker> {
        Ok(Worker::new(self.clone(), self.0.dealer.join(rank)?))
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

    /// What [`resume`](ShardsBuilder::resume) needs. It stops no worker.
    pub fn progress(&self) -> Progress {
        self.0.dealer.save(self.ledger())
    }

    fn ledger(&self) -> Ledger {
        Ledger::clone(&self.0.ledger.load())
    }
}

impl fmt::Debug for Shards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shards({} of {} batches done)", self.batches_done(), self.batches())
    }
}
