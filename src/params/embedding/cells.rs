//! The memory of a table.

use std::ops::Deref;

use crate::error::{Error, Result};
use crate::simd::{prefer_huge_pages, prefetch};
use crate::sync::{AtomicF32, LOOM};

/// Values in a cache line.
const LINE: usize = if LOOM { 1 } else { 16 };
/// The most values of a row to ask for ahead of use. Past them the hardware sees a stream.
const PREFETCHED: usize = 256;

/// Atomic floats that start on a cache line.
///
/// Every access is relaxed and pairs with nothing: a cell publishes no other memory, and the only
/// promise, that no addition to it is lost, rests on the atomicity of that cell alone.
pub(super) struct Cells {
    memory: Vec<AtomicF32>,
    start: usize,
}

impl Cells {
    pub(super) fn zeroed(len: usize) -> Result<Self> {
        let mut memory = Vec::<AtomicF32>::new();
        reserve(&mut memory, len.saturating_add(LINE - 1))?;
        // Rows are visited at random, so with small pages nearly every visit misses the TLB.
        prefer_huge_pages(memory.spare_capacity_mut());
        let start = (memory.as_ptr().addr() / size_of::<f32>()).wrapping_neg() & (LINE - 1);
        memory.resize_with(start + len, || AtomicF32::new(0.0));
        Ok(Self { memory, start })
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize, width: usize) -> &[AtomicF32] {
        &self.memory[self.start + row * width..][..width]
    }

    /// Starts to bring a row into the cache.
    #[inline(always)]
    pub(super) fn prefetch(&self, row: usize, width: usize) {
        let (first, len) = (self.start + row * width, width.min(PREFETCHED));
        for line in 0..len.div_ceil(LINE) {
            prefetch(&self.memory, first + line * LINE);
        }
        // A row that starts within a line may reach into one more.
        prefetch(&self.memory, first + len - 1);
    }
}

impl Deref for Cells {
    type Target = [AtomicF32];

    #[inline]
    fn deref(&self) -> &[AtomicF32] {
        &self.memory[self.start..]
    }
}

/// Empties `items`, and makes room for `len` of them.
pub(super) fn reserve<T>(items: &mut Vec<T>, len: usize) -> Result<()> {
    items.clear();
    let bytes = len.saturating_mul(size_of::<T>());
    items.try_reserve(len).map_err(|_| Error::OutOfMemory { bytes })
}
