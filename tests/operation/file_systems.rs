//! Network file systems. This binary has its own `flock` and `fsync`, which the standard library
//! calls in place of the C library's, and which behave on one thread as its test says.

#![cfg(target_env = "gnu")]

use std::cell::Cell;
use std::fs;

use libc::c_int;
use paceline::checkpoint::Folder;

use crate::{checkpoint, names};

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    None,
    /// As on NFS: an exclusive lock on a file needs it to be open for writing.
    LocksByMode,
    NoLocks,
    SyncFails(c_int),
}

thread_local!(static QUIRK: Cell<Quirk> = const { Cell::new(Quirk::None) });

fn fail(code: c_int) -> c_int {
    // SAFETY: the address is that of this thread's `errno`.
    unsafe { *libc::__errno_location() = code };
    -1
}

#[unsafe(no_mangle)]
extern "C" fn flock(file: c_int, operation: c_int) -> c_int {
    let is_file = || fs::metadata(format!("/proc/self/fd/{file}")).is_ok_and(|it| it.is_file());
    // SAFETY: it takes no pointer.
    let read_only = || unsafe { libc::fcntl(file, libc::F_GETFL) } & libc::O_ACCMODE == 0;
    match QUIRK.get() {
        Quirk::NoLocks => fail(libc::ENOLCK),
        Quirk::LocksByMode if operation & libc::LOCK_EX != 0 && read_only() && is_file() => {
            fail(libc::EBADF)
        }
        // SAFETY: it takes no pointer.
        _ => unsafe { libc::syscall(libc::SYS_flock, file, operation) as c_int },
    }
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    match QUIRK.get() {
        Quirk::SyncFails(code) => fail(code),
        // SAFETY: it takes no pointer.
        _ => unsafe { libc::syscall(libc::SYS_fsync, file) as c_int },
    }
}

#[test]
fn on_nfs_a_killed_saves_leftover_is_removed_and_a_live_ones_file_is_not() {
    let scratch = tempfile::tempdir().unwrap();
    let create = |name| fs::File::create(scratch.path().join(name)).unwrap();
    let (_, live) = (create(".paceline-dead.tmp"), create(".paceline-live.tmp"));
    QUIRK.set(Quirk::LocksByMode);
    live.lock().unwrap();
    let leftover = fs::File::open(scratch.path().join(".paceline-dead.tmp")).unwrap();
    assert!(leftover.try_lock().is_err());
    Folder::new(scratch.path()).save(&checkpoint()).unwrap();
    assert_eq!(names(&scratch), [".paceline-live.tmp", "checkpoint-00000001.safetensors"]);
}

#[test]
fn a_save_needs_neither_locks_nor_a_sync_but_a_sync_that_fails_is_an_error() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = Folder::new(scratch.path().join("saves"));
    for quirk in [Quirk::SyncFails(libc::ENOTSUP), Quirk::SyncFails(libc::EINVAL), Quirk::NoLocks] {
        QUIRK.set(quirk);
        let _lock = folder.lock().unwrap();
        assert_eq!(folder.save(&checkpoint()).unwrap(), folder.resume().unwrap().unwrap().path);
    }
    QUIRK.set(Quirk::SyncFails(libc::EIO));
    assert!(folder.save(&checkpoint()).unwrap_err().to_string().starts_with("cannot write"));
    assert_eq!(names(scratch.path().join("saves")).len(), 3);
}
