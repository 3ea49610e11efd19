//! One collective call, all or nothing.
//!
//! 1. Each member posts a notice of what it calls, and all meet to *open*.
//! 2. Each reads the same notices, and so comes to the same verdict. If that is to go ahead, they
//!    exchange data, into buffers of their own.
//! 3. All meet to *commit*. Only then does anybody act on the verdict, or touch the caller's values.
//!
//! The commit passes for all or for none. If the epoch ends before it, everybody starts over in the
//! next, which tells them why: a departure fails the call, a join or a link's new state does not.
//!
//! A direct all-reduce sends its data with the notice, and so needs no commit.
//!
//! A member that gives up adds one to the group's count of abandoned calls, in a new epoch. Each
//! member fails one call for each of those, even a call that it has yet to make. No other call
//! can end without all members in it, so that one count keeps them in step, and a newcomer starts
//! from the count at its join.

use std::sync::Arc;
use std::time::Duration;

use super::CollectiveError;
use super::desk::Desk;
use super::direct::DirectAllReduce;
use super::exchange::{Exchange, Workspace};
use super::gate::{Cursor, Halt, Members, Patience};
use super::operation::{AbandonCause, Abandoned, Operation, Reduce};
use super::plan::RoutePlan;
use super::roster::GroupRoster;
use super::round::Round;
use super::shared::GroupInner;
use super::tally::MeetingPoint;
use super::wire::{Stop, Wire};
use crate::error::Result;
use crate::sync::Ordering::Relaxed;

const OPEN: MeetingPoint = MeetingPoint { index: 0, tells: false };
const COMMIT: MeetingPoint = MeetingPoint { index: 1, tells: true };

/// The value of `Desk::waiting` that is no `Caller::mark`. Every access is relaxed, since no
/// outcome depends on it.
const BUSY: u64 = 0;

/// How an attempt ended that every member saw through. All of them get the same.
enum CallVerdict {
    Completed,
    Refused(CollectiveError),
}

/// A member's side of its collectives.
pub(super) struct Caller<T> {
    pub(super) rank: usize,
    pub(super) desk: Arc<Desk<T>>,
    cursor: Cursor<Desk<T>, GroupRoster>,
    /// The group's abandoned calls that it has failed, or that came before its join.
    abandoned: u64,
    /// The opening rounds that it has passed in this epoch.
    openings: usize,
    workspace: Workspace,
    direct: DirectAllReduce,
}

impl<T> Caller<T> {
    pub(super) fn new(
        shared: &GroupInner<T>,
        rank: usize,
        desk: Arc<Desk<T>>,
        abandoned: u64,
    ) -> Result<Self> {
        let cursor = Cursor::enter(&shared.gate, rank, &desk)?;
        let (workspace, direct) = Default::default();
        Ok(Self { rank, desk, cursor, abandoned, openings: 0, workspace, direct })
    }

    pub(super) fn call(
        &mut self,
        shared: &GroupInner<T>,
        operation: Operation,
        values: &mut [f32],
        timeout: Duration,
    ) -> Result<Round<'_>> {
        let outcome = self.settle(shared, operation, values, Patience::new(timeout));
        self.desk.waiting.store(BUSY, Relaxed);
        self.workspace.release();
        outcome.map(|()| Round { ranks: &self.cursor.epoch.members.ranks, departures: &[] })
    }

    /// Makes attempts until one commits, or the call is abandoned.
    fn settle(
        &mut self,
        shared: &GroupInner<T>,
        operation: Operation,
        values: &mut [f32],
        mut patience: Patience,
    ) -> Result<()> {
        let mut again = false;
        loop {
            if self.cursor.epoch.sealed() {
                self.cursor = Cursor::enter(&shared.gate, self.rank, &self.desk)?;
                self.openings = 0;
            }
            if let Some(Abandoned { count, cause }) = &self.cursor.epoch.value.abandoned
                && self.abandoned < *count
            {
                self.abandoned += 1;
                return Err(cause.clone().into());
            }
            // Without this, epochs that end faster than an attempt takes would have no limit.
            let attempt = match again && patience.deadline().passed() {
                true => Err(Halt::Late(self.missing()(&self.cursor.epoch.members)).into()),
                false => self.attempt(shared, operation, values, &mut patience),
            };
            let cause = match attempt {
                Ok(CallVerdict::Completed) => return Ok(()),
                Ok(CallVerdict::Refused(cause)) => return Err(cause.into()),
                Err(Stop::Halt(Halt::Sealed)) => None,
                Err(Stop::Halt(Halt::Late(ranks))) => {
                    let at = Operation::describe((operation.pack(), values.len() as u64));
                    let after = patience.timeout;
                    Some(AbandonCause::Missing(CollectiveError::Missing { at, ranks, after }))
                }
                Err(Stop::OutOfMemory { bytes }) => Some(AbandonCause::OutOfMemory { bytes }),
            };
            self.workspace.release();
            let Some(cause) = cause else {
                again = true;
                continue;
            };
            // The next turn reads the cause back, so that the first to give up speaks for all.
            let call = Abandoned { count: self.abandoned + 1, cause };
            shared.abandon(self.rank, &self.desk, &call)?;
        }
    }

    /// Opens, exchanges and commits within one epoch, and gives the verdict.
    fn attempt(
        &mut self,
        shared: &GroupInner<T>,
        operation: Operation,
        values: &mut [f32],
        patience: &mut Patience,
    ) -> Result<CallVerdict, Stop> {
        let (me, turn) = (self.cursor.position, self.openings % 2);
        let GroupRoster { notices, plan, .. } = &self.cursor.epoch.value;
        notices[me][turn].post((operation.pack(), values.len() as u64));
        let direct = matches!(operation, Operation::AllReduce(_))
            && plan.as_ref().is_ok_and(|plan| plan.direct(values.len()));
        if direct {
            self.direct.offer(&Wire { shared, epoch: &self.cursor.epoch, me }, values)?;
        }
        self.meet(shared, OPEN, patience)?;
        self.openings += 1;

        let wire = Wire { shared, epoch: &self.cursor.epoch, me };
        let members = wire.epoch.members.ranks.len();
        let divisor = (operation == Operation::AllReduce(Reduce::Mean)).then_some(members as f32);
        let verdict = match judge(&self.cursor, turn, operation) {
            Ok(_) if direct => {
                self.direct.finish(&wire, values, divisor);
                return Ok(CallVerdict::Completed);
            }
            Ok((plan, source)) => {
                let route = plan.route(values.len(), source);
                let mark = self.mark();
                let show =
                    |waits| self.desk.waiting.store(if waits { mark } else { BUSY }, Relaxed);
                let missing = self.missing();
                let exchange = Exchange { wire, route, source, divisor };
                exchange.run(&mut self.workspace, values, patience, show, missing)?;
                CallVerdict::Completed
            }
            Err(cause) => {
                // Offers for a direct all-reduce. No more can come before the commit.
                wire.epoch.value.empty_inbox(me);
                CallVerdict::Refused(cause)
            }
        };

        self.meet(shared, COMMIT, patience)?;
        if matches!(verdict, CallVerdict::Completed) && operation != Operation::Broadcast(self.rank)
        {
            self.workspace.deliver(me, values);
        }
        Ok(verdict)
    }

    fn meet(
        &mut self,
        shared: &GroupInner<T>,
        at: MeetingPoint,
        patience: &mut Patience,
    ) -> Result<(), Halt> {
        let (mark, missing) = (self.mark(), self.missing());
        let waiting = || self.desk.waiting.store(mark, Relaxed);
        self.cursor.meet(&shared.gate, at, patience, waiting, missing)
    }

    /// The same for all members that wait for the same round of the same call. It wraps.
    fn mark(&self) -> u64 {
        self.abandoned << 33 | u64::from(self.cursor.round()) << 1 | 1
    }

    /// Finds the others that are not waiting with this member, and so hold it up.
    fn missing(&self) -> impl Fn(&Members<Desk<T>>) -> Vec<usize> + use<T> {
        let (rank, mark) = (self.rank, self.mark());
        move |members| {
            let mut ranks = members.select(|desk| desk.waiting.load(Relaxed) != mark);
            ranks.retain(|other| *other != rank);
            ranks
        }
    }
}

/// The verdict after an opening round, which is the same for every member: the plan to follow, and
/// the position of a broadcast's root.
fn judge<T>(
    cursor: &Cursor<Desk<T>, GroupRoster>,
    turn: usize,
    operation: Operation,
) -> Result<(&RoutePlan, Option<usize>), CollectiveError> {
    if !cursor.news().is_empty() {
        return Err(CollectiveError::Departed { departures: cursor.news().to_vec() });
    }
    let (members, GroupRoster { notices, plan, .. }) = (&cursor.epoch.members, &cursor.epoch.value);
    let request = |member: usize| notices[member][turn].request();
    if let Some(other) = (1..notices.len()).find(|&other| request(other) != request(0)) {
        return Err(CollectiveError::Mismatch {
            ranks: [0, other].map(|member| members.ranks[member]),
            calls: [0, other].map(|member| Operation::describe(request(member))),
        });
    }
    let source = match operation {
        Operation::AllReduce(_) => None,
        Operation::Broadcast(rank) => {
            Some(members.position(rank).ok_or(CollectiveError::RankVacant { rank })?)
        }
    };
    Ok((plan.as_deref().map_err(Clone::clone)?, source))
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;
    use crate::collective::{Group, Topology};

    #[test]
    fn giving_up_a_call_begins_one_epoch_with_the_same_plan() {
        let (group, _members) = Group::builder(Topology::mesh(2).unwrap()).build().unwrap();
        let before = group.0.gate.epoch.load_full();
        let [first, second] = [0, 1].map(|rank| {
            let call = Abandoned { count: 1, cause: AbandonCause::OutOfMemory { bytes: rank } };
            group.0.abandon(rank, &before.members.each[rank], &call).unwrap();
            group.0.gate.epoch.load_full()
        });
        assert!(before.sealed() && Arc::ptr_eq(&first, &second));
        let plans = [before, first].map(|epoch| epoch.value.plan.clone().unwrap());
        assert!(Arc::ptr_eq(&plans[0], &plans[1]));
    }
}
