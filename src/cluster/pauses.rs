//! Time that the sweeper itself missed, which is not held against the nodes.
//!
//! When the process stands still, heartbeats cannot be recorded either. So the sweep that finds a
//! long gap counts none of it. Later sweeps count one interval of it, and twice as much for each
//! further gap in a row: if every sweep is late, a dead node still fails within a few.

use std::time::Duration;

use crate::clock::Time;

/// Gaps remembered. Older ones count in full.
const REMEMBERED: usize = 64;

#[derive(Clone, Copy)]
struct SweeperPause {
    start: Time,
    end: Time,
    /// The most of it that counts as silence.
    charge: Duration,
}

#[derive(Clone)]
pub(super) struct SweeperPauses {
    last_sweep: Time,
    /// Oldest first.
    pauses: Vec<SweeperPause>,
}

impl SweeperPauses {
    pub(super) fn new(now: Time) -> Self {
        Self { last_sweep: now, pauses: Vec::new() }
    }

    /// After a sweep at `now`, which was due `interval` after the last one.
    pub(super) fn after_sweep(&self, now: Time, interval: Option<Duration>) -> Self {
        let (start, mut pauses) = (self.last_sweep, self.pauses.clone());
        if let Some(interval) = interval.filter(|it| now.since(start) > it.saturating_mul(2)) {
            let previous = pauses.last().filter(|pause| pause.end == start);
            let charge = previous.map_or(interval, |pause| pause.charge.saturating_mul(2));
            pauses.push(SweeperPause { start, end: now, charge });
            pauses.drain(..pauses.len().saturating_sub(REMEMBERED));
        }
        Self { last_sweep: start.max(now), pauses }
    }

    /// The time from `beat` to `now` that counts as silence.
    #[inline]
    pub(super) fn silence(&self, beat: Time, now: Time) -> Duration {
        let pauses = self.pauses.iter().rev().take_while(|pause| pause.end > beat);
        pauses.fold(now.since(beat), |silence, pause| {
            let counted_until = pause.start + pause.charge.min(now.since(pause.end));
            silence.saturating_sub(pause.end.min(now).since(counted_until.max(beat)))
        })
    }
}
