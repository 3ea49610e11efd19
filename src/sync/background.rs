//! A thread that stops when its owner drops it.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{AtomicBool, Deadline, LOOM, Ordering, Process, Signal, thread};
use crate::error::{Error, Result};

/// Owns a thread. Dropping it asks the thread to stop, and waits until it has.
///
/// A forked child does not have the thread, and never drops what the thread owns.
#[derive(Debug)]
pub struct Background {
    control: Arc<Control>,
    thread: Option<thread::JoinHandle<()>>,
    process: Process,
}

/// The thread's end of a [`Background`].
#[derive(Debug, Default)]
pub struct Control {
    stop: AtomicBool,
    signal: Signal,
}

impl Background {
    /// Runs `body` on a thread named `paceline-{name}`.
    pub fn spawn(name: &str, body: impl FnOnce(&Control) + Send + 'static) -> Result<Self> {
        let control = Arc::new(Control::default());
        let (theirs, process) = (Arc::clone(&control), Process::current());
        let (starting, started) = mpsc::channel::<()>();
        let thread = thread::Builder::new()
            .name(format!("paceline-{name}"))
            .spawn(move || {
                drop(starting);
                body(&theirs);
            })
            .map_err(|source| Error::io(format!("start the {name} thread"), source))?;
        // A starting thread holds a lock of the standard library's. If our caller forked meanwhile,
        // no thread could ever start in the child.
        if !LOOM {
            let _ = started.recv_timeout(Duration::from_secs(1));
        }
        Ok(Self { control, thread: Some(thread), process })
    }

    /// The process that has the thread.
    #[inline]
    pub(crate) fn process(&self) -> Process {
        self.process
    }

    /// Makes a waiting thread poll again. It never blocks.
    #[inline]
    pub(crate) fn wake(&self) {
        self.control.signal.notify();
    }

    /// Asks the thread to stop and does not wait, for one that is stuck in the user's code.
    #[cfg(not(paceline_loom))]
    pub(crate) fn abandon(mut self) {
        self.thread = None;
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The handle may name one of the child's own threads by now.
            return std::mem::forget(self.thread.take());
        }
        // Release: pairs with the acquire in `Control::stopping`.
        self.control.stop.store(true, Ordering::Release);
        self.wake();
        // A callback on the thread may drop the last owner, and a thread cannot join itself.
        let others = |it: &thread::JoinHandle<()>| it.thread().id() != thread::current().id();
        if let Some(thread) = self.thread.take().filter(others) {
            // The panic hook has already reported a panic of the thread.
            let _ = thread.join();
        }
    }
}

impl Control {
    /// Whether the owner has asked the thread to stop.
    pub(crate) fn stopping(&self) -> bool {
        // Acquire: pairs with the release in `Background::drop`.
        self.stop.load(Ordering::Acquire)
    }

    /// Waits for `poll` to give work. Gives `None` at the deadline, or once the thread should stop
    /// and no work that came before the request is left.
    pub fn wait<T>(&self, deadline: Deadline, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        let work_or_stop = || {
            let stopping = self.stopping();
            poll().map(Some).or(stopping.then_some(None))
        };
        self.signal.wait(deadline, work_or_stop).flatten()
    }
}
