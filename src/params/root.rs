//! The immutable value that is a store's whole state.

use std::sync::Arc as StdArc;

use super::buffer::{MeteredBuffer, SpareBuffers};
use super::claim::WriteClaim;
use super::history::PushHistory;
use super::layout::Layout;
use super::settings::Settings;
use super::tensor_map::TensorMap;
use crate::error::Result;
use crate::ledger::Ledger;
use crate::optim::{Optimizer, check_rate};
use crate::sync::Ordering::{Acquire, Release};
use crate::sync::{Arc, AtomicU64};

#[derive(Debug)]
pub(super) struct Root {
    /// What a snapshot pins. No two roots share one, so that its count tells when readers are done.
    pub(super) weights: Arc<Weights>,
    pub(super) progress: TensorMap<TensorProgress>,
    pub(super) model: StdArc<Model>,
    /// The pushes that have stepped any tensor.
    pub(super) global_step: u64,
    /// The serial of the last root that made every update computed before it wrong.
    pub(super) reset_at: u64,
    pub(super) history: PushHistory,
    /// The pushes of other threads that the swap of this root applied, each with its version.
    pub(super) combined: Vec<(Reply, u64)>,
}

/// Tells a thread the version that another has made of its push.
#[derive(Clone, Debug, Default)]
pub(super) struct Reply(StdArc<AtomicU64>);

impl Reply {
    /// The version, once the push has been applied.
    pub(super) fn version(&self) -> Option<u64> {
        // Acquire: pairs with `Root::reply`, so the caller's next snapshot has that version.
        Some(self.0.load(Acquire)).filter(|&version| version != 0)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Weights {
    /// Counts the roots before this one. Unlike the version it never goes back.
    pub(super) serial: u64,
    pub(super) version: u64,
    pub(super) incarnation: u64,
    pub(super) layout: StdArc<Layout>,
    pub(super) values: TensorMap<TensorWeights>,
    pub(super) ledger: Ledger,
}

/// A tensor's weights.
#[derive(Clone, Debug)]
pub(super) struct TensorWeights {
    pub(super) buffer: Arc<MeteredBuffer>,
    /// Their moving average, if the last write was a step that kept one.
    pub(super) average: Option<Arc<MeteredBuffer>>,
    /// The version that they first appeared in, within this incarnation.
    pub(super) since: u64,
}

/// A tensor's optimizer state.
#[derive(Clone, Debug)]
pub(super) struct TensorProgress {
    /// None if the tensor has no group, or its rule keeps no moments.
    pub(super) moments: Option<Arc<MeteredBuffer>>,
    pub(super) steps: u64,
    /// The serial of the last root that changed the tensor.
    pub(super) changed_at: u64,
}

/// What no push changes.
#[derive(Clone, Debug)]
pub(super) struct Model {
    pub(super) layout: StdArc<Layout>,
    pub(super) settings: Settings,
    /// Rises when the clip or the frozen tensors change. A push does work that depends on those
    /// before it has a root, so it starts again if the root's generation is not its own.
    pub(super) generation: u64,
    pub(super) slots: Vec<StdArc<TensorSlot>>,
}

/// What the writers of one tensor share outside the root.
#[derive(Debug, Default)]
pub(super) struct TensorSlot {
    pub(super) claim: WriteClaim,
    pub(super) weights: SpareBuffers,
    pub(super) averages: SpareBuffers,
    pub(super) moments: SpareBuffers,
}

impl Root {
    /// The root that follows this one, with `change` made to what readers see and nothing else.
    pub(super) fn next(&self, change: impl FnOnce(&mut Weights)) -> Self {
        let mut weights = Weights { serial: self.weights.serial + 1, ..(*self.weights).clone() };
        change(&mut weights);
        Self {
            weights: Arc::new(weights),
            progress: self.progress.clone(),
            model: self.model.clone(),
            history: self.history.clone(),
            combined: Vec::new(),
            ..*self
        }
    }

    /// As [`next`](Self::next), with `model` for its settings and frozen tensors.
    pub(super) fn next_with(&self, mut model: Model, change: impl FnOnce(&mut Weights)) -> Self {
        let same = StdArc::ptr_eq(&model.layout, &self.model.layout)
            && model.settings.clip.current == self.model.settings.clip.current;
        model.generation += u64::from(!same);
        let next = self.next(|weights| {
            weights.layout = model.layout.clone();
            change(weights);
        });
        Self { model: StdArc::new(model), reset_at: next.weights.serial, ..next }
    }

    /// Tells the pushes that this root applied their versions. It must have won its swap.
    #[inline]
    pub(super) fn reply(&self) {
        // Release: pairs with `Reply::version`.
        self.combined.iter().for_each(|(reply, version)| reply.0.store(*version, Release));
    }

    /// Counts a push that has stepped some tensor, in the root that it makes.
    #[inline]
    pub(super) fn count_step(&mut self) {
        if self.model.settings.schedule.current.moves_after(self.global_step) {
            self.reset_at = self.weights.serial;
        }
        self.global_step = self.global_step.saturating_add(1);
    }

    /// This root with only the tensors at `indices`, which ascend: it keeps no others alive.
    pub(super) fn only(&self, indices: impl Iterator<Item = usize> + Clone) -> Self {
        let values = self.weights.values.only(indices.clone());
        Self {
            weights: Arc::new(Weights { values, ..(*self.weights).clone() }),
            progress: self.progress.only(indices),
            model: self.model.clone(),
            history: PushHistory::default(),
            combined: Vec::new(),
            ..*self
        }
    }

    /// The optimizer for a tensor of `group` that has taken `steps`, with the schedule in its rate:
    /// for its next step, or for one that many steps `later`.
    #[inline]
    pub(super) fn optimizer(&self, group: usize, steps: u64, later: u64) -> Result<Optimizer> {
        let settings = &self.model.settings;
        let (optimizer, schedule) = (settings.optimizer(group), &settings.schedule.current);
        let step = if schedule.global { self.global_step } else { steps };
        let factor = schedule.factor(step.saturating_add(later));
        let rate = optimizer.learning_rate() * factor;
        check_rate(rate).map(|()| optimizer.with_learning_rate(rate))
    }
}

/// An incarnation that no other store, in this process or another, is likely ever to have.
pub(super) fn new_incarnation() -> u64 {
    crate::sync::random()
}
