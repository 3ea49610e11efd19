//! Gradient buffers, and their reuse.

use std::collections::HashSet;

use super::extras::Extras;
use crate::error::{Error, Result};
use crate::params::{Gradients, Snapshot, TensorId};
use crate::simd::largest_magnitude;

/// All that one commit carries.
pub(super) struct Buffer {
    /// Zero wherever nothing has been written.
    pub(super) gradients: Gradients,
    pub(super) coverage: Coverage,
    /// The tensors whose gradients were asked for through an `Update`.
    pub(super) named: HashSet<TensorId>,
    /// `None` unless the commit carries more than gradients.
    pub(super) extras: Option<Box<Extras>>,
}

/// Which tensors have a gradient. Of the ways in which a lease was used, the greatest holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coverage {
    /// Nothing has been asked of the lease, which then counts as `All`.
    Untouched,
    Named,
    All,
}

impl Buffer {
    /// Empty, with room for every tensor of `snapshot`. It is `used` again if that fits.
    #[inline]
    pub(super) fn fresh(used: Option<Box<Self>>, snapshot: &Snapshot) -> Result<Box<Self>> {
        let coverage = Coverage::Untouched;
        let Some(mut used) = used.filter(|used| used.gradients.fits(snapshot)) else {
            let (gradients, named) = (snapshot.new_gradients()?, HashSet::new());
            return Ok(Box::new(Self { gradients, coverage, named, extras: None }));
        };
        used.clear();
        Ok(used)
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.gradients.as_mut_slice().fill(0.0);
        self.named.clear();
        (self.coverage, self.extras) = (Coverage::Untouched, None);
    }

    #[inline]
    pub(super) fn covers_all(&self) -> bool {
        self.coverage != Coverage::Named
    }

    /// The tensors that have a gradient, each with it.
    #[inline]
    pub(super) fn covered(&self) -> impl Iterator<Item = (TensorId, &[f32])> {
        self.gradients.iter().filter(|(id, _)| self.covers_all() || self.named.contains(id))
    }

    /// Refuses a commit that carries, apart from its dense gradients, what is not finite.
    #[inline]
    pub(super) fn check_extras(&mut self) -> Result<()> {
        self.extras.as_mut().and_then(|extras| extras.fault.take()).map_or(Ok(()), Err)
    }

    /// The gradients' largest magnitude, as bits that compare as it does, or an error that names
    /// what is not finite.
    pub(super) fn peak(&mut self, snapshot: &Snapshot) -> Result<u32> {
        self.check_extras()?;
        let mut peak = 0;
        for (id, values) in self.covered() {
            peak = peak.max(largest_magnitude(values));
            if peak >= f32::INFINITY.to_bits() {
                let name = snapshot.info(id).map_or("a new tensor", |tensor| tensor.name());
                return Err(Error::NonFinite { what: format!("gradient for {name:?}") });
            }
        }
        Ok(peak)
    }

    /// Moves this gradient towards `other`, which has its layout, by the fraction `share`. A mean
    /// kept this way, unlike a sum, stays within the range of its parts.
    pub(super) fn blend(&mut self, other: &Self, share: f32) {
        let pairs = self.gradients.as_mut_slice().iter_mut().zip(other.gradients.as_slice());
        pairs.for_each(|(mean, value)| *mean = *mean * (1.0 - share) + value * share);
        if other.covers_all() {
            self.coverage = Coverage::All;
        } else {
            self.named.extend(&other.named);
        }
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
