//! Freezes a thread wherever it is, with a signal handler that blocks.
//!
//! The system allocator has locks of its own, which the guarantees leave out. So a thread that is
//! signalled inside it freezes on its way out.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, compiler_fence};
use std::time::{Duration, Instant};
use std::{mem, ptr};

const RUNNING: u32 = 0;
const FROZEN: u32 = 1;
const THAWING: u32 = 2;

thread_local! {
    // Constant and with no destructor, so a signal handler may use them.
    static FREEZER: Cell<Option<&'static Freezer>> = const { Cell::new(None) };
    static ALLOCATING: AtomicBool = const { AtomicBool::new(false) };
    static DEFERRED: AtomicBool = const { AtomicBool::new(false) };
}

pub struct Freezer {
    thread: AtomicU64,
    state: AtomicU32,
    /// A thread that has been frozen this long thaws by itself.
    patience: Duration,
}

impl Freezer {
    pub fn new(patience: Duration) -> &'static Self {
        static HANDLER: Once = Once::new();
        // SAFETY: zeros are a valid `sigaction`, and the handler is async-signal-safe: it uses
        // only atomics, the monotonic clock and futexes, and puts `errno` back.
        HANDLER.call_once(|| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_signal as extern "C" fn(i32) as usize;
            action.sa_flags = libc::SA_RESTART;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &action, ptr::null_mut()), 0);
        });
        Box::leak(Box::new(Self { thread: 0.into(), state: RUNNING.into(), patience }))
    }

    /// Makes the calling thread the one to freeze. It must outlive every call of `while_frozen`.
    pub fn adopt(&'static self) {
        FREEZER.set(Some(self));
        // SAFETY: it has no preconditions.
        self.thread.store(unsafe { libc::gettid() } as u64, SeqCst);
    }

    /// Freezes the thread and calls `work`. Says whether that ended with the thread still frozen.
    pub fn while_frozen(&self, work: impl FnOnce()) -> bool {
        let (process, thread) = (std::process::id(), self.thread.load(SeqCst));
        // SAFETY: it takes only numbers, and signals a thread of this process that has a handler.
        assert_eq!(unsafe { libc::syscall(libc::SYS_tgkill, process, thread, libc::SIGUSR1) }, 0);
        assert!(self.wait_out(RUNNING, Duration::from_secs(60)), "the thread did not freeze");
        work();
        let in_time = self.change(FROZEN, THAWING);
        self.wait_out(THAWING, Duration::from_secs(60));
        in_time
    }

    fn freeze(&self) {
        self.change(RUNNING, FROZEN);
        self.wait_out(FROZEN, self.patience);
        let _ = self.change(FROZEN, RUNNING) || self.change(THAWING, RUNNING);
    }

    fn change(&self, from: u32, to: u32) -> bool {
        let changed = self.state.compare_exchange(from, to, SeqCst, SeqCst).is_ok();
        self.futex(libc::FUTEX_WAKE, 2);
        changed
    }

    /// Waits while the state is `state`. Gives `false` at the timeout.
    fn wait_out(&self, state: u32, timeout: Duration) -> bool {
        let began = Instant::now();
        while self.state.load(SeqCst) == state {
            if began.elapsed() > timeout {
                return false;
            }
            self.futex(libc::FUTEX_WAIT, state);
        }
        true
    }

    fn futex(&self, operation: i32, value: u32) {
        let nap = libc::timespec { tv_sec: 0, tv_nsec: 50_000_000 };
        // SAFETY: the word and the timeout outlive the call, and `errno` is this thread's own.
        unsafe {
            let errno = *libc::__errno_location();
            libc::syscall(libc::SYS_futex, self.state.as_ptr(), operation, value, &raw const nap);
            *libc::__errno_location() = errno;
        }
    }
}

extern "C" fn on_signal(_: i32) {
    if ALLOCATING.with(|it| it.load(SeqCst)) {
        DEFERRED.with(|it| it.store(true, SeqCst));
    } else if let Some(freezer) = FREEZER.get() {
        freezer.freeze();
    }
}

fn unfrozen<T>(work: impl FnOnce() -> T) -> T {
    let mark = |allocating| {
        // The handler runs on this thread, so only the compiler could reorder what it sees.
        compiler_fence(SeqCst);
        ALLOCATING.with(|it| it.store(allocating, Relaxed));
        compiler_fence(SeqCst);
    };
    mark(true);
    let result = work();
    mark(false);
    if DEFERRED.with(|it| it.load(Relaxed) && it.swap(false, Relaxed)) {
        on_signal(libc::SIGUSR1);
    }
    result
}

struct Deferring;

#[global_allocator]
static ALLOCATOR: Deferring = Deferring;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Deferring {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps this method's contract.
        unfrozen(|| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps this method's contract.
        unfrozen(|| unsafe { System.dealloc(pointer, layout) })
    }
}
