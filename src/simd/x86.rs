//! AVX2 and AVX-512 lanes.
//!
//! The fields of every type here are private, and a token is made only once the CPU's features have
//! been detected. So holding a token, or a vector made from one, proves that the CPU has them:
//! that is "the proof" in the safety comments.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use bytemuck::{cast, cast_slice, cast_slice_mut, pod_read_unaligned};

use super::isa::{Integer, Isa, Kernel, Lanes};
use super::portable::Scalar;

#[inline(always)]
pub(super) fn store_fence() {
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() }
}

/// Defines methods whose body is register-only intrinsics.
macro_rules! on_registers {
    ($(fn $name:ident($this:ident $(, $other:ident: $type:ty)*) $body:block)*) => {$(
        #[inline(always)]
        fn $name($this $(, $other: $type)*) -> Self {
            // SAFETY: `self` is the proof, and the intrinsics touch no memory.
            Self(cast(unsafe { $body }))
        }
    )*};
}

/// The first `N` bytes of `from`, as the start of a register whose rest is zero.
#[inline(always)]
fn low_bytes<const N: usize, T: Integer>(from: &[T]) -> __m128i {
    let mut bytes = [0u8; 16];
    bytes[..N].copy_from_slice(&cast_slice(from)[..N]);
    cast(bytes)
}

#[inline(always)]
fn store_bytes<T: Integer>(register: impl bytemuck::Pod, to: &mut [T]) {
    let bytes = bytemuck::bytes_of(&register);
    cast_slice_mut(to)[..bytes.len()].copy_from_slice(bytes);
}

/// Defines a token, and a vector with its arithmetic.
macro_rules! instruction_set {
    ($token:ident, $vector:ident($raw:ty), [$($feature:tt),*],
     $($op:ident $method:ident $intrinsic:ident),*) => {
        #[derive(Clone, Copy)]
        pub(super) struct $token(());

        impl $token {
            #[inline]
            pub(super) fn detected() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }

            #[inline]
            pub(super) fn run<K: Kernel>(kernel: K) -> K::Output {
                assert!(Self::detected());
                Self(()).call(kernel)
            }

            $(#[target_feature(enable = $feature)])*
            #[inline(never)]
            fn with_features<K: Kernel>(self, kernel: K) -> K::Output {
                kernel.run(self)
            }
        }

        #[derive(Clone, Copy)]
        pub(super) struct $vector($raw);

        $(impl $op for $vector {
            type Output = Self;
            on_registers! { fn $method(self, other: Self) { $intrinsic(self.0, other.0) } }
        })*
    };
}

instruction_set!(Avx2, F32x8(__m256), ["avx2", "f16c"],
    Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Isa for Avx2 {
    type F32 = F32x8;
    const LANES: usize = 8;

    #[inline(always)]
    fn splat(self, value: f32) -> F32x8 {
        // SAFETY: `self` is the proof.
        F32x8(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> F32x8 {
        // SAFETY: `self` is the proof, and the slice holds the 8 values read.
        F32x8(unsafe { _mm256_loadu_ps(from[..8].as_ptr()) })
    }

    #[inline(always)]
    fn call<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: `self` is the proof.
        unsafe { self.with_features(kernel) }
    }

    #[inline(always)]
    fn load_integers<T: Integer>(self, from: &[T]) -> F32x8 {
        // SAFETY: `self` is the proof, and the intrinsics touch no memory.
        F32x8(cast(unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm256_cvtepu8_epi32(low_bytes::<8, T>(from)),
                (1, true) => _mm256_cvtepi8_epi32(low_bytes::<8, T>(from)),
                (_, false) => _mm256_cvtepu16_epi32(low_bytes::<16, T>(from)),
                (_, true) => _mm256_cvtepi16_epi32(low_bytes::<16, T>(from)),
            }
        }))
    }

    #[inline(always)]
    fn store_integer_pair<T: Integer>(self, [low, high]: [F32x8; 2], to: &mut [T]) {
        // SAFETY: `self` is the proof, and the intrinsics touch no memory.
        unsafe {
            // Packing works within each half of a register, so a permutation must follow.
            let words = _mm256_packus_epi32(cast(low.0), cast(high.0));
            if size_of::<T>() == 2 {
                return store_bytes(_mm256_permute4x64_epi64::<0b11_01_10_00>(words), to);
            }
            let (bytes, order) =
                (_mm256_packus_epi16(words, words), _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
            store_bytes(_mm256_castsi256_si128(_mm256_permutevar8x32_epi32(bytes, order)), to);
        }
    }

    #[inline(always)]
    fn widen_f16(self, from: &[u16], to: &mut [f32]) {
        let ((from, from_tail), (to, to_tail)) = (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
        for (from, to) in from.iter().zip(to) {
            // SAFETY: `self` is the proof.
            *to = cast(unsafe { _mm256_cvtph_ps(cast(*from)) });
        }
        Scalar.widen_f16(from_tail, to_tail);
    }

    #[inline(always)]
    fn narrow_f16(self, from: &[f32], to: &mut [u16]) {
        let ((from, from_tail), (to, to_tail)) = (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
        for (from, to) in from.iter().zip(to) {
            let from = cast(*from);
            // SAFETY: `self` is the proof.
            *to = cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(from) });
        }
        Scalar.narrow_f16(from_tail, to_tail);
    }
}

impl Lanes for F32x8 {
    on_registers! {
        fn sqrt(self) { _mm256_sqrt_ps(self.0) }
        // Minimum and maximum give their second operand when either is a NaN.
        fn at_most(self, limit: Self) { _mm256_min_ps(limit.0, self.0) }
        fn at_least(self, limit: Self) { _mm256_max_ps(limit.0, self.0) }
        fn flush(self, threshold: Self) {
            let magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0);
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(magnitude, threshold.0), self.0)
        }
        fn or(self, other: Self) { _mm256_or_ps(self.0, other.0) }
        fn and(self, other: Self) { _mm256_and_ps(self.0, other.0) }
        fn add_bits(self, other: Self) { _mm256_add_epi32(cast(self.0), cast(other.0)) }
        fn max_bits(self, other: Self) { _mm256_max_epi32(cast(self.0), cast(other.0)) }
        fn if_greater(self, left: Self, right: Self) {
            _mm256_and_si256(cast(self.0), _mm256_cmpgt_epi32(cast(left.0), cast(right.0)))
        }
        fn shift_left(self, bits: u32) { _mm256_sll_epi32(cast(self.0), _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(self, bits: u32) { _mm256_srl_epi32(cast(self.0), _mm_cvtsi32_si128(bits as i32)) }
    }

    #[inline(always)]
    fn reduce_max_bits(self) -> i32 {
        // SAFETY: `self` is the proof, and the intrinsics touch no memory.
        unsafe {
            let all = cast(self.0);
            let four =
                _mm_max_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256::<1>(all));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b11_10>(four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<0b01>(two)))
        }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: `self` is the proof, and the slice holds the 8 values written.
        unsafe { _mm256_storeu_ps(to[..8].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: &mut [f32]) {
        if !to.as_ptr().cast::<__m256>().is_aligned() {
            return self.store(to);
        }
        // SAFETY: as for `store`; the address is aligned, and the caller fences.
        unsafe { _mm256_stream_ps(to[..8].as_mut_ptr(), self.0) }
    }
}

instruction_set!(Avx512, F32x16(__m512), ["avx512f", "avx512bw", "avx512dq", "avx512vl", "avx2", "f16c"],
    Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Isa for Avx512 {
    type F32 = F32x16;
    const LANES: usize = 16;

    #[inline(always)]
    fn splat(self, value: f32) -> F32x16 {
        // SAFETY: `self` is the proof.
        F32x16(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn load(self, from: &[f32]) -> F32x16 {
        // SAFETY: `self` is the proof, and the slice holds the 16 values read.
        F32x16(unsafe { _mm512_loadu_ps(from[..16].as_ptr()) })
    }

    #[inline(always)]
    fn call<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: `self` is the proof.
        unsafe { self.with_features(kernel) }
    }

    #[inline(always)]
    fn load_integers<T: Integer>(self, from: &[T]) -> F32x16 {
        let bytes: &[u8] = cast_slice(from);
        // SAFETY: `self` is the proof, and the intrinsics touch no memory.
        F32x16(cast(unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm512_cvtepu8_epi32(pod_read_unaligned(&bytes[..16])),
                (1, true) => _mm512_cvtepi8_epi32(pod_read_unaligned(&bytes[..16])),
                (_, false) => _mm512_cvtepu16_epi32(pod_read_unaligned(&bytes[..32])),
                (_, true) => _mm512_cvtepi16_epi32(pod_read_unaligned(&bytes[..32])),
            }
        }))
    }

    #[inline(always)]
    fn store_integers<T: Integer>(self, lanes: F32x16, to: &mut [T]) {
        // SAFETY: `self` is the proof, and the intrinsics touch no memory.
        unsafe {
            match size_of::<T>() {
                1 => store_bytes(_mm512_cvtepi32_epi8(cast(lanes.0)), to),
                _ => store_bytes(_mm512_cvtepi32_epi16(cast(lanes.0)), to),
            }
        }
    }

    #[inline(always)]
    fn widen_f16(self, from: &[u16], to: &mut [f32]) {
        // This token's features include that one's.
        Avx2(()).widen_f16(from, to);
    }

    #[inline(always)]
    fn narrow_f16(self, from: &[f32], to: &mut [u16]) {
        Avx2(()).narrow_f16(from, to);
    }
}

impl Lanes for F32x16 {
    on_registers! {
        fn sqrt(self) { _mm512_sqrt_ps(self.0) }
        // Minimum and maximum give their second operand when either is a NaN.
        fn at_most(self, limit: Self) { _mm512_min_ps(limit.0, self.0) }
        fn at_least(self, limit: Self) { _mm512_max_ps(limit.0, self.0) }
        fn flush(self, threshold: Self) {
            let keep = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(_mm512_abs_ps(self.0), threshold.0);
            _mm512_maskz_mov_ps(keep, self.0)
        }
        fn or(self, other: Self) { _mm512_or_ps(self.0, other.0) }
        fn and(self, other: Self) { _mm512_and_ps(self.0, other.0) }
        fn add_bits(self, other: Self) { _mm512_add_epi32(cast(self.0), cast(other.0)) }
        fn max_bits(self, other: Self) { _mm512_max_epi32(cast(self.0), cast(other.0)) }
        fn if_greater(self, left: Self, right: Self) {
            _mm512_maskz_mov_ps(_mm512_cmpgt_epi32_mask(cast(left.0), cast(right.0)), self.0)
        }
        fn shift_left(self, bits: u32) { _mm512_sll_epi32(cast(self.0), _mm_cvtsi32_si128(bits as i32)) }
        fn shift_right(self, bits: u32) { _mm512_srl_epi32(cast(self.0), _mm_cvtsi32_si128(bits as i32)) }
    }

    #[inline(always)]
    fn reduce_max_bits(self) -> i32 {
        // SAFETY: `self` is the proof, and the intrinsic touches no memory.
        unsafe { _mm512_reduce_max_epi32(cast(self.0)) }
    }

    #[inline(always)]
    fn store(self, to: &mut [f32]) {
        // SAFETY: `self` is the proof, and the slice holds the 16 values written.
        unsafe { _mm512_storeu_ps(to[..16].as_mut_ptr(), self.0) }
    }

    #[inline(always)]
    unsafe fn stream(self, to: &mut [f32]) {
        if !to.as_ptr().cast::<__m512>().is_aligned() {
            return self.store(to);
        }
        // SAFETY: as for `store`; the address is aligned, and the caller fences.
        unsafe { _mm512_stream_ps(to[..16].as_mut_ptr(), self.0) }
    }
}
