//! Slices of floats in any of the supported precisions.

use std::ops::Range;

use super::dispatch::dispatch;
use super::half;
use super::isa::{Isa, Kernel};
use crate::error::{Result, require_len};

/// Floats to read. A reference to anything that is `AsRef<[f32]>` converts into it.
///
/// Half-precision values are their bits, so that any library's type can be passed without a copy
/// (with the `half` crate, through `reinterpret_cast`).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Values<'a> {
    /// Single precision.
    F32(&'a [f32]),
    /// The bits of bfloat16 values.
    Bf16(&'a [u16]),
    /// The bits of IEEE 754 half-precision values.
    F16(&'a [u16]),
}

/// Floats to write. Narrowing rounds to nearest, ties to even, and what is too large for f16
/// becomes an infinity.
#[derive(Debug)]
#[non_exhaustive]
pub enum ValuesMut<'a> {
    /// Single precision.
    F32(&'a mut [f32]),
    /// The bits of bfloat16 values.
    Bf16(&'a mut [u16]),
    /// The bits of IEEE 754 half-precision values.
    F16(&'a mut [u16]),
}

impl<'a, T: AsRef<[f32]> + ?Sized> From<&'a T> for Values<'a> {
    #[inline]
    fn from(values: &'a T) -> Self {
        Self::F32(values.as_ref())
    }
}

impl<'a, T: AsMut<[f32]> + ?Sized> From<&'a mut T> for ValuesMut<'a> {
    #[inline]
    fn from(values: &'a mut T) -> Self {
        Self::F32(values.as_mut())
    }
}

impl Values<'_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(bits) | Self::F16(bits) => bits.len(),
        }
    }

    #[inline]
    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        match self {
            Self::F32(values) => Self::F32(&values[range]),
            Self::Bf16(bits) => Self::Bf16(&bits[range]),
            Self::F16(bits) => Self::F16(&bits[range]),
        }
    }

    /// Converts into `to`, which is as long.
    pub(crate) fn widen(self, to: &mut [f32]) {
        dispatch(Widen(self, to));
    }

    /// `widen`, from inside a kernel.
    #[inline(always)]
    pub(crate) fn widen_on<I: Isa>(self, isa: I, to: &mut [f32]) {
        match self {
            Self::F32(values) => to.copy_from_slice(values),
            Self::Bf16(bits) => half::convert(bits, to, half::widen_bf16),
            Self::F16(bits) => isa.widen_f16(bits, to),
        }
    }
}

impl ValuesMut<'_> {
    /// Sets these floats to those of `from`, which must be as many, in any precision.
    ///
    /// ```
    /// use paceline::ValuesMut;
    ///
    /// let mut bits = [0; 2];
    /// ValuesMut::Bf16(&mut bits).copy_from(&[1.0, -2.0])?;
    /// assert_eq!(bits, [0x3F80, 0xC000]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn copy_from<'v>(mut self, from: impl Into<Values<'v>>) -> Result<()> {
        let from = from.into();
        require_len(from.len(), self.len(), || "the source of a copy".into())?;
        match (from, &mut self) {
            (Values::F32(from), _) => self.narrow(from),
            (_, Self::F32(to)) => from.widen(to),
            _ => {
                let mut block = [0.0; 1024];
                for start in (0..from.len()).step_by(block.len()) {
                    let wide = &mut block[..1024.min(from.len() - start)];
                    from.slice(start..start + wide.len()).widen(wide);
                    self.take_front(wide.len()).narrow(wide);
                }
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::Bf16(bits) | Self::F16(bits) => bits.len(),
        }
    }

    #[inline]
    pub(crate) fn reborrow(&mut self) -> ValuesMut<'_> {
        match self {
            Self::F32(values) => ValuesMut::F32(values),
            Self::Bf16(bits) => ValuesMut::Bf16(bits),
            Self::F16(bits) => ValuesMut::F16(bits),
        }
    }

    /// Splits off the first `len` values.
    #[inline]
    pub(crate) fn take_front(&mut self, len: usize) -> Self {
        match self {
            Self::F32(values) => Self::F32(values.split_off_mut(..len).unwrap_or_default()),
            Self::Bf16(bits) => Self::Bf16(bits.split_off_mut(..len).unwrap_or_default()),
            Self::F16(bits) => Self::F16(bits.split_off_mut(..len).unwrap_or_default()),
        }
    }

    /// Converts from `from`, which is as long.
    pub(crate) fn narrow(self, from: &[f32]) {
        dispatch(Narrow(from, self));
    }

    /// `narrow`, from inside a kernel.
    #[inline(always)]
    pub(crate) fn narrow_on<I: Isa>(self, isa: I, from: &[f32]) {
        isa.call(Narrow(from, self));
    }
}

struct Widen<'a>(Values<'a>, &'a mut [f32]);

impl Kernel for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        self.0.widen_on(isa, self.1);
    }
}

struct Narrow<'a>(&'a [f32], ValuesMut<'a>);

impl Kernel for Narrow<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        match self.1 {
            ValuesMut::F32(values) => values.copy_from_slice(self.0),
            ValuesMut::Bf16(bits) => half::convert(self.0, bits, half::narrow_bf16),
            ValuesMut::F16(bits) => isa.narrow_f16(self.0, bits),
        }
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use ::half::{bf16, f16};

    use super::*;
    use crate::simd::{InstructionSet, dispatch_on};

    #[test]
    fn every_half_value_widens_as_the_half_crate_does() {
        // Three more than all of them, for a tail.
        let bits: Vec<u16> = (0..=u16::MAX).chain([1, 0x7C01, 0xFBFF]).collect();
        let mut wide = vec![0.0; bits.len()];
        for set in InstructionSet::available() {
            dispatch_on(set, Widen(Values::Bf16(&bits), &mut wide));
            for (&bits, got) in bits.iter().zip(&wide) {
                assert_eq!(got.to_bits(), bf16::from_bits(bits).to_f32().to_bits(), "{set} {bits}");
            }
            dispatch_on(set, Widen(Values::F16(&bits), &mut wide));
            for (&bits, got) in bits.iter().zip(&wide) {
                assert_eq!(got.to_bits(), f16::from_bits(bits).to_f32().to_bits(), "{set} {bits}");
            }
        }
    }

    #[test]
    fn a_copy_converts_between_any_two_precisions_and_refuses_another_length() {
        let wide: Vec<f32> = (0..2500).map(|it| (it % 200) as f32 - 99.5).collect();
        let (mut brain, mut half, mut back) = (vec![0; 2500], vec![0; 2500], vec![0.0; 2500]);
        ValuesMut::Bf16(&mut brain).copy_from(&wide).unwrap();
        ValuesMut::F16(&mut half).copy_from(Values::Bf16(&brain)).unwrap();
        ValuesMut::F32(&mut back).copy_from(Values::F16(&half)).unwrap();
        assert_eq!(back, wide);
        assert!(ValuesMut::F32(&mut back).copy_from(&[1.0]).is_err() && back == wide);
    }

    /// Every half value and every tie between two has its low 12 bits clear. This takes all such
    /// floats, and the one on either side of each.
    #[test]
    fn every_rounding_boundary_narrows_as_the_half_crate_does() {
        let around = |high: u32| [u32::MAX, 0, 1].map(|by| (high << 12).wrapping_add(by));
        let wide: Vec<f32> = (0..1 << 20).flat_map(around).skip(1).map(f32::from_bits).collect();
        let mut bits = vec![0; wide.len()];
        for set in InstructionSet::available() {
            dispatch_on(set, Narrow(&wide, ValuesMut::Bf16(&mut bits)));
            for (&value, &got) in wide.iter().zip(&bits) {
                assert_eq!(got, bf16::from_f32(value).to_bits(), "{set} {value:e}");
            }
            dispatch_on(set, Narrow(&wide, ValuesMut::F16(&mut bits)));
            for (&value, &got) in wide.iter().zip(&bits) {
                assert_eq!(got, f16::from_f32(value).to_bits(), "{set} {value:e}");
            }
        }
    }
}
