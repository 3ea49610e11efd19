//! Noticing a `fork`.
//!
//! A forked child has a copy of its parent's memory and files, and only the thread that forked. So
//! whatever has threads notes its [`Process`], and in any other neither waits for them nor takes a
//! lock that one of them may have held. Handlers that the C library runs around each fork count the
//! forks, so a check is one load. They also close the files that no child may keep.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::Ordering::Relaxed;
use super::Statistic;
use crate::error::{Error, Result};
use system::{Descriptor, HasDescriptor};

/// The forks that lie between the first process and this one. Relaxed: it changes only in a new
/// child, which has one thread.
static DEPTH: Statistic = Statistic::new(0);
/// The descriptor of each [`CloseOnFork`] of this process. A fork holds the lock throughout.
static OPEN: Mutex<Vec<Descriptor>> = Mutex::new(Vec::new());

/// Tells a process from its forked descendants, which are the only others that see its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(u64);

impl Process {
    pub(crate) fn current() -> Self {
        system::watch_forks();
        Self(DEPTH.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        self.0 == DEPTH.load(Relaxed)
    }

    /// Refuses a forked child the use of `what`: "the applier", say.
    #[inline]
    pub(crate) fn require(self, what: &'static str) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(Error::Forked { what }) }
    }
}

/// While this lives, no thread forks. So no child inherits a lock that is only taken meanwhile.
pub(crate) struct ForkGuard {
    open: MutexGuard<'static, Vec<Descriptor>>,
}

impl ForkGuard {
    pub(crate) fn new() -> Self {
        system::watch_forks();
        Self { open: OPEN.lock().unwrap_or_else(PoisonError::into_inner) }
    }
}

/// A file or a socket that each forked child closes at once, and must not use. A child's copy would
/// keep a lock or a port taken after the parent has died. Making and dropping one takes a
/// [`ForkGuard`], so neither can be done under another.
pub(crate) struct CloseOnFork<T: HasDescriptor> {
    file: ManuallyDrop<T>,
    process: Process,
}

impl<T: HasDescriptor> CloseOnFork<T> {
    /// No thread forks during `open`, so no child has the file without knowing to close it.
    pub(crate) fn open(open: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<Self> {
        let mut guard = ForkGuard::new();
        let file = open()?;
        guard.open.push(file.descriptor());
        Ok(Self { file: ManuallyDrop::new(file), process: Process::current() })
    }
}

impl<T: HasDescriptor> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.file
    }
}

impl<T: HasDescriptor> DerefMut for CloseOnFork<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.file
    }
}

impl<T: HasDescriptor> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        // In a child the descriptor is closed, and its number may be another file's by now.
        if self.process.is_current() {
            // The guard outlives the descriptor, which a child would otherwise keep.
            let mut guard = ForkGuard::new();
            guard.open.retain(|it| *it != self.file.descriptor());
            // SAFETY: nothing uses the field after this drop.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

#[cfg(unix)]
mod system {
    use std::cell::Cell;
    use std::mem::ManuallyDrop;
    use std::os::fd::{AsRawFd, RawFd};
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

    use super::{DEPTH, ForkGuard};

    pub(crate) type Descriptor = RawFd;

    pub(crate) trait HasDescriptor {
        fn descriptor(&self) -> Descriptor;
    }

    impl<T: AsRawFd> HasDescriptor for T {
        fn descriptor(&self) -> Descriptor {
            self.as_raw_fd()
        }
    }

    static WATCHING: AtomicBool = AtomicBool::new(false);

    thread_local! {
        /// The guard of a fork that this thread is making. With no destructor, it is there for
        /// as long as the thread is.
        static FORKING: Cell<Option<ManuallyDrop<ForkGuard>>> = const { Cell::new(None) };
    }

    /// A `Once` could be inherited half done, and would then hang. So racing threads each add the
    /// handlers, and those do nothing the second time round.
    pub(super) fn watch_forks() {
        // Acquire: pairs with the release below, so the handlers are in place.
        if !WATCHING.load(Acquire) {
            // SAFETY: the handlers take no argument, and do not unwind.
            let refused = unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
            WATCHING.store(refused == 0, Release);
        }
    }

    extern "C" fn before() {
        // A handler cannot add handlers. Release: pairs with the acquire in `watch_forks`.
        WATCHING.store(true, Release);
        FORKING.set(FORKING.take().or_else(|| Some(ManuallyDrop::new(ForkGuard::new()))));
    }

    extern "C" fn parent() {
        drop(FORKING.take().map(ManuallyDrop::into_inner));
    }

    extern "C" fn child() {
        let Some(mut guard) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
        // Relaxed: there is no other thread.
        DEPTH.fetch_add(1, Relaxed);
        for descriptor in guard.open.drain(..) {
            // SAFETY: a `CloseOnFork` owns it, and in this process neither uses nor closes it.
            unsafe { libc::close(descriptor) };
        }
    }
}

/// Other systems do not fork.
#[cfg(not(unix))]
mod system {
    pub(crate) type Descriptor = u8;

    pub(crate) trait HasDescriptor {
        fn descriptor(&self) -> Descriptor {
            0
        }
    }

    impl<T> HasDescriptor for T {}

    pub(super) fn watch_forks() {}
}
