//! Summaries of measured durations.

use std::time::Duration;

use crate::clock::Time;
use crate::cluster::Histogram;
use crate::sync::{AtomicU64, Ordering::Relaxed};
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

/// Collects a [`Timing`]. Relaxed throughout: statistics publish nothing.
#[derive(Default)]
pub(super) struct Timer {
    total: Total,
    histogram: Histogram,
}

impl Timer {
    #[inline]
    pub(super) fn add(&self, nanos: u64) {
        self.total.add(nanos);
        self.histogram.add(nanos);
    }

    pub(super) fn read(&self) -> Timing {
        let count = self.histogram.count();
        let [p50, p99] = [0.5, 0.99].map(|q| self.histogram.quantile(q).unwrap_or_default());
        Timing { count, mean: self.total.mean(count).unwrap_or_default(), p50, p99 }
    }
}

/// A sum of nanoseconds in two words, since the waits of a thousand jobs at a time would overflow
/// one within a year. A reading in the instant of a carry misses it.
#[derive(Default)]
pub(super) struct Total {
    low: AtomicU64,
    high: AtomicU64,
}

impl Total {
    #[inline]
    pub(super) fn add(&self, nanos: u64) {
        if self.low.fetch_add(nanos, Relaxed).checked_add(nanos).is_none() {
            self.high.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn mean(&self, count: u64) -> Option<Duration> {
        let [high, low] = [&self.high, &self.low].map(|it| u128::from(it.load(Relaxed)));
        let mean = (high << 64 | low).checked_div(count.into())?;
        Some(Duration::from_nanos(mean.try_into().unwrap_or(u64::MAX)))
    }
}
