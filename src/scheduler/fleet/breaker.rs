//! A circuit breaker: it rests a device that keeps failing, and probes it afterwards.
//!
//! A device that fails fast looks idle and quick, and would draw every job. After some failures in
//! a row it gets a time before which it takes none. Whoever places the first job after that swaps
//! the time for a mark that lies centuries ahead, so one probe runs at a time, however long it
//! takes. A success clears the mark, a failure sets a new time, and a probe that ends with no
//! verdict, or never began, leaves the next one due at once.
//!
//! Every access is relaxed: this only steers placement.

use std::time::Duration;

use crate::clock::Time;
use crate::sync::{AtomicU64, Ordering::Relaxed};
use crate::table::Value;

/// A rest doubles with each failed probe, this many times.
const DOUBLINGS: u64 = 5;

/// When a breaker trips, and for how long.
#[derive(Clone, Copy, Debug)]
pub(super) struct BreakerSettings {
    pub(super) after_failures: u32,
    pub(super) length: Duration,
}

#[derive(Default)]
pub(super) struct CircuitBreaker {
    /// The end of the rest, a probe's mark, or zero while the device is trusted.
    until: AtomicU64,
    failures_in_a_row: AtomicU64,
    /// Just after the last rest began, or zero.
    tripped_at: AtomicU64,
}

impl CircuitBreaker {
    #[inline]
    pub(super) fn is_resting(&self, now: Time) -> bool {
        now.pack() < self.until.load(Relaxed)
    }

    /// Whether a job may go to the device: it is trusted, or this caller won the probe.
    #[inline]
    pub(super) fn let_in(&self, now: Time) -> bool {
        let probe = |until| (until != 0 && until <= now.pack()).then(|| mark(now));
        matches!(self.until.fetch_update(Relaxed, Relaxed, probe), Ok(_) | Err(0))
    }

    /// Makes a probe due again, if the job that was let in at `placed` still stands as the probe.
    #[inline]
    pub(super) fn let_out(&self, placed: Time) {
        if self.until.load(Relaxed) == mark(placed) {
            let _ = self.until.compare_exchange(mark(placed), placed.pack(), Relaxed, Relaxed);
        }
    }

    pub(super) fn failed(&self, rest: BreakerSettings, placed: Time, now: Time) {
        // Jobs that were already there when the rest began fail together, and count as one.
        if placed.pack() < self.tripped_at.load(Relaxed) {
            return;
        }
        let failures = self.failures_in_a_row.fetch_add(1, Relaxed) + 1;
        if let Some(probes) = failures.checked_sub(rest.after_failures.into()) {
            let length = rest.length.saturating_mul(1 << probes.min(DOUBLINGS));
            self.tripped_at.store(now.pack().saturating_add(1), Relaxed);
            self.until.store((now + length).pack(), Relaxed);
        }
    }

    #[inline]
    pub(super) fn succeeded(&self) {
        for word in [&self.failures_in_a_row, &self.tripped_at, &self.until] {
            if word.load(Relaxed) != 0 {
                word.store(0, Relaxed);
            }
        }
    }
}

/// Stands for the probe that was let in at `placed`. A rest lies between it and any job before it,
/// so the time tells them apart.
#[inline]
fn mark(placed: Time) -> u64 {
    1 << 63 | placed.pack()
}
