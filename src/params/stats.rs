//! What a store has done, and what it holds.

use super::counters::{Refusals, WorkerStats};
use super::history::GradNorm;
use super::store::Store;
use crate::sync::Ordering::Relaxed;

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

impl Store {
    /// The store's statistics. It stops nobody, and takes time in proportion to the tensors.
    pub fn stats(&self) -> StoreStats {
        let shared = &*self.0;
        let root = shared.root.load_full();
        // What readers have let go since the last push should not count as pinned.
        shared.pool.access(&root.model.slots).sweep();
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
