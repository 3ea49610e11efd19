//! What a store has done, and what it holds.

use super::history::GradNorm;
use super::push::Outcome;
use super::store::Store;
use crate::error::{Error, Result};
use crate::sync::Ordering::Relaxed;
use crate::sync::Statistic;

/// A store's statistics, from [`Store::stats`]. Counts run from when it was built, across restores.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoreStats {
    /// The current version.
    pub version: u64,
    /// The number of tensors.
    pub tensors: usize,
    /// The number of elements in all of them, frozen ones included.
    pub parameters: usize,
    /// Pushes that were applied.
    pub pushes: u64,
    /// Pushes that changed nothing because all their keys were done.
    pub duplicates: u64,
    /// Pushes that were refused.
    pub refusals: Refusals,
    /// Pulls by all workers, past and present.
    pub pulls: u64,
    /// The workers that exist now, oldest first.
    pub workers: Vec<WorkerStats>,
    /// The mean [staleness](super::Receipt::staleness) of the applied pushes that have one, or 0.
    pub mean_staleness: f64,
    /// The largest of them.
    pub max_staleness: u64,
    /// The bytes in the store's buffers.
    pub memory: StoreMemory,
}

/// Refused pushes, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Refusals {
    /// [`Error::NonFinite`].
    pub non_finite: u64,
    /// [`Error::Overflow`].
    pub overflow: u64,
    /// [`Error::Stale`].
    pub stale: u64,
    /// [`Error::Incarnation`].
    pub incarnation: u64,
    /// [`Error::KeyConflict`] and [`Error::LedgerFull`].
    pub keys: u64,
    /// [`Error::OutOfMemory`].
    pub out_of_memory: u64,
    /// A wrong name, length or setting, or a panic on an applier's thread.
    pub invalid: u64,
}

impl Refusals {
    /// All of them.
    pub fn total(&self) -> u64 {
        let Self { non_finite, overflow, stale, incarnation, keys, out_of_memory, invalid } = self;
        non_finite + overflow + stale + incarnation + keys + out_of_memory + invalid
    }
}

/// One [`Worker`](super::Worker)'s statistics.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Its name.
    pub name: String,
    /// Its pulls, whether or not anything had changed.
    pub pulls: u64,
    /// Its pushes that were applied.
    pub pushes: u64,
    /// The version that it last pulled.
    pub version: u64,
}

/// The bytes that a store has allocated for weights and moments.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StoreMemory {
    /// The current version.
    pub live_bytes: u64,
    /// Spare buffers, kept for the next pushes.
    pub pooled_bytes: u64,
    /// Older versions that snapshots and saves hold, and new ones that pushes are writing.
    pub pinned_bytes: u64,
}

/// Counts the pushes that leave no trace in the root. Relaxed throughout: these are statistics.
#[derive(Debug, Default)]
pub(super) struct Tally {
    duplicates: Statistic,
    non_finite: Statistic,
    overflow: Statistic,
    stale: Statistic,
    incarnation: Statistic,
    keys: Statistic,
    out_of_memory: Statistic,
    invalid: Statistic,
}

impl Tally {
    #[inline]
    pub(super) fn count(&self, outcome: &Result<Outcome>) {
        let counter = match outcome {
            Ok(Outcome::Applied(_)) => return,
            Ok(Outcome::Duplicate) => &self.duplicates,
            Err(Error::NonFinite { .. }) => &self.non_finite,
            Err(Error::Overflow { .. }) => &self.overflow,
            Err(Error::Stale { .. }) => &self.stale,
            Err(Error::Incarnation) => &self.incarnation,
            Err(Error::KeyConflict { .. } | Error::LedgerFull { .. }) => &self.keys,
            Err(Error::OutOfMemory { .. }) => &self.out_of_memory,
            Err(_) => &self.invalid,
        };
        counter.fetch_add(1, Relaxed);
    }

    fn refusals(&self) -> Refusals {
        Refusals {
            non_finite: self.non_finite.load(Relaxed),
            overflow: self.overflow.load(Relaxed),
            stale: self.stale.load(Relaxed),
            incarnation: self.incarnation.load(Relaxed),
            keys: self.keys.load(Relaxed),
            out_of_memory: self.out_of_memory.load(Relaxed),
            invalid: self.invalid.load(Relaxed),
        }
    }
}

impl Store {
    /// The store's statistics. It stops nobody, and takes time in proportion to the tensors.
    pub fn stats(&self) -> StoreStats {
        let shared = &*self.0;
        let root = shared.root.load_full();
        // What readers have let go since the last push should not count as pinned.
        shared.pool.visit(&root.model.slots).sweep();
        let (tensors, history) = (&root.weights.layout.tensors, &root.history);
        let live = |index| {
            let value = root.weights.values.at(index);
            let others = [&root.progress.at(index).moments, &value.average].into_iter().flatten();
            others.chain([&value.buffer]).map(|it| it.bytes() as u64).sum::<u64>()
        };
        let live_bytes = (0..tensors.len()).map(live).sum();
        let (held_bytes, pooled_bytes) = shared.pool.bytes();
        let pinned_bytes = held_bytes.saturating_sub(live_bytes + pooled_bytes);
        let (pulls, workers) = shared.workers.load().stats();
        StoreStats {
            version: root.weights.version,
            tensors: tensors.len(),
            parameters: tensors.iter().map(|tensor| tensor.len).sum(),
            pushes: history.pushes,
            duplicates: shared.tally.duplicates.load(Relaxed),
            refusals: shared.tally.refusals(),
            pulls,
            workers,
            mean_staleness: history.total_staleness as f64 / history.dated.max(1) as f64,
            max_staleness: history.max_staleness,
            memory: StoreMemory { live_bytes, pooled_bytes, pinned_bytes },
        }
    }

    /// The last 1,000 gradient norms, one for each tensor of each applied push, oldest first.
    pub fn grad_norms(&self) -> Vec<GradNorm> {
        let root = self.0.root.load_full();
        root.history.norms(&root.weights.layout)
    }

    /// The largest whole gradient's norm among the pushes after the first `seen`, as far as they
    /// are kept, or else the last push's.
    #[cfg(not(paceline_loom))]
    pub(crate) fn peak_norm(&self, seen: u64) -> Option<f64> {
        let root = self.0.root.load_full();
        let new = root.history.pushes.saturating_sub(seen).max(1);
        root.history.global_norms().take(new.try_into().unwrap_or(usize::MAX)).reduce(f64::max)
    }
}
