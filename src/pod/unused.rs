//! Notices tensors that weight decay alone changes, since every commit gives them zeros.
//!
//! Every access is relaxed: at worst, a race delays the verdict on a tensor by a few batches.

use super::buffer::Buffer;
use crate::params::{Store, TensorId};
use crate::sync::Ordering::Relaxed;
use crate::sync::Statistic;

/// The batches that are watched, unless the run has fewer.
const BATCHES: u64 = 100;

pub(super) struct UnusedTensors {
    /// The tensors that have weight decay, each with 1 once it has had a gradient or an assignment.
    decayed: Vec<(TensorId, String, Statistic)>,
    batches: u64,
    /// How many of those batches are still to come.
    left: Statistic,
}

impl UnusedTensors {
    pub(super) fn new(store: &Store, batches: u64) -> Self {
        let snapshot = store.snapshot();
        let decays = |id| store.group(id).is_ok_and(|group| group.optimizer().weight_decay() > 0.0);
        let tensors = snapshot.tensors().iter().filter(|it| !it.is_frozen() && decays(it.id()));
        let decayed: Vec<_> = tensors.map(|it| (it.id(), it.name().into(), 0.into())).collect();
        let batches = if decayed.is_empty() { 0 } else { batches.min(BATCHES) };
        Self { decayed, batches, left: batches.into() }
    }

    /// Looks at a commit, and gives the warning if this was the last to be watched.
    #[inline]
    pub(super) fn watch(&self, buffer: &Buffer) -> Option<String> {
        if self.left.load(Relaxed) == 0 { None } else { self.look_at(buffer) }
    }

    #[cold]
    fn look_at(&self, buffer: &Buffer) -> Option<String> {
        let unused = || self.decayed.iter().filter(|(.., used)| used.load(Relaxed) == 0);
        for (id, _, used) in unused() {
            let assigned = buffer.extras.as_ref().is_some_and(|it| it.assignments.contains_key(id));
            let zeros = buffer.gradients.get(id).is_ok_and(|it| it.iter().all(|&it| it == 0.0));
            if assigned || !zeros || !buffer.covers_all() {
                used.store(1, Relaxed);
            }
        }
        let left = self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        let (_, name, _) = unused().next().filter(|_| left == Ok(1))?;
        Some(format!(
            "{name:?} has had only gradients of zero in {} batches, so it only decays (tensors like \
             it: {}); freeze it, or fill leases through `split`, which lets it sit out",
            self.batches,
            unused().count(),
        ))
    }
}
