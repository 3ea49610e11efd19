//! AVX2 and AVX-512 lanes.
//!
//! The fields of every type here are private, and a token is made only once the CPU's features have
//! been detected. So holding a token, or a vector made from one, proves that the CPU has them:
//! that is "the proof" in the safety comments.

#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

use super::{Isa, Kernel, Lanes, Scalar};

#[inline(always)]
pub(super) fn store_fence() {
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() }
}

/// Defines methods whose body is register-only intrinsics.
macro_rules! on_registers {
    ($(fn $name:ident($this:ident $(, $other:ident)?) $body:block)*) => {$(
        #[inline(always)]
        fn $name($this $(, $other: Self)?) -> Self {
            // SAFETY: `self` is the proof, and the intrinsics touch no memory.
            Self(unsafe { $body })
        }
    )*};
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
            on_registers! { fn $method(self, other) { $intrinsic(self.0, other.0) } }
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
    fn widen_f16(self, from: &[u16], to: &mut [f32]) {
        let ((from, from_tail), (to, to_tail)) = (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
        for (from, to) in from.iter().zip(to) {
            // SAFETY: `self` is the proof.
            *to = bytemuck::cast(unsafe { _mm256_cvtph_ps(bytemuck::cast(*from)) });
        }
        Scalar.widen_f16(from_tail, to_tail);
    }

    #[inline(always)]
    fn narrow_f16(self, from: &[f32], to: &mut [u16]) {
        let ((from, from_tail), (to, to_tail)) = (from.as_chunks::<8>(), to.as_chunks_mut::<8>());
        for (from, to) in from.iter().zip(to) {
            let from = bytemuck::cast(*from);
            // SAFETY: `self` is the proof.
            *to = bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(from) });
        }
        Scalar.narrow_f16(from_tail, to_tail);
    }
}

impl Lanes for F32x8 {
    on_registers! {
        fn sqrt(self) { _mm256_sqrt_ps(self.0) }
        // Minimum and maximum give their second operand when either is a NaN.
        fn at_most(self, limit) { _mm256_min_ps(limit.0, self.0) }
        fn at_least(self, limit) { _mm256_max_ps(limit.0, self.0) }
        fn flush(self, threshold) {
            let magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0);
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(magnitude, threshold.0), self.0)
        }
        fn or(self, other) { _mm256_or_ps(self.0, other.0) }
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
        fn at_most(self, limit) { _mm512_min_ps(limit.0, self.0) }
        fn at_least(self, limit) { _mm512_max_ps(limit.0, self.0) }
        fn flush(self, threshold) {
            let keep = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(_mm512_abs_ps(self.0), threshold.0);
            _mm512_maskz_mov_ps(keep, self.0)
        }
        fn or(self, other) {
            let bits = _mm512_or_si512(_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
            _mm512_castsi512_ps(bits)
        }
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
