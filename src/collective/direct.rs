//! The all-reduce for few values on a mesh, where the time goes into meeting and not into adding.
//!
//! Each member sends its values to all others before the opening round. Whoever passes that round
//! holds everything and can no longer fail, so it is also the commit. Everybody then adds in rank
//! order, which gives the bits of a central sum.

use super::inbox::ParcelBuffer;
use super::sum::Sum;
use super::wire::{Stop, Wire, writable};
use crate::simd::dispatch;

/// A member's buffers for direct all-reduces, each with the position of its last sender.
///
/// Every receiver gets a copy of its own and keeps it to send in the next call: reading it has
/// just brought it into that core's cache.
#[derive(Debug, Default)]
pub(super) struct DirectAllReduce(Vec<(usize, ParcelBuffer)>);

impl DirectAllReduce {
    /// Sends `values` to every other member, and keeps a copy.
    pub(super) fn offer<T>(&mut self, wire: &Wire<'_, T>, values: &[f32]) -> Result<(), Stop> {
        self.0.resize_with(wire.epoch.members.ranks.len(), Default::default);
        for (_, buffer) in &mut self.0 {
            writable(buffer, values.len())?.copy_from_slice(values);
        }
        self.0.swap(0, wire.me);
        self.0[0].0 = wire.me;
        for (to, (_, buffer)) in (0..).filter(|&to| to != wire.me).zip(self.0.drain(1..)) {
            wire.send(to, 0, buffer);
        }
        Ok(())
    }

    /// Replaces `values` with the result, after an opening round at which all had offered.
    pub(super) fn finish<T>(
        &mut self,
        wire: &Wire<'_, T>,
        values: &mut [f32],
        divisor: Option<f32>,
    ) {
        // Any offers for the next call are behind these in the inbox.
        let others =
            (1..wire.epoch.members.ranks.len()).map_while(|_| wire.receive(|_| values.len()));
        self.0.extend(others.map(|parcel| (parcel.from, parcel.buffer)));
        self.0.sort_unstable_by_key(|(from, _)| *from);
        let rest = self.0[1..].iter().map(|(_, buffer)| buffer.as_slice());
        dispatch(Sum { out: values, first: Some(&self.0[0].1), rest, divisor });
    }
}
