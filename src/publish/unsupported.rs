//! Other systems than Linux, where no segment opens, and so nothing else here is reached.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use super::paging::Access;
use crate::sync::AtomicU64;

fn refuse<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Unsupported, "publishing and following need Linux"))
}

pub(super) fn user() -> u32 {
    0
}

pub(super) fn open(_: &Path, _: bool) -> Result<File> {
    refuse()
}

pub(super) fn is_at(_: &File, _: &Path) -> bool {
    false
}

pub(super) fn read_at(_: &File, _: &mut [u8], _: usize) -> Result<()> {
    refuse()
}

pub(super) fn write_at(_: &File, _: &[u8], _: usize) -> Result<()> {
    refuse()
}

pub(super) fn reserve(_: &File, _: Range<usize>) -> Result<()> {
    refuse()
}

pub(super) fn release(_: &File, _: Range<usize>) {}

pub(super) fn try_lock(_: &File, _: usize) -> Result<bool> {
    refuse()
}

pub(super) fn unlock(_: &File, _: usize) {}

pub(super) fn is_locked(_: &File, _: usize) -> bool {
    false
}

pub(super) fn sleep(_: &AtomicU64, _: u64, _: Duration) {}

pub(super) fn wake(_: &AtomicU64) {}

#[derive(Debug)]
pub(super) struct Mapping;

impl Mapping {
    pub(super) fn new(_: &File, _: Range<usize>, _: Access) -> Result<Self> {
        refuse()
    }

    pub(super) fn start(&self) -> *mut u8 {
        std::ptr::null_mut()
    }

    pub(super) fn collapse(&self, _: Range<usize>) {}

    pub(super) fn reserve(_: usize) -> Result<Self> {
        refuse()
    }

    pub(super) unsafe fn show(&self, _: &File, _: Range<usize>, _: Access) -> Result<()> {
        refuse()
    }

    pub(super) unsafe fn detach(&self) -> Result<()> {
        refuse()
    }
}
