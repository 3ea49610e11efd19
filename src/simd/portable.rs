//! Lanes that every CPU has: `wide`'s baseline vectors, and single values for tails.

use bytemuck::cast;
use wide::{f32x4, i32x4, u32x4};

use super::isa::{Isa, Kernel, Lanes};

/// Not inlined, so that `dispatch` stays a jump.
#[inline(never)]
pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
    kernel.run(Portable)
}

#[derive(Clone, Copy)]
struct Portable;

impl Isa for Portable {
    type F32 = f32x4;
    const LANES: usize = 4;

    #[inline(always)]
    fn splat(self, value: f32) -> f32x4 {
        f32x4::splat(value)
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> f32x4 {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..4]))
    }

    #[inline(always)]
    fn call<K: Kernel>(self, kernel: K) -> K::Output {
        run(kernel)
    }
}

impl Lanes for f32x4 {
    #[inline(always)]
    fn sqrt(self) -> Self {
        f32x4::sqrt(self)
    }

    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        limit.simd_lt(self).select(limit, self)
    }

    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        self.simd_lt(limit).select(limit, self)
    }

    #[inline(always)]
    fn flush(self, threshold: Self) -> Self {
        !self.abs().simd_lt(threshold) & self
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self | other
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self & other
    }

    #[inline(always)]
    fn add_bits(self, other: Self) -> Self {
        cast(cast::<_, i32x4>(self) + cast::<_, i32x4>(other))
    }

    #[inline(always)]
    fn max_bits(self, other: Self) -> Self {
        cast(cast::<_, i32x4>(self).max(cast(other)))
    }

    #[inline(always)]
    fn if_greater(self, left: Self, right: Self) -> Self {
        self & cast::<_, Self>(cast::<_, i32x4>(left).simd_gt(cast::<_, i32x4>(right)))
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        cast(cast::<_, u32x4>(self) << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        cast(cast::<_, u32x4>(self) >> bits)
    }

    #[inline(always)]
    fn reduce_max_bits(self) -> i32 {
        cast::<_, i32x4>(self).reduce_max()
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        to[..4].copy_from_slice(&self.to_array());
    }
}

/// One lane.
#[derive(Clone, Copy)]
pub(crate) struct Scalar;

impl Isa for Scalar {
    type F32 = f32;
    const LANES: usize = 1;

    #[inline(always)]
    fn splat(self, value: f32) -> f32 {
        value
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> f32 {
        from[0]
    }

    #[inline(never)]
    fn call<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

impl Lanes for f32 {
    #[inline(always)]
    fn sqrt(self) -> Self {
        f32::sqrt(self)
    }

    #[inline(always)]
    fn at_most(self, limit: Self) -> Self {
        if limit < self { limit } else { self }
    }

    #[inline(always)]
    fn at_least(self, limit: Self) -> Self {
        if self < limit { limit } else { self }
    }

    #[inline(always)]
    fn flush(self, threshold: Self) -> Self {
        if self.abs() < threshold { 0.0 } else { self }
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        f32::from_bits(self.to_bits() | other.to_bits())
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        f32::from_bits(self.to_bits() & other.to_bits())
    }

    #[inline(always)]
    fn add_bits(self, other: Self) -> Self {
        f32::from_bits(self.to_bits().wrapping_add(other.to_bits()))
    }

    #[inline(always)]
    fn max_bits(self, other: Self) -> Self {
        cast(cast::<_, i32>(self).max(cast(other)))
    }

    #[inline(always)]
    fn if_greater(self, left: Self, right: Self) -> Self {
        if cast::<_, i32>(left) > cast(right) { self } else { 0.0 }
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        f32::from_bits(self.to_bits() << bits)
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        f32::from_bits(self.to_bits() >> bits)
    }

    #[inline(always)]
    fn reduce_max_bits(self) -> i32 {
        cast(self)
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        to[0] = self;
    }
}
