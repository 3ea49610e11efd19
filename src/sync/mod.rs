//! The only module that names atomics, `ArcSwap` and waiting, so that loom can replace them.
//!
//! `real` and `model` export the same names. The rest of this module, and of the crate, is
//! compiled unchanged over either.

mod average;
#[cfg_attr(not(paceline_loom), path = "real.rs")]
#[cfg_attr(paceline_loom, path = "model.rs")]
mod backend;
mod background;
#[cfg(not(paceline_loom))]
mod cached;
mod counters;
mod fork;
mod home;
mod signal;
mod spares;
mod threads;

pub(crate) use average::Average;
pub(crate) use backend::*;
pub use background::Background;
#[cfg(not(paceline_loom))]
pub(crate) use cached::CachedSwap;
pub(crate) use counters::ALL_HOMES;
pub use counters::StripedCounters;
pub(crate) use crossbeam::utils::CachePadded;
pub(crate) use fork::{CloseOnFork, ForkGuard, Process};
#[cfg(paceline_loom)]
pub use home::Homes;
pub(crate) use home::home;
pub use signal::{Deadline, Signal};
pub(crate) use spares::{InlineSpares, Spares};
pub(crate) use std::sync::atomic::Ordering;
pub use threads::{Pass, Threads};

/// A counter that no protocol depends on. loom does not see it, which keeps the models small.
pub(crate) type Statistic = std::sync::atomic::AtomicU64;

/// Whether this build runs under loom. Pages, pools and patience shrink there.
pub(crate) const LOOM: bool = cfg!(paceline_loom);

impl<T> Swap<T> {
    /// Replaces the value with `next(current)`, retrying until no other writer gets in between.
    pub(crate) fn update(&self, mut next: impl FnMut(&T) -> T) {
        loop {
            let current = self.load_full();
            if self.compare_and_swap(&current, Arc::new(next(&current))) {
                return;
            }
        }
    }
}

/// A number that no other call in this process returns.
pub(crate) fn unique() -> u64 {
    static NEXT: Statistic = Statistic::new(1);
    // Relaxed: only the atomicity matters.
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// A number that no other call, in this process or another, is likely ever to return.
pub(crate) fn random() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    // Forked siblings have the same keys and the same counter, and process ids are reused.
    RandomState::new().hash_one((unique(), std::process::id(), std::time::Instant::now()))
}
