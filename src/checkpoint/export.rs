//! Weights alone, as other tools expect them.

use std::path::Path;

use safetensors::Dtype;

use super::header::METADATA;
use super::reader::PIECE_BYTES;
use super::store::dtype;
use super::writer::{Emit, Writer};
use crate::error::{Error, Result, require};
use crate::params::{DataType, Snapshot, TensorInfo};
use crate::simd::ValuesMut;

/// The type in which floats are exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision: exact.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE 754 half precision.
    F16,
}

/// Writes the weights alone, under their own names, as PyTorch's `load_state_dict` takes them.
pub fn export(snapshot: &Snapshot, path: impl AsRef<Path>) -> Result<()> {
    export_as(snapshot, path, Precision::F32)
}

/// As [`export`], with floats rounded to `precision`. Integers and booleans stay as they are.
///
/// A trained weight that is too large for the precision is an error. In a frozen tensor, such as an
/// attention mask, it becomes an infinity.
pub fn export_as(snapshot: &Snapshot, path: impl AsRef<Path>, precision: Precision) -> Result<()> {
    let mut writer = Writer::default();
    // The `transformers` library looks for this.
    writer.metadata.insert("format".into(), "pt".into());
    for tensor in snapshot.tensors() {
        let (name, shape) = (tensor.name().to_owned(), tensor.shape());
        require(
            name != METADATA,
            "a tensor's name",
            &name,
            "one that safetensors does not reserve",
        )?;
        if tensor.data_type() != DataType::F32 || precision == Precision::F32 {
            writer.bytes(
                name,
                dtype(tensor.data_type()),
                shape,
                snapshot.tensor_bytes(tensor.id())?,
            );
        } else {
            let half = if precision == Precision::F16 { Dtype::F16 } else { Dtype::BF16 };
            let values = snapshot.get(tensor.id())?;
            writer.stream(name, half, shape, move |emit| narrow(tensor, values, half, emit));
        }
    }
    writer.write(path.as_ref())
}

fn narrow(tensor: &TensorInfo, values: &[f32], half: Dtype, emit: Emit<'_>) -> Result<()> {
    let mut bits = Vec::new();
    for values in values.chunks(PIECE_BYTES / size_of::<f32>()) {
        bits.resize(values.len(), 0);
        let (to, infinity) = match half {
            Dtype::F16 => (ValuesMut::F16(&mut bits), 0x7C00),
            _ => (ValuesMut::Bf16(&mut bits), 0x7F80),
        };
        to.narrow(values);
        if !tensor.is_frozen() && bits.iter().map(|bits| bits & 0x7FFF).max() >= Some(infinity) {
            return Err(Error::NonFinite { what: format!("tensor {:?} as {half}", tensor.name()) });
        }
        emit(bytemuck::cast_slice(&bits))?;
    }
    Ok(())
}
