//! Which of the devices that have room should get a job.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Device;
use super::device::duration;
use super::load::Word;
use super::predictor::Shape;
use crate::clock::Time;
use crate::error::{Result, require};
use crate::scheduler::JobKind;
use crate::scheduler::job::Work;
use crate::sync::Ordering::Relaxed;

/// The jobs at which the weighted score calls a device fully loaded, unless its limit is lower.
const FULL_LOAD: u32 = 8;
/// An idle device's times count half after this long, a third after twice this, and so on. So
/// one that was slow once is tried again.
const FORGIVENESS: Duration = Duration::from_secs(10);
/// Makes an idle device that has not been timed on a kind and size cheaper than any that has.
const CURIOSITY: f64 = 1e-9;

type Rate = Arc<dyn Fn(&Candidate<'_>) -> f64 + Send + Sync>;

#[derive(Clone)]
pub(super) enum Rule {
    RoundRobin,
    WeightedRoundRobin,
    LeastLoaded,
    Score([f64; 3]),
    FastestLately,
    Predictive,
    Adaptive(f64),
    Rotation(Rate),
    Cost(Rate),
}

/// How a [`Fleet`](super::Fleet) chooses among the devices that have room for a job: a rotation,
/// or a cost function. The default is least loaded.
#[derive(Clone)]
pub struct Policy(pub(super) Rule);

impl Policy {
    /// Each device in turn.
    pub fn round_robin() -> Self {
        Self(Rule::RoundRobin)
    }

    /// Each device in turn, as often as its [weight](Device::set_weight) says.
    pub fn weighted_round_robin() -> Self {
        Self(Rule::WeightedRoundRobin)
    }

    /// The device with the fewest jobs for its weight.
    pub fn least_loaded() -> Self {
        Self(Rule::LeastLoaded)
    }

    /// [`weighted_score_of`](Self::weighted_score_of) load 0.3, performance 0.4 and
    /// availability 0.3.
    pub fn weighted_score() -> Self {
        Self::weighted_score_of(0.3, 0.4, 0.3)
    }

    /// The best weighted sum of three things:
    ///
    /// - low load: jobs for the device's weight, where 8 jobs, or its limit if lower, count as 1;
    /// - performance: its peak operations against the fleet's best;
    /// - availability: its share of free memory, times the share that it reports not utilised.
    pub fn weighted_score_of(load: f64, performance: f64, availability: f64) -> Self {
        Self(Rule::Score([load, performance, availability]))
    }

    /// The lowest product of a device's jobs, this one included, and its recent time for a job:
    /// a moving average that rises to a peak at once and falls slowly.
    pub fn fastest_lately() -> Self {
        Self(Rule::FastestLately)
    }

    /// The device where the job would [finish first](Candidate::predicted_finish), by the times
    /// learned for each kind and size. An idle device not yet timed on both is tried first.
    pub fn predictive() -> Self {
        Self(Rule::Predictive)
    }

    /// [`adaptive_from`](Self::adaptive_from) a confidence of 0.8.
    pub fn adaptive() -> Self {
        Self::adaptive_from(0.8)
    }

    /// Predictive while the fleet's [confidence](super::FleetStats::confidence) is at least
    /// `threshold`, and least loaded otherwise.
    pub fn adaptive_from(threshold: f64) -> Self {
        Self(Rule::Adaptive(threshold))
    }

    /// Each device in turn, in proportion to its `share`. A device whose share is not a positive,
    /// finite number does not get the job.
    pub fn rotation(share: impl Fn(&Candidate<'_>) -> f64 + Send + Sync + 'static) -> Self {
        Self(Rule::Rotation(Arc::new(share)))
    }

    /// The device with the lowest `cost`. One whose cost is NaN or positive infinity does not get
    /// the job.
    ///
    /// ```
    /// use paceline::scheduler::Policy;
    ///
    /// let coolest = Policy::cost(|it| it.device().telemetry().temperature_celsius.unwrap_or(0.0));
    /// ```
    pub fn cost(cost: impl Fn(&Candidate<'_>) -> f64 + Send + Sync + 'static) -> Self {
        Self(Rule::Cost(Arc::new(cost)))
    }

    /// Whether it may look at the predicted work of devices, which must then be kept.
    #[inline]
    pub(super) fn predicts(&self) -> bool {
        matches!(self.0, Rule::Predictive | Rule::Adaptive(_)) || self.is_custom()
    }

    /// Whether it may look at the recent times of devices, which must then be kept.
    #[inline]
    pub(super) fn reads_times(&self) -> bool {
        self.predicts() || matches!(self.0, Rule::FastestLately)
    }

    #[inline]
    pub(super) fn is_custom(&self) -> bool {
        matches!(self.0, Rule::Rotation(_) | Rule::Cost(_))
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            Rule::Score(weights) => {
                let valid =
                    weights.iter().all(|it| (0.0..=1e12).contains(it)) && weights != [0.0; 3];
                require(valid, "weighted_score_of", weights, "from 0 to 1e12, and not all zero")
            }
            Rule::Adaptive(it) => require((0.0..=1.0).contains(&it), "adaptive_from", it, "0 to 1"),
            _ => Ok(()),
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::least_loaded()
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Rule::RoundRobin => "round robin",
            Rule::WeightedRoundRobin => "weighted round robin",
            Rule::LeastLoaded => "least loaded",
            Rule::Score(_) => "weighted score",
            Rule::FastestLately => "fastest lately",
            Rule::Predictive => "predictive",
            Rule::Adaptive(_) => "adaptive",
            Rule::Rotation(_) => "own rotation",
            Rule::Cost(_) => "own cost",
        })
    }
}

/// A job, and a device that has room for it.
pub struct Candidate<'a> {
    pub(super) device: &'a Device,
    pub(super) word: Word,
    pub(super) work: &'a Work,
    pub(super) now: Time,
}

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
            // Tried while idle; beyond that, expected to be like the others.
            None => jobs * self.device.core().rates.seconds(Shape::of(self.work)).unwrap_or(1.0),
        }
    }

    #[inline]
    pub(super) fn predicted_cost(&self) -> f64 {
        match self.device.model().timed(Shape::of(self.work)) {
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
        device.seconds(Shape::of(self.work)).unwrap_or_else(guess)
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
