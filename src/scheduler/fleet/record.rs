//! What has happened on a device. Every access is relaxed: statistics publish nothing.

use crate::scheduler::Timing;
use crate::sync::{AtomicU64, Average, StripedCounters};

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

/// What a device or a fleet counts. The first four are the [`JobCounts`].
#[derive(Clone, Copy)]
pub(in crate::scheduler) enum Counter {
    Placed,
    Finished,
    Failed,
    TimedOut,
    /// Of a fleet: what a stripe adds to its count of placements to get a turn.
    FirstTurn,
    /// Of a device: the nanoseconds of the busy stretches that have ended.
    Busy,
    /// Of a device, and wide: the nanoseconds from placement to finish, of the finished jobs.
    Response,
}

impl JobCounts {
    pub(super) fn of<const N: usize>(counters: &StripedCounters<N>) -> Self {
        let [placed, finished, failed, timed_out] = std::array::from_fn(|at| counters.sum(at));
        Self { placed, finished, failed, timed_out }
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct DeviceRecord {
    /// The jobs that have been started and not released.
    pub(super) active: AtomicU64,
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
