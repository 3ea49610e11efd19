//! How a collective's data crosses a link.
//!
//! No member ever sees another's slice, or it could not return at a deadline while a stalled peer
//! still read there. Data travels in shared buffers that are written only while nobody else
//! holds them. Passing one on along a link moves a pointer.

use std::sync::Arc;

use super::desk::Desk;
use super::gate::{Epoch, Halt};
use super::inbox::{Parcel, ParcelBuffer};
use super::roster::GroupRoster;
use super::shared::GroupInner;

/// Why an attempt at a collective ended early.
#[derive(Debug)]
pub(super) enum Stop {
    Halt(Halt),
    OutOfMemory { bytes: usize },
}

impl From<Halt> for Stop {
    fn from(halt: Halt) -> Self {
        Self::Halt(halt)
    }
}

/// Makes `buffer` the caller's alone, with at least `len` values, and gives those.
pub(super) fn writable(buffer: &mut ParcelBuffer, len: usize) -> Result<&mut [f32], Stop> {
    // A stalled or evicted member may still hold the old one.
    if Arc::get_mut(buffer).is_none_or(|old| old.len() < len) {
        *buffer = ParcelBuffer::default();
        let refused = |()| Stop::OutOfMemory { bytes: len.saturating_mul(size_of::<f32>()) };
        *buffer = Arc::new(bytemuck::allocation::try_zeroed_vec(len).map_err(refused)?);
    }
    Ok(&mut Arc::make_mut(buffer)[..len])
}

/// One member's links during an epoch that has a plan. Members are numbered by position here.
pub(super) struct Wire<'a, T> {
    pub(super) shared: &'a GroupInner<T>,
    pub(super) epoch: &'a Epoch<Desk<T>, GroupRoster>,
    pub(super) me: usize,
}

impl<T> Wire<'_, T> {
    /// It wakes nobody.
    pub(super) fn send(&self, to: usize, segment: usize, buffer: ParcelBuffer) {
        let parcel =
            Parcel { segment, from: self.me, buffer, sent: self.shared.settings.clock.now() };
        self.epoch.value.inbox(to).push(parcel);
    }

    /// The oldest parcel for this member, if any. `len` gives the number of values in a segment.
    pub(super) fn receive(&self, len: impl Fn(usize) -> usize) -> Option<Parcel> {
        let Epoch { members, value: roster, .. } = self.epoch;
        let parcel = roster.inbox(self.me).pop()?;
        if let Some(row) = roster.wiring.link(members.ranks[parcel.from], members.ranks[self.me]) {
            let (bytes, now) =
                (len(parcel.segment) * size_of::<f32>(), self.shared.settings.clock.now());
            self.shared.links.record(row, bytes, parcel.sent, now);
        }
        Some(parcel)
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_reused_unless_somebody_still_reads_it() {
        let mut buffer = ParcelBuffer::default();
        writable(&mut buffer, 4).unwrap().fill(1.0);
        assert_eq!(writable(&mut buffer, 2).unwrap(), [1.0; 2]);
        let held = Arc::clone(&buffer);
        writable(&mut buffer, 4).unwrap().fill(2.0);
        assert_eq!(*held, [1.0; 4]);
        assert!(matches!(writable(&mut buffer, usize::MAX), Err(Stop::OutOfMemory { .. })));
    }
}
