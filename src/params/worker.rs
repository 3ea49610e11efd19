//! A named handle that remembers what it pulled.

use std::sync::Arc;
use std::time::Duration;

use super::commit::shorten;
use super::counters::{WorkerCounters, WorkerRoster};
use super::layout::TensorKey;
use super::outcome::Receipt;
use super::push::Push;
use super::snapshot::Snapshot;
use super::store::Store;
use crate::error::{Error, Result};
use crate::simd::Values;
use crate::sync::Ordering::Relaxed;
use crate::sync::{self, CachePadded};

/// One thread's handle on a store, from [`Store::worker`].
///
/// Its pushes count as computed on its last pull, so they have a staleness, and are refused if the
/// store has been restored in between. It keeps that version's weights in memory until the next.
///
/// ```
/// use paceline::params::Store;
///
/// let store = Store::builder().tensor("w", [1], [1.0]).build()?;
/// let mut worker = store.worker("gpu-0")?;
/// let gradient = [2.0 * worker.pull().get("w")?[0]];
/// assert_eq!(worker.push([("w", &gradient)])?.staleness(), Some(0));
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Debug)]
pub struct Worker {
    store: Store,
    record: Arc<CachePadded<WorkerCounters>>,
    pulled: Snapshot,
    /// The serial of `pulled`, kept here so that a pull reads none of the lines that readers write.
    serial: u64,
}

impl Store {
    /// A worker, holding the current version. Its name is taken until it is dropped.
    pub fn worker(&self, name: impl AsRef<str>) -> Result<Worker> {
        let (name, pulled) = (name.as_ref(), self.snapshot());
        let record = Arc::new(CachePadded::new(WorkerCounters {
            name: name.into(),
            pulls: 0.into(),
            pushes: 0.into(),
            version: pulled.version().into(),
        }));
        loop {
            let roster = self.0.workers.load_full();
            if roster.present.iter().any(|other| *other.name == *name) {
                return Err(Error::DuplicateName { what: "worker", name: name.to_owned() });
            }
            let mut next = (*roster).clone();
            next.present.push(record.clone());
            if self.0.workers.compare_and_swap(&roster, sync::Arc::new(next)) {
                return Ok(Worker { store: self.clone(), record, serial: pulled.0.serial, pulled });
            }
        }
    }
}

impl Worker {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.record.name
    }

    /// The current version. Wait-free, and if nothing has changed it writes to no shared memory.
    #[inline]
    pub fn pull(&mut self) -> &Snapshot {
        // Only this handle writes the counter, so it needs no atomic addition.
        self.record.pulls.store(self.record.pulls.load(Relaxed) + 1, Relaxed);
        // Relaxed: a writer announces before it swaps, so any swap that happened before this call
        // shows here. Nothing is read on the strength of it but what is already held.
        if self.store.0.announced.load(Relaxed) != self.serial {
            self.refresh();
        }
        &self.pulled
    }

    fn refresh(&mut self) {
        self.pulled = self.store.snapshot();
        self.serial = self.pulled.0.serial;
        self.record.version.store(self.pulled.version(), Relaxed);
    }

    /// What it last pulled.
    #[inline]
    pub fn pulled(&self) -> &Snapshot {
        &self.pulled
    }

    /// Waits until the store has moved on from the last pull, and pulls.
    pub fn wait_newer(&mut self, timeout: Duration) -> Result<&Snapshot> {
        self.store.wait_newer(&self.pulled, timeout)?;
        Ok(self.pull())
    }

    /// As [`Store::push`], computed on the last pull.
    pub fn push<'a, K: TensorKey, V: Into<Values<'a>>>(
        &self,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Receipt> {
        self.prepare().commit_gradients(shorten(gradients))
    }

    /// As [`Store::prepare`], computed on the last pull.
    pub fn prepare(&self) -> Push<'_> {
        let mut push = self.store.prepare().computed_on(&self.pulled);
        push.worker = Some(&self.record);
        push
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.store.0.workers.update(|roster| {
            let others = roster.present.iter().filter(|it| !Arc::ptr_eq(it, &self.record));
            let past_pulls = roster.past_pulls + self.record.pulls.load(Relaxed);
            WorkerRoster { present: others.cloned().collect(), past_pulls }
        });
    }
}
