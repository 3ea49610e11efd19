//! Gradient buffers, and their reuse.

use crate::error::{Error, Result};
use crate::params::{Gradients, Snapshot, Store};
use crate::simd::{Isa, Kernel, dispatch};
use crate::sync::AtomicCell;

#[derive(Debug)]
pub(super) struct Buffer {
    pub(super) gradients: Gradients,
    /// The tensors that the store had when this was made.
    tensors: usize,
}

impl Buffer {
    /// All zero, and for every tensor of `snapshot`. It is `used` again if that fits.
    #[inline]
    pub(super) fn fresh(
        used: Option<Box<Self>>,
        store: &Store,
        snapshot: &Snapshot,
    ) -> Result<Box<Self>> {
        let tensors = snapshot.tensors().len();
        match used.filter(|used| used.tensors == tensors) {
            Some(mut used) => {
                used.gradients.as_mut_slice().fill(0.0);
                Ok(used)
            }
            None => Ok(Box::new(Self { gradients: store.new_gradients()?, tensors })),
        }
    }

    /// The largest magnitude, as bits that compare as it does, or an error that names a tensor
    /// whose gradient is not finite.
    pub(super) fn peak(&self, snapshot: &Snapshot) -> Result<u32> {
        let mut peak = 0;
        for (id, values) in &self.gradients {
            peak = peak.max(dispatch(Peak(values)));
            if peak >= f32::INFINITY.to_bits() {
                let name = snapshot.info(id).map_or("a new tensor", |tensor| tensor.name());
                return Err(Error::NonFinite { what: format!("gradient for {name:?}") });
            }
        }
        Ok(peak)
    }

    /// Moves this gradient towards `other` by the fraction `share`. A mean kept this way, unlike a
    /// sum, stays within the range of its parts.
    pub(super) fn blend(&mut self, other: &Self, share: f32) {
        let pairs = self.gradients.as_mut_slice().iter_mut().zip(other.gradients.as_slice());
        pairs.for_each(|(mean, value)| *mean = *mean * (1.0 - share) + value * share);
    }
}

struct Peak<'a>(&'a [f32]);

impl Kernel for Peak<'_> {
    type Output = u32;

    #[inline(always)]
    fn run<I: Isa>(self, _: I) -> u32 {
        self.0.iter().map(|value| value.abs().to_bits()).fold(0, u32::max)
    }
}

/// A worker's own spare buffers: one for a batch, and one for the mean that it accumulates.
#[derive(Default)]
pub(super) struct Own([Option<Box<Buffer>>; 2]);

impl Own {
    #[inline]
    pub(super) fn take(&mut self) -> Option<Box<Buffer>> {
        self.0.iter_mut().find_map(Option::take)
    }

    #[inline]
    pub(super) fn give(&mut self, buffer: Box<Buffer>) {
        let at = usize::from(self.0[0].is_some());
        self.0[at] = Some(buffer);
    }
}

/// Buffers that steps have finished with.
pub(super) struct Spares(Box<[AtomicCell<Option<Box<Buffer>>>]>);

impl Spares {
    pub(super) fn new(capacity: usize) -> Self {
        Self((0..capacity).map(|_| AtomicCell::default()).collect())
    }

    pub(super) fn take(&self) -> Option<Box<Buffer>> {
        self.0.iter().find_map(|cell| cell.swap(None))
    }

    pub(super) fn give(&self, buffer: Box<Buffer>) {
        self.0.iter().try_fold(buffer, |buffer, cell| cell.swap(Some(buffer)));
    }
}
