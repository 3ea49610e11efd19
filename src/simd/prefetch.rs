//! Hints that bring memory into the cache ahead of its use. They do nothing except on x86-64.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{__cpuid, _MM_HINT_T0, _mm_prefetch};

/// Asks for the cache line `ahead` values past the start of `values`, which need not lie in it.
#[inline(always)]
pub(crate) fn prefetch<T>(values: &[T], ahead: usize) {
    prefetch_address(values.as_ptr().wrapping_add(ahead));
}

/// Asks for the cache line at any address.
#[inline(always)]
pub(crate) fn prefetch_address<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch of any address is only a hint.
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}

/// An array that a loop asks for ahead without reading it, whatever the size of its elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stream {
    start: *const u8,
    element_bytes: usize,
}

impl Stream {
    /// The elements of `bytes` from `index` on, which need not lie in it.
    #[inline(always)]
    pub(crate) fn new(bytes: &[u8], element_bytes: usize, index: usize) -> Self {
        Self { start: bytes.as_ptr().wrapping_add(index * element_bytes), element_bytes }
    }

    #[inline(always)]
    pub(crate) fn prefetch(self, index: usize) {
        prefetch_address(self.start.wrapping_add(index * self.element_bytes));
    }
}

/// Proof that the CPU can ask for a line in order to write it. That also takes the line from the
/// cores that last read it, which a plain prefetch leaves for the store to wait for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WritePrefetch(());

impl WritePrefetch {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "`__cpuid` is safe only in later versions of Rust")]
    pub(crate) fn detect() -> Option<Self> {
        // Kept, since the instruction traps in a virtual machine.
        static FOUND: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        // SAFETY: every x86-64 CPU has `cpuid` and this leaf, whose bit 8 stands for `prefetchw`.
        let found = || unsafe { __cpuid(0x8000_0001) }.ecx & 1 << 8 != 0;
        FOUND.get_or_init(found).then_some(Self(()))
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub(crate) fn detect() -> Option<Self> {
        None
    }

    /// As [`prefetch`].
    #[inline(always)]
    pub(crate) fn prefetch(self, values: &[f32], ahead: usize) {
        let _address = values.as_ptr().wrapping_add(ahead);
        // The intrinsic gives this instruction only under a target feature that is not stable.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `self` is the proof, and a prefetch of any address is only a hint.
        unsafe {
            std::arch::asm!(
                "prefetchw [{}]",
                in(reg) _address,
                options(nostack, preserves_flags, readonly)
            );
        }
    }
}
