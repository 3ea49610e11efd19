//! The largest magnitude in a slice, which also tells whether all its values are finite.

use super::dispatch::dispatch;
use super::isa::{Isa, Kernel};

/// The bits of the largest magnitude. They compare as magnitudes do, with a NaN above infinity.
#[inline]
pub(crate) fn largest_magnitude(values: &[f32]) -> u32 {
    dispatch(LargestMagnitude(values))
}

/// Whether no value is a NaN or an infinity.
pub(crate) fn all_finite(values: &[f32]) -> bool {
    largest_magnitude(values) < f32::INFINITY.to_bits()
}

/// [`all_finite`], for a kernel to call.
#[inline(always)]
pub(crate) fn all_finite_on<I: Isa>(isa: I, values: &[f32]) -> bool {
    isa.call(LargestMagnitude(values)) < f32::INFINITY.to_bits()
}

struct LargestMagnitude<'a>(&'a [f32]);

impl Kernel for LargestMagnitude<'_> {
    type Output = u32;

    #[inline(always)]
    fn run<I: Isa>(self, _: I) -> u32 {
        // No early exit, so that it vectorises.
        self.0.iter().fold(0, |most, value| value.abs().to_bits().max(most))
    }
}
