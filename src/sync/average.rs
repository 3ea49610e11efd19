//! A moving average in one word.

use super::{AtomicU64, Ordering::Relaxed};

/// Below this an average counts as zero, so that a run of zeros never reaches slow subnormals.
const NEGLIGIBLE: f64 = 1e-200;

/// An exponential moving average of finite samples that are not negative.
///
/// The word is the inverted bits of an `f64`, so that zero is a NaN and means "no sample yet".
/// Every access is relaxed: the value publishes nothing.
#[derive(Debug, Default)]
pub(crate) struct Average(AtomicU64);

impl Average {
    /// Moves the average towards `sample` by the fraction `alpha`. The first sample sets it, and
    /// none is lost.
    #[inline]
    pub(crate) fn add(&self, sample: f64, alpha: f64) {
        // The closure never declines.
        let _ = self.0.fetch_update(Relaxed, Relaxed, |word| Some(moved(word, sample, alpha)));
    }

    /// As `add`, but of two samples that come in the same instant one may be lost.
    #[inline]
    pub(crate) fn add_lossy(&self, sample: f64, alpha: f64) {
        self.0.store(moved(self.0.load(Relaxed), sample, alpha), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<f64> {
        unpack(self.0.load(Relaxed))
    }

    /// Forgets every sample.
    pub(crate) fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}

#[inline]
fn moved(word: u64, sample: f64, alpha: f64) -> u64 {
    let next = unpack(word).map_or(sample, |old| old + alpha * (sample - old));
    !if next < NEGLIGIBLE { 0 } else { next.to_bits() }
}

#[inline]
fn unpack(word: u64) -> Option<f64> {
    (word != 0).then(|| f64::from_bits(!word))
}
