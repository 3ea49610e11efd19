//! What has happened on a device. Every access is relaxed: statistics publish nothing.

use crate::scheduler::Timing;
use crate::scheduler::timing::Total;
use crate::sync::{AtomicU64, Average, CachePadded, LOOM, Ordering::Relaxed, Statistic, home};

/// The weight of a new time in a device's moving averages.
const SMOOTHING: f64 = 0.1;

/// Placements and how they ended. The rest are still there, or were released with no verdict.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct JobCounts {
    /// Jobs placed. One that is handed out again counts again.
    pub placed: u64,
    /// Those that finished.
    pub finished: u64,
    /// Those that failed, or were lost with their device.
    pub failed: u64,
    /// Those that timed out after they were placed.
    pub timed_out: u64,
}

/// What a fleet has measured since it was built.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FleetStats {
    /// The counts of all devices, removed ones too.
    pub counts: JobCounts,
    /// The real time taken to choose and reserve a device, measured on one placement in 64.
    pub decision_time: Timing,
    /// The mean [utilisation](super::Device::utilization) of the present devices.
    pub utilization: f64,
    /// The recent mean error of predictions, as a fraction of the true time.
    pub prediction_error: Option<f64>,
    /// One less that error, from 0 to 1, where a timing that had no prediction counts as all error.
    pub confidence: f64,
}

/// One of the [`JobCounts`].
#[derive(Clone, Copy)]
pub(in crate::scheduler) enum JobCounter {
    Placed,
    Finished,
    Failed,
    TimedOut,
}

/// A counter for each [`JobCounter`].
pub(super) type Counters = [AtomicU64; 4];

impl JobCounts {
    /// The sums of `all`.
    pub(super) fn of<'a>(all: impl Iterator<Item = &'a Counters> + Clone) -> Self {
        let sum = |count: usize| all.clone().map(|counters| counters[count].load(Relaxed)).sum();
        let [placed, finished, failed, timed_out] = std::array::from_fn(sum);
        Self { placed, finished, failed, timed_out }
    }
}

/// A fleet's counters, in stripes, so that threads do not pass one cache line back and forth.
#[derive(Default)]
pub(super) struct Striped {
    /// With each, its rank: one more than the stripes that took a turn before it did, or zero.
    stripes: [CachePadded<(Counters, Statistic)>; if LOOM { 1 } else { 16 }],
    /// The stripes that have taken a turn.
    used: Statistic,
}

impl Striped {
    /// Between the turns of one stripe and the next. As a Fibonacci number plus one, it moves the
    /// winner of ties as far as one turn does, and gives other samples.
    const STRIDE: u64 = 832_041;

    #[inline]
    pub(super) fn add(&self, count: JobCounter) {
        self.stripes[home() % self.stripes.len()].0[count as usize].fetch_add(1, Relaxed);
    }

    /// A number that moves with each placement, and differs between threads. Stripes are ranked by
    /// first use, so a lone thread always gets the same turns.
    #[inline]
    pub(super) fn turn(&self) -> u64 {
        let (counters, rank) = &*self.stripes[home() % self.stripes.len()];
        if rank.load(Relaxed) == 0 {
            rank.store(self.used.fetch_add(1, Relaxed) + 1, Relaxed);
        }
        counters[JobCounter::Placed as usize].load(Relaxed)
            + (rank.load(Relaxed) - 1) * Self::STRIDE
    }

    pub(super) fn read(&self) -> JobCounts {
        JobCounts::of(self.stripes.iter().map(|stripe| &stripe.0))
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct DeviceRecord {
    /// The jobs that have been started and not released.
    pub(super) active: AtomicU64,
    /// From placement to finish, of the jobs that count as finished.
    pub(super) response: Total,
    /// The predicted nanoseconds of its jobs, before the device's drift.
    pub(super) backlog: AtomicU64,
    /// Its jobs that had no prediction.
    pub(super) unpredicted: AtomicU64,
    /// The moving average of its jobs' seconds.
    pub(super) usual: Average,
    /// The same, but it rises to a longer time at once.
    pub(super) peak: Average,
}

/// The predicted nanoseconds of a job, if there are any.
pub(super) type Pledge = Option<u64>;

impl DeviceRecord {
    /// The sum that `pledge` is part of.
    #[inline]
    pub(super) fn share(&self, pledge: Pledge) -> &AtomicU64 {
        if pledge.is_some() { &self.backlog } else { &self.unpredicted }
    }

    #[inline]
    pub(super) fn add_time(&self, seconds: f64) {
        let rises = self.peak.get().is_some_and(|peak| seconds > peak);
        self.peak.add_lossy(seconds, if rises { 1.0 } else { SMOOTHING });
        self.usual.add_lossy(seconds, SMOOTHING);
    }
}
