//! Choosing an instruction set at run time, and running kernels on it.

use std::fmt;
use std::sync::OnceLock;

use super::isa::Kernel;
use super::portable;
#[cfg(target_arch = "x86_64")]
use super::x86;
use crate::error::{Error, Result};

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

/// When dropped, orders this thread's streaming stores before whatever it does next.
pub(crate) struct StreamFence;

impl Drop for StreamFence {
    #[inline]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        x86::store_fence();
    }
}
