//! Who took part.

use super::Departure;

/// One passing of a barrier, or one collective. All who took part see the same.
#[derive(Clone, Copy, Debug)]
pub struct Round<'a> {
    pub(super) ranks: &'a [usize],
    pub(super) departures: &'a [Departure],
}

impl<'a> Round<'a> {
    /// The ranks that took part, in order. The first can serve as a leader.
    pub fn ranks(self) -> &'a [usize] {
        self.ranks
    }

    /// The members that have gone since the round before, at whichever barrier, oldest first.
    /// A collective reports them as its error instead, so its round has none.
    pub fn departures(self) -> &'a [Departure] {
        self.departures
    }
}
