//! A node's latency: average, extremes and count, at one atomic step for most samples.
//!
//! The average is an `f64` of nanoseconds whose low `COUNT_BITS` bits are given up to the low bits
//! of the count. Every `STRIDE` samples are also added to a full-width floor. The count is the
//! first number from the floor on that ends in those low bits, which is exact unless 15 threads
//! are all stopped between the two steps.

use std::time::Duration;

use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, LOOM};
use crate::table::Cell;

const COUNT_BITS: u32 = 16;
const COUNT: u64 = (1 << COUNT_BITS) - 1;
const STRIDE: u64 = if LOOM { 2 } else { 1 << (COUNT_BITS - 4) };

/// A node's latency since it registered.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Latency {
    /// The moving average.
    pub average: Duration,
    /// The shortest sample.
    pub min: Duration,
    /// The longest sample.
    pub max: Duration,
    /// The number of samples.
    pub count: u64,
}

#[derive(Default)]
pub(super) struct LatencyCell {
    average: AtomicU64,
    floor: AtomicU64,
    /// Inverted, so that zero is the neutral value.
    least: AtomicU64,
    most: AtomicU64,
}

impl LatencyCell {
    #[inline]
    pub(super) fn add(&self, nanos: u64, alpha: f64) {
        // Relaxed: the update of the average publishes them.
        if self.least.load(Relaxed) < !nanos || self.most.load(Relaxed) < nanos {
            self.widen(nanos);
        }
        // An offset far below the rounding, so that a run of zeros never reaches slow subnormals,
        // and the word is zero only before the first sample.
        let sample = nanos as f64 + 1e-100;
        // Release: pairs with `read`, whose extremes so cover every sample that it counts.
        let (Ok(old) | Err(old)) = self.average.fetch_update(Release, Relaxed, |word| {
            let next = average(word).map_or(sample, |old| (1.0 - alpha) * old + alpha * sample);
            Some((next.to_bits() + COUNT / 2) & !COUNT | word.wrapping_add(1) & COUNT)
        });
        if old % STRIDE == STRIDE - 1 {
            // Release: pairs with `read`, which so never has a floor above its low bits' count.
            self.floor.fetch_add(STRIDE, Release);
        }
    }

    #[cold]
    fn widen(&self, nanos: u64) {
        self.least.fetch_max(!nanos, Relaxed);
        self.most.fetch_max(nanos, Relaxed);
    }

    #[inline]
    pub(super) fn average_nanos(&self) -> Option<f64> {
        // Relaxed: nothing else is read on the strength of the average.
        average(self.average.load(Relaxed))
    }

    pub(super) fn read(&self) -> Option<Latency> {
        // Acquire: both pair with `add`. The floor is read again in case it moved a long way.
        let (floor, word) = loop {
            let (floor, word) = (self.floor.load(Acquire), self.average.load(Acquire));
            if self.floor.load(Relaxed) == floor {
                break (floor, word);
            }
        };
        let (min, max) = (!self.least.load(Relaxed), self.most.load(Relaxed));
        Some(Latency {
            average: Duration::from_nanos((average(word)?.round() as u64).max(min).min(max)),
            min: Duration::from_nanos(min),
            max: Duration::from_nanos(max),
            count: floor + (word.wrapping_sub(floor) & COUNT),
        })
    }
}

#[inline]
fn average(word: u64) -> Option<f64> {
    (word != 0).then(|| f64::from_bits(word & !COUNT))
}

impl Cell for LatencyCell {
    fn reset(&self) {
        [&self.average, &self.floor, &self.least, &self.most].into_iter().for_each(Cell::reset);
    }
}
