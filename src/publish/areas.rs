//! The memory of slots and inboxes, as one process sees it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::slice;
use std::sync::Arc;

use super::PublishError;
use super::name::{Locks, failure};
use super::paging::{Access, HUGE_PAGE};
use super::system::{self, Mapping};
use crate::error::Result;

/// At least any system's page.
const PAGE: usize = 64 << 10;

/// Areas of one size, end to end in a file: the slots, or the inboxes.
pub(super) struct Areas {
    mapping: Arc<Mapping>,
    place: Place,
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) start: usize,
    pub(super) count: usize,
    bytes: usize,
    stride: usize,
    pub(super) end: usize,
}

impl Place {
    pub(super) fn after(end: usize, count: usize, bytes: usize) -> Option<Self> {
        let stride =
            bytes.checked_next_multiple_of(if bytes < HUGE_PAGE { PAGE } else { HUGE_PAGE })?;
        let start = end.checked_next_multiple_of(HUGE_PAGE)?;
        let end = start.checked_add(stride.checked_mul(count)?)?;
        (end < isize::MAX as usize / 2).then_some(Self { start, count, bytes, stride, end })
    }
}

impl Areas {
    pub(super) fn new(mapping: Mapping, place: Place) -> Self {
        Self { mapping: Arc::new(mapping), place }
    }

    pub(super) fn count(&self) -> usize {
        self.place.count
    }

    /// Where in the mapping an area starts.
    #[inline]
    fn offset(&self, index: usize) -> usize {
        assert!(index < self.place.count);
        index * self.place.stride
    }

    /// # Safety
    ///
    /// Nobody may write the area while the result lives.
    #[inline]
    pub(super) unsafe fn read(&self, index: usize) -> &[u8] {
        // SAFETY: the area lies in the mapping, and the caller answers for the rest.
        unsafe {
            slice::from_raw_parts(self.mapping.start().add(self.offset(index)), self.place.bytes)
        }
    }

    /// # Safety
    ///
    /// The area must be mapped for writing, and be the caller's alone while the result lives.
    #[allow(clippy::mut_from_ref, reason = "the board says who may write")]
    pub(super) unsafe fn write(&self, index: usize) -> &mut [u8] {
        // SAFETY: as in `read`.
        unsafe {
            slice::from_raw_parts_mut(
                self.mapping.start().add(self.offset(index)),
                self.place.bytes,
            )
        }
    }

    pub(super) fn memory(&self, index: usize) -> SlotMemory {
        let (mapping, offset) = (self.mapping.clone(), self.offset(index));
        SlotMemory { mapping, offset, size: self.place.bytes }
    }

    /// Gives an area its pages, huge ones if it can.
    pub(super) fn reserve(&self, locks: &Locks, index: usize) -> Result<()> {
        let (offset, bytes) = (self.offset(index), self.place.bytes);
        let (start, huge) = (self.place.start + offset, bytes / HUGE_PAGE * HUGE_PAGE);
        let mut seeds = (start..start + huge).step_by(HUGE_PAGE);
        if huge > 0 && seeds.all(|at| system::reserve(&locks.file, at..at + 1).is_ok()) {
            self.mapping.collapse(offset..offset + huge);
        }
        reserve(locks, start..start + bytes).inspect_err(|_| self.release(locks, index))
    }

    pub(super) fn release(&self, locks: &Locks, index: usize) {
        let start = self.place.start + self.offset(index);
        system::release(&locks.file, start..start + self.place.stride);
    }
}

pub(super) fn reserve(locks: &Locks, range: Range<usize>) -> Result<()> {
    let bytes = range.len();
    system::reserve(&locks.file, range).map_err(|error| match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::OutOfMemory => {
            PublishError::Full { bytes }.at(&locks.path)
        }
        _ => failure("reserve memory in", &locks.path, error),
    })
}

/// The memory of one slot, for a binding to wrap in its own tensors. Each tensor lies at its
/// [offset](super::TensorLayout::offset).
///
/// This keeps the addresses mapped. The contents last only as long as the version is held or the
/// draft is open, except under [`copy_on_write`](super::FollowerBuilder::copy_on_write).
#[derive(Clone, Debug)]
pub struct SlotMemory {
    mapping: Arc<Mapping>,
    offset: usize,
    size: usize,
}

impl SlotMemory {
    /// Its first byte. Only a draft's and a copy-on-write follower's may be written.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.start().wrapping_add(self.offset)
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

/// Addresses that show one slot at a time, copy-on-write.
#[derive(Clone)]
pub(super) struct Window(SlotMemory);

impl Window {
    /// It shows nothing yet.
    pub(super) fn new(slots: &Areas) -> io::Result<Self> {
        let size = slots.place.bytes;
        Ok(Self(SlotMemory { mapping: Arc::new(Mapping::reserve(size)?), offset: 0, size }))
    }

    pub(super) fn memory(&self) -> &SlotMemory {
        &self.0
    }

    /// Shows a slot of `file`, and drops what has been written here.
    pub(super) fn show(&mut self, file: &File, slots: &Areas, index: usize) -> io::Result<()> {
        let start = slots.place.start + slots.offset(index);
        // SAFETY: each reference into a window borrows its follower, as this call does.
        unsafe { self.0.mapping.show(file, start..start + slots.place.bytes, Access::CopyOnWrite) }
    }

    /// Gives whoever still has the memory a copy of the slot shown, before that is given up.
    ///
    /// # Safety
    ///
    /// The window must show a slot.
    pub(super) unsafe fn close(self) -> io::Result<()> {
        let is_shared = Arc::strong_count(&self.0.mapping) > 1;
        // SAFETY: as in `show`, and the caller answers for the rest.
        if is_shared { unsafe { self.0.mapping.detach() } } else { Ok(()) }
    }
}
