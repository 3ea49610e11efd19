//! Resting a device that keeps failing, and probing it afterwards.
//!
//! A device that fails fast looks idle and quick, and would draw every job. After some failures in
//! a row it gets a time before which it takes none. Whoever places the first job after that swaps
//! the time for a mark that lies centuries ahead, so one probe runs at a time, however long it
//! takes. A success clears the mark, a failure sets a new time, and a probe that ends with no
//! verdict, or never began, leaves the next one due at once.
//!
//! Every access is relaxed: this only steers placement.

use std::time::Duration;

use super::load::Load;
use super::record::Record;
use crate::clock::Time;
use crate::sync::Ordering::Relaxed;
use crate::table::Value;

/// A rest doubles with each failed probe, this many times.
const DOUBLINGS: u64 = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Rest {
    pub(super) after_failures: u32,
    pub(super) length: Duration,
}

impl Rest {
    #[inline]
    pub(super) fn is_resting(load: &Load, now: Time) -> bool {
        now.pack() < load.rest_until.load(Relaxed)
    }

    /// Whether a job may go to the device: it is trusted, or this caller won the probe.
    #[inline]
    pub(super) fn let_in(load: &Load, now: Time) -> bool {
        let probe = |until| (1..=now.pack()).contains(&until).then(|| mark(now));
        matches!(load.rest_until.fetch_update(Relaxed, Relaxed, probe), Ok(_) | Err(0))
    }

    /// Makes a probe due again, if the job that was let in at `placed` still stands as the probe.
    #[inline]
    pub(super) fn let_out(load: &Load, placed: Time) {
        if load.rest_until.load(Relaxed) == mark(placed) {
            let _ = load.rest_until.compare_exchange(mark(placed), placed.pack(), Relaxed, Relaxed);
        }
    }

    pub(super) fn failed(&self, load: &Load, record: &Record, placed: Time, now: Time) {
        // Jobs that were already there when the rest began fail together, and count as one.
        if placed.pack() < record.rested_at.load(Relaxed) {
            return;
        }
        let failures = record.failures_in_a_row.fetch_add(1, Relaxed) + 1;
        if let Some(probes) = failures.checked_sub(self.after_failures.into()) {
            let length = self.length.saturating_mul(1 << probes.min(DOUBLINGS));
            record.rested_at.store(now.pack().saturating_add(1), Relaxed);
            load.rest_until.store((now + length).pack(), Relaxed);
        }
    }

    #[inline]
    pub(super) fn succeeded(load: &Load, record: &Record) {
        for word in [&record.failures_in_a_row, &record.rested_at, &load.rest_until] {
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
