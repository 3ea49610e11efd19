//! The primitives of a normal build.

use std::ops::Deref;
use std::time::Duration;

use arc_swap::ArcSwap;

pub(crate) use atomic_float::AtomicF32;
pub(crate) use crossbeam::atomic::AtomicCell;
pub(crate) use crossbeam::queue::ArrayQueue;
pub(crate) use once_cell::race::OnceBox;
pub(crate) use std::hint::spin_loop;
pub(crate) use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
pub(crate) use std::thread;

/// A value that is worked out at its first use, and is the same whoever does that.
pub(crate) type Memo<T> = OnceBox<T>;

/// An immutable value that readers load and writers replace whole.
///
/// A load acquires what the swap that stored its value released.
#[derive(Debug)]
pub(crate) struct Swap<T>(pub(super) ArcSwap<T>);

impl<T> Swap<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ArcSwap::from_pointee(value))
    }

    /// The current value, for a short look: a thread has only eight cheap guards.
    #[inline]
    pub(crate) fn load(&self) -> impl Deref<Target = Arc<T>> + use<T> {
        self.0.load()
    }

    /// The current value, to keep.
    #[inline]
    pub(crate) fn load_full(&self) -> Arc<T> {
        self.0.load_full()
    }

    /// Stores `next` if the value is still `current`. Values compare by address, which the
    /// borrow of `current` keeps from being reused.
    ///
    /// After a success the reference count of `current` includes every guard still on it.
    pub(crate) fn compare_and_swap(&self, current: &Arc<T>, next: Arc<T>) -> bool {
        Arc::ptr_eq(&self.0.compare_and_swap(current, next), current)
    }
}

/// Puts one thread to sleep, and wakes it with no mutex in between.
#[derive(Clone, Debug)]
pub(crate) struct Parker(thread::Thread);

impl Parker {
    /// A parker for the calling thread.
    pub(crate) fn new() -> Self {
        Self(thread::current())
    }

    /// Sleeps until `unpark` or the timeout. It may also return early.
    pub(crate) fn park(&self, timeout: Option<Duration>) {
        match timeout {
            Some(timeout) => thread::park_timeout(timeout),
            None => thread::park(),
        }
    }

    pub(crate) fn unpark(&self) {
        self.0.unpark();
    }
}
