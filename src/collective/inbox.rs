//! The parcels on their way to one member: a ring with many senders and one receiver.
//!
//! A sender claims the next slot, fills it, and labels it last. The receiver takes slots in order,
//! and an unlabelled one is simply not there yet. So neither side ever waits or retries, and a
//! sender frozen midway cannot keep the receiver from its deadline. Later parcels wait behind the
//! frozen one, without which the call could not finish anyway.
//!
//! Nothing checks for room. The ring holds all that can be under way, and a round of the group
//! stands between the emptying of a slot and its next claim.

use std::sync::Arc;

use crate::clock::{Time, nanos};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicCell, AtomicU64, CachePadded, Statistic};

const EMPTY: u64 = 0;

const _: () = assert!(AtomicCell::<Option<ParcelBuffer>>::is_lock_free());

/// It may be longer than what it carries.
pub(super) type ParcelBuffer = Arc<Vec<f32>>;

/// A segment on its way over one link.
#[derive(Debug)]
pub(super) struct Parcel {
    pub(super) segment: usize,
    pub(super) from: usize,
    pub(super) buffer: ParcelBuffer,
    pub(super) sent: Time,
}

#[derive(Default)]
struct InboxSlot {
    /// `EMPTY`, or `segment << 32 | from + 1`.
    label: AtomicU64,
    sent: Statistic,
    buffer: AtomicCell<Option<ParcelBuffer>>,
}

impl InboxSlot {
    fn fill(&self, Parcel { segment, from, buffer, sent }: Parcel) {
        let unread = self.buffer.swap(Some(buffer));
        debug_assert!(unread.is_none(), "an inbox has room for every parcel that can be under way");
        // Relaxed: the release of the label publishes the time.
        self.sent.store(nanos(sent.since(Time::default())), Relaxed);
        // Release: pairs with the acquire in `take`.
        self.label.store((segment as u64) << 32 | (from as u64 + 1), Release);
    }

    fn take(&self) -> Option<Parcel> {
        // Acquire: pairs with the release in `fill`, and so orders the load of `sent`.
        let label = Some(self.label.load(Acquire)).filter(|label| *label != EMPTY)?;
        // Relaxed: a round orders this store before the next `fill`.
        self.label.store(EMPTY, Relaxed);
        Some(Parcel {
            segment: (label >> 32) as usize,
            from: label as u32 as usize - 1,
            buffer: self.buffer.swap(None)?,
            sent: Time::from_nanos(self.sent.load(Relaxed)),
        })
    }
}

pub(super) struct Inbox {
    claimed: CachePadded<AtomicU64>,
    /// Only the receiver touches it.
    taken: CachePadded<AtomicU64>,
    slots: Box<[InboxSlot]>,
}

impl Inbox {
    /// `capacity` must be at least 1.
    pub(super) fn new(capacity: usize) -> Self {
        let (claimed, taken) = Default::default();
        Self { claimed, taken, slots: (0..capacity).map(|_| InboxSlot::default()).collect() }
    }

    pub(super) fn push(&self, parcel: Parcel) {
        self.claim().fill(parcel);
    }

    /// The oldest parcel, if it has arrived whole. Only the inbox's member may call it.
    pub(super) fn pop(&self) -> Option<Parcel> {
        // Relaxed, here and below: no other thread reads `taken`.
        let taken = self.taken.load(Relaxed);
        let parcel = self.slot(taken).take()?;
        self.taken.store(taken + 1, Relaxed);
        Some(parcel)
    }

    fn claim(&self) -> &InboxSlot {
        // Relaxed: only the order of this one counter matters.
        self.slot(self.claimed.fetch_add(1, Relaxed))
    }

    fn slot(&self, number: u64) -> &InboxSlot {
        &self.slots[(number % self.slots.len() as u64) as usize]
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_sender_frozen_midway_blocks_neither_the_receiver_nor_other_senders() {
        let (inbox, sent) = (Inbox::new(3), Time::from_nanos(7));
        let parcel = |from| Parcel { segment: 255, from, buffer: vec![from as f32].into(), sent };
        let pop = || inbox.pop().map(|it| (it.segment, it.from, it.buffer[0], it.sent));
        for _lap in 0..4 {
            let frozen = inbox.claim();
            inbox.push(parcel(1));
            assert_eq!(pop(), None);
            frozen.fill(parcel(0));
            let expected = [Some((255, 0, 0.0, sent)), Some((255, 1, 1.0, sent)), None];
            assert_eq!([pop(), pop(), pop()], expected);
        }
    }
}
