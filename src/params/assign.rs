//! The parts of a push that are not floats: assignments of bytes, and increments of counters.

use super::layout::{DataType, TensorInfo, TensorKey};
use super::push::{Edit, Push};
use super::root::{Root, TensorProgress, TensorWeights};
use crate::error::{Error, Result, require_len};
use crate::simd::all_finite;
use crate::sync::Arc;

impl<'a> Push<'a> {
    /// Sets tensors of any type to these bytes, as a
    /// [snapshot gives them](super::Snapshot::tensor_bytes). A frozen tensor takes any values, such
    /// as the infinities of a mask. The values of a trained one must be finite.
    pub fn assign_bytes<K: TensorKey, B: AsRef<[u8]> + ?Sized + 'a>(
        mut self,
        values: impl IntoIterator<Item = (K, &'a B)>,
    ) -> Self {
        let result = values.into_iter().try_for_each(|(key, bytes)| {
            let (tensor, bytes) = (self.find(key)?, bytes.as_ref());
            let what = || tensor.describe("assignment") + ", counted in bytes,";
            require_len(bytes.len(), tensor.len * tensor.data_type.bytes(), what)?;
            let index = tensor.id.index;
            self.edits.push((index, Edit::Bytes(bytes)));
            Ok(())
        });
        self.note(result)
    }

    /// Adds an amount to every element of integer tensors, such as `num_batches_tracked`. It adds
    /// to the version that the push lands on, so pushes that overlap lose no count. Several amounts
    /// for one tensor add up.
    pub fn increment<K: TensorKey>(mut self, amounts: impl IntoIterator<Item = (K, i64)>) -> Self {
        let result = amounts.into_iter().try_for_each(|(key, amount)| {
            let index = self.find(key)?.require_integers()?.id.index;
            self.edits.push((index, Edit::Increment(amount.into())));
            Ok(())
        });
        self.note(result)
    }

    /// Leaves one edit for each tensor, ascending, or gives a tensor that is named twice. The
    /// entries must be sorted.
    pub(super) fn merge_edits(&mut self) -> Option<usize> {
        self.edits.sort_unstable_by_key(|(index, _)| *index);
        let mut twice = None;
        self.edits.dedup_by(|later, kept| {
            match (later.0 == kept.0, later.1, &mut kept.1) {
                (true, Edit::Increment(more), Edit::Increment(sum)) => *sum += more,
                (true, ..) => twice = Some(kept.0),
                (false, ..) => {}
            }
            later.0 == kept.0
        });
        let has_entry = |index: &usize| self.entries.binary_search_by_key(index, |it| it.tensor);
        twice.or_else(|| self.edits.iter().map(|it| it.0).find(|index| has_entry(index).is_ok()))
    }

    /// Makes the edits in `next`, a root that is not yet shared.
    pub(super) fn apply_edits(&self, next: &mut Root) -> Result<()> {
        let weights = Arc::get_mut(&mut next.weights).expect("the root is not yet shared");
        let mut pool = self.store.0.pool.access(&next.model.slots);
        let mut values = Vec::with_capacity(self.edits.len());
        for &(index, edit) in &self.edits {
            let (tensor, old) = (&weights.layout.tensors[index], &weights.values.at(index).buffer);
            let mut buffer = None;
            let new = pool.fill(&mut buffer, &next.model.slots[index].weights, old.len())?;
            edit.write(tensor, old, new)?;
            values.extend(buffer.map(|buffer| {
                (index, TensorWeights { buffer, average: None, since: weights.version })
            }));
        }
        let (len, changed_at) = (weights.layout.tensors.len(), weights.serial);
        weights.values = weights.values.with(len, values.into_iter());
        let changed =
            |index| (index, TensorProgress { changed_at, ..next.progress.at(index).clone() });
        next.progress = next.progress.with(len, self.edits.iter().map(|it| changed(it.0)));
        Ok(())
    }
}

impl Edit<'_> {
    fn write(self, tensor: &TensorInfo, old: &[f32], new: &mut [f32]) -> Result<()> {
        match self {
            Self::Bytes(bytes) => {
                bytemuck::cast_slice_mut(new)[..bytes.len()].copy_from_slice(bytes);
                if !tensor.is_frozen() && !all_finite(new) {
                    return Err(Error::NonFinite { what: tensor.describe("assignment") });
                }
            }
            Self::Increment(amount) => {
                new.copy_from_slice(old);
                let len = tensor.len * tensor.data_type.bytes();
                add(tensor.data_type, &mut bytemuck::cast_slice_mut(new)[..len], amount)
                    .ok_or_else(|| Error::CounterOverflow { tensor: tensor.name.to_string() })?;
            }
        }
        Ok(())
    }
}

/// Adds `amount` to each integer in `bytes`, or gives `None` if one would leave its type's range.
fn add(data_type: DataType, bytes: &mut [u8], amount: i128) -> Option<()> {
    fn each<T: bytemuck::Pod + Into<i128> + TryFrom<i128>>(
        bytes: &mut [u8],
        amount: i128,
    ) -> Option<()> {
        bytes.chunks_exact_mut(size_of::<T>()).try_for_each(|element| {
            let sum = bytemuck::pod_read_unaligned::<T>(element).into() + amount;
            element.copy_from_slice(bytemuck::bytes_of(&T::try_from(sum).ok()?));
            Some(())
        })
    }
    match data_type {
        DataType::U8 => each::<u8>(bytes, amount),
        DataType::I8 => each::<i8>(bytes, amount),
        DataType::U16 => each::<u16>(bytes, amount),
        DataType::I16 => each::<i16>(bytes, amount),
        DataType::U32 => each::<u32>(bytes, amount),
        DataType::I32 => each::<i32>(bytes, amount),
        DataType::U64 => each::<u64>(bytes, amount),
        DataType::I64 => each::<i64>(bytes, amount),
        DataType::F32 | DataType::Bool => None,
    }
}
