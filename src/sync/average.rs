//! A moving average in one word.

use super::{AtomicU64, Ordering::Relaxed};

/// Below this an average counts as zero, so that a run of zeros never reaches slow subnormals.
const NEGLIGIBLE: f64 = 1e-200;

/// An exponential moving average of finite samples that are not negative. No sample is lost.
///
/// The word is the inverted bits of an `f64`, so that zero is a NaN and means "no sample yet".
/// Every access is relaxed: the value publishes nothing.
#[derive(Debug, Default)]
pub(crate) struct Average(AtomicU64);

impl Average {
    /// Moves the average towards `sample` by the fraction `alpha`. The first sample sets it.
    #[inline]
    pub(crate) fn add(&self, sample: f64, alpha: f64) {
        // The closure never declines.
        let _ = self.0.fetch_update(Relaxed, Relaxed, |word| {
            let next = unpack(word).map_or(sample, |old| old + alpha * (sample - old));
            Some(!if next < NEGLIGIBLE { 0 } else { next.to_bits() })
        });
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
fn unpack(word: u64) -> Option<f64> {
    (word != 0).then(|| f64::from_bits(!word))
}
