//! Arrays of floats in any of the supported precisions.

use std::borrow::Cow;
use std::ffi::c_void;

use paceline::checkpoint::Precision;
use paceline::{Values, ValuesMut};

use crate::pointer::{In, Kept, Out, Taken};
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

/// The precision to round to.
pub(crate) fn precision(precision: PacelinePrecision) -> Result<Precision> {
    match precision {
        PACELINE_F32 => Ok(Precision::F32),
        PACELINE_BF16 => Ok(Precision::Bf16),
        PACELINE_F16 => Ok(Precision::F16),
        _ => Err(unknown(precision)),
    }
}

/// Calls `work` with the array. Each precision has its own copy of `work`, so the values reach it
/// in registers, where `read` may move them through memory.
///
/// # Safety
///
/// `precision` and `len` must be what the caller gave for `values`.
#[inline(always)]
pub(crate) unsafe fn with<'a, T>(
    precision: PacelinePrecision,
    values: In<'a, c_void>,
    len: usize,
    name: &str,
    work: impl FnOnce(Values<'a>) -> Result<T>,
) -> Result<T> {
    // SAFETY: each arm takes the type that `precision` names, and `len` is the array's.
    unsafe {
        match precision {
            PACELINE_F32 => work(Values::F32(values.cast().slice(len, name)?)),
            PACELINE_BF16 => work(Values::Bf16(values.cast().slice(len, name)?)),
            PACELINE_F16 => work(Values::F16(values.cast().slice(len, name)?)),
            _ => Err(unknown(precision)),
        }
    }
}

/// # Safety
///
/// As `with`.
#[inline(always)]
pub(crate) unsafe fn read<'a>(
    precision: PacelinePrecision,
    values: In<'a, c_void>,
    len: usize,
    name: &str,
) -> Result<Values<'a>> {
    // SAFETY: this function has the same contract.
    unsafe { with(precision, values, len, name, Ok) }
}

/// Lets `fill` write all of the array, or fail and write none.
///
/// # Safety
///
/// As `with`, and `taken` must know of every other array of the call that is in use.
#[inline(always)]
pub(crate) unsafe fn fill<T>(
    precision: PacelinePrecision,
    values: Out<c_void>,
    len: usize,
    name: &str,
    taken: &mut Taken,
    fill: impl FnOnce(ValuesMut<'_>) -> Result<T>,
) -> Result<T> {
    // SAFETY: each arm takes the type that `precision` names, and the rest is this contract.
    unsafe {
        match precision {
            PACELINE_F32 => values.fill(len, name, taken, |room| fill(ValuesMut::F32(room))),
            PACELINE_BF16 => values.fill(len, name, taken, |room| fill(ValuesMut::Bf16(room))),
            PACELINE_F16 => values.fill(len, name, taken, |room| fill(ValuesMut::F16(room))),
            _ => Err(unknown(precision)),
        }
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

/// An array for a later call to read.
pub(crate) struct KeptValues(Place);

enum Place {
    Callers { precision: PacelinePrecision, values: Kept<c_void>, len: usize },
    F32(Vec<f32>),
    Bf16(Vec<u16>),
    F16(Vec<u16>),
}

impl KeptValues {
    /// Keeps the address of an aligned array.
    ///
    /// # Safety
    ///
    /// As `with`.
    pub(crate) unsafe fn new(
        precision: PacelinePrecision,
        values: In<c_void>,
        len: usize,
    ) -> Result<Self> {
        // SAFETY: this function has the same contract.
        unsafe { read(precision, values, len, "values") }?;
        Ok(Self(Place::Callers { precision, values: values.keep(), len }))
    }

    /// As `new`, but an array at an odd address is copied.
    ///
    /// # Safety
    ///
    /// As `with`.
    pub(crate) unsafe fn unaligned(
        precision: PacelinePrecision,
        values: In<c_void>,
        len: usize,
    ) -> Result<Self> {
        fn copy<N: Clone>(values: Cow<[N]>) -> Option<Vec<N>> {
            matches!(values, Cow::Owned(_)).then(|| values.into_owned())
        }
        // SAFETY: each arm takes the type that `precision` names, and `len` is the array's.
        let copy = unsafe {
            match precision {
                PACELINE_F32 => copy(values.cast().unaligned(len, "values")?).map(Place::F32),
                PACELINE_BF16 => copy(values.cast().unaligned(len, "values")?).map(Place::Bf16),
                PACELINE_F16 => copy(values.cast().unaligned(len, "values")?).map(Place::F16),
                _ => return Err(unknown(precision)),
            }
        };
        Ok(Self(copy.unwrap_or(Place::Callers { precision, values: values.keep(), len })))
    }

    /// # Safety
    ///
    /// The header must bind the caller to keep the array valid and unchanged while the result is
    /// in use.
    pub(crate) unsafe fn read(&self) -> Values<'_> {
        match &self.0 {
            Place::Callers { precision, values, len } => {
                // SAFETY: the array still lives, with the type and length that it came with.
                let values = unsafe { read(*precision, values.renew(), *len, "values") };
                values.unwrap_or_else(|_| unreachable!("it was checked when it was kept"))
            }
            Place::F32(values) => Values::F32(values),
            Place::Bf16(bits) => Values::Bf16(bits),
            Place::F16(bits) => Values::F16(bits),
        }
    }
}
