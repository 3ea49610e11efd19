//! Statistics of the applied pushes. They live in the root, so they are exact, agree with the
//! version, and need no protocol of their own.

use std::sync::Arc;

use smallvec::SmallVec;

use super::layout::{Layout, TensorId};

/// How many gradient norms are kept.
const KEPT: usize = 1000;

/// The norm of one tensor's gradient in one push, after the scale and before clipping.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GradNorm {
    /// The version that the push made.
    pub version: u64,
    /// The name of the [`Worker`](super::Worker) that pushed, if one did.
    pub worker: Option<Arc<str>>,
    /// The tensor.
    pub tensor: TensorId,
    /// The tensor's name.
    pub tensor_name: Arc<str>,
    /// The L2 norm.
    pub norm: f64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PushHistory {
    pub(super) pushes: u64,
    /// Over the pushes that named their snapshot: their number, and their total and worst lag.
    pub(super) dated: u64,
    pub(super) total_staleness: u64,
    pub(super) max_staleness: u64,
    /// Two lists, newest first. When `recent` holds enough norms it becomes `older`, and the list
    /// that was `older` is let go.
    recent: Option<Arc<HistoryEntry>>,
    older: Option<Arc<HistoryEntry>>,
    recent_norms: usize,
}

/// A push, as the history sees it.
#[derive(Debug)]
pub(super) struct Applied {
    pub(super) version: u64,
    pub(super) worker: Option<Arc<str>>,
    pub(super) staleness: Option<u64>,
    pub(super) scale: f64,
}

#[derive(Debug)]
struct HistoryEntry {
    push: Applied,
    /// Tensor indices, each with its gradient's sum of squares.
    squares: SmallVec<[(usize, f64); 1]>,
    before: Option<Arc<HistoryEntry>>,
}

impl PushHistory {
    /// Adds a push, with the sum of squares of each gradient.
    #[inline(always)]
    pub(super) fn record(&mut self, push: Applied, squares: impl Iterator<Item = (usize, f64)>) {
        self.pushes += 1;
        if let Some(staleness) = push.staleness {
            self.dated += 1;
            self.total_staleness = self.total_staleness.saturating_add(staleness);
            self.max_staleness = self.max_staleness.max(staleness);
        }
        let mut kept = SmallVec::with_capacity(squares.size_hint().1.unwrap_or(0));
        squares.for_each(|it| kept.push(it));
        if !kept.is_empty() {
            if self.recent_norms >= KEPT {
                (self.older, self.recent_norms) = (self.recent.take(), 0);
            }
            self.recent_norms += kept.len();
            let before = self.recent.take();
            self.recent = Some(Arc::new(HistoryEntry { push, squares: kept, before }));
        }
    }

    /// Newest first.
    fn entries(&self) -> impl Iterator<Item = &HistoryEntry> {
        [&self.recent, &self.older]
            .into_iter()
            .flat_map(|list| std::iter::successors(list.as_deref(), |it| it.before.as_deref()))
    }

    /// The norm over all tensors of each push that is kept, newest first.
    #[cfg(not(paceline_loom))]
    pub(super) fn global_norms(&self) -> impl Iterator<Item = f64> {
        let squares = |entry: &HistoryEntry| entry.squares.iter().map(|(_, it)| it).sum::<f64>();
        self.entries().map(move |entry| squares(entry).sqrt() * entry.push.scale)
    }

    /// The last norms, oldest first.
    pub(super) fn norms(&self, layout: &Layout) -> Vec<GradNorm> {
        let norms = self.entries().flat_map(|HistoryEntry { push, squares, .. }| {
            squares.iter().rev().map(move |&(index, squares)| GradNorm {
                version: push.version,
                worker: push.worker.clone(),
                tensor: layout.tensors[index].id,
                tensor_name: layout.tensors[index].name.clone(),
                norm: squares.sqrt() * push.scale,
            })
        });
        let mut norms: Vec<_> = norms.take(KEPT).collect();
        norms.reverse();
        norms
    }
}

impl Drop for HistoryEntry {
    /// A loop, where the default would recurse once an entry.
    fn drop(&mut self) {
        while let Some(mut entry) = self.before.take().and_then(Arc::into_inner) {
            self.before = entry.before.take();
        }
    }
}
