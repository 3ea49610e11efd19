//! Claims: advice that keeps writers from wasting each other's passes.
//!
//! Safety never depends on a claim; the swap of the root decides everything. So every ordering
//! here is relaxed and pairs with nothing.
//!
//! A writer takes a *seat*, which gives it a *token*, and writes the token into the claims of its
//! tensors in index order. A claim is held for as long as that token is its seat's current one, so
//! ending a token frees all its claims in one step. A seat is one word:
//!
//! | bits | meaning |
//! |---|---|
//! | 0 | taken |
//! | 1–7 | the seat's index |
//! | 8–43 | its generation |
//! | 44–47 | how often the holder has been revoked in this write: with the bits below, the token |
//! | 48–63 | beats: the holder's signs of life |
//!
//! A waiter that sees no beat for [`PATIENCE`] ends the holder's token itself. A waiter beats too,
//! so it is not mistaken for frozen by those behind it. Each time a write is revoked, others' patience
//! with it doubles: one that is slow between two beats, rather than frozen, still gets through.
//!
//! One waiter at a time is a claim's *heir*. Nobody else takes the claim while it lives, so a writer
//! in a tight loop cannot starve another. The heir polls eagerly; the rest sleep, and leave the
//! cores to the holder.

use std::time::{Duration, Instant};

use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, CachePadded, LOOM, home, spin_loop, thread};

/// Writers beyond this many at once go without claims.
const SEATS: usize = if LOOM { 2 } else { 128 };
const TAKEN: u64 = 1;
const GENERATION: u64 = 1 << 8;
const REVOKED: u64 = 1 << 44;
const BEAT: u64 = 1 << 48;
const TOKEN: u64 = BEAT - 1;
/// No seat ever holds this token.
const NOBODY: u64 = 0;

/// How long a holder may go without a beat. It beats once a chunk, some tens of microseconds.
const PATIENCE: Duration = Duration::from_millis(1);
/// Patience doubles this often at most, to about a second.
const DOUBLINGS: u32 = 10;
/// How long the heir polls before it sleeps too, how long it then sleeps, and how long the rest do.
/// Polling slows a holder that shares the core's hardware.
const EAGER: Duration = Duration::from_micros(150);
const NAP: Duration = Duration::from_micros(20);
const LONG_NAP: Duration = Duration::from_micros(250);
/// Polls before a waiter first looks at the clock.
const SPINS: u32 = 128;

/// The right to write something next.
#[derive(Debug, Default)]
pub(super) struct Claim {
    holder: AtomicU64,
    heir: AtomicU64,
}

#[derive(Debug)]
pub(super) struct Seats(Box<[CachePadded<AtomicU64>]>);

/// A writer's token. Dropping it frees all its claims.
#[derive(Debug)]
pub(super) struct Token<'a> {
    seats: &'a Seats,
    token: u64,
}

impl Seats {
    pub(super) fn new() -> Self {
        Self((0..SEATS as u64).map(|index| AtomicU64::new(index << 1).into()).collect())
    }

    /// A token for a write that has had `revoked` others.
    pub(super) fn token(&self, revoked: u32) -> Token<'_> {
        // Each thread starts at a seat of its own, which then stays in its core's cache.
        let home = home() % SEATS;
        let marks = TAKEN | (u64::from(revoked.min(DOUBLINGS)) * REVOKED);
        let take = |word| (word & TAKEN == 0).then_some(word | marks);
        let mut seats = (0..SEATS).map(|step| &self.0[(home + step) % SEATS]);
        let word = seats.find_map(|seat| seat.fetch_update(Relaxed, Relaxed, take).ok());
        Token { seats: self, token: word.map_or(NOBODY, |word| word | marks) }
    }

    #[inline]
    fn seat(&self, token: u64) -> &AtomicU64 {
        &self.0[(token % GENERATION) as usize >> 1]
    }

    /// The word of `token`'s seat, if the token is live.
    #[inline]
    fn live(&self, token: u64) -> Option<u64> {
        (token != NOBODY)
            .then(|| self.seat(token).load(Relaxed))
            .filter(|word| word & TOKEN == token)
    }
}

/// The word of a free seat whose last word was `word`.
fn ended(word: u64) -> u64 {
    word.wrapping_add(GENERATION) & (REVOKED - 1) & !TAKEN
}

impl Token<'_> {
    /// Whether the token still holds its claims.
    pub(super) fn is_live(&self) -> bool {
        self.seats.live(self.token).is_some()
    }

    /// Shows waiters that the holder is getting on.
    #[inline]
    pub(super) fn beat(&self) {
        self.change_seat(|word| word.wrapping_add(BEAT));
    }

    /// Takes `claims` in order, waiting for as long as those ahead show life.
    ///
    /// Writers of the same tensors are kept apart by the first. The rest are taken by a plain
    /// store, since a compare-and-swap would cost every small tensor. So two writers that begin at
    /// different tensors can, rarely, both get one: a few passes may be wasted, and nothing else.
    #[inline]
    pub(super) fn take<'c>(&self, claims: impl IntoIterator<Item = &'c Claim>) {
        claims.into_iter().enumerate().for_each(|(at, claim)| self.take_one(claim, at == 0));
    }

    #[inline]
    fn take_one(&self, claim: &Claim, first: bool) {
        let mut wait = Wait::default();
        loop {
            let (heir, holder) = (claim.heir.load(Relaxed), claim.holder.load(Relaxed));
            if holder == self.token && holder != NOBODY {
                // Taken in an earlier round. Deferring to the heir now would be a deadlock.
                return;
            }
            let ahead = self.rival(heir);
            let Some(word) = self.rival(holder).or(ahead) else {
                if first {
                    let found = claim.holder.compare_exchange(holder, self.token, Relaxed, Relaxed);
                    if found.is_err() {
                        continue;
                    }
                } else {
                    claim.holder.store(self.token, Relaxed);
                }
                if heir == self.token {
                    claim.heir.store(NOBODY, Relaxed);
                }
                return;
            };
            if !self.is_live() {
                // With no seat it cannot queue, and could wait for ever behind those that can.
                return;
            }
            if ahead.is_none() && heir != self.token {
                // Losing this race leaves another writer the heir, which the next round sees.
                let _ = claim.heir.compare_exchange(heir, self.token, Relaxed, Relaxed);
            }
            wait.behind(self, word, ahead.is_none());
        }
    }

    /// Waits for whoever holds `claim` now, without taking it.
    #[inline]
    pub(super) fn defer_to(&self, claim: &Claim) {
        let (holder, mut wait) = (claim.holder.load(Relaxed), Wait::default());
        while let Some(word) = self.rival(holder) {
            wait.behind(self, word, true);
        }
    }

    /// The seat's word, if `token` is live and another writer's.
    #[inline]
    fn rival(&self, token: u64) -> Option<u64> {
        if token == self.token { None } else { self.seats.live(token) }
    }

    /// Does nothing if the token has ended: the seat may be someone else's by now.
    #[inline]
    fn change_seat(&self, change: impl Fn(u64) -> u64) {
        let if_ours = |word| (word & TOKEN == self.token).then(|| change(word));
        if self.token != NOBODY {
            let _ = self.seats.seat(self.token).fetch_update(Relaxed, Relaxed, if_ours);
        }
    }
}

impl Drop for Token<'_> {
    fn drop(&mut self) {
        self.change_seat(ended);
    }
}

/// One writer's wait for one claim.
#[derive(Default)]
struct Wait {
    polls: u32,
    began: Option<Instant>,
    /// The last word seen of the seat ahead, and when it was first seen.
    seen: Option<(u64, Instant)>,
}

impl Wait {
    /// Pauses once behind the writer whose seat holds `word`, or ends its token if it is frozen.
    #[cold]
    fn behind(&mut self, waiter: &Token<'_>, word: u64, eager: bool) {
        // Fails if the holder has just beaten or left, and either will do.
        let seat = waiter.seats.seat(word);
        let revoke = || _ = seat.compare_exchange(word, ended(word), Relaxed, Relaxed);
        if LOOM {
            // loom has no time: a holder that it has switched away from is frozen.
            return revoke();
        }
        if self.polls < SPINS {
            self.polls += 1;
            return spin_loop();
        }
        waiter.beat();
        let now = Instant::now();
        let patience = PATIENCE * (1 << ((word & TOKEN) / REVOKED));
        match self.seen {
            Some((seen, since)) if seen == word && now - since >= patience => return revoke(),
            Some((seen, _)) if seen == word => {}
            _ => self.seen = Some((word, now)),
        }
        if eager && now - *self.began.get_or_insert(now) < EAGER {
            thread::yield_now();
        } else {
            std::thread::sleep(if eager { NAP } else { LONG_NAP });
        }
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_takes_its_claim_again_does_not_wait_for_the_heir() {
        let (seats, claim) = (Seats::new(), Claim::default());
        let (holder, heir) = (seats.token(0), seats.token(0));
        holder.take([&claim]);
        claim.heir.store(heir.token, Relaxed);
        // Had it waited, it would have found this heir frozen, and revoked it.
        holder.take([&claim]);
        assert!(holder.is_live() && heir.is_live());
    }

    #[test]
    fn revoking_frees_every_claim_and_a_reused_seat_does_not_revive_the_token() {
        let (seats, claims) = (Seats::new(), [(); 2].map(|()| Claim::default()));
        let (frozen, waiter) = (seats.token(1), seats.token(0));
        frozen.take(&claims);
        waiter.take(&claims[..1]);
        let successor = seats.token(1);
        assert!(std::ptr::eq(seats.seat(successor.token), seats.seat(frozen.token)));
        assert!(!frozen.is_live() && seats.live(claims[1].holder.load(Relaxed)).is_none());
        drop(frozen);
        assert!(successor.is_live());
    }
}
