//! A tensor's floats on their way out, in another type.

use safetensors::Dtype;

use super::reader::PIECE_BYTES;
use super::warning::warn;
use super::writer::Emit;
use crate::error::{Error, Result};
use crate::simd::ValuesMut;

/// What happens to a finite value that is too large for its new type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OnOverflow {
    Refuse,
    /// It becomes an infinity, and a warning names its tensor.
    Warn,
}

/// Emits `values`, of the tensor `name`, as `F64`, `F16` or `BF16`.
pub(super) fn emit_as(
    dtype: Dtype,
    (name, values): (&str, &[f32]),
    on_overflow: OnOverflow,
    emit: Emit<'_>,
) -> Result<()> {
    let mut pieces = values.chunks(PIECE_BYTES / size_of::<f32>());
    if dtype == Dtype::F64 {
        let widen = |piece: &[f32]| Vec::from_iter(piece.iter().copied().map(f64::from));
        return pieces.try_for_each(|piece| emit(bytemuck::cast_slice(&widen(piece))));
    }
    let (mut bits, mut warned) = (Vec::new(), false);
    for piece in pieces {
        bits.resize(piece.len(), 0);
        let (to, infinity) = match dtype {
            Dtype::F16 => (ValuesMut::F16(&mut bits), 0x7C00),
            _ => (ValuesMut::Bf16(&mut bits), 0x7F80),
        };
        to.narrow(piece);
        let overflowed =
            |(value, bits): &(&f32, &u16)| value.is_finite() && **bits & 0x7FFF >= infinity;
        if !warned
            && bits.iter().map(|bits| bits & 0x7FFF).max() >= Some(infinity)
            && let Some((value, _)) = piece.iter().zip(&bits).find(overflowed)
        {
            let what = format!("tensor {name:?} as {dtype}, which has no room for its {value:e},");
            if on_overflow == OnOverflow::Refuse {
                return Err(Error::NonFinite { what });
            }
            warn(format_args!("{what} is exported with an infinity"));
            warned = true;
        }
        emit(bytemuck::cast_slice(&bits))?;
    }
    Ok(())
}
