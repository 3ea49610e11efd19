//! Named barriers over one changing set of members.
//!
//! A round needs every member, and a member waits at one barrier at a time. So all names share one
//! tally, and a name is only a place in it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::gate::{Cursor, EpochGate, Halt, Members, Patience};
use super::tally::{FIELD, MeetingPoint};
use super::{CollectiveError, Round};
use crate::error::{Result, require};
use crate::sync::{AtomicU64, CachePadded, Ordering};

const MAX_SEATS: usize = 1024;
/// The names that are remembered, besides two for each member.
const SPARE_NAMES: usize = 64;
/// The times that a wait may start over whatever its deadline, since it may have to catch up with
/// the newest epoch and then declare its name before it can arrive at all.
const FREE_RESTARTS: usize = 2;
const _: () = assert!(2 * MAX_SEATS + SPARE_NAMES < FIELD);

/// Any number of named, reusable barriers that share their members. Clones share them too.
///
/// A barrier lets its waiters pass when every member waits there. Take all first seats before any
/// thread starts to wait, or the early ones pass without the rest.
///
/// ```
/// use std::time::Duration;
/// use paceline::collective::{Barriers, Exit};
///
/// let barriers = Barriers::new();
/// let (mut first, second) = (barriers.join(0)?, barriers.join(1)?);
/// let worker = std::thread::spawn(move || {
///     let _seat = second;
///     panic!("out of memory");
/// });
///
/// let round = first.wait("epoch", Duration::from_secs(30))?;
/// assert_eq!(round.ranks(), [0]);
/// assert_eq!(round.departures()[0].exit, Exit::Panicked);
/// assert!(worker.join().is_err());
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct Barriers(Arc<BarriersInner>);

struct BarriersInner {
    gate: EpochGate<Presence, Arc<BarrierNames>>,
    /// The waits that have timed out: a clock that orders them against the starts of others.
    timeouts: AtomicU64,
}

/// The names used lately. Each keeps its index until the oldest must make room.
#[derive(Clone, Debug, Default)]
struct BarrierNames {
    list: Vec<Arc<str>>,
    oldest: usize,
}

impl BarrierNames {
    fn index(&self, name: &str) -> Option<usize> {
        self.list.iter().position(|it| **it == *name)
    }

    /// There is room for more names than `members` can wait at, or they would push each other's
    /// out without end.
    fn with(&self, name: &str, members: usize) -> Self {
        let mut next = self.clone();
        if self.index(name).is_some() {
            // Another member was quicker.
        } else if next.list.len() < 2 * members + SPARE_NAMES {
            next.list.push(name.into());
        } else {
            next.list[self.oldest] = name.into();
            next.oldest = (self.oldest + 1) % next.list.len();
        }
        next
    }
}

/// What a member shows of itself, for lists and timeouts. No round depends on it.
#[derive(Debug, Default)]
struct Presence {
    /// The `mark` of the round and name at which it waits, or 0.
    at: CachePadded<AtomicU64>,
    /// The `mark` of `BarriersInner::timeouts` and the name when it last timed out, or 0.
    gave_up: AtomicU64,
}

fn mark(when: u64, name: usize) -> u64 {
    when * FIELD as u64 + name as u64 + 1
}

fn unmark(mark: u64) -> Option<(u64, usize)> {
    mark.checked_sub(1).map(|it| (it / FIELD as u64, it as usize % FIELD))
}

impl Presence {
    fn show(&self, mark: u64) {
        // Release: pairs with the acquire in `waits_at`, and publishes `gave_up`.
        self.at.store(mark, Ordering::Release);
    }

    fn waits_at(&self, round: u32, name: usize) -> bool {
        // Acquire: pairs with the release in `show`.
        self.at.load(Ordering::Acquire) == mark(round.into(), name)
    }

    fn gave_up_since(&self, timeouts: u64, name: usize) -> bool {
        // Relaxed: the acquire in `waits_at` comes first and orders this load.
        let last = unmark(self.gave_up.load(Ordering::Relaxed));
        last.is_some_and(|(when, at)| when >= timeouts && at == name)
    }
}

impl Barriers {
    /// Barriers with no members yet.
    pub fn new() -> Self {
        let gate = EpochGate::new(Members::numbered(Vec::new()), Arc::default());
        Self(Arc::new(BarriersInner { gate, timeouts: AtomicU64::new(0) }))
    }

    /// Takes a seat under any `rank` that is free. From now on no barrier passes without it, not
    /// even one at which others already wait. There are at most 1,024 seats.
    pub fn join(&self, rank: usize) -> Result<Seat> {
        let presence = Arc::default();
        self.0.gate.change(|epoch| {
            let members = epoch.members.with(rank, &presence)?;
            let seats = members.ranks.len();
            require(seats <= MAX_SEATS, "the number of seats", seats, "at most 1024")?;
            Ok((members, Arc::clone(&epoch.value)))
        })?;
        let cursor = Cursor::enter(&self.0.gate, rank, &presence)?;
        Ok(Seat { barriers: self.clone(), rank, presence, cursor })
    }

    /// Takes the seat from `rank`, so that the others go on without it. Its holder gets
    /// [`CollectiveError::Evicted`] from then on, and the rank is free to join again.
    pub fn evict(&self, rank: usize) -> Result<()> {
        let gate = &self.0.gate;
        gate.change(|epoch| Ok((epoch.members.evicting(rank)?, Arc::clone(&epoch.value)))).map(drop)
    }

    /// The ranks that hold a seat, in order.
    pub fn ranks(&self) -> Vec<usize> {
        self.0.gate.epoch.load().members.ranks.clone()
    }

    /// The barriers at which somebody waits, in order of name.
    pub fn open(&self) -> Vec<OpenBarrier> {
        let epoch = self.0.gate.epoch.load_full();
        let (round, members) = (epoch.round(), &epoch.members);
        let mut open = Vec::new();
        for (index, name) in epoch.value.list.iter().enumerate() {
            let waiting = members.select(|it| it.waits_at(round, index));
            if !waiting.is_empty() {
                let mut missing = members.ranks.clone();
                missing.retain(|rank| waiting.binary_search(rank).is_err());
                open.push(OpenBarrier { name: name.to_string(), waiting, missing });
            }
        }
        open.sort_by(|a, b| a.name.cmp(&b.name));
        open
    }
}

impl Default for Barriers {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Barriers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Barriers").field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}

/// A barrier at which somebody waits.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OpenBarrier {
    /// The barrier's name.
    pub name: String,
    /// The ranks that wait there, in order.
    pub waiting: Vec<usize>,
    /// The ranks that they wait for, in order.
    pub missing: Vec<usize>,
}

/// One member's place at a set of [`Barriers`]. Dropping it, also in a panic, lets the rest go on.
#[must_use = "the member leaves when this is dropped"]
pub struct Seat {
    barriers: Barriers,
    rank: usize,
    presence: Arc<Presence>,
    cursor: Cursor<Presence, Arc<BarrierNames>>,
}

impl Seat {
    /// The rank that it joined under.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Waits until every member waits at the barrier `name`. Whatever any of them did before is
    /// then visible to all.
    ///
    /// After `timeout` the caller stops being counted, keeps its seat, and gets
    /// [`CollectiveError::Missing`] with the ranks that were not there at any time in this wait.
    pub fn wait(&mut self, name: &str, timeout: Duration) -> Result<Round<'_>> {
        let outcome = self.pass(name, timeout);
        self.presence.show(0);
        outcome?;
        Ok(Round { ranks: &self.cursor.epoch.members.ranks, departures: self.cursor.departures() })
    }

    fn pass(&mut self, name: &str, timeout: Duration) -> Result<()> {
        let Self { barriers, rank, presence, cursor } = self;
        let BarriersInner { gate, timeouts } = &*barriers.0;
        // Relaxed, here and below: only the order of this one counter matters.
        let start = timeouts.load(Ordering::Relaxed);
        let mut patience = Patience::new(timeout);
        let mut restarts = 0;
        let (ranks, index) = loop {
            let (round, index) = (cursor.round(), cursor.epoch.value.index(name));
            let came = |it: &Presence, at| it.waits_at(round, at) || it.gave_up_since(start, at);
            let missing = |all: &Members<Presence>| {
                let mut ranks = all.select(|it| !index.is_some_and(|index| came(it, index)));
                ranks.retain(|other| other != rank);
                ranks
            };
            // Without this, epochs that end faster than an arrival takes would have no limit.
            if restarts > FREE_RESTARTS && patience.deadline().passed() {
                break (missing(&cursor.epoch.members), index);
            }
            if let Some(index) = index {
                let waiting = || presence.show(mark(round.into(), index));
                let place = MeetingPoint { index, tells: true };
                match cursor.meet(gate, place, &mut patience, waiting, missing) {
                    Ok(()) => return Ok(()),
                    Err(Halt::Sealed) => {}
                    Err(Halt::Late(ranks)) => break (ranks, Some(index)),
                }
            } else if !cursor.epoch.sealed() {
                gate.change(|epoch| {
                    let names = epoch.value.with(name, epoch.members.ranks.len());
                    Ok((epoch.members.same(), Arc::new(names)))
                })?;
            }
            *cursor = Cursor::enter(gate, *rank, presence)?;
            restarts += 1;
        };
        if let Some(index) = index {
            let now = timeouts.fetch_add(1, Ordering::Relaxed);
            // Relaxed: the release in the next `show` publishes this store.
            presence.gave_up.store(mark(now, index), Ordering::Relaxed);
        }
        let at = format!("barrier {name:?}");
        Err(CollectiveError::Missing { at, ranks, after: timeout }.into())
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // The change fails only if the seat was evicted, which leaves nothing to give back.
        let _ = self.barriers.0.gate.change(|epoch| {
            Ok((epoch.members.dropping(self.rank, &self.presence)?, Arc::clone(&epoch.value)))
        });
    }
}

impl fmt::Debug for Seat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Seat").field("rank", &self.rank).finish_non_exhaustive()
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_wait_ends_at_its_deadline_although_every_epoch_ends_first() {
        for name in ["known", "new"] {
            let barriers = Barriers::new();
            let mut seat = barriers.join(0).unwrap();
            seat.wait("known", Duration::ZERO).unwrap();
            let _absent = barriers.join(1).unwrap();
            // With a sealed epoch put back as the newest, the waiter loses every race.
            let gate = &barriers.0.gate;
            let sealed = gate.change(|it| Ok((it.members.same(), Arc::clone(&it.value)))).unwrap();
            assert!(gate.epoch.compare_and_swap(&gate.epoch.load_full(), sealed));

            let (sender, outcome) = std::sync::mpsc::channel();
            let brief = Duration::from_millis(1);
            std::thread::spawn(move || sender.send(seat.wait(name, brief).map(drop)));
            let error = outcome.recv_timeout(Duration::from_secs(10)).unwrap().unwrap_err();
            assert!(error.to_string().ends_with("waiting for ranks [1]"), "{error}");
        }
    }
}
