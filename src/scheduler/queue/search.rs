//! Taking a job.
//!
//! A taker reserves a device first and claims the job second, giving the room back if another
//! taker or a cancellation came between. So a job is never hidden from others while one thread
//! finds out whether it can run.
//!
//! A device may go down between the two steps. So the taker looks at the device again after its
//! claim, and a sweep looks at the jobs after the loss, each behind a fence: one sees the other.

use std::sync::Arc;

use super::aging::Lanes;
use super::board::Board;
use super::entry::{Entry, State};
use super::log::Verdict;
use crate::clock::Time;
use crate::scheduler::Reservation;
use crate::scheduler::fleet::Count;
use crate::scheduler::job::Needs;
use crate::scheduler::timing::nanos_between;
use crate::sync::{Ordering::SeqCst, fence};

/// An attempt that a taker has won.
pub(super) struct Claim<T> {
    pub(super) entry: Arc<Entry<T>>,
    pub(super) state: State,
    pub(super) reservation: Reservation,
}

/// One taker's walk over the waiting jobs.
pub(super) struct Search<'a, T> {
    board: &'a Board<T>,
    only: Option<u64>,
    now: Time,
    /// What the last job that had to wait needed. Equal jobs behind it need not be tried.
    blocked: Option<Needs>,
    /// Whether it put a job back, which a new walk may place elsewhere.
    again: bool,
    claim: Option<Claim<T>>,
}

impl<T> Search<'_, T> {
    /// Claims the first waiting job that has room: on the device `only`, or by the policy.
    #[inline(always)]
    pub(super) fn run(board: &Board<T>, only: Option<u64>) -> Option<Claim<T>> {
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
    fn try_job(&mut self, entry: Arc<Entry<T>>, waiting: State) -> Verdict {
        let (board, only, now, work) = (self.board, self.only, self.now, &entry.job.work);
        let elsewhere = only.zip(work.needs.device).is_some_and(|(only, its)| only != its);
        if board.expire(&entry, waiting, now) || elsewhere || self.blocked == Some(work.needs) {
            return Verdict::Passed;
        }
        let Some(mut reservation) = board.fleet.reserve(work, only.or(work.needs.device), now)
        else {
            // A policy of the caller's may refuse one job and take the next with the same needs.
            let first = self.blocked.is_none();
            self.blocked = Some(work.needs).filter(|_| !board.fleet.may_refuse());
            let full = first && !board.fleet.has_room(only, now);
            return if full { Verdict::Stopped } else { Verdict::Passed };
        };
        let state = waiting.running_on(reservation.device().id());
        if !entry.change(waiting, state) {
            reservation.release(now);
            return Verdict::Passed;
        }
        // SeqCst: pairs with the fence in `Board::sweep`.
        fence(SeqCst);
        if !reservation.device().is_up() {
            reservation.release(now);
            board.put_back(&entry, state);
            self.again = true;
            return Verdict::Stopped;
        }
        reservation.count(Count::Placed);
        if state.attempt() == 0 {
            board.waits.add(nanos_between(entry.submitted, now));
        }
        self.claim = Some(Claim { entry, state, reservation });
        Verdict::Taken
    }
}

impl<T> Lanes for Search<'_, T> {
    #[inline(always)]
    fn walk(&mut self, lane: usize, mut goes_on: impl FnMut(u64) -> bool) -> Verdict {
        self.board.lanes[lane].find(|entry, state| match goes_on(entry.id) {
            true => self.try_job(entry, state),
            false => Verdict::Stopped,
        })
    }
}
