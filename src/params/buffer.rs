//! A tensor's memory, counted in the statistics of its store, and the spares that are kept of it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc as StdArc;

use crate::simd::Buffer;
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, InlineSpares, LOOM, Statistic};

/// The most spare buffers of one kind for one tensor. They fill only if that many were in use.
pub(super) const SPARES: usize = if LOOM { 1 } else { 3 };

/// A buffer, counted in its store's memory for as long as it lives.
#[derive(Debug)]
pub(crate) struct MeteredBuffer {
    buffer: Buffer,
    pub(super) meter: Option<StdArc<Statistic>>,
}

impl From<Buffer> for MeteredBuffer {
    fn from(buffer: Buffer) -> Self {
        Self { buffer, meter: None }
    }
}

impl Deref for MeteredBuffer {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl DerefMut for MeteredBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut Buffer {
        &mut self.buffer
    }
}

impl Drop for MeteredBuffer {
    fn drop(&mut self) {
        if let Some(meter) = &self.meter {
            // Relaxed: a statistic.
            meter.fetch_sub(self.buffer.bytes() as u64, Relaxed);
        }
    }
}

/// Unshared buffers of one size.
pub(super) type SpareBuffers = InlineSpares<Arc<MeteredBuffer>, SPARES>;
