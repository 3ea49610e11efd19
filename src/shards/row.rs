//! What is known of each rank. It outlives the workers that have the rank.
//!
//! Every access is relaxed: these are statistics.

use std::sync::Arc;

use super::progress::RankEntry;
use crate::clock::Time;
use crate::error::{Result, require};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Average, Statistic, Swap};
use crate::table::Value;

/// The weight of the newest batch in a throughput.
const SMOOTHING: f64 = 0.2;
const MAX_STATE_BYTES: usize = 4096;

/// How a worker is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WorkerStatus {
    /// Taking batches.
    Active,
    /// Taking batches, at less than the [least rate](super::ShardsBuilder::slow_below).
    Slow,
    /// It panicked, or was silent past the lease timeout.
    Failed,
    /// It has left, or has not joined since the run was resumed.
    Absent,
}

/// One rank's figures.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WorkerStats {
    /// The rank.
    pub rank: usize,
    /// How its worker is doing.
    pub status: WorkerStatus,
    /// The samples of its that counted, also before a resume.
    pub samples: u64,
    /// The batches of its that counted, also before a resume.
    pub batches: u64,
    /// Samples a second of work, as a moving average, once it has timed a batch.
    pub throughput: Option<f64>,
    /// The batches that it owns and has not taken yet.
    pub owned: u64,
}

#[derive(Debug)]
#[repr(align(128))]
pub(crate) struct RankRow {
    samples: Statistic,
    batches: Statistic,
    /// Seconds a sample. Averaging rates instead would overrate a worker that stalls now and then.
    pace: Average,
    last_timed: Statistic,
    state: Swap<Arc<[u8]>>,
}

impl RankRow {
    pub(super) fn new() -> Self {
        let [samples, batches, last_timed] = [0, 0, 0].map(Statistic::new);
        Self { samples, batches, pace: Average::default(), last_timed, state: Swap::new([].into()) }
    }

    /// Credits a batch that counted.
    #[inline]
    pub(crate) fn count(&self, samples: usize) {
        self.samples.fetch_add(samples as u64, Relaxed);
        self.batches.fetch_add(1, Relaxed);
    }

    /// Times a batch. Of leases that overlap, each is charged only the time since the one before.
    #[inline]
    pub(crate) fn time(&self, samples: usize, taken: Time, now: Time) {
        let last = Time::unpack(self.last_timed.load(Relaxed));
        self.last_timed.store(now.pack(), Relaxed);
        let seconds = now.since(taken.max(last)).as_secs_f64();
        if seconds > 0.0 {
            self.pace.add(seconds / samples as f64, SMOOTHING);
        }
    }

    #[inline]
    pub(super) fn throughput(&self) -> Option<f64> {
        self.pace.get().map(f64::recip)
    }

    /// A new worker may run at another speed than the last one of its rank.
    pub(super) fn forget_pace(&self) {
        self.pace.clear();
    }

    pub(crate) fn state(&self) -> Vec<u8> {
        self.state.load().to_vec()
    }

    pub(crate) fn set_state(&self, state: &[u8]) -> Result<()> {
        let len = state.len();
        require(len <= MAX_STATE_BYTES, "the size of a worker's state", len, "at most 4096 bytes")?;
        self.state.update(|_| state.into());
        Ok(())
    }

    pub(super) fn save(&self) -> RankEntry {
        let (samples, batches) = (self.samples.load(Relaxed), self.batches.load(Relaxed));
        RankEntry { samples, batches, state: self.state() }
    }

    pub(super) fn restore(&self, entry: &RankEntry) {
        self.samples.store(entry.samples, Relaxed);
        self.batches.store(entry.batches, Relaxed);
        self.state.update(|_| entry.state[..].into());
    }

    /// Its figures, for a worker of `status`, which is not `Slow`.
    pub(super) fn stats(&self, rank: usize, status: WorkerStatus, slow_below: f64) -> WorkerStats {
        let throughput = self.throughput();
        let slow = status == WorkerStatus::Active && throughput.is_some_and(|it| it < slow_below);
        WorkerStats {
            rank,
            status: if slow { WorkerStatus::Slow } else { status },
            samples: self.samples.load(Relaxed),
            batches: self.batches.load(Relaxed),
            throughput,
            owned: 0,
        }
    }
}
