//! The system calls under a segment: files, their locks, mappings and futexes.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::thread::futex;

use super::paging::{Access, HUGE_PAGE};
use crate::sync::AtomicU64;

pub(super) fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Opens a segment's file. The folder is everyone's, so it refuses a link, and a file that another
/// user has made or could write.
pub(super) fn open(path: &Path, create: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(create).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path)?;
    let found = file.metadata()?;
    if !found.is_file() || found.uid() != user() || found.mode() & 0o022 != 0 {
        let why = "it is not a regular file that only this user can write";
        return Err(io::Error::new(ErrorKind::PermissionDenied, why));
    }
    Ok(file)
}

/// Whether `path` still names `file`.
pub(super) fn is_at(file: &File, path: &Path) -> bool {
    let (Ok(a), Ok(b)) = (file.metadata(), path.symlink_metadata()) else { return false };
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

pub(super) fn read_at(file: &File, bytes: &mut [u8], offset: usize) -> io::Result<()> {
    file.read_exact_at(bytes, offset as u64)
}

pub(super) fn write_at(file: &File, bytes: &[u8], offset: usize) -> io::Result<()> {
    file.write_all_at(bytes, offset as u64)
}

/// Gives `range` its pages now. Touching a page that the file system then lacks is a `SIGBUS`.
pub(super) fn reserve(file: &File, range: Range<usize>) -> io::Result<()> {
    let (start, len) = (range.start as u64, range.len() as u64);
    Ok(retry_on_intr(|| fallocate(file, FallocateFlags::KEEP_SIZE, start, len))?)
}

/// Frees the pages of `range`, where the file system can.
pub(super) fn release(file: &File, range: Range<usize>) {
    let flags = FallocateFlags::KEEP_SIZE | FallocateFlags::PUNCH_HOLE;
    let _ = retry_on_intr(|| fallocate(file, flags, range.start as u64, range.len() as u64));
}

/// An open-file-description lock on one byte belongs to one `open`, and ends when its last
/// descriptor is closed. rustix has only the older kind, which belongs to a whole process.
fn lock_call(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<i32> {
    // SAFETY: it is a struct of integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
    // SAFETY: the descriptor is open, and these commands touch only `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

/// Takes the lock on `byte`, or says that another has it.
pub(super) fn try_lock(file: &File, byte: usize) -> io::Result<bool> {
    match lock_call(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        result => result.map(|_| true),
    }
}

pub(super) fn unlock(file: &File, byte: usize) {
    let _ = lock_call(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
}

/// Whether another has the lock on `byte`. In doubt, it has.
pub(super) fn is_locked(file: &File, byte: usize) -> bool {
    !matches!(lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte), Ok(libc::F_UNLCK))
}

/// The low half of `word`, for the kernel alone to read.
fn low_half(word: &AtomicU64) -> &AtomicU32 {
    // SAFETY: it is aligned and within `word`, and no Rust code accesses it at this size.
    unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) }
}

/// Sleeps while the low half of `word` is that of `seen`. It may also return early.
pub(super) fn sleep(word: &AtomicU64, seen: u64, timeout: Duration) {
    let timeout = futex::Timespec::try_from(timeout).ok();
    let _ = futex::wait(low_half(word), futex::Flags::empty(), seen as u32, timeout.as_ref());
}

/// Wakes all that sleep on `word`, in any process.
pub(super) fn wake(word: &AtomicU64) {
    let _ = futex::wake(low_half(word), futex::Flags::empty(), i32::MAX as u32);
}

/// A part of a file in memory, at an address that huge pages can have.
#[derive(Debug)]
pub(super) struct Mapping {
    start: *mut u8,
    len: usize,
    /// The addresses taken, of which the file's are a part.
    area: (*mut u8, usize),
}

// SAFETY: it only owns addresses. Whoever follows one argues for that.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `range` starts on a page, and is not empty.
    pub(super) fn new(file: &File, range: Range<usize>, access: Access) -> io::Result<Self> {
        let this = Self::reserve(range.len())?;
        // SAFETY: the addresses are new.
        unsafe { this.show(file, range, access) }.map(|()| this)
    }

    /// Addresses for `len` bytes, with nothing behind them yet.
    pub(super) fn reserve(len: usize) -> io::Result<Self> {
        let (none, area_len) = (ProtFlags::empty(), len + HUGE_PAGE);
        // SAFETY: the kernel picks free addresses.
        let area =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), area_len, none, MapFlags::PRIVATE) };
        let area = area?.cast::<u8>();
        let start = area.wrapping_add(area.addr().wrapping_neg() % HUGE_PAGE);
        Ok(Self { start, len, area: (area, area_len) })
    }

    /// Puts `range` of `file` in place of what the addresses held, in one step for every thread.
    ///
    /// # Safety
    ///
    /// No reference into the mapping may be alive.
    pub(super) unsafe fn show(
        &self,
        file: &File,
        range: Range<usize>,
        access: Access,
    ) -> io::Result<()> {
        assert_eq!(range.len(), self.len);
        let writable = ProtFlags::READ | ProtFlags::WRITE;
        let (protection, sharing) = match access {
            Access::Read => (ProtFlags::READ, MapFlags::SHARED),
            Access::Write => (writable, MapFlags::SHARED),
            Access::CopyOnWrite => (writable, MapFlags::PRIVATE),
        };
        let (start, flags) = (self.start.cast(), sharing | MapFlags::FIXED);
        // SAFETY: the addresses are this value's own, and nothing refers to them.
        unsafe {
            mm::mmap(start, self.len, protection, flags, file, range.start as u64)?;
            if access != Access::CopyOnWrite {
                // A core dump would give every unused slot its pages.
                let _ = mm::madvise(start, self.len, Advice::LinuxDontDump);
            }
        }
        Ok(())
    }

    /// Replaces the file's pages with a copy of this process's own.
    ///
    /// # Safety
    ///
    /// The mapping must show a file, and no reference into it may be alive.
    pub(super) unsafe fn detach(&self) -> io::Result<()> {
        let (len, writable) = (self.len, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the copy is new and as long, and moves to addresses that are this value's own.
        unsafe {
            let copy = mm::mmap_anonymous(ptr::null_mut(), len, writable, MapFlags::PRIVATE)?;
            self.start.copy_to_nonoverlapping(copy.cast(), len);
            let moved = mm::mremap_fixed(copy, len, len, MremapFlags::MAYMOVE, self.start.cast());
            Ok(moved.map(drop).inspect_err(|_| _ = mm::munmap(copy, len))?)
        }
    }

    #[inline]
    pub(super) fn start(&self) -> *mut u8 {
        self.start
    }

    /// Asks for huge pages under `range`, each of which has a small page already. Kernels from 6.1
    /// grant that even where shared memory has none by default.
    pub(super) fn collapse(&self, range: Range<usize>) {
        const MADV_COLLAPSE: i32 = 25;
        let start = self.start.wrapping_add(range.start);
        // SAFETY: this advice changes no contents.
        unsafe { libc::madvise(start.cast(), range.len(), MADV_COLLAPSE) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the area is this value's own, and each reference into it borrows this value.
        let _ = unsafe { mm::munmap(self.area.0.cast(), self.area.1) };
    }
}
