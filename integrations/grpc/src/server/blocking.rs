//! Work and locks that may hold up a thread of the runtime.

use crate::wire::chunks::CHUNK;

/// Does `work` on so many `bytes`. If they are many, the thread first hands its other calls on.
pub(super) fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > CHUNK { tokio::task::block_in_place(work) } else { work() }
}

/// No holder of the server's locks leaves their contents half changed.
pub(super) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
