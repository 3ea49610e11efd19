//! A gradient buffer in a model's layout.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, slice};

use super::layout::{Layout, TensorId, TensorInfo, TensorKey};
use super::snapshot::Snapshot;
use super::store::Store;
use crate::error::{Error, Result};
use crate::simd::Buffer;

/// Room for a gradient of every tensor that was not built frozen, in one allocation to fill and
/// push again and again. From [`Store::new_gradients`]; tensors added or first unfrozen after that
/// are not in it.
///
/// ```
/// use paceline::params::Store;
///
/// let store = Store::builder().tensor("w", [2], [0.0; 2]).tensor("b", [], [0.0]).build()?;
/// let mut gradients = store.new_gradients()?;
/// let [w, b] = gradients.get_disjoint_mut(["w", "b"])?;
/// w.copy_from_slice(&[3.0, 0.0]);
/// b[0] = 4.0;
/// assert_eq!(store.push(&gradients)?.grad_norm(), 5.0);
/// # Ok::<(), paceline::Error>(())
/// ```
pub struct Gradients {
    layout: Arc<Layout>,
    /// Where each tensor starts, and where the last one ends. One with no group takes no room.
    bounds: Box<[usize]>,
    values: Buffer,
}

impl Store {
    /// A gradient buffer for this store, all zero.
    pub fn new_gradients(&self) -> Result<Gradients> {
        self.snapshot().new_gradients()
    }
}

impl Snapshot {
    /// A gradient buffer for the tensors of this version, all zero.
    pub(crate) fn new_gradients(&self) -> Result<Gradients> {
        let layout = self.0.layout.clone();
        let mut len = 0;
        let ends = layout.tensors.iter().map(|tensor| {
            len += if tensor.group.is_none() { 0 } else { tensor.len };
            len
        });
        let bounds = [0].into_iter().chain(ends).collect();
        Ok(Gradients { layout, bounds, values: Buffer::zeroed(len)? })
    }
}

impl Gradients {
    /// A tensor's gradient.
    pub fn get(&self, tensor: impl TensorKey) -> Result<&[f32]> {
        Ok(&self.values[self.range(self.index(tensor)?)])
    }

    /// A tensor's gradient, to write.
    pub fn get_mut(&mut self, tensor: impl TensorKey) -> Result<&mut [f32]> {
        self.get_disjoint_mut([tensor]).map(|[values]| values)
    }

    /// The gradients of several different tensors, to write at once.
    pub fn get_disjoint_mut<const N: usize>(
        &mut self,
        tensors: [impl TensorKey; N],
    ) -> Result<[&mut [f32]; N]> {
        let mut indices = [0; N];
        for (at, tensor) in tensors.into_iter().enumerate() {
            indices[at] = self.index(tensor)?;
            if indices[..at].contains(&indices[at]) {
                let name = self.layout.tensors[indices[at]].name.to_string();
                return Err(Error::DuplicateName { what: "tensor", name });
            }
        }
        let ranges = indices.map(|index| self.range(index));
        Ok(self.values.get_disjoint_mut(ranges).expect("different tensors do not overlap"))
    }

    /// All gradients, end to end in the store's order.
    pub fn as_slice(&self) -> &[f32] {
        &self.values
    }

    /// All gradients, to write: to zero them, or to all-reduce them in one call.
    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        &mut self.values
    }

    /// Each tensor with its gradient, as a push takes them.
    pub fn iter(&self) -> GradientsIter<'_> {
        GradientsIter { gradients: self, tensors: self.layout.tensors.iter() }
    }

    /// Whether this has the layout that `snapshot` would give a new buffer.
    #[inline]
    pub(crate) fn fits(&self, snapshot: &Snapshot) -> bool {
        Arc::ptr_eq(&self.layout, &snapshot.0.layout)
    }

    fn index(&self, tensor: impl TensorKey) -> Result<usize> {
        Ok(self.layout.find(tensor)?.require_trained()?.id.index)
    }

    #[inline]
    fn range(&self, index: usize) -> Range<usize> {
        self.bounds[index]..self.bounds[index + 1]
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gradients").field(&self.values).finish()
    }
}

/// The iterator of [`Gradients::iter`].
#[derive(Clone, Debug)]
pub struct GradientsIter<'a> {
    gradients: &'a Gradients,
    tensors: slice::Iter<'a, TensorInfo>,
}

impl<'a> Iterator for GradientsIter<'a> {
    type Item = (TensorId, &'a [f32]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let id = self.tensors.find(|tensor| tensor.group.is_some())?.id;
        Some((id, &self.gradients.values[self.gradients.range(id.index)]))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, Some(self.tensors.len()))
    }
}

impl<'a> IntoIterator for &'a Gradients {
    type Item = (TensorId, &'a [f32]);
    type IntoIter = GradientsIter<'a>;

    fn into_iter(self) -> GradientsIter<'a> {
        self.iter()
    }
}
