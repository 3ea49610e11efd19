//! A table's settings and first weights.

use std::fmt;
use std::sync::Arc;

use super::handle::{Embedding, EmbeddingInner};
use super::step;
use crate::error::{Error, Result, require, require_len};
use crate::optim::{Optimizer, Sgd};
use crate::simd::{Buffer, InstructionSet, all_finite};
use crate::sync::AtomicU64;

/// Sets up an [`Embedding`]. From [`Embedding::builder`].
#[must_use]
pub struct EmbeddingBuilder<'a> {
    rows: usize,
    width: usize,
    optimizer: Optimizer,
    source: InitialWeights<'a>,
}

type Fill<'a> = Box<dyn FnMut(usize, &mut [f32]) + 'a>;

enum InitialWeights<'a> {
    Zeros,
    Slice(&'a [f32]),
    Fill(Fill<'a>),
}

impl<'a> EmbeddingBuilder<'a> {
    fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, optimizer: Sgd::new(0.01).into(), source: InitialWeights::Zeros }
    }

    /// The update rule: [`Sgd`] without momentum, or [`Adagrad`](crate::optim::Adagrad), which
    /// here keeps one accumulator for a whole row. Neither may have weight decay. The default is
    /// SGD at a rate of 0.01.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: optimizer.into(), ..self }
    }

    /// Starts from a copy of `weights`, row after row. The default is zeros.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { source: InitialWeights::Slice(weights), ..self }
    }

    /// Starts from what `fill` writes, so that the weights are never in memory twice. It is called
    /// for each row in order, with the row's number and zeros to overwrite.
    pub fn weights_with(self, fill: impl FnMut(usize, &mut [f32]) + 'a) -> Self {
        Self { source: InitialWeights::Fill(Box::new(fill)), ..self }
    }

    /// Makes the table, unless a setting is out of range or a weight is not finite.
    pub fn build(self) -> Result<Embedding> {
        let Self { rows, width, optimizer, source } = self;
        Embedding::check_settings(width, &optimizer)?;
        let len = rows.saturating_mul(width);
        let weights = match source {
            InitialWeights::Zeros => Buffer::zeroed(len)?,
            InitialWeights::Slice(weights) => {
                require_len(weights.len(), len, || "slice of weights".into())?;
                Buffer::copy_of(weights)?
            }
            InitialWeights::Fill(mut fill) => {
                let mut weights = Buffer::zeroed(len)?;
                weights.chunks_exact_mut(width).enumerate().for_each(|(row, it)| fill(row, it));
                weights
            }
        };
        Embedding::assemble(width, optimizer, weights, Buffer::zeroed(rows * optimizer.moments())?)
    }
}

impl Embedding {
    /// Starts a table of `rows` rows, each of `width` values.
    pub fn builder<'a>(rows: usize, width: usize) -> EmbeddingBuilder<'a> {
        EmbeddingBuilder::new(rows, width)
    }

    pub(crate) fn check_settings(width: usize, optimizer: &Optimizer) -> Result<()> {
        InstructionSet::active()?;
        require(width > 0, "width", width, "at least 1")?;
        step::check(optimizer)
    }

    /// A table with this one's settings and values, in memory of its own.
    pub(crate) fn deep_copy(&self) -> Result<Self> {
        let [weights, accumulators] = self.cells().map(|cells| Buffer::zeroed(cells.len()));
        let copy = Self::assemble(self.width(), self.optimizer(), weights?, accumulators?)?;
        copy.copy_from(self);
        Ok(copy)
    }

    /// Turns buffers into a table, with no copy. The settings and the lengths have been checked.
    pub(crate) fn assemble(
        width: usize,
        optimizer: Optimizer,
        weights: Buffer,
        accumulators: Buffer,
    ) -> Result<Self> {
        if !all_finite(&weights) {
            let row = weights.iter().take_while(|it| it.is_finite()).count() / width;
            return Err(Error::NonFinite { what: format!("row {row} of the weights") });
        }
        if let Some(bad) = accumulators.iter().find(|it| !(0.0..f32::INFINITY).contains(*it)) {
            return Err(Error::setting("an accumulator", bad, "a finite number of at least 0"));
        }
        Ok(Self(Arc::new(EmbeddingInner {
            rows: weights.len() / width,
            width,
            optimizer,
            rate: AtomicU64::new(optimizer.rate.to_bits()),
            weights: weights.into(),
            accumulators: accumulators.into(),
        })))
    }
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
