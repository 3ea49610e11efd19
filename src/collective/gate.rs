//! Rounds among members that come and go: the protocol under both barriers and collectives.
//!
//! An [`Epoch`] is an immutable list of members with a [`Tally`] of its own. A change publishes
//! the next epoch and then seals the old tally. A waiter that finds its tally sealed moves to the
//! newest epoch and arrives again, so nobody has to work out whether a member that went had been
//! counted.
//!
//! Whoever enters or replaces an epoch first seals the one before it. So two epochs never pass
//! rounds at once, and a thread that stalls between its two steps stops no other change.

use std::sync::Arc;
use std::thread::available_parallelism;
use std::time::Duration;

use super::tally::{Arrival, MeetingPoint, Tally, TallyReading};
use super::{CollectiveError, Departure, Exit};
use crate::error::Result;
use crate::sync::{self, Deadline, LOOM, Signal, Swap};

/// The departures that one round reports at most. Older ones are forgotten.
const MAX_DEPARTURES: usize = 4096;

/// Who holds which rank. A member is known by the address of its `M`.
#[derive(Debug)]
pub(super) struct Members<M> {
    /// In order.
    pub(super) ranks: Vec<usize>,
    /// In the order of `ranks`.
    pub(super) each: Vec<Arc<M>>,
    /// Whom the change that made this list removed.
    departure: Option<Departure>,
}

impl<M> Members<M> {
    /// Members with ranks from 0.
    pub(super) fn numbered(each: Vec<Arc<M>>) -> Self {
        Self { ranks: (0..each.len()).collect(), each, departure: None }
    }

    pub(super) fn position(&self, rank: usize) -> Option<usize> {
        self.ranks.binary_search(&rank).ok()
    }

    pub(super) fn get(&self, rank: usize) -> Option<&Arc<M>> {
        self.position(rank).map(|at| &self.each[at])
    }

    /// The position of `member`, unless it has lost `rank`.
    pub(super) fn find(&self, rank: usize, member: &Arc<M>) -> Result<usize> {
        let at = self.position(rank).filter(|&at| Arc::ptr_eq(&self.each[at], member));
        at.ok_or_else(|| CollectiveError::Evicted { rank }.into())
    }

    /// The ranks of the members that pass `test`.
    pub(super) fn select(&self, test: impl Fn(&M) -> bool) -> Vec<usize> {
        self.ranks.iter().zip(&self.each).filter(|(_, it)| test(it)).map(|it| *it.0).collect()
    }

    pub(super) fn same(&self) -> Self {
        Self { ranks: self.ranks.clone(), each: self.each.clone(), departure: None }
    }

    pub(super) fn with(&self, rank: usize, member: &Arc<M>) -> Result<Self> {
        let at = self.ranks.binary_search(&rank).err();
        let at = at.ok_or(CollectiveError::RankTaken { rank })?;
        let mut next = self.same();
        next.ranks.insert(at, rank);
        next.each.insert(at, Arc::clone(member));
        Ok(next)
    }

    /// Without whoever holds `rank`.
    pub(super) fn evicting(&self, rank: usize) -> Result<Self> {
        let at = self.position(rank).ok_or(CollectiveError::RankVacant { rank })?;
        Ok(self.without(at, Exit::Evicted))
    }

    /// Without `member`, whose handle the calling thread is dropping.
    pub(super) fn dropping(&self, rank: usize, member: &Arc<M>) -> Result<Self> {
        let exit = if std::thread::panicking() { Exit::Panicked } else { Exit::Left };
        Ok(self.without(self.find(rank, member)?, exit))
    }

    fn without(&self, at: usize, exit: Exit) -> Self {
        let mut next = self.same();
        next.each.remove(at);
        next.departure = Some(Departure { rank: next.ranks.remove(at), exit });
        next
    }
}

/// What had happened when an epoch began.
#[derive(Debug, Default)]
struct EpochHistory {
    /// Rounds passed, wrapping.
    rounds: u32,
    /// Departures that no round has reported.
    untold: Vec<Departure>,
}

/// A stretch of time with the same members, and the same `T`.
#[derive(Debug)]
pub(super) struct Epoch<M, T> {
    pub(super) members: Members<M>,
    pub(super) value: T,
    tally: Arc<Tally>,
    previous: Option<(Arc<Tally>, EpochHistory)>,
}

impl<M, T> Epoch<M, T> {
    /// Whether a newer epoch has taken over.
    #[inline]
    pub(super) fn sealed(&self) -> bool {
        self.tally.read().sealed()
    }

    /// The number of the round that is open, counted over all epochs and wrapping.
    pub(super) fn round(&self) -> u32 {
        self.history().rounds.wrapping_add(self.tally.read().round())
    }

    /// Seals the previous epoch. Every call gives the same answer.
    fn history(&self) -> EpochHistory {
        let Some((tally, before)) = &self.previous else { return EpochHistory::default() };
        let end = tally.seal();
        let mut untold = if end.told() { Vec::new() } else { before.untold.clone() };
        untold.extend(self.members.departure);
        let kept = if self.members.ranks.is_empty() { 0 } else { MAX_DEPARTURES };
        untold.drain(..untold.len().saturating_sub(kept));
        EpochHistory { rounds: before.rounds.wrapping_add(end.round()), untold }
    }
}

/// The newest epoch, and the signal that its waiters sleep on.
#[derive(Debug)]
pub(super) struct EpochGate<M, T> {
    pub(super) epoch: Swap<Epoch<M, T>>,
    signal: Signal,
    /// More members than this do not spin.
    cores: usize,
}

impl<M, T> EpochGate<M, T> {
    pub(super) fn new(members: Members<M>, value: T) -> Self {
        let epoch = Epoch { members, value, tally: Arc::default(), previous: None };
        // Nothing spins under loom, where reading the system's limits would only cost time.
        let cores = if LOOM { 1 } else { available_parallelism().map_or(1, usize::from) };
        Self { epoch: Swap::new(epoch), signal: Signal::new(), cores }
    }

    /// Begins an epoch made by `next`, which may run more than once. Gives the one that ended.
    pub(super) fn change(
        &self,
        next: impl FnMut(&Epoch<M, T>) -> Result<(Members<M>, T)>,
    ) -> Result<sync::Arc<Epoch<M, T>>> {
        self.try_change(next)
    }

    /// As [`change`](Self::change), where `next` may decline for any reason.
    pub(super) fn try_change<E>(
        &self,
        mut next: impl FnMut(&Epoch<M, T>) -> Result<(Members<M>, T), E>,
    ) -> Result<sync::Arc<Epoch<M, T>>, E> {
        loop {
            let old = self.epoch.load_full();
            let previous = Some((Arc::clone(&old.tally), old.history()));
            let (members, value) = next(&old)?;
            let new = Epoch { members, value, tally: Arc::default(), previous };
            if self.epoch.compare_and_swap(&old, sync::Arc::new(new)) {
                old.tally.seal();
                self.signal.notify();
                return Ok(old);
            }
        }
    }
}

/// A timeout that reads the clock only once there is something to wait for.
#[derive(Debug)]
pub(super) struct Patience {
    pub(super) timeout: Duration,
    deadline: Option<Deadline>,
}

impl Patience {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { timeout, deadline: None }
    }

    pub(super) fn deadline(&mut self) -> Deadline {
        *self.deadline.get_or_insert_with(|| Deadline::after(self.timeout))
    }
}

/// Why a member did not pass.
#[derive(Debug)]
pub(super) enum Halt {
    /// The epoch has ended.
    Sealed,
    /// The deadline came. The member is no longer counted; these ranks held it up.
    Late(Vec<usize>),
}

/// One member's progress through an epoch.
#[derive(Debug)]
pub(super) struct Cursor<M, T> {
    pub(super) epoch: sync::Arc<Epoch<M, T>>,
    /// Where the member stands among the epoch's.
    pub(super) position: usize,
    history: EpochHistory,
    /// The tally's round. None passes without this member, so it starts at 0.
    round: u32,
    /// Rounds passed that report departures, saturating.
    tellings: u8,
}

impl<M, T> Cursor<M, T> {
    /// Enters the newest epoch, unless `member` has lost `rank`.
    pub(super) fn enter(gate: &EpochGate<M, T>, rank: usize, member: &Arc<M>) -> Result<Self> {
        let epoch = gate.epoch.load_full();
        let history = epoch.history();
        let position = epoch.members.find(rank, member)?;
        Ok(Self { epoch, position, history, round: 0, tellings: 0 })
    }

    /// As [`Epoch::round`].
    pub(super) fn round(&self) -> u32 {
        self.history.rounds.wrapping_add(self.round)
    }

    /// The departures that the last round passed has to report.
    pub(super) fn departures(&self) -> &[Departure] {
        if self.tellings == 1 { &self.history.untold } else { &[] }
    }

    /// The departures that no round has reported yet.
    pub(super) fn news(&self) -> &[Departure] {
        if self.tellings == 0 { &self.history.untold } else { &[] }
    }

    /// Arrives at `place` and waits for the other members. Calls `waiting` before it waits, and
    /// `missing` at the deadline.
    #[inline]
    pub(super) fn meet(
        &mut self,
        gate: &EpochGate<M, T>,
        place: MeetingPoint,
        patience: &mut Patience,
        waiting: impl Fn(),
        missing: impl Fn(&Members<M>) -> Vec<usize>,
    ) -> Result<(), Halt> {
        let Epoch { members, tally, .. } = &*self.epoch;
        loop {
            let counted = match tally.arrive(place, members.ranks.len()) {
                Arrival::Last => break gate.signal.notify(),
                arrival => arrival == Arrival::Counted,
            };
            waiting();
            let passed = |count: TallyReading| count.round() != self.round;
            let news = |count: &TallyReading| {
                count.sealed() || if counted { passed(*count) } else { count.admits(place) }
            };
            let poll = || Some(tally.read()).filter(news);
            let spin = members.ranks.len() <= gate.cores;
            let count = match gate.signal.wait_with(spin, patience.deadline(), poll) {
                Some(count) => count,
                None => {
                    let ranks = missing(members);
                    if !counted || tally.withdraw(self.round) {
                        // Those who wait at another place may now be counted.
                        gate.signal.notify();
                        return Err(Halt::Late(ranks));
                    }
                    tally.read()
                }
            };
            if passed(count) {
                break;
            } else if count.sealed() {
                return Err(Halt::Sealed);
            }
        }
        self.round = self.round.wrapping_add(1);
        self.tellings = self.tellings.saturating_add(place.tells.into());
        Ok(())
    }
}
