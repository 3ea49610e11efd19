//! The whole model at one version.

use std::fmt;

use super::layout::{TensorId, TensorInfo, TensorKey};
use super::root::{TensorWeights, Weights};
use crate::error::{Result, require_len};
use crate::ledger::Ledger;
use crate::simd::ValuesMut;
use crate::sync::Arc;

/// Every tensor of a store at one version. It never changes, and holding it stops no push.
///
/// It shares the store's own buffers, so taking, cloning and dropping one copies, allocates and
/// frees nothing, except on a thread's first use and after the store itself is gone. Holding one
/// keeps that version's weights, but not its moments, in memory.
#[derive(Clone)]
pub struct Snapshot(pub(super) Arc<Weights>, ValueKind);

/// Which of a tensor's values a snapshot reads.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ValueKind {
    Weights,
    Averages,
}

impl Snapshot {
    #[inline]
    pub(super) fn new(weights: Arc<Weights>) -> Self {
        Self(weights, ValueKind::Weights)
    }

    /// The same version with each tensor's moving average in place of its weights, to evaluate or
    /// to export. It copies nothing.
    ///
    /// A tensor has an average if its optimizer has an `average_decay`. Any other reads as its
    /// weights, and so does one that has not taken a step since it was added or assigned.
    pub fn averaged(&self) -> Self {
        Self(self.0.clone(), ValueKind::Averages)
    }

    #[inline]
    fn words(&self, tensor: &TensorInfo) -> &[f32] {
        let TensorWeights { buffer, average, .. } = self.0.values.at(tensor.id.index);
        average.as_ref().filter(|_| self.1 == ValueKind::Averages).unwrap_or(buffer)
    }

    /// Starts at 0, and rises by one with each push that is applied, and each time that tensors are
    /// added, frozen or unfrozen.
    #[inline]
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// Tells stores, and the lives of one store between restores, apart. Versions compare only
    /// within an incarnation.
    #[inline]
    pub fn incarnation(&self) -> u64 {
        self.0.incarnation
    }

    /// Rises with every write to the store, a change of settings or a restore too, and never goes
    /// back. Two snapshots of one store with the same serial would be saved as the same file.
    #[allow(dead_code)]
    pub(crate) fn serial(&self) -> u64 {
        self.0.serial
    }

    /// The keys of exactly the pushes that these weights contain.
    #[inline]
    pub fn ledger(&self) -> &Ledger {
        &self.0.ledger
    }

    /// A tensor's values, in row-major order.
    #[inline]
    pub fn get(&self, tensor: impl TensorKey) -> Result<&[f32]> {
        Ok(self.words(self.info(tensor)?.require_floats()?))
    }

    /// Writes a tensor's values to `to`, in its precision.
    pub fn copy_to<'a>(&self, tensor: impl TensorKey, to: impl Into<ValuesMut<'a>>) -> Result<()> {
        let to = to.into();
        let tensor = self.info(tensor)?;
        let values = self.get(tensor.id)?;
        require_len(to.len(), values.len(), || tensor.describe("copy"))?;
        to.narrow(values);
        Ok(())
    }

    /// The bytes of a tensor of any [`DataType`](super::DataType).
    pub fn tensor_bytes(&self, tensor: impl TensorKey) -> Result<&[u8]> {
        let tensor = self.info(tensor)?;
        let bytes: &[u8] = bytemuck::cast_slice(self.words(tensor));
        Ok(&bytes[..tensor.len * tensor.data_type.bytes()])
    }

    /// The version that last wrote a tensor, or the one that this incarnation began with. A copy
    /// from that version or a later one, of the same [incarnation](Self::incarnation), is current.
    pub fn changed_at(&self, tensor: impl TensorKey) -> Result<u64> {
        Ok(self.0.values.at(self.info(tensor)?.id.index).since)
    }

    /// A tensor's shape.
    pub fn shape(&self, tensor: impl TensorKey) -> Result<&[usize]> {
        Ok(self.info(tensor)?.shape())
    }

    /// Resolves a name once, for lookups and pushes that hash nothing.
    pub fn id(&self, tensor: impl TensorKey) -> Result<TensorId> {
        Ok(self.info(tensor)?.id)
    }

    /// A tensor's name, shape and kind.
    #[inline]
    pub fn info(&self, tensor: impl TensorKey) -> Result<&TensorInfo> {
        self.0.layout.find(tensor)
    }

    /// Every tensor, in the order that they were added.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.0.layout.tensors
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot")
            .field("version", &self.version())
            .field("tensors", &self.tensors().len())
            .finish_non_exhaustive()
    }
}
