//! The handle through which threads share a table.

use std::fmt;
use std::sync::Arc;

use super::cells::AtomicFloats;
use crate::error::Result;
use crate::optim::{Optimizer, check_rate};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicF32, AtomicU64};

/// A table of rows that many threads gather from and update in place, with no lock.
///
/// A clone is another handle to the same table. Unlike a [`Store`](crate::params::Store), a table
/// has no versions, snapshots or ledger: each value is read and changed atomically, a row is not,
/// so a gather or a save may see part of a push. A [pod](crate::pod::PodBuilder::embedding) gives
/// a table exactly-once updates and whole saves.
///
/// ```
/// use paceline::optim::Sgd;
/// use paceline::params::{Bags, Embedding};
///
/// let table = Embedding::builder(1000, 2).optimizer(Sgd::new(1.0)).build()?;
/// std::thread::scope(|scope| {
///     for _ in 0..4 {
///         scope.spawn(|| table.push(&[7, 900], &[1.0, 0.0, 0.0, -1.0]).unwrap());
///     }
/// });
///
/// let mut row = [0.0; 2];
/// table.gather(&[7], &mut row)?;
/// assert_eq!(row, [-4.0, 0.0]);
/// table.gather(Bags::mean(&[7, 900], &[0]), &mut row)?;
/// assert_eq!(row, [-2.0, 2.0]);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct Embedding(pub(super) Arc<EmbeddingInner>);

pub(super) struct EmbeddingInner {
    pub(super) rows: usize,
    pub(super) width: usize,
    /// The rule as it was built. Its rate gives way to `rate`.
    pub(super) optimizer: Optimizer,
    /// The bits of an `f64`. Every access is relaxed: it publishes nothing.
    pub(super) rate: AtomicU64,
    /// Row after row, always finite.
    pub(super) weights: AtomicFloats,
    /// Adagrad's sum for each row, finite and never negative. Empty with SGD.
    pub(super) accumulators: AtomicFloats,
}

impl Embedding {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.0.width
    }

    /// Adagrad's accumulator for `row`: the mean square of its gradient, summed over all pushes.
    /// `None` with SGD, or past the last row.
    pub fn accumulator(&self, row: usize) -> Option<f32> {
        // Relaxed: as every access to `AtomicFloats`.
        Some(self.0.accumulators.get(row)?.load(Relaxed))
    }

    /// The learning rate of the next push.
    pub fn learning_rate(&self) -> f64 {
        f64::from_bits(self.0.rate.load(Relaxed))
    }

    /// Sets the learning rate, say from a [`Schedule`](crate::optim::Schedule). A push that is
    /// under way keeps the rate that it started with.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        check_rate(rate)?;
        self.0.rate.store(rate.to_bits(), Relaxed);
        Ok(())
    }

    /// The weights and the accumulators, to be read.
    pub(crate) fn cells(&self) -> [&[AtomicF32]; 2] {
        [&self.0.weights, &self.0.accumulators]
    }

    /// Takes the weights and accumulators of `saved`, which has this table's shape and rule.
    pub(crate) fn copy_from(&self, saved: &Self) {
        for (to, from) in self.cells().into_iter().zip(saved.cells()) {
            // Relaxed: as every access to `AtomicFloats`.
            to.iter().zip(from).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
        }
    }

    /// The rule, at the current learning rate.
    pub(crate) fn optimizer(&self) -> Optimizer {
        Optimizer { rate: self.learning_rate(), ..self.0.optimizer }
    }
}

impl fmt::Debug for Embedding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Embedding")
            .field("rows", &self.rows())
            .field("width", &self.width())
            .field("optimizer", &self.optimizer())
            .finish_non_exhaustive()
    }
}
