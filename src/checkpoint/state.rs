//! The section of an in-place `State`, and the moments that it has in common with a store's.

use serde::{Deserialize, Serialize};

use super::header::OURS;
use super::manifest::{ClipRecord, OptimizerRecord};
use super::reader::{Claim, Destination, Reader};
use super::writer::Writer;
use crate::error::Result;
use crate::optim::{Optimizer, State};
use crate::simd::Buffer;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StateRecord {
    len: usize,
    steps: u64,
    optimizer: OptimizerRecord,
    clip: Option<ClipRecord>,
    scale: f64,
    strained: bool,
}

fn moment_name(section: &str) -> impl Fn(usize) -> String {
    move |number| format!("{OURS}state.moment{number}.{section}")
}

pub(super) fn write<'a>(name: &str, state: &'a State, writer: &mut Writer<'a>) -> StateRecord {
    write_moments(writer, moment_name(name), &state.optimizer, &[state.len], &state.moments);
    StateRecord {
        len: state.len,
        steps: state.steps,
        optimizer: OptimizerRecord::new(&state.optimizer),
        clip: state.clip.map(ClipRecord::new),
        scale: state.scale,
        strained: state.strained,
    }
}

/// A state whose moments are claimed and allocated, and still to be read.
pub(super) struct LoadingState {
    /// As yet of no length.
    state: State,
    moments: Moments,
}

impl LoadingState {
    pub(super) fn new(reader: &mut Reader, name: &str, record: &StateRecord) -> Result<Self> {
        let settings = || -> Result<State> {
            let mut state = State::new(record.optimizer.decode()?, 0)?;
            state.set_clip(record.clip.map(ClipRecord::decode).transpose()?)?;
            state.set_gradient_scale(record.scale)?;
            (state.steps, state.strained) = (record.steps, record.strained);
            Ok(state)
        };
        let state = settings().map_err(|error| reader.malformed(error))?;
        let moments = Moments::new(reader, moment_name(name), &state.optimizer, &[record.len])?;
        Ok(Self { state, moments })
    }

    pub(super) fn destinations(&mut self) -> impl Iterator<Item = Destination<'_>> {
        self.moments.destinations()
    }

    pub(super) fn finish(mut self) -> State {
        (self.state.len, self.state.moments) = (self.moments.len, self.moments.finish());
        self.state
    }
}

/// Writes each moment in `buffer` as a tensor of its own. `name` counts them from 1.
pub(super) fn write_moments<'a>(
    writer: &mut Writer<'a>,
    name: impl Fn(usize) -> String,
    optimizer: &Optimizer,
    shape: &[usize],
    buffer: &'a [f32],
) {
    let len = shape.iter().fold(1, |len: usize, &size| len.saturating_mul(size));
    for (number, moment) in (1..=optimizer.moments()).zip(Optimizer::split(buffer, len)) {
        writer.floats(name(number), shape, moment);
    }
}

/// Moments that are claimed and allocated, and still to be read.
pub(super) struct Moments {
    claims: Vec<Claim>,
    len: usize,
    buffer: Buffer,
}

impl Moments {
    pub(super) fn new(
        reader: &mut Reader,
        name: impl Fn(usize) -> String,
        optimizer: &Optimizer,
        shape: &[usize],
    ) -> Result<Self> {
        let claims =
            (1..=optimizer.moments()).map(|number| reader.claim_floats(&name(number), shape));
        let (claims, len) = (claims.collect::<Result<_>>()?, shape.iter().product());
        Ok(Self { claims, len, buffer: Buffer::zeroed(optimizer.moments_len(len))? })
    }

    pub(super) fn destinations(&mut self) -> impl Iterator<Item = Destination<'_>> {
        self.claims.iter().zip(Optimizer::split_mut(&mut self.buffer, self.len))
    }

    pub(super) fn finish(self) -> Buffer {
        self.buffer
    }
}
