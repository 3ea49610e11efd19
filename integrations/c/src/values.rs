//! Arrays of floats in any of the supported precisions.

use std::ffi::c_void;

use paceline::{Values, ValuesMut};

use crate::pointer::{In, InOut, Taken};
use crate::status::{Failure, Result};

/// The type of an array's values.
pub type PacelinePrecision = i32;

/// `float`.
pub const PACELINE_F32: PacelinePrecision = 1;
/// bfloat16, in 16 bits each.
pub const PACELINE_BF16: PacelinePrecision = 2;
/// IEEE 754 half precision, in 16 bits each.
pub const PACELINE_F16: PacelinePrecision = 3;

#[cold]
pub(crate) fn unknown(precision: PacelinePrecision) -> Failure {
    Failure::argument("precision", precision, "PACELINE_F32, PACELINE_BF16 or PACELINE_F16")
}

/// Calls `work` with the array. Each precision has its own copy of `work`, so the values reach it
/// in registers, where `read` may move them through memory.
#[inline(always)]
pub(crate) fn with<T>(
    precision: PacelinePrecision,
    values: &In<c_void>,
    len: usize,
    name: &str,
    work: impl FnOnce(Values<'_>) -> Result<T>,
) -> Result<T> {
    match precision {
        PACELINE_F32 => work(Values::F32(values.numbers(len, name)?)),
        PACELINE_BF16 => work(Values::Bf16(values.numbers(len, name)?)),
        PACELINE_F16 => work(Values::F16(values.numbers(len, name)?)),
        _ => Err(unknown(precision)),
    }
}

#[inline(always)]
pub(crate) fn read<'a>(
    precision: PacelinePrecision,
    values: &'a In<c_void>,
    len: usize,
    name: &str,
) -> Result<Values<'a>> {
    match precision {
        PACELINE_F32 => values.numbers(len, name).map(Values::F32),
        PACELINE_BF16 => values.numbers(len, name).map(Values::Bf16),
        PACELINE_F16 => values.numbers(len, name).map(Values::F16),
        _ => Err(unknown(precision)),
    }
}

#[inline(always)]
pub(crate) fn write<'a>(
    precision: PacelinePrecision,
    values: &'a mut InOut<c_void>,
    len: usize,
    name: &str,
    taken: &mut Taken,
) -> Result<ValuesMut<'a>> {
    match precision {
        PACELINE_F32 => values.numbers(len, name, taken).map(ValuesMut::F32),
        PACELINE_BF16 => values.numbers(len, name, taken).map(ValuesMut::Bf16),
        PACELINE_F16 => values.numbers(len, name, taken).map(ValuesMut::F16),
        _ => Err(unknown(precision)),
    }
}

#[inline(always)]
pub(crate) fn reading(values: Values<'_>) -> Taken {
    match values {
        Values::F32(values) => Taken::reading(values),
        Values::Bf16(bits) | Values::F16(bits) => Taken::reading(bits),
        _ => unreachable!("`read` makes no other kind"),
    }
}
