//! Waiting for a [claim](super::claim). As there, every ordering is relaxed and pairs with nothing.
//!
//! A model stays in one core's cache for as long as one thread keeps writing it. So a claim that
//! comes free goes to whoever asks first, which is mostly its last holder, until a waiter
//! *insists*. One waiter at a time is the claim's *heir*, and looks at it often; the rest sleep,
//! and leave the cores to the holder. The heir insists after a *slice* of time, and any other
//! waiter takes its place and insists after many slices. Nobody passes one that insists. Waiters
//! that are overdue together race for that place, so they get their turns in no set order.
//!
//! A waiter that sees no beat of the writer ahead for [`PATIENCE`] ends that writer's token. It
//! beats too, so that those behind it do not take it for frozen. Each time a write is revoked,
//! others' patience with it doubles: one that is slow between two beats, rather than frozen, gets
//! through.

use std::time::{Duration, Instant};

use super::claim::{NOBODY, WriteClaim, WriterToken, revocations, same_seat};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, LOOM, spin_loop, thread};

/// Set in a claim's heir while that insists.
const INSISTS: u64 = 1 << 63;

/// How long a holder may go without a beat. It beats once a chunk, some tens of microseconds.
const PATIENCE: Duration = Duration::from_millis(1);
/// The heir's slice lasts for this many writes of others, within these limits of time. A handover
/// then costs little beside it, whatever the size of a write.
const SLICE_WRITES: u64 = 8;
const SHORTEST_SLICE: Duration = Duration::from_micros(200);
const LONGEST_SLICE: Duration = Duration::from_millis(10);
/// A waiter that is not the heir insists after this many slices.
const SLICES: u32 = 16;
/// A claim that stays free for this long was not left only between two pushes of a loop.
const GRACE: Duration = Duration::from_nanos(1_500);
/// How long the heir polls before it sleeps too, how long it then sleeps, and how long the rest do.
/// Polling slows a holder that shares the core's hardware.
const EAGER: Duration = Duration::from_micros(150);
const NAP: Duration = Duration::from_micros(20);
const LONG_NAP: Duration = Duration::from_micros(250);
/// The naps of the rest double up to this, since each waking may take the holder's core.
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// Polls before a waiter first yields its core.
const SPINS: u32 = 64;

/// A waiter's consent to being passed for a while.
#[derive(Clone, Copy)]
pub(super) struct Courtesy<'a> {
    /// Counts the writes that pass it.
    pub(super) writes: &'a AtomicU64,
    /// Whether it keeps its naps short, since its wait may end long before its turn comes.
    pub(super) attentive: bool,
}

/// When a wait began, in time and in a count of writes, and for how many slices it lets others
/// pass.
#[derive(Clone, Copy)]
struct Allowance {
    began: Instant,
    writes: u64,
    slices: u32,
}

impl Allowance {
    fn is_used_up(&self, now: Instant, writes: u64) -> bool {
        let (time, passed) = (now - self.began, writes.saturating_sub(self.writes));
        time >= SHORTEST_SLICE * self.slices
            && (passed >= SLICE_WRITES * u64::from(self.slices)
                || time >= LONGEST_SLICE * self.slices)
    }
}

impl WriterToken<'_> {
    /// Takes `claim` if that needs no waiting.
    ///
    /// Writers of the same tensors are kept apart by their `first` claim. The rest are taken by a
    /// plain store, since a compare-and-swap would cost every small tensor. So two writers that
    /// begin at different tensors can, rarely, both get one: a few passes may be wasted, and
    /// nothing else.
    #[inline]
    pub(super) fn try_take(&self, claim: &WriteClaim, first: bool) -> bool {
        let (heir, holder) = (claim.heir.load(Relaxed), claim.holder.load(Relaxed));
        // If it was taken in an earlier round, deferring to the heir now would be a deadlock.
        (holder == self.id && holder != NOBODY)
            || self.blocker(holder, heir).is_none() && self.seize(claim, holder, first)
    }

    /// Takes `claim`, and lets nobody pass meanwhile.
    #[inline]
    pub(super) fn take(&self, claim: &WriteClaim, first: bool) {
        if !self.try_take(claim, first) {
            self.wait_for(claim, None, |_| false);
        }
    }

    /// Takes `claim`, waiting for as long as those ahead show life, and lets others pass for a
    /// while if it has the `courtesy`. It asks `is_done` now and then whether to give up,
    /// and tells that whether a thread has taken the claim twice in a row meanwhile.
    #[cold]
    pub(super) fn wait_for(
        &self,
        claim: &WriteClaim,
        courtesy: Option<Courtesy<'_>>,
        mut is_done: impl FnMut(bool) -> bool,
    ) {
        let (began, first_holder) = (Instant::now(), claim.holder.load(Relaxed));
        let courtesy = courtesy.filter(|_| !LOOM);
        let count = || courtesy.map_or(0, |it| it.writes.load(Relaxed));
        let slices = if courtesy.is_some() { SLICES } else { 0 };
        let (waiting, mut as_heir) = (Allowance { began, writes: count(), slices }, None);
        let (mut wait, mut last_holder, mut looped) = (Wait::default(), first_holder, false);
        loop {
            let (heir, holder) = (claim.heir.load(Relaxed), claim.holder.load(Relaxed));
            let (is_heir, ahead) = (heir & !INSISTS == self.id, self.rival(heir & !INSISTS));
            let (blocker, passed) = (self.blocker(holder, heir), holder != first_holder);
            looped |= holder != last_holder && same_seat(holder, last_holder);
            last_holder = holder;
            // A writer with no seat cannot queue, and could wait for ever behind those that can.
            if !self.is_live() || is_done(LOOM || looped) {
                return;
            }
            let (now, writes) = (Instant::now(), count());
            let overdue = as_heir.iter().chain([&waiting]).any(|it| it.is_used_up(now, writes));
            let Some(blocker) = blocker else {
                if (overdue || stays_free(claim, holder)) && self.seize(claim, holder, true) {
                    if is_heir {
                        claim.heir.store(NOBODY, Relaxed);
                    }
                    return;
                }
                continue;
            };
            let has_heir = is_heir || ahead.is_some();
            if !has_heir || (overdue && heir & INSISTS == 0) {
                // Losing this race leaves another writer the heir, which the next round sees.
                let claimant = self.id | if overdue { INSISTS } else { 0 };
                if claim.heir.compare_exchange(heir, claimant, Relaxed, Relaxed).is_ok() {
                    as_heir.get_or_insert(Allowance { began: now, writes, slices: 1 });
                }
                continue;
            }
            let waited = now - began;
            let pace = match (is_heir, overdue) {
                (true, _) if overdue || !passed => Pace::Eager,
                (true, _) | (_, true) => Pace::Nap((waited / 8).max(NAP).min(LONG_NAP)),
                _ if courtesy.is_some_and(|it| it.attentive) => Pace::Nap(LONG_NAP),
                _ => Pace::Nap(waited.max(LONG_NAP).min(LONGEST_NAP)),
            };
            wait.behind(self, blocker, pace);
        }
    }

    /// Waits for whoever holds `claim` now, without taking it.
    #[inline]
    pub(super) fn defer_to(&self, claim: &WriteClaim) {
        let (holder, mut wait) = (claim.holder.load(Relaxed), Wait::default());
        while self.rival(holder).is_some() {
            wait.behind(self, holder, Pace::Eager);
        }
    }

    /// The other writer that keeps this one from a claim with this `holder` and `heir`, if any.
    #[inline]
    fn blocker(&self, holder: u64, heir: u64) -> Option<u64> {
        self.rival(holder).or_else(|| (heir & INSISTS != 0).then(|| self.rival(heir ^ INSISTS))?)
    }

    #[inline]
    fn seize(&self, claim: &WriteClaim, holder: u64, exactly: bool) -> bool {
        if exactly {
            return claim.holder.compare_exchange(holder, self.id, Relaxed, Relaxed).is_ok();
        }
        claim.holder.store(self.id, Relaxed);
        true
    }
}

/// Whether nobody takes `claim`, which `holder` has left, within the grace.
fn stays_free(claim: &WriteClaim, holder: u64) -> bool {
    let end = Instant::now() + GRACE;
    while Instant::now() < end {
        spin_loop();
    }
    claim.holder.load(Relaxed) == holder
}

/// How a waiter passes the time between two looks.
#[derive(Clone, Copy)]
enum Pace {
    /// It spins, then yields, and at last naps.
    Eager,
    Nap(Duration),
}

/// One writer's wait for one claim.
#[derive(Default)]
struct Wait {
    /// The polls of the present stretch of eager waiting, and when it first yielded.
    polls: u32,
    yielded: Option<Instant>,
    /// The token ahead and its beats, and when they were first seen.
    seen: Option<([u64; 2], Instant)>,
}

impl Wait {
    /// Pauses once behind the writer that holds the token `ahead`, or ends that if it is frozen.
    #[cold]
    fn behind(&mut self, waiter: &WriterToken<'_>, ahead: u64, pace: Pace) {
        if LOOM {
            // loom has no time: a holder that it has switched away from is frozen.
            return waiter.seats.end(ahead);
        }
        if matches!(pace, Pace::Eager) && self.polls < SPINS {
            self.polls += 1;
            return spin_loop();
        }
        waiter.beat();
        let (now, life) = (Instant::now(), [ahead, waiter.seats.beats(ahead)]);
        match self.seen {
            Some((seen, since)) if seen == life => {
                if now - since >= PATIENCE * (1 << revocations(ahead)) {
                    return waiter.seats.end(ahead);
                }
            }
            _ => self.seen = Some((life, now)),
        }
        match pace {
            Pace::Eager if now - *self.yielded.get_or_insert(now) < EAGER => thread::yield_now(),
            Pace::Eager => std::thread::sleep(NAP),
            Pace::Nap(length) => {
                (self.polls, self.yielded) = (0, None);
                std::thread::sleep(length);
            }
        }
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::super::claim::WriterSeats;
    use super::*;

    #[test]
    fn a_holder_that_takes_its_claim_again_does_not_wait_for_the_heir() {
        let (seats, claim) = (WriterSeats::new(), WriteClaim::default());
        let (holder, heir) = (seats.token(0), seats.token(0));
        holder.take(&claim, true);
        claim.heir.store(heir.id | INSISTS, Relaxed);
        assert!(holder.try_take(&claim, true));
    }

    #[test]
    fn a_free_claim_goes_to_whoever_asks_unless_the_heir_insists() {
        for insists in [0, INSISTS] {
            let (seats, claim) = (WriterSeats::new(), WriteClaim::default());
            let (heir, newcomer) = (seats.token(0), seats.token(0));
            claim.heir.store(heir.id | insists, Relaxed);
            assert_eq!(newcomer.try_take(&claim, true), insists == 0);
        }
    }

    #[test]
    fn a_waiter_that_is_passed_again_and_again_comes_to_insist() {
        let (seats, claim) = (WriterSeats::new(), WriteClaim::default());
        let (mut holder, waiter) = (Some(seats.token(0)), seats.token(0));
        holder.iter().for_each(|holder| holder.take(&claim, true));
        // Between two looks of the waiter, the holder always ends one write and begins the next.
        let writes = AtomicU64::new(0);
        waiter.wait_for(&claim, Some(Courtesy { writes: &writes, attentive: false }), |_| {
            writes.fetch_add(1, Relaxed);
            if holder.take().is_some() {
                holder = Some(seats.token(0)).filter(|next| next.try_take(&claim, true));
            }
            false
        });
        assert!(holder.is_none() && claim.holder.load(Relaxed) == waiter.id);
    }

    #[test]
    fn revoking_frees_every_claim_and_a_reused_seat_does_not_revive_the_token() {
        let (seats, claims) = (WriterSeats::new(), [(); 2].map(|()| WriteClaim::default()));
        let (frozen, waiter) = (seats.token(1), seats.token(0));
        claims.iter().for_each(|claim| frozen.take(claim, false));
        waiter.take(&claims[0], true);
        let successor = seats.token(1);
        // The low byte names the seat.
        assert_eq!(successor.id as u8, frozen.id as u8);
        assert!(!frozen.is_live() && waiter.try_take(&claims[1], false));
        drop(frozen);
        assert!(successor.is_live());
    }
}
