//! Moving one collective's data up and down the trees of its plan.
//!
//! Large sums are bound by memory. So along a tree's spine one buffer is handed up and added to in
//! place, and returns to the spine's leaf as the result. Everybody else keeps a buffer to write to.

use std::ops::Range;
use std::sync::Arc;

use super::desk::Desk;
use super::gate::{Halt, Members, Patience};
use super::inbox::{Parcel, ParcelBuffer};
use super::plan::Route;
use super::sum::Sum;
use super::wire::{Stop, Wire, writable};
use crate::simd::dispatch;

/// A member's part in one segment.
#[derive(Debug, Default)]
struct Part {
    /// What this member contributes. It is kept for the next call.
    own: Option<ParcelBuffer>,
    /// The children's sums so far, with their positions.
    inputs: Vec<(usize, ParcelBuffer)>,
    /// The final values, and where they belong.
    result: Option<(ParcelBuffer, Range<usize>)>,
}

/// A member's buffers.
#[derive(Debug, Default)]
pub(super) struct Workspace(Vec<Part>);

impl Workspace {
    /// Copies the results of a finished exchange to `values`, starting with the segment that the
    /// member at `position` has summed, which is the likeliest to be in its cache.
    pub(super) fn deliver(&self, position: usize, values: &mut [f32]) {
        let (before, from) = self.0.split_at(position.min(self.0.len()));
        for (buffer, range) in from.iter().chain(before).filter_map(|part| part.result.as_ref()) {
            values[range.clone()].copy_from_slice(&buffer[..range.len()]);
        }
    }

    /// Lets go of shared buffers, so that their makers can write them again after the next opening.
    pub(super) fn release(&mut self) {
        for part in &mut self.0 {
            part.inputs.clear();
            part.result = None;
        }
    }
}

/// A collective that all members have agreed on. Members are numbered by position here.
pub(super) struct Exchange<'a, T> {
    pub(super) wire: Wire<'a, T>,
    pub(super) route: Route<'a>,
    /// A broadcast's root.
    pub(super) source: Option<usize>,
    /// For a mean.
    pub(super) divisor: Option<f32>,
}

impl<T> Exchange<'_, T> {
    /// Runs until `workspace` holds every segment's result. `show` is told whether it waits.
    pub(super) fn run(
        &self,
        workspace: &mut Workspace,
        values: &[f32],
        patience: &mut Patience,
        show: impl Fn(bool),
        missing: impl Fn(&Members<Desk<T>>) -> Vec<usize>,
    ) -> Result<(), Stop> {
        let (me, epoch, segments) = (self.wire.me, self.wire.epoch, self.route.segments);
        let parts = &mut workspace.0;
        parts.resize_with(parts.len().max(segments), Part::default);
        show(false);
        // Each starts with another segment, so that no root gets all its parcels last.
        for segment in (1..=segments).map(|step| (me + step) % segments) {
            let leaf = self.route.tree(segment).children[me].is_empty();
            if self.source.map_or(leaf, |source| source == me) {
                self.contribute(segment, &mut parts[segment], values)?;
            }
        }
        let poll = || match self.wire.receive(|segment| self.route.range(segment).len()) {
            None => epoch.sealed().then_some(Err(Halt::Sealed)),
            parcel => parcel.map(Ok),
        };
        for awaited in 0..segments {
            while parts[awaited].result.is_none() {
                show(true);
                let parcel = epoch.members.each[me].signal.wait(patience.deadline(), poll);
                let parcel = parcel.unwrap_or_else(|| Err(Halt::Late(missing(&epoch.members))))?;
                show(false);
                self.accept(&mut parts[parcel.segment], parcel, values)?;
            }
        }
        Ok(())
    }

    fn accept(&self, part: &mut Part, parcel: Parcel, values: &[f32]) -> Result<(), Stop> {
        let Parcel { segment, from, buffer, .. } = parcel;
        let (me, tree) = (self.wire.me, self.route.tree(segment));
        if tree.parent[me] == Some(from) {
            self.pass_down(segment, part, buffer);
        } else if self.source.is_some() {
            self.pass_up(segment, part, buffer);
        } else {
            part.inputs.push((from, buffer));
            if part.inputs.len() == tree.children[me].len() {
                // The order of the sum must not be that of the arrivals.
                part.inputs.sort_unstable_by_key(|(from, _)| *from);
                self.contribute(segment, part, values)?;
            }
        }
        Ok(())
    }

    /// Sends this member's values up, added to those of its children.
    fn contribute(&self, segment: usize, part: &mut Part, values: &[f32]) -> Result<(), Stop> {
        let (me, tree) = (self.wire.me, self.route.tree(segment));
        let mine = &values[self.route.range(segment)];
        let spine = self.source.is_none() && tree.spine[me];
        let in_place = spine && !part.inputs.is_empty();
        let mut buffer =
            if in_place { part.inputs.remove(0).1 } else { part.own.take().unwrap_or_default() };
        let inputs = part.inputs.iter().map(|(_, buffer)| buffer.as_slice());
        let divisor = self.divisor.filter(|_| tree.parent[me].is_none());
        if in_place {
            let out = &mut Arc::make_mut(&mut buffer)[..mine.len()];
            dispatch(Sum { out, first: None, rest: [mine].into_iter().chain(inputs), divisor });
        } else if part.inputs.is_empty() {
            // A leaf. If it is also the root it is alone, and its values are their own mean.
            writable(&mut buffer, mine.len())?.copy_from_slice(mine);
        } else {
            let out = writable(&mut buffer, mine.len())?;
            dispatch(Sum { out, first: Some(mine), rest: inputs, divisor });
        }
        if !spine {
            part.own = Some(Arc::clone(&buffer));
        }
        self.pass_up(segment, part, buffer);
        Ok(())
    }

    fn pass_up(&self, segment: usize, part: &mut Part, buffer: ParcelBuffer) {
        match self.route.tree(segment).parent[self.wire.me] {
            Some(parent) => self.send(parent, segment, buffer),
            None => self.pass_down(segment, part, buffer),
        }
    }

    fn pass_down(&self, segment: usize, part: &mut Part, buffer: ParcelBuffer) {
        let (me, tree) = (self.wire.me, self.route.tree(segment));
        for &child in &tree.children[me] {
            self.send(child, segment, Arc::clone(&buffer));
        }
        if self.source.is_none() && tree.spine[me] && tree.children[me].is_empty() {
            part.own = Some(Arc::clone(&buffer));
        }
        part.result = Some((buffer, self.route.range(segment)));
    }

    fn send(&self, to: usize, segment: usize, buffer: ParcelBuffer) {
        self.wire.send(to, segment, buffer);
        self.wire.epoch.members.each[to].signal.notify();
    }
}
