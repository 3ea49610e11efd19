//! The memory of a table.

use std::ops::Deref;

use crate::simd::{Buffer, prefetch};
use crate::sync::AtomicF32;

/// Values in a cache line.
const LINE: usize = 16;
/// The most values of a row to ask for ahead of use. Past them the hardware sees a stream.
const PREFETCHED: usize = 256;

/// Atomic floats that start on a cache line.
///
/// Every access is relaxed and pairs with nothing: a cell publishes no other memory, and the only
/// promise, that no addition to it is lost, rests on the atomicity of that cell alone.
pub(super) struct AtomicFloats {
    memory: Vec<AtomicF32>,
    start: usize,
}

impl From<Buffer> for AtomicFloats {
    fn from(buffer: Buffer) -> Self {
        let (memory, start) = buffer.into_parts();
        // The two types have one layout, so this reuses the allocation, with its alignment and its
        // huge pages. A test holds the standard library to that.
        Self { memory: memory.into_iter().map(AtomicF32::new).collect(), start }
    }
}

impl AtomicFloats {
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

impl Deref for AtomicFloats {
    type Target = [AtomicF32];

    #[inline]
    fn deref(&self) -> &[AtomicF32] {
        &self.memory[self.start..]
    }
}
