//! Summaries of measured durations.

use std::time::Duration;

use crate::clock::Time;
use crate::cluster::Histogram;
use crate::sync::StripedCounters;
use crate::table::Value;

/// A summary of measured durations, all zero if there are none. Quantiles are within 6.25%.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// The number of measurements.
    pub count: u64,
    /// Their mean.
    pub mean: Duration,
    /// Their median.
    pub p50: Duration,
    /// Their 99th percentile.
    pub p99: Duration,
}

/// The nanoseconds from `start` to `end`, or zero. A `Duration` would cost a division.
#[inline]
pub(super) fn nanos_between(start: Time, end: Time) -> u64 {
    end.pack().saturating_sub(start.pack())
}

/// Collects a [`Timing`].
#[derive(Default)]
pub(super) struct Timer {
    /// Wide, since the waits of a thousand jobs at a time would overflow one word within a year.
    total: StripedCounters,
    histogram: Histogram,
}

impl Timer {
    #[inline]
    pub(super) fn add(&self, nanos: u64) {
        self.total.add_wide(0, nanos);
        self.histogram.add(nanos);
    }

    pub(super) fn read(&self) -> Timing {
        let count = self.histogram.count();
        let [p50, p99] = [0.5, 0.99].map(|q| self.histogram.quantile(q).unwrap_or_default());
        Timing { count, mean: mean(self.total.sum_wide(0), count).unwrap_or_default(), p50, p99 }
    }
}

/// The mean of `count` durations that add up to `nanos`.
pub(super) fn mean(nanos: u128, count: u64) -> Option<Duration> {
    Some(Duration::from_nanos(nanos.checked_div(count.into())?.try_into().unwrap_or(u64::MAX)))
}
