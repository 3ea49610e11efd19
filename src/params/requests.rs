//! The pushes that waiting threads have posted for another to [combine](super::combine).

use std::sync::Arc as StdArc;
use std::thread::available_parallelism;

use super::buffer::MeteredBuffer;
use super::conditions::Conditions;
use super::history::Applied;
use super::pool::COPIES;
use super::root::{Reply, Root};
use super::stage::{WritePoint, reach};
use crate::ledger::Ledger;
use crate::optim::ChainedStep;
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, AtomicCell, AtomicU64, LOOM, Statistic};

/// A push of gradients for every trained tensor, which borrows nothing.
pub(super) struct Request {
    /// With the same generation, as many tensors are the same tensors.
    pub(super) generation: u64,
    pub(super) conditions: Conditions,
    pub(super) worker: Option<StdArc<str>>,
    pub(super) scale: f64,
    pub(super) values: Arc<MeteredBuffer>,
    pub(super) squares: Vec<f64>,
    pub(super) reply: Reply,
}

impl Request {
    pub(super) fn follower(&self) -> ChainedStep<'_> {
        ChainedStep { scale: self.scale, values: &self.values, squares: &self.squares }
    }

    /// The push as the history sees it, if it makes `version`.
    pub(super) fn applied(&self, version: u64) -> Applied {
        let (worker, staleness) = (self.worker.clone(), self.conditions.staleness(version - 1));
        Applied { version, worker, staleness, scale: self.scale }
    }
}

/// The requests of a store.
pub(super) struct Requests {
    /// A bit for each cell that has an owner. Relaxed: the cells order what they hold.
    pub(super) owned: AtomicU64,
    pub(super) cells: [AtomicCell<Option<Box<Request>>>; COPIES],
    /// How many more threads may be copying at once. More would take the combiner's core.
    pub(super) copiers: Statistic,
}

impl Requests {
    pub(super) fn new() -> Self {
        let cores = if LOOM { 3 } else { available_parallelism().map_or(1, usize::from) };
        let (owned, cells) = Default::default();
        Self { owned, cells, copiers: (cores.max(2) as u64 - 1).into() }
    }

    /// Whether there may be a request to take.
    #[inline]
    pub(super) fn any(&self) -> bool {
        // loom would not find the race of this load with a posting, and so never reach the cells.
        LOOM || self.owned.load(Relaxed) != 0
    }

    /// Takes the requests that may follow a push of as many `tensors` onto `root`, in order, and
    /// adds their keys to the `ledger` that the push leaves.
    pub(super) fn gather(&self, root: &Root, tensors: usize, ledger: &mut Ledger) -> Vec<Request> {
        let mut batch = Vec::new();
        for request in self.cells.iter().filter_map(|cell| cell.swap(None)) {
            let version = root.weights.version + 1 + batch.len() as u64;
            if (request.generation, request.squares.len()) == (root.model.generation, tensors)
                && let Ok(Some(next)) = request.conditions.admit(&root.weights, version, ledger)
            {
                *ledger = next;
                batch.push(*request);
            }
        }
        reach(WritePoint::Gathered);
        batch
    }
}
