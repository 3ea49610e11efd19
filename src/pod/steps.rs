//! Steps with slots: the mechanism of `sync` and `quorum`. It needs no barrier.
//!
//! The current step is an immutable value. A claim or an offer swaps in a changed copy, and an
//! offer does so only while the step is its own and not full. Whoever fills the last slot pushes
//! the mean, keyed by the step's batches. If that worker stalls, another pushes the very same, and
//! the ledger lets one of them count. Whoever finds that the store has moved past the step opens
//! the next from the ledger. The step is read before the store, so no step is ever replaced from
//! a snapshot older than its own.

use std::sync::Arc;

use super::buffer::Buffer;
use super::state::RunState;
use super::step::{SlotClaim, SlottedStep, StepShape};
use crate::clock::Time;
use crate::params::{self, Snapshot};
use crate::sync::{self, Spares, Swap};

pub(super) struct Steps {
    pub(super) current: Swap<SlottedStep>,
    pub(super) shape: StepShape,
    state: Arc<RunState>,
    /// Buffers that steps have finished with.
    pub(super) spares: Arc<Spares<Box<Buffer>>>,
}

impl Steps {
    pub(super) fn new(shape: StepShape, state: &Arc<RunState>) -> Self {
        let current = Swap::new(open(state.store.snapshot(), shape, state));
        let spares = Arc::new(Spares::new(if sync::LOOM { 0 } else { 2 * shape.size }));
        Self { current, shape, state: state.clone(), spares }
    }

    /// The step that goes with the store as it is now, opened if need be.
    pub(super) fn follow(&self, reader: &mut params::Worker) -> sync::Arc<SlottedStep> {
        let dealer = &self.state.dealer;
        loop {
            let step = self.current.load_full();
            let snapshot = reader.pull();
            if step.follows(snapshot, &dealer.plan) {
                return step;
            }
            if let Some(next) = self.replace(&step, open(snapshot.clone(), self.shape, &self.state))
            {
                // Drop the old step first, so that those who wake find its buffers among the
                // spares.
                drop(step);
                dealer.signal.notify();
                return next;
            }
        }
    }

    /// Gives up the claims that are `meant`.
    pub(super) fn release(&self, meant: impl Fn(&SlotClaim) -> bool) {
        self.current.update(|step| step.with_holds(|hold| Some(hold).filter(|it| !meant(it))));
        self.state.dealer.signal.notify();
    }

    pub(super) fn renew(&self, holder: u64, since: Time) {
        let renew =
            |it: SlotClaim| Some(if it.holder == holder { SlotClaim { since, ..it } } else { it });
        self.current.update(|step| step.with_holds(renew));
    }

    /// Gives `next`, if it has replaced `step`.
    pub(super) fn replace(
        &self,
        step: &sync::Arc<SlottedStep>,
        next: SlottedStep,
    ) -> Option<sync::Arc<SlottedStep>> {
        let next = sync::Arc::new(next);
        self.current.compare_and_swap(step, next.clone()).then_some(next)
    }
}

#[inline]
fn open(snapshot: Snapshot, shape: StepShape, state: &RunState) -> SlottedStep {
    let limit = state.open_limit(&snapshot);
    SlottedStep::open(snapshot, &state.dealer.plan, shape, limit)
}
