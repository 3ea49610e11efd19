//! Lanes, and the choice of instruction set at run time.
//!
//! A [`Kernel`] is written once over the [`Isa`] trait, and [`dispatch`] runs it compiled for the
//! widest instruction set that the CPU has. Every operation of [`Lanes`] is exactly rounded and
//! none is fused, so a kernel gives the same bits on all of them; [`Scalar`] handles the tails with
//! the same arithmetic.
//!
//! Everything between `dispatch` and the intrinsics must be `#[inline(always)]`, or it is compiled
//! without the target's features. That rules out closures around lane operations.

mod buffer;
mod half;
mod pair;
mod portable;
mod prefetch;
mod values;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::fmt;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::OnceLock;

use crate::error::{Error, Result};

pub(crate) use buffer::{Buffer, STAGGERED};
pub(crate) use pair::Doubled;
pub(crate) use portable::Scalar;
pub(crate) use prefetch::{Stream, WritePrefetch, prefetch, prefetch_address};
pub use values::{Values, ValuesMut};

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

/// When dropped, orders this thread's streaming stores before whatever it does next.
pub(crate) struct StreamFence;

impl Drop for StreamFence {
    #[inline]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        x86::store_fence();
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

/// An integer of 8 or 16 bits.
pub(crate) trait Integer: bytemuck::Pod + Into<i32> {
    const SIGNED: bool;
    fn truncate(bits: u32) -> Self;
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

/// The lanes of the widest instruction set.
pub(crate) const MAX_LANES: usize = 16;

/// Work that is generic over the instruction set. Mark `run` as `#[inline(always)]`.
pub(crate) trait Kernel {
    type Output;
    fn run<I: Isa>(self, isa: I) -> Self::Output;
}

/// Runs `kernel` on the active instruction set.
#[inline]
pub(crate) fn dispatch<K: Kernel>(kernel: K) -> K::Output {
    // Constructors report a bad `PACELINE_SIMD`; here any choice gives the same result.
    dispatch_on(chosen().unwrap_or(InstructionSet::Portable), kernel)
}

/// Runs `kernel` on `set`, or on the portable lanes if the CPU lacks it.
#[inline]
pub(crate) fn dispatch_on<K: Kernel>(set: InstructionSet, kernel: K) -> K::Output {
    if crate::sync::LOOM {
        // The models check no arithmetic, so they are spared compiling it three times.
        return portable::run(kernel);
    }
    match set {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 if x86::Avx512::detected() => x86::Avx512::run(kernel),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 if x86::Avx2::detected() => x86::Avx2::run(kernel),
        _ => portable::run(kernel),
    }
}

/// The instructions that the kernels run on. All give the same bits.
///
/// The widest that the CPU has is chosen once, at first use. The environment variable
/// `PACELINE_SIMD` (`portable`, `avx2` or `avx512`) caps the choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InstructionSet {
    /// The target's baseline: SSE2, NEON or WebAssembly SIMD.
    Portable,
    /// AVX2 with F16C.
    Avx2,
    /// AVX-512, as every CPU with it but the Xeon Phi has it: F, BW, DQ and VL.
    Avx512,
}

impl InstructionSet {
    /// Narrowest first.
    const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The instruction set in use, or an error if `PACELINE_SIMD` names none.
    pub fn active() -> Result<Self> {
        chosen().map_err(|cap| Error::setting("PACELINE_SIMD", cap, "portable, avx2 or avx512"))
    }

    /// Those that this CPU has, narrowest first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| match set {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => x86::Avx2::detected(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => x86::Avx512::detected(),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        })
    }

    /// The widest available set within `cap`, which is empty or names one.
    fn within(cap: &str) -> Option<Self> {
        let cap = match cap.trim() {
            "" => Self::Avx512,
            name => Self::ALL.into_iter().find(|set| name.eq_ignore_ascii_case(set.name()))?,
        };
        Self::available().take_while(|&set| set as u8 <= cap as u8).last()
    }

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The choice for this process, or the text of a cap that names nothing.
#[inline]
fn chosen() -> Result<InstructionSet, &'static str> {
    static CHOSEN: OnceLock<Result<InstructionSet, String>> = OnceLock::new();
    let chosen = CHOSEN.get_or_init(|| {
        let cap = std::env::var_os("PACELINE_SIMD").unwrap_or_default();
        let cap = cap.to_string_lossy();
        InstructionSet::within(&cap).ok_or_else(|| cap.into_owned())
    });
    chosen.as_ref().copied().map_err(String::as_str)
}
