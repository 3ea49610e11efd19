//! The traits over which a kernel is written once for every instruction set.

use std::ops::{Add, Div, Mul, Sub};

use super::half;

/// The lanes of the widest instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// A vector of `f32`. That one exists proves that the CPU can run its operations.
pub(crate) trait Lanes:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    fn sqrt(self) -> Self;
    /// `limit` where that is smaller, otherwise `self`. A NaN in `self` stays.
    fn at_most(self, limit: Self) -> Self;
    /// `limit` where that is larger, otherwise `self`. A NaN in `self` stays.
    fn at_least(self, limit: Self) -> Self;
    /// Zero where the magnitude is below `threshold`, otherwise `self`. A NaN stays.
    fn flush(self, threshold: Self) -> Self;

    // These take each lane's bits as an `i32`.
    fn or(self, other: Self) -> Self;
    fn and(self, other: Self) -> Self;
    /// The wrapping sum.
    fn add_bits(self, other: Self) -> Self;
    fn max_bits(self, other: Self) -> Self;
    /// `self` where `left` is greater than `right`, otherwise zero.
    fn if_greater(self, left: Self, right: Self) -> Self;
    fn shift_left(self, bits: u32) -> Self;
    /// Shifts zeros in.
    fn shift_right(self, bits: u32) -> Self;
    /// The greatest of the lanes.
    fn reduce_max_bits(self) -> i32;

    /// Writes the lanes to the start of `to`, which must have room for them.
    fn store(self, to: &mut [f32]);

    /// Like `store`, but past the cache where the CPU and the alignment allow.
    ///
    /// # Safety
    /// This thread must drop a [`StreamFence`] before anything else touches `to`.
    #[allow(unsafe_code)]
    #[inline(always)]
    unsafe fn stream(self, to: &mut [f32]) {
        self.store(to);
    }
}

/// An instruction set. That a value exists proves that the CPU has it.
pub(crate) trait Isa: Copy {
    type F32: Lanes;
    /// The number of lanes: a power of two, at most [`MAX_LANES`] unless [`Doubled`].
    const LANES: usize;

    fn splat(self, value: f32) -> Self::F32;
    /// Reads the start of `from`, which must hold `LANES` values.
    fn load(self, from: &[f32]) -> Self::F32;

    #[inline(always)]
    fn splat_bits(self, bits: u32) -> Self::F32 {
        self.splat(f32::from_bits(bits))
    }

    /// Widens the integers at the start of `from` to the bits of a lane each.
    #[inline(always)]
    fn load_integers<T: Integer>(self, from: &[T]) -> Self::F32 {
        let mut lanes = [0.0; MAX_LANES];
        for (lane, from) in lanes.iter_mut().zip(&from[..Self::LANES]) {
            *lane = f32::from_bits((*from).into() as u32);
        }
        self.load(&lanes)
    }

    /// Writes each lane's bits as an unsigned integer, which they must fit.
    #[inline(always)]
    fn store_integers<T: Integer>(self, lanes: Self::F32, to: &mut [T]) {
        let mut values = [0.0; MAX_LANES];
        lanes.store(&mut values);
        for (to, value) in to[..Self::LANES].iter_mut().zip(values) {
            *to = T::truncate(value.to_bits());
        }
    }

    /// As [`store_integers`](Self::store_integers), for two vectors in a row.
    #[inline(always)]
    fn store_integer_pair<T: Integer>(self, [low, high]: [Self::F32; 2], to: &mut [T]) {
        self.store_integers(low, to);
        self.store_integers(high, &mut to[Self::LANES..]);
    }

    /// Runs `kernel` in a function of its own, so that the kernels that use it share one copy.
    fn call<K: Kernel>(self, kernel: K) -> K::Output;

    /// Converts f16 bits to `f32`. The slices are equally long.
    #[inline(always)]
    fn widen_f16(self, from: &[u16], to: &mut [f32]) {
        half::convert(from, to, half::widen_f16);
    }

    /// Rounds `f32` to f16 bits. The slices are equally long.
    #[inline(always)]
    fn narrow_f16(self, from: &[f32], to: &mut [u16]) {
        half::convert(from, to, half::narrow_f16);
    }
}

/// An integer of 8 or 16 bits.
pub(crate) trait Integer: bytemuck::Pod + Into<i32> {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86 loads by it"))]
    const SIGNED: bool;
    fn truncate(bits: u32) -> Self;
}

/// Work that is generic over the instruction set. Mark `run` as `#[inline(always)]`.
pub(crate) trait Kernel {
    type Output;
    fn run<I: Isa>(self, isa: I) -> Self::Output;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl Integer for $integer {
            const SIGNED: bool = Self::MIN != 0;

            #[inline(always)]
            fn truncate(bits: u32) -> Self {
                bits as Self
            }
        }
    )*};
}

integers!(u8, i8, u16, i16);
