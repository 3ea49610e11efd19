//! Reading candle's tensors as paceline's values, with a copy only where one is needed.

use std::ops::Range;

use candle_core::backprop::GradStore;
use candle_core::{CpuStorage, DType, Storage, StorageRef, Tensor};
use half::slice::HalfFloatSliceExt;
use paceline::Values;

use crate::error::{Error, Result};
use crate::variable::{Variable, is_supported, unsupported};

impl Variable {
    /// Its gradient, if it has one, as a contiguous tensor that [`Reading`] takes.
    pub(crate) fn gradient(&self, gradients: &GradStore) -> Result<Option<Tensor>> {
        let Some(gradient) = gradients.get(&self.var) else { return Ok(None) };
        if gradient.dims() != self.var.dims() {
            let [shape, expected] = [gradient.dims(), self.var.dims()].map(<[_]>::to_vec);
            return Err(Error::Shape { what: self.describe_gradient(), shape, expected });
        }
        if !(is_supported(gradient.dtype()) && gradient.device().is_cpu()) {
            return Err(unsupported(gradient, self.describe_gradient()));
        }
        Ok(Some(gradient.contiguous()?))
    }

    pub(crate) fn describe_gradient(&self) -> String {
        format!("gradient for {}", self.label)
    }
}

/// A contiguous tensor's values, under candle's lock on them.
pub(crate) struct Reading<'a> {
    tensor: &'a Tensor,
    storage: StorageRef<'a>,
    range: Range<usize>,
}

impl<'a> Reading<'a> {
    pub(crate) fn new(tensor: &'a Tensor) -> Self {
        let (storage, layout) = tensor.storage_and_layout();
        debug_assert!(layout.is_contiguous());
        // An empty view may start past the end of its storage.
        let start = if tensor.elem_count() == 0 { 0 } else { layout.start_offset() };
        Self { tensor, storage, range: start..start + tensor.elem_count() }
    }

    pub(crate) fn values(&self) -> Result<Values<'_>> {
        let range = self.range.clone();
        Ok(match &*self.storage {
            Storage::Cpu(CpuStorage::F32(all)) => Values::F32(&all[range]),
            Storage::Cpu(CpuStorage::BF16(all)) => Values::Bf16(all[range].reinterpret_cast()),
            Storage::Cpu(CpuStorage::F16(all)) => Values::F16(all[range].reinterpret_cast()),
            _ => return Err(unsupported(self.tensor, "a tensor".into())),
        })
    }
}

/// Lends the values of a contiguous tensor as f32.
pub(crate) fn with_f32<T>(tensor: &Tensor, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    let tensor = tensor.to_dtype(DType::F32)?;
    match Reading::new(&tensor).values()? {
        Values::F32(values) => Ok(read(values)),
        _ => Err(unsupported(&tensor, "a tensor".into())),
    }
}

/// The same for two tensors exactly if they share their memory, and so their lock.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0).addr()
}
