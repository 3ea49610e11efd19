//! Claims: advice that keeps writers from wasting each other's passes.
//!
//! Safety never depends on a claim; the swap of the root decides everything. So every ordering
//! here is relaxed and pairs with nothing.
//!
//! A writer takes a *seat*, which gives it a *token*, and writes the token into the claims of its
//! tensors in index order. A claim is held for as long as that token is its seat's current one, so
//! ending a token frees all its claims in one step. A seat is one word,
//! which while it is taken is the token:
//!
//! | bits | meaning |
//! |---|---|
//! | 0 | taken |
//! | 1–7 | the seat's index |
//! | 8–43 | its generation |
//! | 44–47 | how often the holder has been revoked in this write |
//!
//! Beside that word the holder counts *beats*, its signs of life. A waiter that sees none for a
//! while ends the holder's token itself. [`wait`](super::wait) says who waits for whom.

use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, CachePadded, LOOM, Statistic, home};

/// Writers beyond this many at once go without claims.
const SEATS: usize = if LOOM { 2 } else { 128 };
const TAKEN: u64 = 1;
const GENERATION: u64 = 1 << 8;
const REVOKED: u64 = 1 << 44;
/// No seat ever holds this token.
pub(super) const NOBODY: u64 = 0;
/// A token counts this many revocations at most.
const MAX_REVOKED: u32 = if LOOM { 1 } else { 10 };

/// The right to write something next.
#[derive(Debug, Default)]
pub(super) struct WriteClaim {
    pub(super) holder: AtomicU64,
    /// The token of the waiter that is next, and perhaps a flag above it.
    pub(super) heir: AtomicU64,
}

#[derive(Debug)]
struct WriterSeat {
    word: AtomicU64,
    beats: Statistic,
}

#[derive(Debug)]
pub(super) struct WriterSeats(Box<[CachePadded<WriterSeat>; SEATS]>);

/// A writer's token. Dropping it frees all its claims.
#[derive(Debug)]
pub(super) struct WriterToken<'a> {
    pub(super) seats: &'a WriterSeats,
    pub(super) id: u64,
}

impl WriterSeats {
    pub(super) fn new() -> Self {
        let seat =
            |index| WriterSeat { word: AtomicU64::new((index as u64) << 1), beats: 0.into() };
        Self(Box::new(std::array::from_fn(|index| seat(index).into())))
    }

    /// A token for a write that has had `revoked` others.
    #[inline]
    pub(super) fn token(&self, revoked: u32) -> WriterToken<'_> {
        // Each thread starts at a seat of its own, which then stays in its core's cache.
        let home = home() % SEATS;
        let marks = TAKEN | (u64::from(revoked.min(MAX_REVOKED)) * REVOKED);
        let take = |word| (word & TAKEN == 0).then_some(word | marks);
        let mut seats = (0..SEATS).map(|step| &self.0[(home + step) % SEATS]);
        let word = seats.find_map(|seat| seat.word.fetch_update(Relaxed, Relaxed, take).ok());
        WriterToken { seats: self, id: word.map_or(NOBODY, |word| word | marks) }
    }

    #[inline]
    fn seat(&self, token: u64) -> &WriterSeat {
        &self.0[(token as usize >> 1) % SEATS]
    }

    /// Whether `token` still holds its claims.
    #[inline]
    pub(super) fn is_live(&self, token: u64) -> bool {
        token != NOBODY && self.seat(token).word.load(Relaxed) == token
    }

    /// Whether a writer holds `claim`.
    pub(super) fn is_held(&self, claim: &WriteClaim) -> bool {
        self.is_live(claim.holder.load(Relaxed))
    }

    /// The beats of `token`'s seat.
    pub(super) fn beats(&self, token: u64) -> u64 {
        self.seat(token).beats.load(Relaxed)
    }

    /// Ends `token`. It does nothing if that has ended: the seat may be someone else's by now.
    #[inline]
    pub(super) fn end(&self, token: u64) {
        let free = token.wrapping_add(GENERATION) & (REVOKED - 1) & !TAKEN;
        if token != NOBODY {
            let _ = self.seat(token).word.compare_exchange(token, free, Relaxed, Relaxed);
        }
    }
}

/// Whether two tokens are of one seat, and so most likely of one thread.
pub(super) fn same_seat(a: u64, b: u64) -> bool {
    a % GENERATION == b % GENERATION
}

/// How often the write that holds `token` has been revoked.
pub(super) fn revocations(token: u64) -> u32 {
    (token / REVOKED) as u32
}

impl WriterToken<'_> {
    /// Whether the token still holds its claims.
    #[inline]
    pub(super) fn is_live(&self) -> bool {
        self.seats.is_live(self.id)
    }

    /// Whether a waiter has revoked it, and its write should queue again rather than race that
    /// one. A write does so only [`MAX_REVOKED`] times, so that writers cannot hold each other up
    /// for ever.
    #[inline]
    pub(super) fn must_give_way(&self) -> bool {
        !self.is_live() && self.id != NOBODY && revocations(self.id) < MAX_REVOKED
    }

    /// Shows waiters that the holder is getting on.
    #[inline]
    pub(super) fn beat(&self) {
        // Any change will do, so beats that overlap need not add up. Those of a token that has
        // ended would hide that the seat's next holder is frozen. Under loom nobody reads them.
        if !LOOM && self.is_live() {
            let beats = &self.seats.seat(self.id).beats;
            beats.store(beats.load(Relaxed).wrapping_add(1), Relaxed);
        }
    }

    /// `token`, if that is live and another writer's.
    #[inline]
    pub(super) fn rival(&self, token: u64) -> Option<u64> {
        (token != self.id && self.seats.is_live(token)).then_some(token)
    }
}

impl Drop for WriterToken<'_> {
    #[inline]
    fn drop(&mut self) {
        self.seats.end(self.id);
    }
}
