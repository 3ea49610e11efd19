//! Floats that start on a cache line.

use std::ops::{Deref, DerefMut};

use super::isa::MAX_LANES;
use crate::error::{Error, Result};
use crate::sync::unique;

/// Values in a small page.
const PAGE: usize = 1024;
/// Buffers from this length up start at different offsets within a page. The allocator would give
/// them all the same one, so that the streams of a pass would fight over the same cache sets: that
/// makes streaming stores ten times slower on Zen 3.
pub(crate) const STAGGERED: usize = 64 * PAGE;

/// A fixed number of `f32`, aligned for the widest lanes.
pub(crate) struct Buffer {
    /// A little longer than `len`, so that an aligned start lies within it. Asking the allocator
    /// for the alignment would make it clear every page at once.
    memory: Box<[f32]>,
    start: usize,
    len: usize,
}

impl Buffer {
    pub(crate) fn zeroed(len: usize) -> Result<Self> {
        let slack = match len {
            0 => 0,
            1..STAGGERED => MAX_LANES - 1,
            _ => PAGE - 1,
        };
        let mut memory = bytemuck::try_zeroed_slice_box::<f32>(len.saturating_add(slack))
            .map_err(|()| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<f32>()) })?;
        let offset = if len < STAGGERED { 0 } else { unique() as usize % PAGE * 9 * MAX_LANES };
        // The slack is one less than a power of two, so this is modulo a line or a page.
        let start = offset.wrapping_sub(memory.as_ptr().addr() / size_of::<f32>()) & slack;
        prefer_huge_pages(&mut memory);
        Ok(Self { memory, start, len })
    }

    pub(crate) fn copy_of(values: &[f32]) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// The allocation, cut off where the values end, and where in it they start.
    pub(crate) fn into_parts(self) -> (Vec<f32>, usize) {
        let mut memory = self.memory.into_vec();
        memory.truncate(self.start + self.len);
        (memory, self.start)
    }

    /// The size of the allocation.
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.memory)
    }
}

impl Deref for Buffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.start..][..self.len]
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "[f32; {}]", self.len)
    }
}

/// Asks for huge pages under whatever whole ones `memory` spans: they save page faults and TLB
/// misses on passes that are bound by memory.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn prefer_huge_pages(memory: &mut [f32]) {
    const HUGE_PAGE: usize = 2 << 20;
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(memory);
    let skip = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let pages = &mut bytes[skip..];
    let len = pages.len() / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and this advice changes no contents. A kernel
        // that declines it leaves small pages, which are as correct.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn prefer_huge_pages(_memory: &mut [f32]) {}
