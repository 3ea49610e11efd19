//! Taking a job.
//!
//! A taker reserves a device first and claims the job second, giving the room back if another
//! taker or a cancellation came between. So a job is never hidden from others while one thread
//! finds out whether it can run.
//!
//! A device may go down between the two steps. So the taker looks at the device again after its
//! claim, and a sweep looks at the jobs after the loss, each behind a fence: one sees the other.

use std::sync::Arc;

use super::aging::PriorityLanes;
use super::board::JobBoard;
use super::entry::{JobEntry, JobState};
use super::log::WalkVerdict;
use crate::clock::Time;
use crate::scheduler::Reservation;
use crate::scheduler::fleet::Counter;
use crate::scheduler::job::Needs;
use crate::scheduler::timing::nanos_between;
use crate::sync::{Ordering::SeqCst, fence};

/// An attempt that a taker has won.
pub(super) struct JobClaim<T> {
    pub(super) entry: Arc<JobEntry<T>>,
    pub(super) state: JobState,
    pub(super) reservation: Reservation,
}

/// One taker's walk over the waiting jobs.
pub(super) struct Search<'a, T> {
    board: &'a JobBoard<T>,
    only: Option<u64>,
    now: Time,
    /// What the last job that had to wait needed. Equal jobs behind it need not be tried.
    blocked: Option<Needs>,
    /// Whether it put a job back, which a new walk may place elsewhere.
    again: bool,
    claim: Option<JobClaim<T>>,
}

impl<T> Search<'_, T> {
    /// Claims the first waiting job that has room: on the device `only`, or by the policy.
    #[inline(always)]
    pub(super) fn run(board: &JobBoard<T>, only: Option<u64>) -> Option<JobClaim<T>> {
        let now = board.now();
        board.sweep_if_due(now);
        let mut search = Search { board, only, now, blocked: None, again: true, claim: None };
        while std::mem::take(&mut search.again) {
            search.blocked = None;
            board.aging.serve(&mut search);
        }
        search.claim
    }

    #[inline(never)]
    fn try_job(&mut self, entry: Arc<JobEntry<T>>, waiting: JobState) -> WalkVerdict {
        let (board, only, now, work) = (self.board, self.only, self.now, &entry.job.work);
        let elsewhere = only.zip(work.needs.device).is_some_and(|(only, its)| only != its);
        if board.expire(&entry, waiting, now) || elsewhere || self.blocked == Some(work.needs) {
            return WalkVerdict::Passed;
        }
        let Some(mut reservation) = board.fleet.reserve(work, only.or(work.needs.device), now)
        else {
            // A policy of the caller's may refuse one job and take the next with the same needs.
            let first = self.blocked.is_none();
            self.blocked = Some(work.needs).filter(|_| !board.fleet.may_refuse());
            let full = first && !board.fleet.has_room(only, now);
            return if full { WalkVerdict::Stopped } else { WalkVerdict::Passed };
        };
        let state = waiting.running_on(reservation.device().id());
        if !entry.change(waiting, state) {
            reservation.release(now);
            return WalkVerdict::Passed;
        }
        // SeqCst: pairs with the fence in `JobBoard::sweep`.
        fence(SeqCst);
        if !reservation.device().is_up() {
            reservation.release(now);
            board.put_back(&entry, state);
            self.again = true;
            return WalkVerdict::Stopped;
        }
        reservation.count(Counter::Placed);
        if state.attempt() == 0 {
            board.waits.add(nanos_between(entry.submitted, now));
        }
        self.claim = Some(JobClaim { entry, state, reservation });
        WalkVerdict::Taken
    }
}

impl<T> PriorityLanes for Search<'_, T> {
    #[inline(always)]
    fn walk(&mut self, lane: usize, mut goes_on: impl FnMut(u64) -> bool) -> WalkVerdict {
        self.board.lanes[lane].find(|entry, state| match goes_on(entry.id) {
            true => self.try_job(entry, state),
            false => WalkVerdict::Stopped,
        })
    }
}
