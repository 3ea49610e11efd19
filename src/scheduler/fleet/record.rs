//! What has happened on a device. Every access is relaxed: statistics publish nothing.

use std::time::Duration;

use crate::scheduler::Timing;
use crate::scheduler::timing::Total;
use crate::sync::{AtomicU64, Average, CachePadded, LOOM, Ordering::Relaxed, Statistic, home};
use crate::table::Cell;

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
pub(in crate::scheduler) enum Count {
    Placed,
    Finished,
    Failed,
    TimedOut,
}

#[derive(Default)]
pub(super) struct Counters([AtomicU64; 4]);

impl Counters {
    #[inline]
    pub(super) fn add(&self, count: Count) {
        self.0[count as usize].fetch_add(1, Relaxed);
    }

    #[inline]
    fn get(&self, count: Count) -> u64 {
        self.0[count as usize].load(Relaxed)
    }

    pub(super) fn read(&self) -> JobCounts {
        JobCounts::of(|count| self.get(count))
    }
}

/// A fleet's counters, in stripes, so that threads do not pass one cache line back and forth.
#[derive(Default)]
pub(super) struct Striped {
    stripes: [CachePadded<Stripe>; if LOOM { 1 } else { 16 }],
    /// The stripes that have taken a turn.
    used: Statistic,
}

#[derive(Default)]
struct Stripe {
    counters: Counters,
    /// One more than the stripes that took a turn before this one did, or zero.
    rank: Statistic,
}

impl Striped {
    /// Between the turns of one stripe and the next. As a Fibonacci number plus one, it moves the
    /// winner of ties as far as one turn does, and gives other samples.
    const STRIDE: u64 = 832_041;

    /// The calling thread's stripe.
    #[inline]
    fn own(&self) -> &Stripe {
        &self.stripes[home() % self.stripes.len()]
    }

    #[inline]
    pub(super) fn add(&self, count: Count) {
        self.own().counters.add(count);
    }

    /// A number that moves with each placement, and differs between threads. Stripes are ranked by
    /// first use, so a lone thread always gets the same turns.
    #[inline]
    pub(super) fn turn(&self) -> u64 {
        let Stripe { counters, rank } = self.own();
        if rank.load(Relaxed) == 0 {
            rank.store(self.used.fetch_add(1, Relaxed) + 1, Relaxed);
        }
        counters.get(Count::Placed) + (rank.load(Relaxed) - 1) * Self::STRIDE
    }

    pub(super) fn read(&self) -> JobCounts {
        JobCounts::of(|count| self.stripes.iter().map(|it| it.counters.get(count)).sum())
    }
}

impl JobCounts {
    fn of(get: impl Fn(Count) -> u64) -> Self {
        use Count::*;
        let [placed, finished, failed, timed_out] = [Placed, Finished, Failed, TimedOut].map(get);
        Self { placed, finished, failed, timed_out }
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct Record {
    /// All but the placements, which `Load` counts.
    pub(super) counters: Counters,
    /// The jobs that have been started and not released.
    pub(super) active: AtomicU64,
    /// From placement to finish, of the jobs that count as finished.
    pub(super) response: Total,
    pub(super) failures_in_a_row: AtomicU64,
    /// Just after its last rest began, or zero.
    pub(super) rested_at: AtomicU64,
    /// The predicted nanoseconds of its jobs, before the device's drift.
    pub(super) backlog: AtomicU64,
    /// Its jobs that had no prediction.
    pub(super) unpredicted: AtomicU64,
    /// The moving average of its jobs' seconds.
    pub(super) usual: Average,
    /// The same, but it rises to a longer time at once.
    pub(super) peak: Average,
}

impl Record {
    pub(super) fn add_time(&self, time: Duration) {
        let seconds = time.as_secs_f64();
        let rises = self.peak.get().is_some_and(|peak| seconds > peak);
        self.peak.add(seconds, if rises { 1.0 } else { SMOOTHING });
        self.usual.add(seconds, SMOOTHING);
    }
}

impl Cell for Record {
    fn reset(&self) {
        let Self { counters, active, failures_in_a_row, rested_at, backlog, unpredicted, .. } =
            self;
        let words = [active, failures_in_a_row, rested_at, backlog, unpredicted];
        counters.0.iter().chain(words).for_each(Cell::reset);
        self.response.clear();
        self.usual.reset();
        self.peak.reset();
    }
}
