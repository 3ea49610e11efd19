//! Updating rows in place.
//!
//! A push first sums and checks its whole gradient in memory of its own; after that nothing can
//! fail. Then, for each row, it adds to the accumulator, works out the step from the sum that this
//! one addition returned, and adds the step to each weight. A step does not depend on the weights,
//! so racing pushes to a row take the steps that they would have taken one by one, in the order in
//! which they reached its accumulator. Only the order of the additions, and so the rounding, is
//! open.

use super::bags::Bags;
use super::handle::{Embedding, EmbeddingInner};
use super::step::RowStep;
use super::sums::Sums;
use crate::error::Result;
use crate::sync::AtomicF32;
use crate::sync::Ordering::Relaxed;

/// How many rows ahead of their use to ask for.
const AHEAD: usize = 8;

impl Embedding {
    /// Applies `gradient`, the gradient of what [`gather`](Self::gather) gives for the same rows
    /// or [`Bags`]. It is lock-free, and no addition is lost to another thread's `push`.
    ///
    /// The gradients of a row that is named more than once are summed first, to `g`. Then SGD does
    /// `w -= rate·g`, and Adagrad `h += mean(g²)` and `w -= rate·g / (√h + ε)`.
    ///
    /// A bad row, offset or length, a NaN or an infinity, or a gradient so large that it could
    /// overflow the table, is an error, and no row changes.
    pub fn push<'a>(&self, bags: impl Into<Bags<'a>>, gradient: &[f32]) -> Result<()> {
        self.apply::<true>(bags.into(), gradient)
    }

    /// As [`push`](Self::push), but faster: it writes with plain stores, so when two threads
    /// update one row at the same moment, **it may undo part or all of the other's update**, be
    /// that a `push` or a `push_lossy`.
    ///
    /// It makes the same checks, and gives the same bits whenever no other thread is at its rows.
    pub fn push_lossy<'a>(&self, bags: impl Into<Bags<'a>>, gradient: &[f32]) -> Result<()> {
        self.apply::<false>(bags.into(), gradient)
    }

    /// Makes every check of a [`push`](Self::push), and leaves the rows for later.
    pub(crate) fn stage(&self, bags: Bags<'_>, gradient: &[f32]) -> Result<StagedPush> {
        self.with_sums(bags, gradient, |sums, step| {
            Ok(StagedPush { table: self.clone(), sums: sums.result()?, step })
        })
    }

    fn apply<const LOSSLESS: bool>(&self, bags: Bags<'_>, gradient: &[f32]) -> Result<()> {
        self.with_sums(bags, gradient, |sums, step| {
            self.0.update::<LOSSLESS>(sums, step);
            Ok(())
        })
    }

    /// Checks and sums `gradient`, and gives the sums to `work`.
    #[inline]
    fn with_sums<T>(
        &self,
        bags: Bags<'_>,
        gradient: &[f32],
        work: impl FnOnce(&Sums, RowStep) -> Result<T>,
    ) -> Result<T> {
        let table = &*self.0;
        bags.check(table, "gradient", gradient.len())?;
        let step = RowStep::new(&self.optimizer());
        Sums::with(|sums| {
            sums.fill(bags, gradient, table.width, step)?;
            work(sums, step)
        })
    }
}

/// A push that has passed its checks, so that applying it cannot fail.
pub(crate) struct StagedPush {
    table: Embedding,
    sums: Sums,
    step: RowStep,
}

impl StagedPush {
    pub(crate) fn apply(&self) {
        self.table.0.update::<true>(&self.sums, self.step);
    }
}

impl EmbeddingInner {
    fn update<const LOSSLESS: bool>(&self, sums: &Sums, step: RowStep) {
        let Self { weights, accumulators, width, .. } = self;
        let gradients = sums.values.chunks_exact(*width).zip(&sums.growths);
        for (index, (&row, (gradient, &growth))) in sums.rows.iter().zip(gradients).enumerate() {
            if let Some(&later) = sums.rows.get(index + AHEAD) {
                weights.prefetch(later, *width);
                if !accumulators.is_empty() {
                    accumulators.prefetch(later, 1);
                }
            }
            // A gradient of zeros moves nothing, and with no `eps` it would divide zero by zero.
            if growth == 0.0 {
                continue;
            }
            let accumulator = accumulators.get(row).map(|cell| add::<LOSSLESS>(cell, growth));
            let scale = step.scale(accumulator.unwrap_or_default());
            for (cell, value) in weights.row(row, *width).iter().zip(gradient) {
                add::<LOSSLESS>(cell, scale * value);
            }
        }
    }
}

/// Adds `amount` to `cell`, and gives the sum that it wrote.
#[inline(always)]
fn add<const LOSSLESS: bool>(cell: &AtomicF32, amount: f32) -> f32 {
    // Relaxed: as every access to `AtomicFloats`.
    if LOSSLESS {
        cell.fetch_add(amount, Relaxed) + amount
    } else {
        let sum = cell.load(Relaxed) + amount;
        cell.store(sum, Relaxed);
        sum
    }
}
