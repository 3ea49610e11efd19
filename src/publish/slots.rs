//! Which slot a publisher writes next, and which slots have memory.

use std::time::Duration;

use super::board::Stamp;
use super::name::Role;
use super::segment::Segment;
use crate::clock::{Clock, Time};
use crate::error::Result;

/// A slot that has not been needed for this long gives its memory back. Doing so at once would cost
/// the page faults of a whole version each time that a follower falls behind.
const KEEP_FOR: Duration = Duration::from_secs(1);

pub(super) struct Slots {
    states: Vec<SlotState>,
    busy: Vec<bool>,
    clock: Clock,
    tidied: Time,
}

#[derive(Default)]
struct SlotState {
    /// For each tensor, the publication that first had the values that lie here, or 0. It is
    /// empty if the slot has no memory.
    contents: Vec<u64>,
    /// Whether it has been written since the last tidying.
    needed: bool,
}

impl Slots {
    pub(super) fn new(count: usize, clock: Clock) -> Self {
        let states = (0..count).map(|_| SlotState::default()).collect();
        Self { states, busy: vec![false; count], tidied: clock.now(), clock }
    }

    pub(super) fn contents(&mut self, slot: usize) -> &mut [u64] {
        &mut self.states[slot].contents
    }

    /// A slot that has memory, and that no follower can reach until it is published. It is the
    /// lowest, so that the others fall out of use.
    pub(super) fn choose(&mut self, segment: &Segment, newest: Stamp) -> Result<usize> {
        self.tidy_if_due(segment, newest);
        segment.board().mark_busy(newest, &mut self.busy);
        if self.spares().next().is_none() {
            self.evict(segment, newest);
        }
        let spare = self.spares().next();
        let slot = match spare {
            Some(slot) => slot,
            None => {
                let slot = self.busy.iter().position(|busy| !busy);
                let slot = slot.expect("there are two more slots than seats");
                segment.slots.reserve(&segment.locks, slot)?;
                self.states[slot].contents = vec![0; segment.layout.tensors.len()];
                slot
            }
        };
        self.states[slot].needed = true;
        Ok(slot)
    }

    /// Says whether it was due.
    pub(super) fn tidy_if_due(&mut self, segment: &Segment, newest: Stamp) -> bool {
        let now = self.clock.now();
        let due = now >= self.tidied + KEEP_FOR;
        if due {
            self.tidy(segment, newest, true);
            self.tidied = now;
        }
        due
    }

    /// Takes back the slots of dead followers, and frees all spare slots but one.
    pub(super) fn tidy(&mut self, segment: &Segment, newest: Stamp, keep_needed: bool) {
        self.evict(segment, newest);
        for slot in Vec::from_iter(self.spares().skip(1)) {
            if !(keep_needed && self.states[slot].needed) {
                segment.slots.release(&segment.locks, slot);
                self.states[slot] = SlotState::default();
            }
        }
        self.states.iter_mut().for_each(|state| state.needed = false);
    }

    fn evict(&mut self, segment: &Segment, newest: Stamp) {
        segment.board().evict(|seat| segment.locks.is_locked(Role::Seat(seat)));
        segment.board().mark_busy(newest, &mut self.busy);
    }

    /// The slots that have memory and are not busy.
    fn spares(&self) -> impl Iterator<Item = usize> {
        (0..self.busy.len()).filter(|&it| !self.busy[it] && !self.states[it].contents.is_empty())
    }
}
