//! Quantiles of durations, from counters that any thread can raise.
//!
//! Each power of two is cut into eight buckets, so a bucket's middle is within 1/16 of all its
//! values. Every access is relaxed: the counts publish nothing.

use std::time::Duration;

use crate::sync::{AtomicU64, LOOM, Ordering::Relaxed};
use crate::table::Cell;

const STEP_BITS: u32 = 3;
const STEPS: usize = 1 << STEP_BITS;
/// Reaches 2^42 ns, some 73 minutes. The last bucket also takes all that is longer.
const BUCKETS: usize = if LOOM { 2 } else { 40 * STEPS };

pub(crate) struct Histogram([AtomicU64; BUCKETS]);

impl Histogram {
    #[inline]
    pub(crate) fn add(&self, nanos: u64) {
        let shift = (nanos | STEPS as u64).ilog2() - STEP_BITS;
        let bucket = shift as usize * STEPS + (nanos >> shift) as usize;
        self.0[bucket.min(BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.iter().map(|count| count.load(Relaxed)).sum()
    }

    /// The `q` quantile by nearest rank, if there is a sample and `q` is from 0 to 1.
    pub(crate) fn quantile(&self, q: f64) -> Option<Duration> {
        let mut total = 0;
        let ranks = self.0.each_ref().map(|count| {
            total += count.load(Relaxed);
            total
        });
        if total == 0 || !(0.0..=1.0).contains(&q) {
            return None;
        }
        let rank = ((total as f64 * q).ceil() as u64).clamp(1, total);
        let bucket = ranks.partition_point(|&reached| reached < rank);
        let shift = (bucket / STEPS).saturating_sub(1);
        let start = ((bucket - shift * STEPS) as u64) << shift;
        Some(Duration::from_nanos(start + (1 << shift) / 2))
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::new(0)))
    }
}

impl Cell for Histogram {
    fn reset(&self) {
        self.0.iter().for_each(Cell::reset);
    }
}
