//! The memory that holds a stream's tensors until all have arrived.

use std::ops::Range;
use std::sync::Mutex;

use paceline::Values;

use super::blocking::lock;
use super::budget::Share;
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::{CHUNK, floats};
use crate::wire::{proto, zeroed};

/// The most large buffers that are kept, to spare the next streams the page faults.
const SPARES: usize = 2;

#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Vec<u64>>>);

/// The tensors of a stream. It holds their share of the limits.
pub(super) struct Received<'a> {
    spares: &'a Spares,
    buffer: Vec<u64>,
    ranges: Vec<Range<usize>>,
    _shares: [Share; 2],
}

/// Where tensors of these lengths lie in a buffer, each aligned for any element.
pub(super) fn lay_out(lens: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0usize;
    let place = |len| {
        let start = end.checked_next_multiple_of(size_of::<u64>()).unwrap_or(usize::MAX);
        end = start.saturating_add(len);
        start..end
    };
    lens.map(place).collect()
}

pub(super) fn end_of(ranges: &[Range<usize>]) -> usize {
    ranges.last().map_or(0, |range| range.end)
}

impl<'a> Received<'a> {
    /// Room for `ranges`, with any contents.
    pub(super) fn new(
        spares: &'a Spares,
        ranges: Vec<Range<usize>>,
        shares: [Share; 2],
    ) -> Result<Self> {
        Ok(Self { spares, buffer: spares.take(end_of(&ranges))?, ranges, _shares: shares })
    }

    pub(super) fn len(&self) -> usize {
        end_of(&self.ranges)
    }

    pub(super) fn bytes(&self, at: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.buffer)[self.ranges[at].clone()]
    }

    pub(super) fn bytes_mut(&mut self, at: usize) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.buffer)[self.ranges[at].clone()]
    }

    /// The floats of `tensor`, which is at `at` and has been checked to hold floats.
    pub(super) fn values(&self, at: usize, tensor: &proto::Tensor) -> Values<'_> {
        floats(tensor.data_type(), self.bytes(at))
    }

    /// Frees the buffer, for a stream whose like will not come again.
    pub(super) fn discard(mut self) {
        self.ranges.clear();
    }
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        if self.len() > CHUNK {
            let mut spares = lock(&self.spares.0);
            spares.push(std::mem::take(&mut self.buffer));
            let _oldest = (spares.len() > SPARES).then(|| spares.remove(0));
            drop(spares);
        }
    }
}

impl Spares {
    /// A buffer for `bytes`, with any contents.
    fn take(&self, bytes: usize) -> Result<Vec<u64>> {
        let reused = (bytes > CHUNK).then(|| {
            let mut spares = lock(&self.0);
            let at = spares.iter().position(|spare| spare.len() == bytes.div_ceil(8))?;
            Some(spares.remove(at))
        });
        let lack =
            || ErrorKind::Busy.because(format!("the server has no memory for {bytes} bytes"));
        reused.flatten().or_else(|| zeroed(bytes)).ok_or_else(lack)
    }
}
