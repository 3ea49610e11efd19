//! What it would cost to put a job on a device, by each of the built-in policies.

use std::fmt;
use std::time::Duration;

use super::data::{Candidate, Device};
use super::device::duration;
use super::predictor::JobShape;
use crate::scheduler::JobKind;
use crate::sync::Ordering::Relaxed;

/// The jobs at which the weighted score calls a device fully loaded, unless its limit is lower.
const FULL_LOAD: u32 = 8;

/// An idle device's times count half after this long, a third after twice this, and so on. So
/// one that was slow once is tried again.
const FORGIVENESS: Duration = Duration::from_secs(10);

/// Makes an idle device that has not been timed on a kind and size cheaper than any that has.
const CURIOSITY: f64 = 1e-9;

impl Candidate<'_> {
    /// The device.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The job's kind.
    pub fn kind(&self) -> JobKind {
        self.work.kind
    }

    /// The job's size.
    pub fn size(&self) -> u64 {
        self.work.size
    }

    /// The memory that the job needs.
    pub fn memory_bytes(&self) -> u64 {
        self.work.needs.memory_bytes
    }

    /// How long until the job would be done here, after the device's other jobs. For a kind that
    /// the device has not been timed on it is a guess: from other devices, else from the job's
    /// estimate, else from the device's peak operations and bandwidth.
    pub fn predicted_finish(&self) -> Duration {
        duration(self.finish_after(self.expected()))
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.device.has_room(self.word, &self.work.needs, self.now)
    }

    #[inline]
    pub(super) fn score_cost(&self, weights: &[f64; 3], best_ops: f64) -> f64 {
        let (spec, reported) = (self.device.spec(), self.device.telemetry());
        let load =
            f64::from(self.device.load().weighted_jobs()) / f64::from(spec.max_jobs.min(FULL_LOAD));
        let used = self.device.reserved_bytes().max(reported.memory_used_bytes.unwrap_or(0));
        let free = 1.0 - used.min(spec.memory_bytes) as f64 / spec.memory_bytes.max(1) as f64;
        let availability = free * (1.0 - reported.utilization.unwrap_or(0.0));
        weights[0] * load - weights[1] * spec.ops_per_second / best_ops - weights[2] * availability
    }

    #[inline]
    pub(super) fn recent_cost(&self) -> f64 {
        let jobs = f64::from(self.word.jobs());
        match self.device.history().peak.get() {
            Some(peak) => peak * (jobs + 1.0) * self.staleness(),
            // An untimed device costs nothing while idle, and otherwise what the others take.
            None => jobs * self.device.core().rates.seconds(JobShape::of(self.work)).unwrap_or(1.0),
        }
    }

    #[inline]
    pub(super) fn predicted_cost(&self) -> f64 {
        match self.device.model().timed(JobShape::of(self.work)) {
            Some(seconds) => self.finish_after(seconds) * self.staleness(),
            None if self.word.jobs() == 0 => self.expected() * CURIOSITY,
            None => self.finish_after(self.expected()),
        }
    }

    /// The seconds until a job that takes `seconds` would be done.
    #[inline]
    fn finish_after(&self, seconds: f64) -> f64 {
        if self.word.jobs() == 0 {
            return seconds;
        }
        // Relaxed: advice.
        let record = self.device.history();
        let (nanos, unpredicted) = (record.backlog.load(Relaxed), record.unpredicted.load(Relaxed));
        let mut backlog = nanos as f64 * 1e-9 * self.device.model().drift();
        if unpredicted > 0 {
            backlog += unpredicted as f64 * record.usual.get().unwrap_or(seconds);
        }
        // Part of the backlog is done. But a device that is overdue is not about to be free: the
        // floor grows with its lateness, and with every job that is added.
        let spent = self.device.load().unchanged_for(self.now).as_secs_f64();
        (backlog - spent).max((backlog + spent) / 8.0) + seconds
    }

    /// The seconds that the job takes here: predicted, or else guessed.
    fn expected(&self) -> f64 {
        let (device, spec) = (self.device, self.device.spec());
        let guess =
            || device.core().guess(self.work, spec.ops_per_second, spec.memory_bytes_per_second);
        device.seconds(JobShape::of(self.work)).unwrap_or_else(guess)
    }

    #[inline]
    fn staleness(&self) -> f64 {
        match self.word.jobs() {
            0 => {
                let age = self.now.since(self.device.0.data().registered);
                1.0 / (1.0
                    + self
                        .device
                        .load()
                        .unchanged_for(self.now)
                        .min(age)
                        .div_duration_f64(FORGIVENESS))
            }
            _ => 1.0,
        }
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Candidate").field("device", self.device).field("job", self.work).finish()
    }
}
