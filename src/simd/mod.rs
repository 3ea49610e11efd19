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
    /// The bitwise or.
    fn or(self, other: Self) -> Self;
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
