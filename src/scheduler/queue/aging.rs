//! The order in which a taker walks the lanes, so that none starves.
//!
//! Lanes are served in order. After some jobs comes a *boost*, which walks them backwards, from the
//! one before the last that got it. The jobs that it passes over, for want of room just then, are
//! still owed it: they are tried before all others until one of their lane has gone.
//!
//! Every access is relaxed. Racing takers may miscount, or drop a debt until the lane's next turn.

use super::log::WalkVerdict::{self, Passed, Taken};
use crate::sync::{AtomicU64, Ordering::Relaxed};

/// The lanes, as a taker sees them.
pub(super) trait PriorityLanes {
    /// Tries the jobs of `lane`, oldest first, for as long as `goes_on` accepts their numbers.
    fn walk(&mut self, lane: usize, goes_on: impl FnMut(u64) -> bool) -> WalkVerdict;
}

pub(super) struct Aging {
    patience: u64,
    /// The jobs handed out in order since the last boost.
    in_order: AtomicU64,
    /// The lane that got it.
    boosted: AtomicU64,
    /// A bit for each lane that is owed one.
    owed: AtomicU64,
    /// For each of those, it is owed to the jobs with numbers below this.
    owed_below: Box<[AtomicU64]>,
}

impl Aging {
    /// For 64 lanes at most.
    pub(super) fn new(lanes: usize, patience: u64) -> Self {
        let [in_order, boosted, owed] = [0; 3].map(AtomicU64::new);
        let owed_below = (0..lanes).map(|_| AtomicU64::new(0)).collect();
        Self { patience, in_order, boosted, owed, owed_below }
    }

    /// Walks the lanes until a job is taken, or a walk is stopped.
    #[inline(always)]
    pub(super) fn serve(&self, lanes: &mut impl PriorityLanes) {
        let owed = self.owed.load(Relaxed);
        if owed != 0 && self.repay(owed, lanes) != Passed {
            return;
        }
        let in_order = self.in_order.load(Relaxed);
        if in_order >= self.patience {
            return self.boost(lanes);
        }
        for lane in 0..self.owed_below.len() {
            match lanes.walk(lane, |_| true) {
                Passed => {}
                Taken => return self.in_order.store(in_order + 1, Relaxed),
                WalkVerdict::Stopped => return,
            }
        }
    }

    #[inline(never)]
    fn boost(&self, lanes: &mut impl PriorityLanes) {
        let (last, count) = (self.boosted.load(Relaxed) as usize, self.owed_below.len());
        // For each lane, a number above those of the jobs that were passed over.
        let mut passed = [0; u64::BITS as usize];
        for lane in (0..last).rev().chain((last..count).rev()) {
            let mut tried = 0;
            let verdict = lanes.walk(lane, |id| {
                (passed[lane], tried) = (tried, tried.max(id + 1));
                true
            });
            match verdict {
                Passed => passed[lane] = tried,
                WalkVerdict::Stopped => return,
                Taken => {
                    for lane in (0..count).filter(|&lane| passed[lane] > 0) {
                        self.owed_below[lane].store(passed[lane], Relaxed);
                        self.owed.fetch_or(1 << lane, Relaxed);
                    }
                    self.boosted.store(lane as u64, Relaxed);
                    return self.in_order.store(0, Relaxed);
                }
            }
        }
    }

    /// Tries the jobs that are owed a boost. A lane's debt ends with one, or if none is left.
    #[cold]
    fn repay(&self, owed: u64, lanes: &mut impl PriorityLanes) -> WalkVerdict {
        for lane in (0..self.owed_below.len()).filter(|lane| owed & 1 << lane != 0) {
            let (below, mut waiting, mut beyond) =
                (self.owed_below[lane].load(Relaxed), false, false);
            let verdict = lanes.walk(lane, |id| {
                (waiting, beyond) = (waiting || id < below, id >= below);
                !beyond
            });
            if !waiting || verdict == Taken {
                self.owed.fetch_and(!(1 << lane), Relaxed);
            }
            if verdict != Passed && !beyond {
                return verdict;
            }
        }
        Passed
    }
}
