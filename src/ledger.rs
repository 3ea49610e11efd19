//! Which numbered work is done.
//!
//! A *key* is a pair `(source, number)`: a source is whoever numbers the work, such as an epoch or
//! a client. The ledger keeps the done numbers of each source as runs, so work that is done
//! roughly in order takes constant memory however much of it there is. Recording copies every run
//! of every source, and a retired source keeps one: prefer a few sources to thousands. Number
//! your own outside [`RESERVED_SOURCES`].
//!
//! ```
//! use paceline::ledger::Ledger;
//!
//! let mut ledger = Ledger::new();
//! assert!(ledger.record([(7, 0), (7, 1), (7, 5)])?);
//! assert!(!ledger.record([(7, 1)])?); // a duplicate
//! assert!(ledger.record([(7, 1), (7, 2)]).is_err()); // partly done
//! assert_eq!(ledger.runs(7).collect::<Vec<_>>(), [0..=1, 5..=5]);
//! assert_eq!(ledger.floor(7), Some(2));
//! # Ok::<(), paceline::Error>(())
//! ```

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use crate::error::{Error, Result, require};

/// The sources under which [shards](crate::shards) and pods record their batches. They take any
/// other key in this range for a batch of other data, and refuse the ledger.
pub const RESERVED_SOURCES: RangeInclusive<u64> = 0x5348_0000_0000_0000..=0x5348_FFFF_FFFF_FFFF;

/// The most runs that a source may have, unless another limit is given.
const MAX_RUNS: usize = 4096;

/// A set of keys that are done. Clones are cheap, and independent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ledger {
    /// Sorted. Two runs of one source neither overlap nor touch.
    runs: Arc<Vec<Run>>,
    max_runs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    source: u64,
    first: u64,
    last: u64,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { runs: Arc::default(), max_runs: MAX_RUNS }
    }
}

impl Ledger {
    /// An empty ledger that allows each source 4,096 runs.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty ledger that allows each source `max_runs` runs. The limit bounds the memory of a
    /// source that leaves gaps and never fills them.
    pub fn with_max_runs(max_runs: usize) -> Result<Self> {
        require(max_runs > 0, "max_runs", max_runs, "at least 1")?;
        Ok(Self { max_runs, ..Self::default() })
    }

    /// The most runs that a source may have.
    pub fn max_runs(&self) -> usize {
        self.max_runs
    }

    /// Whether `key` is done.
    pub fn contains(&self, (source, number): (u64, u64)) -> bool {
        let after = self.runs.partition_point(|run| (run.source, run.first) <= (source, number));
        self.runs[..after].last().is_some_and(|run| run.source == source && number <= run.last)
    }

    /// The first number of `source` that is not done, or `None` once the source is retired.
    pub fn floor(&self, source: u64) -> Option<u64> {
        match self.runs(source).next() {
            Some(run) if *run.start() == 0 => run.end().checked_add(1),
            _ => Some(0),
        }
    }

    /// The numbers of `source` that are done, as ascending runs with gaps between them.
    pub fn runs(&self, source: u64) -> impl Iterator<Item = RangeInclusive<u64>> {
        self.runs[span(&self.runs, source)].iter().map(|run| run.first..=run.last)
    }

    /// The sources that have done anything, ascending.
    pub fn sources(&self) -> impl Iterator<Item = u64> {
        self.runs.chunk_by(|a, b| a.source == b.source).map(|runs| runs[0].source)
    }

    /// Records a set of keys, all or none. Gives `false` for a duplicate: a set that is not empty
    /// and is all done already. A set that is partly done is an [`Error::KeyConflict`].
    pub fn record(&mut self, keys: impl IntoIterator<Item = (u64, u64)>) -> Result<bool> {
        let mut keys: Vec<_> = keys.into_iter().collect();
        keys.sort_unstable();
        keys.dedup();
        Ok(self.with(&keys)?.map(|next| *self = next).is_some())
    }

    /// Counts every number of `source` below `floor` as done. A floor never falls.
    pub fn raise_floor(&mut self, source: u64, floor: u64) {
        if let Some(last) = floor.checked_sub(1) {
            self.insert(source, 0..=last);
        }
    }

    /// Counts every number of `source` as done, for good, in a single run.
    pub fn retire(&mut self, source: u64) {
        self.insert(source, 0..=u64::MAX);
    }

    /// This ledger with `keys` (sorted, none twice), or `None` if they are a duplicate.
    #[inline(always)]
    pub(crate) fn with(&self, keys: &[(u64, u64)]) -> Result<Option<Self>> {
        if keys.is_empty() { Ok(Some(self.clone())) } else { self.with_some(keys) }
    }

    fn with_some(&self, keys: &[(u64, u64)]) -> Result<Option<Self>> {
        let done: Vec<_> = keys.iter().copied().filter(|&key| self.contains(key)).collect();
        if !done.is_empty() {
            return if done.len() == keys.len() {
                Ok(None)
            } else {
                Err(Error::KeyConflict { done })
            };
        }
        let mut runs = Vec::with_capacity(self.runs.len() + 1);
        runs.extend_from_slice(&self.runs);
        for keys in keys.chunk_by(|a, b| a.0 == b.0) {
            let (source, before) = (keys[0].0, runs.len());
            for &(_, number) in keys {
                merge(&mut runs, Run { source, first: number, last: number });
            }
            if runs.len() > before && span(&runs, source).len() > self.max_runs {
                return Err(Error::LedgerFull { source, limit: self.max_runs });
            }
        }
        Ok(Some(Self { runs: Arc::new(runs), max_runs: self.max_runs }))
    }

    /// Counts `numbers`, which is not empty, as done, whatever the limit on runs.
    pub(crate) fn insert(&mut self, source: u64, numbers: RangeInclusive<u64>) {
        let (first, last) = numbers.into_inner();
        merge(Arc::make_mut(&mut self.runs), Run { source, first, last });
    }
}

/// Where the runs of `source` are.
fn span(runs: &[Run], source: u64) -> Range<usize> {
    runs.partition_point(|run| run.source < source)
        ..runs.partition_point(|run| run.source <= source)
}

/// Adds `new`, joining it with every run that it overlaps or touches.
fn merge(runs: &mut Vec<Run>, new: Run) {
    let Run { source, first, last } = new;
    let start =
        runs.partition_point(|run| (run.source, run.last.saturating_add(1)) < (source, first));
    let end =
        runs.partition_point(|run| (run.source, run.first) <= (source, last.saturating_add(1)));
    if start == end {
        return runs.insert(start, new);
    }
    runs[start] =
        Run { source, first: first.min(runs[start].first), last: last.max(runs[end - 1].last) };
    runs.drain(start + 1..end);
}
