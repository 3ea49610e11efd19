//! One word that counts arrivals, and so decides every round for everybody.
//!
//! | bits | field |
//! |---|---|
//! | 0..15 | members counted in this round |
//! | 15..30 | the place where they wait; it means nothing while none does |
//! | 30 | told: a round has reported the departures that preceded this tally |
//! | 31 | sealed: the word never changes again |
//! | 32..64 | rounds passed, wrapping |
//!
//! The last arrival, a withdrawal and the seal are each one step on this word, so a round has
//! either passed for all its members or for none.

use crate::sync::{AtomicU64, CachePadded, Ordering};

/// Counts and places are below this.
pub(super) const FIELD: usize = 1 << PLACE_SHIFT;
const PLACE_SHIFT: u32 = 15;
const TOLD: u64 = 1 << 30;
const SEALED: u64 = 1 << 31;
const ROUND_SHIFT: u32 = 32;

/// Where a member waits. Only members at the same place are counted together.
#[derive(Clone, Copy, Debug)]
pub(super) struct MeetingPoint {
    pub(super) index: usize,
    /// Whether a round here reports departures.
    pub(super) tells: bool,
}

/// A reading of a [`Tally`].
#[derive(Clone, Copy, Debug)]
pub(super) struct TallyReading(u64);

impl TallyReading {
    pub(super) fn round(self) -> u32 {
        (self.0 >> ROUND_SHIFT) as u32
    }

    pub(super) fn sealed(self) -> bool {
        self.0 & SEALED != 0
    }

    pub(super) fn told(self) -> bool {
        self.0 & TOLD != 0
    }

    /// Whether an arrival at `place` would be counted, but for the seal.
    pub(super) fn admits(self, place: MeetingPoint) -> bool {
        self.arrived() == 0 || (self.0 >> PLACE_SHIFT) as usize % FIELD == place.index
    }

    fn arrived(self) -> usize {
        self.0 as usize % FIELD
    }

    /// The count after one more of `members` has arrived at `place`.
    fn plus_one(self, place: MeetingPoint, members: usize) -> Option<Self> {
        if self.sealed() || !self.admits(place) {
            return None;
        }
        let kept = self.0 & !(TOLD - 1);
        let arrived = self.arrived() + 1;
        Some(Self(if arrived == members {
            kept.wrapping_add(1 << ROUND_SHIFT) | if place.tells { TOLD } else { 0 }
        } else {
            kept | (place.index as u64) << PLACE_SHIFT | arrived as u64
        }))
    }
}

/// What became of an arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    /// It passed the round.
    Last,
    /// It is counted, and others are still to come.
    Counted,
    /// It is not counted: the tally is sealed, or others wait at another place.
    Refused,
}

/// The arrivals of a fixed set of members.
#[derive(Debug, Default)]
pub(super) struct Tally(CachePadded<AtomicU64>);

impl Tally {
    #[inline]
    pub(super) fn read(&self) -> TallyReading {
        // Acquire: pairs with the releases in `arrive` and `seal`.
        TallyReading(self.0.load(Ordering::Acquire))
    }

    #[inline]
    pub(super) fn arrive(&self, place: MeetingPoint, members: usize) -> Arrival {
        // AcqRel: pairs with `read` and with other arrivals, so that whoever passes a round sees
        // what every member did before it arrived. After a refusal the caller goes through `read`.
        let before = self.0.fetch_update(Ordering::AcqRel, Ordering::Relaxed, |word| {
            TallyReading(word).plus_one(place, members).map(|count| count.0)
        });
        match before {
            Ok(word) if TallyReading(word).arrived() + 1 == members => Arrival::Last,
            Ok(_) => Arrival::Counted,
            Err(_) => Arrival::Refused,
        }
    }

    /// Takes back a counted arrival in `round`, unless that has passed or the tally is sealed.
    pub(super) fn withdraw(&self, round: u32) -> bool {
        let open = |count: TallyReading| count.round() == round && !count.sealed();
        // Relaxed: a withdrawal publishes nothing, and after a refusal the caller goes through
        // `read`.
        self.0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |word| {
                open(TallyReading(word)).then(|| word - 1)
            })
            .is_ok()
    }

    /// Ends the tally, and gives its final count. Any number of threads may do so.
    pub(super) fn seal(&self) -> TallyReading {
        // AcqRel: pairs with `read` and `arrive`, so that whoever sees the seal finds the epoch
        // that was published before it.
        TallyReading(self.0.fetch_or(SEALED, Ordering::AcqRel) | SEALED)
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_round_wraps_without_touching_the_other_fields() {
        let last = u64::from(u32::MAX) << ROUND_SHIFT;
        let tally = Tally(AtomicU64::new(last).into());
        let place = MeetingPoint { index: FIELD - 1, tells: false };
        assert_eq!(tally.arrive(place, 2), Arrival::Counted);
        assert_eq!(tally.arrive(MeetingPoint { index: 0, ..place }, 2), Arrival::Refused);
        assert_eq!(tally.arrive(place, 2), Arrival::Last);
        assert!(!tally.withdraw(u32::MAX));
        assert_eq!(tally.read().0, 0);
    }
}
