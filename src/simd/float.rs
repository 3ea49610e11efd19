//! The element types that loops read as floats.

use super::isa::{Isa, Lanes};
use super::portable::Scalar;

/// A value that loops read where it lies: an `f32`, or the bits of a bf16.
pub(crate) trait Float: bytemuck::Pod {
    fn load<I: Isa>(isa: I, from: &[Self]) -> I::F32;

    #[inline(always)]
    fn widen(self) -> f32 {
        Self::load(Scalar, &[self])
    }
}

impl Float for f32 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, from: &[f32]) -> I::F32 {
        isa.load(from)
    }
}

impl Float for u16 {
    #[inline(always)]
    fn load<I: Isa>(isa: I, from: &[u16]) -> I::F32 {
        isa.load_integers(from).shift_left(16)
    }
}
