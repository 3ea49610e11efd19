//! Which of the devices that have room should get a job.

use std::fmt;
use std::sync::Arc;

use super::data::{Candidate, Policy, PolicyKind};
use crate::error::{Result, require};

impl Policy {
    /// Each device in turn.
    pub fn round_robin() -> Self {
        Self(PolicyKind::RoundRobin)
    }

    /// Each device in turn, as often as its [weight](super::Device::set_weight) says.
    pub fn weighted_round_robin() -> Self {
        Self(PolicyKind::WeightedRoundRobin)
    }

    /// The device with the fewest jobs for its weight.
    pub fn least_loaded() -> Self {
        Self(PolicyKind::LeastLoaded)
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
        Self(PolicyKind::Score([load, performance, availability]))
    }

    /// The lowest product of a device's jobs, this one included, and its recent time for a job:
    /// a moving average that rises to a peak at once and falls slowly.
    pub fn fastest_lately() -> Self {
        Self(PolicyKind::FastestLately)
    }

    /// The device where the job would [finish first](Candidate::predicted_finish), by the times
    /// learned for each kind and size. An idle device not yet timed on both is tried first.
    pub fn predictive() -> Self {
        Self(PolicyKind::Predictive)
    }

    /// [`adaptive_from`](Self::adaptive_from) a confidence of 0.8.
    pub fn adaptive() -> Self {
        Self::adaptive_from(0.8)
    }

    /// Predictive while the fleet's [confidence](super::FleetStats::confidence) is at least
    /// `threshold`, and least loaded otherwise.
    pub fn adaptive_from(threshold: f64) -> Self {
        Self(PolicyKind::Adaptive(threshold))
    }

    /// Each device in turn, in proportion to its `share`. A device whose share is not a positive,
    /// finite number does not get the job.
    pub fn rotation(share: impl Fn(&Candidate<'_>) -> f64 + Send + Sync + 'static) -> Self {
        Self(PolicyKind::Rotation(Arc::new(share)))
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
        Self(PolicyKind::Cost(Arc::new(cost)))
    }

    /// Whether it may look at the predicted work of devices, which must then be kept.
    #[inline]
    pub(super) fn predicts(&self) -> bool {
        matches!(self.0, PolicyKind::Predictive | PolicyKind::Adaptive(_)) || self.is_custom()
    }

    /// Whether it may look at the recent times of devices, which must then be kept.
    #[inline]
    pub(super) fn reads_times(&self) -> bool {
        self.predicts() || matches!(self.0, PolicyKind::FastestLately)
    }

    #[inline]
    pub(super) fn is_custom(&self) -> bool {
        matches!(self.0, PolicyKind::Rotation(_) | PolicyKind::Cost(_))
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.0 {
            PolicyKind::Score(weights) => {
                let valid =
                    weights.iter().all(|it| (0.0..=1e12).contains(it)) && weights != [0.0; 3];
                require(valid, "weighted_score_of", weights, "from 0 to 1e12, and not all zero")
            }
            PolicyKind::Adaptive(it) => {
                require((0.0..=1.0).contains(&it), "adaptive_from", it, "0 to 1")
            }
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
            PolicyKind::RoundRobin => "round robin",
            PolicyKind::WeightedRoundRobin => "weighted round robin",
            PolicyKind::LeastLoaded => "least loaded",
            PolicyKind::Score(_) => "weighted score",
            PolicyKind::FastestLately => "fastest lately",
            PolicyKind::Predictive => "predictive",
            PolicyKind::Adaptive(_) => "adaptive",
            PolicyKind::Rotation(_) => "own rotation",
            PolicyKind::Cost(_) => "own cost",
        })
    }
}
