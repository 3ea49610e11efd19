//! A variable's own memory, to write in place.

use std::cell::Cell;

use candle_core::{CpuStorage, DType, InplaceOp1, Layout, Tensor, Var};
use half::slice::HalfFloatSliceExt;
use paceline::ValuesMut;

use crate::error::{Error, Result};

/// A variable of f32, bf16 or f16 on the CPU.
#[derive(Debug)]
pub(crate) struct Variable {
    pub(crate) var: Var,
    /// What errors call it.
    pub(crate) label: String,
}

impl Variable {
    /// `None` for a variable of integers, which candle's optimizers pass over too.
    pub(crate) fn new(var: Var, label: String) -> Result<Option<Self>> {
        if !var.dtype().is_float() {
            return Ok(None);
        }
        if !(is_supported(var.dtype()) && var.device().is_cpu()) {
            return Err(unsupported(&var, label));
        }
        Ok(Some(Self { var, label }))
    }

    /// Gives `write` the values, under candle's lock on them.
    pub(crate) fn write(
        &self,
        write: impl FnOnce(ValuesMut<'_>) -> paceline::Result<()>,
    ) -> Result<()> {
        let operation = Write { write: Cell::new(Some(write)), refusal: Cell::new(None) };
        self.var.inplace_op1(&operation)?;
        operation.refusal.into_inner().map_or(Ok(()), |refusal| Err(refusal.into()))
    }
}

pub(crate) fn is_supported(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::BF16 | DType::F16)
}

pub(crate) fn unsupported(tensor: &Tensor, what: String) -> Error {
    let found = format!("{} on {:?}", tensor.dtype().as_str(), tensor.device().location());
    Error::Unsupported { what, found }
}

/// candle calls an operation through a shared reference, hence the cells.
struct Write<F> {
    write: Cell<Option<F>>,
    refusal: Cell<Option<paceline::Error>>,
}

impl<F: FnOnce(ValuesMut<'_>) -> paceline::Result<()>> InplaceOp1 for Write<F> {
    fn name(&self) -> &'static str {
        "paceline-write"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        // candle makes every variable contiguous.
        let values = match (storage, layout.contiguous_offsets()) {
            (CpuStorage::F32(all), Some((from, to))) => ValuesMut::F32(&mut all[from..to]),
            (CpuStorage::BF16(all), Some((from, to))) => {
                ValuesMut::Bf16(all[from..to].reinterpret_cast_mut())
            }
            (CpuStorage::F16(all), Some((from, to))) => {
                ValuesMut::F16(all[from..to].reinterpret_cast_mut())
            }
            _ => candle_core::bail!("a variable is not contiguous floats: {layout:?}"),
        };
        self.refusal.set(self.write.take().and_then(|write| write(values).err()));
        Ok(())
    }
}
