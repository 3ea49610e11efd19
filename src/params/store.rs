//! The handle that threads share.

use std::fmt;
use std::time::Duration;

use super::claim::{WriteClaim, WriterSeats};
use super::counters::{PushCounters, WorkerRoster};
use super::layout::{TensorId, TensorKey};
use super::pool::Pool;
use super::requests::Requests;
use super::root::Root;
use super::snapshot::Snapshot;
use crate::error::{Error, Result};
use crate::sync::{AtomicU64, CachePadded, Deadline, Signal, Swap, Threads};

/// Named tensors with their optimizer, shared between threads. Clones are the same store.
#[derive(Clone)]
pub struct Store(pub(super) std::sync::Arc<StoreInner>);

pub(super) struct StoreInner {
    /// Padded, as is `announced`, so that readers' lines change only when the root does.
    pub(super) root: CachePadded<Swap<Root>>,
    /// At least the serial of the root, and equal to it unless a swap is about to happen.
    pub(super) announced: CachePadded<AtomicU64>,
    pub(super) published: Signal,
    pub(super) seats: WriterSeats,
    pub(super) root_claim: WriteClaim,
    pub(super) requests: CachePadded<Requests>,
    pub(super) pool: CachePadded<Pool>,
    pub(super) threads: Threads,
    pub(super) workers: Swap<WorkerRoster>,
    pub(super) tally: PushCounters,
}

impl Store {
    /// The current version of every tensor. Wait-free.
    #[inline]
    pub fn snapshot(&self) -> Snapshot {
        Snapshot::new(self.0.root.load().weights.clone())
    }

    /// The current version's number.
    #[inline]
    pub fn version(&self) -> u64 {
        self.0.root.load().weights.version
    }

    /// Resolves a name once, for lookups and pushes that hash nothing.
    pub fn id(&self, tensor: impl TensorKey) -> Result<TensorId> {
        self.snapshot().id(tensor)
    }

    /// Waits until the store has moved on from `snapshot`, by a new version or by a restore.
    pub fn wait_newer(&self, snapshot: &Snapshot, timeout: Duration) -> Result<Snapshot> {
        let seen = (snapshot.incarnation(), snapshot.version());
        let newer = || Some(self.snapshot()).filter(|it| (it.incarnation(), it.version()) != seen);
        let timed_out = || Error::timeout(format!("a version after {}", seen.1), timeout);
        self.0.published.wait(Deadline::after(timeout), newer).ok_or_else(timed_out)
    }

    /// Notified after each change, for a waiter that must hold no snapshot.
    #[cfg(feature = "publish")]
    pub(crate) fn on_change(&self) -> &Signal {
        &self.0.published
    }

    /// The threads that share each push.
    pub fn threads(&self) -> &Threads {
        &self.0.threads
    }

    /// Call this before holding the current version for long. The tensors that are being pushed
    /// will then need a third set of buffers, and mapping its pages would take a push several times
    /// as long as its pass.
    pub(crate) fn reserve_spares(&self) {
        self.reserve_spares_around(|| std::thread::sleep(Duration::from_micros(250)));
    }

    /// Between two pushes a writer has no claim, and its own buffers look like spares. So a large
    /// store, where that mistake costs much and a `pause` little, gets a second look.
    pub(super) fn reserve_spares_around(&self, pause: impl FnOnce()) {
        const LARGE_BYTES: u64 = 16 << 20;
        self.reserve_for_writers();
        if self.0.pool.bytes().0 >= LARGE_BYTES {
            pause();
            self.reserve_for_writers();
        }
    }

    fn reserve_for_writers(&self) {
        let (shared, root, mut wanted) = (&*self.0, self.0.root.load_full(), Vec::new());
        let model = root.model.clone();
        for (index, slot) in model.slots.iter().enumerate() {
            if shared.seats.is_held(&slot.claim) {
                let (value, progress) = (root.weights.values.at(index), root.progress.at(index));
                wanted.push((&slot.weights, value.buffer.len()));
                wanted.extend(value.average.iter().map(|it| (&slot.averages, it.len())));
                wanted.extend(progress.moments.iter().map(|it| (&slot.moments, it.len())));
            }
        }
        // Holding the root during the allocations would keep its buffers from being reused.
        drop(root);
        wanted.into_iter().for_each(|(spares, len)| shared.pool.access(&[]).reserve(spares, len));
    }

    /// Frees the spare buffers, and the old versions that nobody holds any more. Pushes do without
    /// it: it is for giving memory back when they have stopped.
    pub fn trim(&self) {
        let model = self.0.root.load().model.clone();
        self.0.pool.access(&model.slots).trim();
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.snapshot()).finish()
    }
}
