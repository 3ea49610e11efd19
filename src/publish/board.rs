//! The words through which a publisher and its followers agree who may touch which slot.
//!
//! The *newest* word names the slot of the newest version. A follower writes that slot into its
//! *seat*, fences, and reads the word again. The publisher fences between replacing the word and
//! scanning the seats. So either the follower sees that the word has moved and tries again, or the
//! publisher sees the seat and leaves the slot alone. The publisher writes only a slot that is
//! neither the newest nor in a seat, and with two more slots than seats there always is one.
//!
//! Each step is one store, so a process that dies or stops between two of them holds one slot at
//! most, and nobody waits for it.

use super::inbox::Inbox;
use crate::sync::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::{AtomicU64, LOOM, fence};

/// The words in a line: 128 bytes, since processors fetch cache lines in pairs.
const LINE: usize = if LOOM { Inbox::WORDS } else { 16 };
/// The lines before the seats: that of the newest word, and that of the doorbell.
const FIRST_SEAT: usize = 2;

/// A value of the newest word.
///
/// | bits | hold |
/// |---|---|
/// | 0 to 7 | 1 once the publisher is known to be gone |
/// | 8 to 19 | the slot |
/// | 20 to 63 | the count of publications, or 0 before the first |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(pub(super) u64);

impl Stamp {
    const ENDED: u64 = 1;

    /// The slot of this publication.
    #[inline]
    pub fn slot(self) -> usize {
        (self.0 >> 8 & 0xFFF) as usize
    }

    /// The count of publications up to this one.
    #[inline]
    pub fn sequence(self) -> u64 {
        self.0 >> 20
    }

    /// Whether no later publication will come in this segment.
    #[inline]
    pub fn has_ended(self) -> bool {
        self.0 & 0xFF != 0
    }

    /// The stamp of the next publication, in `slot`. The count passes over 0 when it wraps.
    pub fn next(self, slot: usize) -> Self {
        Self(((self.sequence() + 1) << 20).max(1 << 20) | (slot as u64) << 8)
    }
}

/// A follower's right to write one seat. It lasts while the follower has that seat's lock.
///
/// A seat's low 16 bits hold its slot plus one, or 0. The rest count its tenants, so that an
/// eviction of one cannot hit the next.
#[derive(Debug)]
pub struct Seat {
    index: usize,
    tenant: u64,
}

const HELD: u64 = 0xFFFF;

/// A view of a segment's atomic words.
#[derive(Clone, Copy, Debug)]
pub struct Board<'a> {
    words: &'a [AtomicU64],
    seats: usize,
}

impl<'a> Board<'a> {
    /// The number of words that a board takes.
    pub const fn words(seats: usize, inboxes: usize) -> usize {
        (FIRST_SEAT + seats + inboxes) * LINE
    }

    /// The number of slots with which a publisher never waits.
    pub const fn slots(seats: usize) -> usize {
        seats + 2
    }

    #[inline]
    pub(super) fn new(words: &'a [AtomicU64], seats: usize) -> Self {
        Self { words, seats }
    }

    #[inline]
    pub(super) fn newest(self) -> &'a AtomicU64 {
        &self.words[0]
    }

    pub(super) fn doorbell(self) -> &'a AtomicU64 {
        &self.words[LINE]
    }

    #[inline]
    fn seat(self, index: usize) -> &'a AtomicU64 {
        &self.words[(FIRST_SEAT + index) * LINE]
    }

    /// The words of one inbox.
    pub fn inbox(self, index: usize) -> Inbox<'a> {
        Inbox::new(&self.words[(FIRST_SEAT + self.seats + index) * LINE..], self.doorbell())
    }

    /// The newest word, only to see whether it has moved.
    #[inline]
    pub fn peek(self) -> Stamp {
        // Relaxed: no slot is read on the strength of it.
        Stamp(self.newest().load(Relaxed))
    }

    /// Becomes the tenant of a seat whose lock the caller has taken.
    pub fn sit(self, index: usize) -> Seat {
        // Relaxed: the lock orders one tenant after the other, and an eviction keeps the count.
        let tenant = (self.seat(index).load(Relaxed) | HELD).wrapping_add(1);
        // A swap, since loom gives a store and an eviction's exchange no single order.
        self.seat(index).swap(tenant, Relaxed);
        Seat { index, tenant }
    }

    /// Gives up the seat's slot, and holds the newest. It tries again only if the publisher has
    /// published meanwhile.
    #[inline]
    pub fn take(self, seat: &Seat) -> Stamp {
        let mut wanted = self.peek();
        loop {
            // Release: pairs with the acquire in `mark_busy`, so the reads of the old slot are
            // over.
            self.seat(seat.index).store(seat.tenant | (wanted.slot() as u64 + 1), Release);
            // SeqCst: pairs with the fence in `mark_busy`.
            fence(SeqCst);
            // Acquire: pairs with the release in `publish`, so the slot is whole.
            let newest = Stamp(self.newest().load(Acquire));
            if newest.slot() == wanted.slot() {
                return newest;
            }
            wanted = newest;
        }
    }

    /// Gives up the seat's slot.
    pub fn leave(self, seat: &Seat) {
        // Release: as in `take`.
        self.seat(seat.index).store(seat.tenant, Release);
    }

    /// Makes the slot of `stamp`, which has been written, the newest.
    pub fn publish(self, stamp: Stamp) {
        // Release: pairs with the acquire in `take`.
        self.newest().store(stamp.0, Release);
    }

    /// Records that the publisher is gone.
    pub fn end(self) {
        // Relaxed: the flag only sends followers to look for a successor.
        self.newest().fetch_or(Stamp::ENDED, Relaxed);
    }

    /// Says of each slot whether the publisher, whose last publication is `newest`, must leave it
    /// alone. A slot that is not busy stays so until it is published.
    pub fn mark_busy(self, newest: Stamp, busy: &mut [bool]) {
        busy.fill(false);
        busy[newest.slot()] = newest.sequence() != 0;
        // SeqCst: pairs with the fence in `take`.
        fence(SeqCst);
        for index in 0..self.seats {
            // Acquire: pairs with the releases in `take` and `leave`.
            let held = (self.seat(index).load(Acquire) & HELD) as usize;
            if let Some(busy) = busy.get_mut(held.wrapping_sub(1)) {
                *busy = true;
            }
        }
    }

    /// Empties each seat that holds a slot and whose lock nobody has.
    pub fn evict(self, mut is_locked: impl FnMut(usize) -> bool) {
        for index in 0..self.seats {
            // Relaxed: the kernel orders a tenant's death before `is_locked` reports it.
            let seen = self.seat(index).load(Relaxed);
            if seen & HELD != 0 && !is_locked(index) {
                // The exchange fails if a new tenant has come since.
                let _ = self.seat(index).compare_exchange(seen, seen & !HELD, Relaxed, Relaxed);
            }
        }
    }
}

/// A board in a model's own memory.
#[cfg(paceline_loom)]
#[derive(Debug)]
pub struct ModelBoard(Vec<AtomicU64>, usize);

#[cfg(paceline_loom)]
#[allow(missing_docs)]
impl ModelBoard {
    pub fn new(seats: usize, inboxes: usize) -> Self {
        Self((0..Board::words(seats, inboxes)).map(|_| AtomicU64::new(0)).collect(), seats)
    }

    pub fn board(&self) -> Board<'_> {
        Board::new(&self.0, self.1)
    }
}
