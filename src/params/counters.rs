//! What a store counts outside its root: pushes that changed nothing, and the activity of its
//! workers. Every access is relaxed, since these are statistics.

use std::sync::Arc;

use super::outcome::Outcome;
use crate::error::{Error, Result};
use crate::sync::Ordering::Relaxed;
use crate::sync::{CachePadded, Statistic};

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

/// Counts the pushes that leave no trace in the root. Relaxed throughout: these are statistics.
#[derive(Debug, Default)]
pub(super) struct PushCounters {
    pub(super) duplicates: Statistic,
    non_finite: Statistic,
    overflow: Statistic,
    stale: Statistic,
    incarnation: Statistic,
    keys: Statistic,
    out_of_memory: Statistic,
    invalid: Statistic,
}

impl PushCounters {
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

    pub(super) fn refusals(&self) -> Refusals {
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

/// A worker's counters. Relaxed throughout: they are statistics.
#[derive(Debug)]
pub(super) struct WorkerCounters {
    pub(super) name: Arc<str>,
    pub(super) pulls: Statistic,
    pub(super) pushes: Statistic,
    pub(super) version: Statistic,
}

impl WorkerCounters {
    pub(super) fn count_push(&self) {
        self.pushes.fetch_add(1, Relaxed);
    }
}

/// The workers of a store.
#[derive(Clone, Debug, Default)]
pub(super) struct WorkerRoster {
    pub(super) present: Vec<Arc<CachePadded<WorkerCounters>>>,
    pub(super) past_pulls: u64,
}

impl WorkerRoster {
    /// All pulls ever, and the workers present.
    pub(super) fn stats(&self) -> (u64, Vec<WorkerStats>) {
        let workers = self.present.iter().map(|record| WorkerStats {
            name: record.name.to_string(),
            pulls: record.pulls.load(Relaxed),
            pushes: record.pushes.load(Relaxed),
            version: record.version.load(Relaxed),
        });
        let workers: Vec<_> = workers.collect();
        (self.past_pulls + workers.iter().map(|worker| worker.pulls).sum::<u64>(), workers)
    }
}
