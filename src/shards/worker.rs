//! The handles that take and commit batches.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use super::board::Grant;
use super::dealer::RankPlace;
use super::handle::Shards;
use super::plan::{Batch, Limit};
use crate::clock::Time;
use crate::error::Result;
use crate::sync;

/// One rank's handle on [`Shards`]. Dropping it, also in a panic, passes its batches to the others.
#[must_use = "the worker leaves when this is dropped"]
pub struct Worker(Arc<WorkerInner>);

struct WorkerInner {
    shards: Shards,
    place: RankPlace,
}

impl Shards {
    /// Adds a worker, at any time, under a rank below 1,024 that is free or whose worker has
    /// failed.
    pub fn join(&self, rank: usize) -> Result<Worker> {
        Ok(Worker(Arc::new(WorkerInner { shards: self.clone(), place: self.0.dealer.join(rank)? })))
    }
}

impl Worker {
    /// The rank that it joined under.
    pub fn rank(&self) -> usize {
        self.0.place.rank
    }

    /// Leases its next batch, or gives `None` once every batch of the run is done.
    ///
    /// While the rest is in others' hands it waits, since they may yet fail.
    pub fn take(&self) -> Result<Option<Lease>> {
        let shards = &self.0.shards;
        match self.try_take()? {
            Poll::Ready(lease) => Ok(lease),
            Poll::Pending => shards.0.dealer.wait(|| shards.batches_done(), || self.try_take()),
        }
    }

    /// As [`take`](Self::take), but gives `Pending` where that would wait. Lock-free.
    pub fn try_take(&self) -> Result<Poll<Option<Lease>>> {
        let WorkerInner { shards, place } = &*self.0;
        let taken = shards.0.dealer.clock.now();
        let grant = shards.0.dealer.take(place, taken, || (0, shards.ledger(), Limit::None))?;
        let lease = |grant| Lease { holder: self.0.clone(), grant, taken, settled: false };
        Ok(grant.map(|grant| grant.map(lease)))
    }

    /// Renews its leases, during a batch that outlasts the lease timeout. Taking renews them too.
    pub fn heartbeat(&self) -> Result<()> {
        let dealer = &self.0.shards.0.dealer;
        dealer.renew(&self.0.place, dealer.clock.now())
    }

    /// The state last set under its rank, also before a resume. Empty if there is none.
    pub fn state(&self) -> Vec<u8> {
        self.0.place.row.state()
    }

    /// Keeps up to 4,096 bytes of its own, such as a reader's position, in saved progress.
    pub fn set_state(&self, state: impl AsRef<[u8]>) -> Result<()> {
        self.0.place.row.set_state(state.as_ref())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.shards.0.dealer.leave(&self.0.place, std::thread::panicking());
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("rank", &self.rank()).finish_non_exhaustive()
    }
}

/// The right to do one batch. If it is dropped or expires, the batch is issued again.
#[must_use = "a batch counts only once its lease is committed"]
pub struct Lease {
    holder: Arc<WorkerInner>,
    grant: Grant,
    taken: Time,
    settled: bool,
}

impl Lease {
    /// The batch.
    pub fn batch(&self) -> Batch<'_> {
        self.holder.shards.0.dealer.plan.batch(self.grant.number)
    }

    /// Records the batch as done, and says whether this commit is the one that counts. After an
    /// expiry there can be several, and the first wins. Lock-free.
    pub fn commit(mut self) -> Result<bool> {
        let (shared, row) = (&*self.holder.shards.0, &self.holder.place.row);
        let (key, size) = (self.batch().key(), self.batch().size());
        let counted = loop {
            let ledger = shared.ledger.load_full();
            let Some(next) = ledger.with(&[key])? else { break false };
            if shared.ledger.compare_and_swap(&ledger, sync::Arc::new(next)) {
                row.count(size);
                break true;
            }
        };
        row.time(size, self.taken, shared.dealer.clock.now());
        shared.dealer.signal.notify();
        self.settled = true;
        Ok(counted)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.settled {
            self.holder.shards.0.dealer.release(self.grant);
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.batch()).finish()
    }
}
