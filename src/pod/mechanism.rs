//! The ways in which batches are handed out and gradients reach the store. Each mode is one of
//! them.

use std::sync::Arc;

use super::mode::{Mode, Preset};
use super::state::RunState;
use super::step::StepShape;
use super::steps::Steps;

pub(super) enum Mechanism {
    /// The shards lease each batch, and its commit pushes it.
    Direct,
    /// The shards lease each batch, and a worker pushes the mean of this many.
    Accumulate(usize),
    /// A batch is a slot of a step, and whoever fills the last slot pushes the mean.
    Steps(Steps),
}

impl Mechanism {
    pub(super) fn new(mode: Mode, state: &Arc<RunState>) -> Self {
        let steps = |size, grows| Self::Steps(Steps::new(StepShape { size, grows }, state));
        match mode.0 {
            Preset::Sync(slots) => steps(slots, false),
            Preset::Quorum(gradients) => steps(gradients, true),
            Preset::Bulk(batches) => Self::Accumulate(batches),
            Preset::Async | Preset::Stale(_) => Self::Direct,
        }
    }

    #[inline]
    pub(super) fn steps(&self) -> Option<&Steps> {
        if let Self::Steps(steps) = self { Some(steps) } else { None }
    }
}
