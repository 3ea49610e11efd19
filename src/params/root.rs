//! The immutable value that is a store's whole state.

use std::sync::Arc as Shared;

use super::claim::Claim;
use super::history::History;
use super::layout::Layout;
use super::pool::{Held, Spares};
use super::tree::Tree;
use crate::ledger::Ledger;
use crate::optim::Optimizer;
use crate::sync::Arc;

#[derive(Debug)]
pub(super) struct Root {
    /// What a snapshot pins. No two roots share one, so that its count tells when readers are done.
    pub(super) weights: Arc<Weights>,
    pub(super) progress: Tree<Progress>,
    pub(super) model: Shared<Model>,
    /// The learning rate that was set while training, if any.
    pub(super) rate: Option<f64>,
    /// The serial of the last root that made every update computed before it wrong.
    pub(super) reset_at: u64,
    pub(super) history: History,
}

#[derive(Clone, Debug)]
pub(super) struct Weights {
    /// Counts the roots before this one. Unlike the version it never goes back.
    pub(super) serial: u64,
    pub(super) version: u64,
    pub(super) incarnation: u64,
    pub(super) layout: Shared<Layout>,
    pub(super) values: Tree<Value>,
    pub(super) ledger: Ledger,
}

/// A tensor's weights.
#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) buffer: Arc<Held>,
    /// The version that they first appeared in, within this incarnation.
    pub(super) since: u64,
}

/// A tensor's optimizer state.
#[derive(Clone, Debug)]
pub(super) struct Progress {
    /// None if the tensor is frozen, or its rule keeps no moments.
    pub(super) moments: Option<Arc<Held>>,
    pub(super) steps: u64,
    /// The serial of the last root that changed the tensor.
    pub(super) changed_at: u64,
}

/// What changes only when tensors are added.
#[derive(Clone, Debug)]
pub(super) struct Model {
    pub(super) layout: Shared<Layout>,
    /// The first is the default group.
    pub(super) groups: Vec<Optimizer>,
    pub(super) slots: Vec<Shared<Slot>>,
}

/// What the writers of one tensor share outside the root.
#[derive(Debug, Default)]
pub(super) struct Slot {
    pub(super) claim: Claim,
    pub(super) weights: Spares,
    pub(super) moments: Spares,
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
            ..*self
        }
    }

    /// This root with only the tensors at `indices`, which ascend: it keeps no others alive.
    pub(super) fn only(&self, indices: impl Iterator<Item = usize> + Clone) -> Self {
        let values = self.weights.values.only(indices.clone());
        Self {
            weights: Arc::new(Weights { values, ..(*self.weights).clone() }),
            progress: self.progress.only(indices),
            model: self.model.clone(),
            history: History::default(),
            ..*self
        }
    }

    /// The learning rate of `group`, before the schedule. A rate that was set replaces the default
    /// group's, and the other groups keep their proportion to it.
    pub(super) fn learning_rate(&self, group: usize) -> f64 {
        let (default, own) = (self.model.groups[0].rate, self.model.groups[group].rate);
        match self.rate {
            Some(rate) if own == default => rate,
            Some(rate) if default > 0.0 => rate * (own / default),
            _ => own,
        }
    }
}

/// An incarnation that no other store, in this process or another, is likely ever to have.
pub(super) fn new_incarnation() -> u64 {
    use std::hash::{BuildHasher, RandomState};
    RandomState::new().hash_one(crate::sync::unique())
}
