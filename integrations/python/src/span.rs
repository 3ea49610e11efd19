//! Memory that Python owns.
//!
//! The Python half promises, of every span that it passes, that the memory stays valid until the
//! call returns. A thread of the user's that writes to it meanwhile races with us, as it would with
//! any NumPy or PyTorch operation: the values are then unspecified, and no index depends on them.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;

use paceline::{Values, ValuesMut};
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// An address, and a length in bytes.
#[derive(Clone, Copy, Debug, FromPyObject)]
pub(crate) struct Span(pub(crate) usize, pub(crate) usize);

/// A type for which any bits are a value.
pub(crate) trait Element {}

impl Element for u8 {}
impl Element for u16 {}
impl Element for f32 {}

/// The type of the floats in a span.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    /// Python numbers the types in the order above.
    pub(crate) fn numbered(number: usize) -> Result<Self> {
        let found = [Self::F32, Self::Bf16, Self::F16].get(number).copied();
        found.ok_or_else(|| invalid(format!("no type of float has the number {number}")))
    }

    pub(crate) fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
    }
}

impl Span {
    pub(crate) fn range(self) -> Range<usize> {
        self.0..self.0.saturating_add(self.1)
    }

    fn pointer<T>(self) -> Result<*mut [T]> {
        let Self(address, bytes) = self;
        let first = match bytes {
            0 => ptr::dangling_mut(),
            _ => ptr::with_exposed_provenance_mut::<T>(address),
        };
        if first.is_null() || !first.is_aligned() {
            return Err(invalid("a tensor's memory has been freed, or is misaligned"));
        }
        Ok(ptr::slice_from_raw_parts_mut(first, bytes / size_of::<T>()))
    }

    pub(crate) fn read<T: Element>(&self) -> Result<&[T]> {
        let pointer = self.pointer()?;
        // SAFETY: the pointer is aligned and not null, and Python keeps its memory valid for this
        // call, which the borrow of the span does not outlast.
        Ok(unsafe { &*pointer })
    }

    /// # Safety
    ///
    /// No other span that is read or written meanwhile overlaps this one.
    #[allow(clippy::mut_from_ref, reason = "a span only names the memory")]
    pub(crate) unsafe fn write<T: Element>(&self) -> Result<&mut [T]> {
        let pointer = self.pointer()?;
        // SAFETY: as in `read`, and the caller vouches that this is the only reference.
        Ok(unsafe { &mut *pointer })
    }

    pub(crate) fn values(&self, float: Float) -> Result<Values<'_>> {
        Ok(match float {
            Float::F32 => Values::F32(self.read()?),
            Float::Bf16 => Values::Bf16(self.read()?),
            Float::F16 => Values::F16(self.read()?),
        })
    }

    /// # Safety
    ///
    /// As for [`write`](Self::write).
    pub(crate) unsafe fn values_mut(&self, float: Float) -> Result<ValuesMut<'_>> {
        // SAFETY: the caller's promise is passed on.
        Ok(unsafe {
            match float {
                Float::F32 => ValuesMut::F32(self.write()?),
                Float::Bf16 => ValuesMut::Bf16(self.write()?),
                Float::F16 => ValuesMut::F16(self.write()?),
            }
        })
    }
}

pub(crate) fn read_all<T: Element>(spans: &[(String, Span)]) -> Result<Vec<(&str, &[T])>> {
    spans.iter().map(|(name, span)| Ok((&**name, span.read()?))).collect()
}

/// The floats of each span, to write.
///
/// # Safety
///
/// No other span is read or written while they are in use.
#[allow(clippy::mut_from_ref, reason = "a span only names the memory")]
pub(crate) unsafe fn write_all(spans: &[(String, Span)]) -> Result<Vec<(&str, &mut [f32])>> {
    let ranges = spans.iter().map(|(name, span)| (span.range(), true, &**name));
    require_disjoint(ranges.collect())?;
    // SAFETY: no two of them overlap, and the caller vouches for all others.
    spans.iter().map(|(name, span)| Ok((&**name, unsafe { span.write()? }))).collect()
}

/// Refuses ranges that overlap, unless both are only read. Each has whether it is written, and the
/// name of its tensor.
pub(crate) fn require_disjoint(mut ranges: Vec<(Range<usize>, bool, &str)>) -> Result<()> {
    ranges.retain(|it| !it.0.is_empty());
    ranges.sort_unstable_by_key(|it| it.0.start);
    // The furthest end so far, with its owner: of any range, and of a written one.
    let (mut any, mut written) = ((0, ""), (0, ""));
    for (range, is_written, label) in ranges {
        let (end, other) = if is_written { any } else { written };
        if range.start < end {
            return Err(invalid(format!(
                "the weights, gradient or state of {other} and of {label} overlap in memory"
            )));
        }
        any = any.max((range.end, label));
        written = if is_written { (range.end, label) } else { written };
    }
    Ok(())
}
