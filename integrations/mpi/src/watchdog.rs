//! Ends the process if one MPI call outlasts the timeout. MPI cannot cancel a collective, so
//! there is no returning from it; `mpirun` then ends the other ranks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Looks within one timeout. They are counted, so a job that is suspended whole loses only one.
const LOOKS: u32 = 10;
/// As `timeout(1)` gives.
const EXIT_CODE: i32 = 124;

#[derive(Debug)]
pub(crate) struct Watchdog {
    /// Rises on entering and on leaving a call, so it is odd inside one. Only the world's thread
    /// writes it. Relaxed: it publishes nothing.
    turn: Arc<AtomicU64>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    /// The process that has the thread.
    process: u32,
}

impl Watchdog {
    pub(crate) fn start(timeout: Duration) -> std::io::Result<Self> {
        let (turn, (stop, stopped)) = (Arc::new(AtomicU64::new(0)), mpsc::channel());
        let watched = turn.clone();
        let thread = thread::Builder::new().name("paceline-mpi".into()).spawn(move || {
            let (mut last, mut looks) = (0, 0);
            while stopped.recv_timeout(timeout / LOOKS) == Err(RecvTimeoutError::Timeout) {
                let turn = watched.load(Relaxed);
                looks = if turn == last && turn % 2 == 1 { looks + 1 } else { 0 };
                last = turn;
                if looks == LOOKS {
                    let message = format!(
                        "paceline-mpi: waited {timeout:?} for another rank; ending the job\n"
                    );
                    exit(&message);
                }
            }
        })?;
        Ok(Self { turn, thread: Some((stop, thread)), process: std::process::id() })
    }

    pub(crate) fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    #[inline]
    pub(crate) fn watch<T>(&self, call: impl FnOnce() -> T) -> T {
        let turn = self.turn.load(Relaxed);
        self.turn.store(turn + 1, Relaxed);
        let result = call();
        self.turn.store(turn + 2, Relaxed);
        result
    }
}

/// Takes no lock and runs no exit handler: the thread that is stuck in MPI may hold stderr's lock,
/// and a handler may call MPI.
#[allow(unsafe_code)]
fn exit(message: &str) -> ! {
    // SAFETY: `write` reads only the bytes of `message`, and `_exit` takes no pointer.
    unsafe {
        libc::write(2, message.as_ptr().cast(), message.len() as _);
        libc::_exit(EXIT_CODE)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if self.is_forked() {
            std::mem::forget(self.thread.take());
        } else if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
