//! The batches of a run, as a worker describes them.

use paceline::shards::{Shards, ShardsBuilder};

use crate::error::{ErrorKind, Result};
use crate::wire::proto;

/// The indices of a batch travel in one message.
const MAX_BATCH_SIZE: u64 = 1 << 18;

/// The batches of a run. The settings and their defaults are those of a [`ShardsBuilder`].
///
/// The first plan that a server gets starts its run, and it refuses workers with another.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Plan(pub(crate) proto::Plan);

impl Plan {
    /// A run over the indices `0..samples`.
    pub fn new(samples: usize) -> Self {
        Self(proto::Plan { samples: samples as u64, batch_size: 32, epochs: 1, ..<_>::default() })
    }

    /// The samples in a batch, at most 262,144. The default is 32.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self(proto::Plan { batch_size: batch_size as u64, ..self.0 })
    }

    /// The passes over the samples, those of a resumed run included. The default is 1.
    pub fn epochs(self, epochs: u64) -> Self {
        Self(proto::Plan { epochs, ..self.0 })
    }

    /// Seeds each epoch's order and each batch's own seed. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self(proto::Plan { seed, ..self.0 })
    }

    /// Whether each epoch has an order of its own. On by default.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self(proto::Plan { in_order: !shuffle, ..self.0 })
    }

    /// Names the data set, by a checksum say, so that a worker with another is refused.
    pub fn fingerprint(self, fingerprint: u64) -> Self {
        Self(proto::Plan { fingerprint: Some(fingerprint), ..self.0 })
    }

    /// A hash of all of the data. The run takes on the first that a worker gives, and refuses any
    /// other. Unlike a [`fingerprint`](Self::fingerprint), it can be added to a run that began
    /// without one.
    pub fn data_hash(self, hash: u64) -> Self {
        Self(proto::Plan { data_hash: Some(hash), ..self.0 })
    }

    pub(crate) fn shards(&self) -> Result<ShardsBuilder> {
        let proto::Plan { samples, batch_size, epochs, seed, in_order, fingerprint, .. } = self.0;
        if batch_size > MAX_BATCH_SIZE {
            let message = format!("batch_size is {batch_size}, expected at most {MAX_BATCH_SIZE}");
            return Err(ErrorKind::TooLarge.because(message));
        }
        let shards = Shards::builder(samples.try_into().unwrap_or(usize::MAX))
            .batch_size(batch_size as usize)
            .epochs(epochs)
            .seed(seed)
            .shuffle(!in_order);
        Ok(fingerprint.into_iter().fold(shards, ShardsBuilder::fingerprint))
    }
}
