//! Which samples are in which batch: a pure function of the settings and the batch's number.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::order::{Permutation, mix};
use super::{Progress, ShardsError};
use crate::error::{Error, Result, require};
use crate::ledger::Ledger;

/// The top bits of every ledger source that numbers batches. The rest is a hash of the plan, and
/// the lowest bit tells the record of skipped batches from that of done ones.
const TAG: u64 = 0x5348 << 48;
const HASH: u64 = (1 << 48) - 1;

#[derive(Clone)]
pub(super) enum Data {
    Count(usize),
    /// Shared, so that a clone of a builder copies no index.
    Lists(Arc<Vec<Vec<usize>>>),
    /// Lists that did not fit in memory, until `build` reports it.
    TooLarge {
        bytes: usize,
    },
}

impl Data {
    pub(super) fn lists(lists: impl IntoIterator<Item = impl IntoIterator<Item = usize>>) -> Self {
        let lists = collect(lists.into_iter().map(|list| collect(list.into_iter().map(Ok))));
        lists.map_or_else(|bytes| Self::TooLarge { bytes }, |lists| Self::Lists(Arc::new(lists)))
    }
}

/// Collects `items`, or gives the number of bytes that could not be allocated.
fn collect<T>(mut items: impl Iterator<Item = Result<T, usize>>) -> Result<Vec<T>, usize> {
    let mut all = Vec::new();
    while let Some(item) = items.next() {
        let more = items.size_hint().0.saturating_add(1);
        let bytes = all.len().saturating_add(more).saturating_mul(size_of::<T>());
        all.try_reserve(more).map_err(|_| bytes)?;
        all.push(item?);
    }
    Ok(all)
}

/// How far a run may go before its workers have to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    None,
    /// Only the batches below this number, at which an epoch ends.
    Below(u64),
    /// Any batches, until this many are done.
    Count(u64),
    /// No batch at all.
    Closed,
}

/// The numbered batches of a run. Numbers go on across epochs.
pub(crate) struct BatchPlan {
    /// Empty if the samples are a plain count.
    lists: Arc<Vec<Vec<usize>>>,
    /// That count.
    count: usize,
    /// Where in an epoch each list's batches start, and where the last one's end.
    pub(super) bounds: Vec<u64>,
    batch_size: usize,
    seed: u64,
    shuffle: bool,
    fingerprint: Option<u64>,
    pub(crate) per_epoch: u64,
    pub(crate) total: u64,
    /// Where a ledger records these batches.
    pub(crate) source: u64,
}

/// How the samples are to be cut into batches.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub(super) data: Data,
    pub(super) batch_size: usize,
    pub(super) seed: u64,
    pub(super) shuffle: bool,
    pub(super) epochs: u64,
    pub(super) fingerprint: Option<u64>,
}

impl BatchPlan {
    pub(super) fn new(cut: Cut) -> Result<Self> {
        let Cut { data, batch_size, seed, shuffle, epochs, fingerprint } = cut;
        require(batch_size > 0, "batch_size", batch_size, "at least 1")?;
        require(epochs > 0, "epochs", epochs, "at least 1")?;
        let mut hash = mix(mix(mix(0, batch_size as u64), seed), shuffle.into());
        hash = fingerprint.into_iter().fold(hash, mix);
        let (count, lists) = match data {
            Data::Count(count) => (Some(count), Arc::default()),
            Data::Lists(lists) => (None, lists),
            Data::TooLarge { bytes } => return Err(Error::OutOfMemory { bytes }),
        };
        let (mut bounds, bytes) = (vec![0], size_of::<u64>() * (lists.len() + 2));
        bounds.try_reserve(lists.len() + 1).map_err(|_| Error::OutOfMemory { bytes })?;
        let mut add = |len: usize, indices: &[usize]| {
            hash = indices.iter().fold(mix(hash, len as u64), |hash, &it| mix(hash, it as u64));
            bounds.push(bounds[bounds.len() - 1] + len.div_ceil(batch_size) as u64);
        };
        count.into_iter().for_each(|len| add(len, &[]));
        lists.iter().for_each(|list| add(list.len(), list));
        let per_epoch = bounds[bounds.len() - 1];
        require(per_epoch > 0, "the number of samples", 0, "at least 1")?;
        let total = per_epoch * epochs.min(u64::MAX / per_epoch);
        let source = TAG | hash & HASH & !1;
        let count = count.unwrap_or(0);
        Ok(Self {
            lists,
            count,
            bounds,
            batch_size,
            seed,
            shuffle,
            fingerprint,
            per_epoch,
            total,
            source,
        })
    }

    pub(crate) fn batch(&self, number: u64) -> Batch<'_> {
        Batch { plan: self, number }
    }

    pub(super) fn has_lists(&self) -> bool {
        !self.lists.is_empty()
    }

    /// The key that records batch `number` as done.
    #[inline]
    pub(crate) fn key(&self, number: u64) -> (u64, u64) {
        (self.source, number)
    }

    /// Where a ledger notes which of the done batches were skipped.
    pub(crate) fn skipped_source(&self) -> u64 {
        self.source | 1
    }

    /// Refuses a ledger that records the batches of another plan, which `saved` may describe.
    pub(crate) fn check(&self, ledger: &Ledger, saved: &Progress) -> Result<()> {
        let foreign = |source: u64| source & !HASH == TAG && source & !1 != self.source;
        if !ledger.sources().any(foreign) {
            return Ok(());
        }
        Err(ShardsError::OtherBatches { saved: saved.plan.clone(), given: self.describe() }.into())
    }

    pub(super) fn describe(&self) -> String {
        let Self { batch_size, seed, .. } = self;
        let order = if self.shuffle { "shuffled" } else { "in order" };
        let data = match self.lists.len() {
            0 => format!("{} samples", self.count),
            lists => format!("{lists} lists (hash {:x})", self.source & HASH),
        };
        let mark = self.fingerprint.map_or("".into(), |it| format!(", fingerprint {it:x}"));
        format!("{data} in batches of {batch_size}, {order}, seed {seed}{mark}")
    }

    /// The first batch that is not done, or `total`.
    #[inline]
    pub(crate) fn floor(&self, ledger: &Ledger) -> u64 {
        ledger.floor(self.source).map_or(self.total, |floor| floor.min(self.total))
    }

    /// How many batches are done.
    pub(crate) fn done(&self, ledger: &Ledger) -> u64 {
        self.total - self.gaps(ledger, 0..self.total).map(|gap| gap.end - gap.start).sum::<u64>()
    }

    /// The parts of `range` that are not done, ascending and none empty.
    pub(crate) fn gaps<'a>(
        &self,
        ledger: &'a Ledger,
        range: Range<u64>,
    ) -> impl Iterator<Item = Range<u64>> + use<'a> {
        let mut from = range.start;
        let gaps = ledger.runs(self.source).chain([u64::MAX..=u64::MAX]).map(move |run| {
            let gap = from..range.end.min(*run.start());
            from = from.max(run.end().saturating_add(1));
            gap
        });
        gaps.filter(|gap| !gap.is_empty())
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(len) => write!(f, "{len} samples"),
            Self::Lists(lists) => write!(f, "{} lists", lists.len()),
            Self::TooLarge { .. } => f.write_str("lists that are too large"),
        }
    }
}

/// One numbered batch. All that it tells depends only on its number, the samples, the batch size
/// and the seed.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    plan: &'a BatchPlan,
    number: u64,
}

impl<'a> Batch<'a> {
    /// Its place in the whole run, from 0.
    pub fn number(self) -> u64 {
        self.number
    }

    /// Its epoch, from 0.
    pub fn epoch(self) -> u64 {
        self.number / self.plan.per_epoch
    }

    /// Its key in a [`Ledger`].
    pub fn key(self) -> (u64, u64) {
        self.plan.key(self.number)
    }

    /// A seed of its own, for dropout and augmentation.
    pub fn seed(self) -> u64 {
        mix(mix(self.plan.seed, u64::MAX - 1), self.number)
    }

    /// How many samples it has: the batch size, or fewer at the end of the data or of a list.
    #[inline]
    pub fn size(self) -> usize {
        self.locate().2.len()
    }

    /// The indices of its samples.
    pub fn samples(self) -> impl ExactSizeIterator<Item = usize> + use<'a> {
        let (plan, (list, len, positions)) = (self.plan, self.locate());
        let key = mix(mix(mix(plan.seed, 0), self.epoch()), list as u64);
        let order = plan.shuffle.then(|| Permutation::new(len as u64, key));
        positions.map(move |position| {
            let at = order.map_or(position, |order| order.at(position as u64) as usize);
            plan.lists.get(list).map_or(at, |list| list[at])
        })
    }

    /// Its list, that list's length, and its positions in the list's order.
    #[inline]
    fn locate(self) -> (usize, usize, Range<usize>) {
        let BatchPlan { lists, count, bounds, batch_size, per_epoch, .. } = self.plan;
        let index = self.number % per_epoch;
        let list = bounds.partition_point(|&bound| bound <= index) - 1;
        let len = lists.get(list).map_or(*count, Vec::len);
        let start = (index - bounds[list]) as usize * batch_size;
        (list, len, start..start + (len - start).min(*batch_size))
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("number", &self.number).field("epoch", &self.epoch()).finish()
    }
}
