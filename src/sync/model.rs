//! Stand-ins that loom can see into, each no stronger than what it replaces.
//!
//! loom switches threads only at its own operations, and records no ordering for a standard
//! `Mutex`. So a stand-in does one loom operation, which gives it a place in the schedule and its
//! ordering, and then at once moves the payload under a standard mutex that is never contended.

mod weaken;

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Mutex;
use std::time::Duration;

use loom::sync::atomic as plain;

use super::Ordering::{self, AcqRel, Acquire, Relaxed};
use weaken::Strength;

pub(crate) use loom::hint::spin_loop;
pub(crate) use loom::sync::Arc;
pub(crate) use loom::thread;
pub(crate) use weaken::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};

/// Stands in for `ArcSwap`. The outer, standard `Arc` plays its debt slot: it keeps a value alive
/// from the load of its address until the count is raised.
#[derive(Debug)]
pub(crate) struct Swap<T> {
    /// Counts the attempts to swap.
    order: plain::AtomicUsize,
    value: Mutex<std::sync::Arc<Arc<T>>>,
}

impl<T> Swap<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { order: plain::AtomicUsize::new(0), value: Mutex::new(Arc::new(value).into()) }
    }

    pub(crate) fn load(&self) -> impl Deref<Target = Arc<T>> + use<T> {
        // The real load is sequentially consistent, so never stale; in loom only a
        // read-modify-write promises that. Acquire: pairs with `compare_and_swap`.
        self.order.fetch_add(0, Acquire);
        self.value.lock().unwrap().clone()
    }

    pub(crate) fn load_full(&self) -> Arc<T> {
        Arc::clone(&self.load())
    }

    #[track_caller]
    pub(crate) fn compare_and_swap(&self, current: &Arc<T>, next: Arc<T>) -> bool {
        // AcqRel: pairs with `load` and with other swaps.
        self.order.fetch_add(1, AcqRel);
        let mut value = self.value.lock().unwrap();
        let same = weaken::lost() == Some(Strength::Guard) || Arc::ptr_eq(&value, current);
        // Dropping a loom `Arc` can switch threads, so it must happen after the unlock.
        let mut spare = std::sync::Arc::new(next);
        if same {
            std::mem::swap(&mut *value, &mut spare);
        }
        drop(value);
        same
    }
}

/// Stands in for arc-swap's `Cache`, which reads the address with no ordering, and may so keep a
/// value that has been replaced.
pub(crate) struct CachedSwap<T> {
    swap: Swap<T>,
    /// What each thread has loaded, newest last.
    loads: Mutex<Vec<std::sync::Arc<Loaded<T>>>>,
}

struct Loaded<T> {
    thread: thread::ThreadId,
    attempts: usize,
    value: std::sync::Arc<Arc<T>>,
}

impl<T> CachedSwap<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { swap: Swap::new(value), loads: Mutex::default() }
    }

    pub(crate) fn load(&self) -> impl Deref<Target = Arc<T>> + use<T> {
        self.latest().1
    }

    /// The attempts so far, and the value. As `Swap::load`, but by a read-modify-write that fails,
    /// and so adds no store for the relaxed load to choose from.
    fn latest(&self) -> (usize, std::sync::Arc<Arc<T>>) {
        // Acquire: pairs with `Swap::compare_and_swap`.
        let attempts = self.swap.order.compare_exchange(usize::MAX, 0, Acquire, Acquire);
        (attempts.unwrap_err(), self.swap.value.lock().unwrap().clone())
    }

    pub(crate) fn with<R>(&self, look: impl FnOnce(&Arc<T>) -> R) -> R {
        let thread = thread::current().id();
        let last = self.loads.lock().unwrap().iter().rfind(|it| it.thread == thread).cloned();
        let kept = last.filter(|it| it.attempts == self.swap.order.load(Relaxed));
        look(&kept.map(|it| it.value.clone()).unwrap_or_else(|| {
            let (attempts, value) = self.latest();
            let loaded = Loaded { thread, attempts, value: value.clone() };
            self.loads.lock().unwrap().push(loaded.into());
            value
        }))
    }
}

impl<T> Deref for CachedSwap<T> {
    type Target = Swap<T>;

    fn deref(&self) -> &Swap<T> {
        &self.swap
    }
}

/// Stands in for atomic_float's `AtomicF32`, whose addition is also a loop that swaps bits.
#[derive(Debug)]
pub(crate) struct AtomicF32(plain::AtomicU32);

impl AtomicF32 {
    pub(crate) fn new(value: f32) -> Self {
        Self(plain::AtomicU32::new(value.to_bits()))
    }

    pub(crate) fn load(&self, order: Ordering) -> f32 {
        f32::from_bits(self.0.load(order))
    }

    pub(crate) fn store(&self, value: f32, order: Ordering) {
        self.0.store(value.to_bits(), order);
    }

    pub(crate) fn fetch_add(&self, value: f32, order: Ordering) -> f32 {
        let add = |bits| Some((f32::from_bits(bits) + value).to_bits());
        // Relaxed: a failed attempt only tries again.
        f32::from_bits(self.0.fetch_update(order, Relaxed, add).unwrap())
    }
}

/// Stands in for crossbeam's `AtomicCell` of a pointer.
#[derive(Debug, Default)]
pub(crate) struct AtomicCell<T> {
    order: plain::AtomicUsize,
    value: Mutex<T>,
}

impl<T> AtomicCell<T> {
    pub(crate) const fn is_lock_free() -> bool {
        true
    }

    pub(crate) fn swap(&self, value: T) -> T {
        // AcqRel: pairs with other swaps, as in crossbeam.
        self.order.fetch_add(0, AcqRel);
        std::mem::replace(&mut self.value.lock().unwrap(), value)
    }
}

/// Stands in for once_cell's `OnceBox`: racing threads each make a value, and the first stays.
pub(crate) struct OnceBox<T> {
    set: plain::AtomicBool,
    value: std::sync::OnceLock<Box<T>>,
}

impl<T> OnceBox<T> {
    pub(crate) fn new() -> Self {
        Self { set: plain::AtomicBool::new(false), value: std::sync::OnceLock::new() }
    }

    pub(crate) fn get(&self) -> Option<&T> {
        // Acquire: pairs with the exchange in `get_or_init`.
        self.set.load(Acquire).then(|| &**self.value.get().unwrap())
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> Box<T>) -> &T {
        let value = make();
        // AcqRel: pairs with `get`, and with the exchange of a thread that loses.
        let _ = self.set.compare_exchange(false, true, AcqRel, Acquire);
        self.value.get_or_init(|| value)
    }
}

/// Stands in for a `OnceBox` whose value is the same whoever makes it. loom does not see it, which
/// keeps the models small.
pub(crate) struct Memo<T>(std::sync::OnceLock<Box<T>>);

impl<T> Memo<T> {
    pub(crate) fn new() -> Self {
        Self(std::sync::OnceLock::new())
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.0.get().map(Box::as_ref)
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> Box<T>) -> &T {
        self.0.get_or_init(make)
    }
}

/// Stands in for crossbeam's `ArrayQueue`.
#[derive(Debug)]
pub(crate) struct ArrayQueue<T> {
    order: plain::AtomicUsize,
    capacity: usize,
    items: Mutex<VecDeque<T>>,
}

impl<T> ArrayQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { order: plain::AtomicUsize::new(0), capacity, items: Mutex::default() }
    }

    pub(crate) fn push(&self, item: T) -> Result<(), T> {
        // AcqRel: pairs with `pop`, as the stamps of the real queue's slots do.
        self.order.fetch_add(0, AcqRel);
        let mut items = self.items.lock().unwrap();
        if items.len() == self.capacity {
            return Err(item);
        }
        items.push_back(item);
        Ok(())
    }

    pub(crate) fn pop(&self) -> Option<T> {
        // Acquire: pairs with `push`.
        self.order.fetch_add(0, Acquire);
        self.items.lock().unwrap().pop_front()
    }

    pub(crate) fn is_full(&self) -> bool {
        // Acquire: the real loads are sequentially consistent; pairs with `push`.
        self.order.fetch_add(0, Acquire);
        self.items.lock().unwrap().len() == self.capacity
    }
}

/// Stands in for thread parking. It never times out, so a lost wake-up is a deadlock.
#[derive(Clone, Debug)]
pub(crate) struct Parker(std::sync::Arc<loom::sync::Notify>);

impl Parker {
    pub(crate) fn new() -> Self {
        Self(loom::sync::Notify::new().into())
    }

    pub(crate) fn park(&self, _timeout: Option<Duration>) {
        self.0.wait();
    }

    pub(crate) fn unpark(&self) {
        self.0.notify();
    }
}
