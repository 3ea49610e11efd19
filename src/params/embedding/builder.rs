//! A table's settings and first weights.

use std::fmt;
use std::sync::Arc;

use super::cells::Cells;
use super::{Embedding, Inner, step};
use crate::error::{Error, Result, require, require_len};
use crate::optim::{Optimizer, Sgd, all_finite};
use crate::simd::{Buffer, InstructionSet};
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;

/// Sets up an [`Embedding`]. From [`Embedding::builder`].
#[must_use]
pub struct EmbeddingBuilder<'a> {
    rows: usize,
    width: usize,
    optimizer: Optimizer,
    source: Source<'a>,
}

type Fill<'a> = Box<dyn FnMut(usize, &mut [f32]) + 'a>;

enum Source<'a> {
    Zeros,
    Slice(&'a [f32]),
    Fill(Fill<'a>),
}

impl<'a> EmbeddingBuilder<'a> {
    pub(super) fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, optimizer: Sgd::new(0.01).into(), source: Source::Zeros }
    }

    /// The update rule: [`Sgd`] without momentum, or [`Adagrad`](crate::optim::Adagrad), which
    /// here keeps one accumulator for a whole row. Neither may have weight decay. The default is
    /// SGD at a rate of 0.01.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: optimizer.into(), ..self }
    }

    /// Starts from a copy of `weights`, row after row. The default is zeros.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { source: Source::Slice(weights), ..self }
    }

    /// Starts from what `fill` writes, so that the weights are never in memory twice. It is called
    /// for each row in order, with the row's number and zeros to overwrite.
    pub fn weights_with(self, fill: impl FnMut(usize, &mut [f32]) + 'a) -> Self {
        Self { source: Source::Fill(Box::new(fill)), ..self }
    }

    /// Makes the table, unless a setting is out of range or a weight is not finite.
    pub fn build(self) -> Result<Embedding> {
        let Self { rows, width, optimizer, source } = self;
        require(width > 0, "width", width, "at least 1")?;
        step::check(&optimizer)?;
        InstructionSet::active()?;
        let len = rows.saturating_mul(width);
        if let Source::Slice(weights) = source {
            require_len(weights.len(), len, || "slice of weights".into())?;
        }
        let table = Inner {
            rows,
            width,
            optimizer,
            rate: AtomicU64::new(optimizer.rate.to_bits()),
            weights: Cells::zeroed(len)?,
            accumulators: Cells::zeroed(rows * optimizer.moments())?,
        };
        match source {
            Source::Zeros => {}
            Source::Slice(weights) => {
                for (row, values) in weights.chunks_exact(width).enumerate() {
                    start_row(&table, row, values)?;
                }
            }
            Source::Fill(mut fill) => {
                let mut values = Buffer::zeroed(width.min(len))?;
                for row in 0..rows {
                    values.fill(0.0);
                    fill(row, &mut values);
                    start_row(&table, row, &values)?;
                }
            }
        }
        Ok(Embedding(Arc::new(table)))
    }
}

fn start_row(table: &Inner, row: usize, values: &[f32]) -> Result<()> {
    if !all_finite(values) {
        return Err(Error::NonFinite { what: format!("row {row} of the weights") });
    }
    for (cell, &value) in table.weights.row(row, table.width).iter().zip(values) {
        // Relaxed: no other thread has the table yet.
        cell.store(value, Relaxed);
    }
    Ok(())
}

impl fmt::Debug for EmbeddingBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EmbeddingBuilder")
            .field("rows", &self.rows)
            .field("width", &self.width)
            .field("optimizer", &self.optimizer)
            .finish_non_exhaustive()
    }
}
