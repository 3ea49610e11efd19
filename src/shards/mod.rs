//! Who reads which samples, so that each counts once an epoch whoever fails.
//!
//! An epoch is a seeded permutation, cut into numbered batches. Each [`Worker`] owns a range of
//! them and takes a [`Lease`] on one at a time. Batches move to faster workers, a lease that is
//! dropped or expires is issued again, and a [`Ledger`](crate::ledger::Ledger) lets only one commit
//! of a batch count.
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
mod handle;
mod order;
mod plan;
mod progress;
mod row;
mod take;
mod worker;

pub use crate::error::shards::ShardsError;
pub(crate) use board::Grant;
pub use builder::ShardsBuilder;
pub(crate) use dealer::{Dealer, RankPlace};
pub use handle::Shards;
pub use plan::Batch;
pub(crate) use plan::{BatchPlan, Limit};
pub(crate) use progress::MAX_WORKERS;
pub use progress::Progress;
pub(crate) use row::RankRow;
pub use row::{WorkerStats, WorkerStatus};
pub use worker::{Lease, Worker};
