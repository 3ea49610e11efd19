//! A batch that the server has leased.

use crate::wire::proto;

/// A worker's hold on a batch. If it is not committed before the next take, or expires, the batch
/// is issued again.
#[derive(Debug)]
#[must_use = "a batch counts only once its lease is committed"]
pub struct Lease(pub(super) proto::Lease);

impl Lease {
    /// The batch to compute on.
    pub fn batch(&self) -> Batch<'_> {
        Batch(&self.0)
    }
}

/// One numbered batch of the server's run.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a>(&'a proto::Lease);

impl<'a> Batch<'a> {
    /// Its place in the whole run, from 0.
    pub fn number(self) -> u64 {
        self.0.batch
    }

    /// Its epoch, from 0.
    pub fn epoch(self) -> u64 {
        self.0.epoch
    }

    /// A seed of its own, for dropout and augmentation.
    pub fn seed(self) -> u64 {
        self.0.seed
    }

    /// The indices of its samples.
    pub fn samples(self) -> impl ExactSizeIterator<Item = usize> + use<'a> {
        self.0.samples.iter().map(|&index| index as usize)
    }
}
