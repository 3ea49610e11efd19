//! Phi accrual: how long a silence a node's own rhythm allows.
//!
//! Phi is `-log10` of the chance that a normally distributed interval is longer than the silence.
//! It only grows with the silence, so a threshold is turned once into a number of deviations.

use std::f64::consts::SQRT_2;
use std::time::Duration;

/// Intervals that a node must have shown before they are trusted.
const MIN_INTERVALS: u64 = 4;
/// Roughly the intervals remembered.
const WINDOW: u64 = 100;
/// Floors for the deviation, so that a very regular node survives a lost heartbeat or a hiccup.
const MIN_DEVIATION_SECS: f64 = 0.1;
const MIN_DEVIATION_OF_MEAN: f64 = 0.25;

/// The mean (high half) and variance (next 24 bits) of a node's intervals, as `f32` in seconds,
/// and their number up to `WINDOW` (low byte).
#[derive(Clone, Copy, Default)]
pub(super) struct Intervals(pub(super) u64);

impl Intervals {
    pub(super) fn with(self, interval: Duration) -> Self {
        let count = (self.count() + 1).min(WINDOW);
        let (weight, error) = (1.0 / count as f64, interval.as_secs_f64() - self.mean());
        let mean = (self.mean() + weight * error) as f32;
        let variance = ((1.0 - weight) * (self.variance() + weight * error * error)) as f32;
        Self(u64::from(mean.to_bits()) << 32 | u64::from(variance.to_bits() & !0xff) | count)
    }

    fn count(self) -> u64 {
        self.0 & 0xff
    }

    fn mean(self) -> f64 {
        f32::from_bits((self.0 >> 32) as u32).into()
    }

    fn variance(self) -> f64 {
        f32::from_bits(self.0 as u32 & !0xff).into()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Phi {
    deviations: f64,
}

impl Phi {
    pub(super) fn new(threshold: f64) -> Self {
        let phi = |deviations: f64| -libm::log10(0.5 * libm::erfc(deviations / SQRT_2));
        let (mut low, mut high) = (0.0, 32.0);
        for _ in 0..50 {
            let middle = (low + high) / 2.0;
            *(if phi(middle) < threshold { &mut low } else { &mut high }) = middle;
        }
        Self { deviations: high }
    }

    /// The silence at which phi reaches the threshold, once there are enough intervals to say.
    pub(super) fn allowed_silence(self, intervals: Intervals) -> Option<Duration> {
        let mean = intervals.mean();
        let floor = MIN_DEVIATION_SECS.max(mean * MIN_DEVIATION_OF_MEAN);
        let seconds = mean + self.deviations * intervals.variance().sqrt().max(floor);
        (intervals.count() >= MIN_INTERVALS).then(|| Duration::from_nanos((seconds * 1e9) as u64))
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn thresholds_match_the_normal_distribution() {
        for (threshold, deviations) in [(1.0, 1.28155), (3.0, 3.09023), (8.0, 5.61200)] {
            assert!((Phi::new(threshold).deviations - deviations).abs() < 1e-4);
        }
    }

    #[test]
    fn intervals_give_their_mean_and_variance() {
        let seconds = [2, 4, 4, 4, 5, 5, 7, 9].map(Duration::from_secs);
        let intervals = seconds.into_iter().fold(Intervals::default(), Intervals::with);
        assert!((intervals.mean() - 5.0).abs() < 1e-5);
        assert!((intervals.variance() - 4.0).abs() < 1e-3);
    }
}
