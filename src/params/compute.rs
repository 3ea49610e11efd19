//! The arithmetic of a push: from the buffers of one root into those of the next.
//!
//! The copy is the update: the rule reads the old weights and moments and writes spare buffers. A
//! push that loses its swap keeps the results for every tensor that the winner left alone, and
//! recomputes only the others.

use std::ops::Range;

use super::claim::Token;
use super::history::Applied;
use super::layout::TensorInfo;
use super::pool::{Held, Visit};
use super::push::Push;
use super::root::{Progress, Root, Slot, Weights};
use super::write::{Stage, Write, reach};
use crate::error::{Error, Result};
use crate::optim::{
    Clip, Formula, Gradient, Mode, Optimizer, Place, Shaping, Term, Update, all_finite, check_rate,
};
use crate::sync::Arc;

/// A push that writes this many values or more writes them past the cache. They would not fit in
/// it, and it saves reading the lines that are about to be overwritten.
const STREAM_FROM: usize = 6 << 20;

pub(super) struct Computation<'a> {
    push: &'a Push<'a>,
    terms: Vec<Term<'a>>,
    /// One for each tensor that the push names, ascending.
    changes: Vec<Change<'a>>,
    /// The sum of squares of each change's gradient, before the scale.
    squares: Vec<f64>,
    /// Whether the squares were summed ahead, or are summed in the update's own pass.
    measured: bool,
}

struct Change<'a> {
    tensor: &'a TensorInfo,
    slot: &'a Slot,
    /// Empty for an assignment.
    terms: Range<usize>,
    weights: Option<Arc<Held>>,
    moments: Option<Arc<Held>>,
    /// The serial of the root that the buffers were computed from.
    basis: Option<u64>,
    /// Set while the buffers are still to be computed.
    pending: Option<Formula>,
}

impl<'a> Computation<'a> {
    /// Does the work that needs no root, and so no claim: assignments, and norms for clipping.
    pub(super) fn new(push: &'a Push<'a>) -> Result<Self> {
        let (shared, model) = (&*push.store.0, &*push.model);
        let count = push.entries.len();
        let (terms, changes) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let measured = shared.clip.is_some_and(Clip::needs_norm);
        let mut this = Self { push, terms, changes, squares: Vec::new(), measured };
        let mut pool = shared.pool.visit(&model.slots);
        for entries in push.entries.chunk_by(|a, b| a.tensor == b.tensor) {
            let first = entries[0];
            let (tensor, slot) = (&model.layout.tensors[first.tensor], &*model.slots[first.tensor]);
            let (start, mut weights) = (this.terms.len(), None);
            if first.set.is_some() {
                this.terms.extend(entries.iter().map(|entry| Term {
                    values: entry.values,
                    weight: (entry.weight / push.total_weight) as f32,
                }));
            } else {
                let values = unshared(weights.insert(pool.take(&slot.weights, tensor.len)?));
                first.values.widen(values);
                if !all_finite(values) {
                    return Err(Error::NonFinite { what: tensor.describe("assignment") });
                }
            }
            let terms = start..this.terms.len();
            let (moments, basis, pending) = (None, None, None);
            this.changes.push(Change { tensor, slot, terms, weights, moments, basis, pending });
        }
        this.squares.resize(this.changes.len(), 0.0);
        if measured {
            this.measure()?;
        }
        Ok(this)
    }

    /// The norm of all the gradients, once they have been read.
    pub(super) fn norm(&self) -> f64 {
        self.squares.iter().fold(0.0, |sum, squares| sum + squares).sqrt() * self.push.scale
    }

    fn measure(&mut self) -> Result<()> {
        let gradients = || self.changes.iter().enumerate().filter(|(_, it)| !it.terms.is_empty());
        let chunks = gradients().flat_map(|(at, change)| {
            Gradient::new(&self.terms[change.terms.clone()]).chunks().map(move |chunk| (at, chunk))
        });
        self.push.store.0.threads.map(
            gradients().map(|(_, change)| change.tensor.len).sum(),
            chunks,
            |(at, chunk)| (at, chunk.squares()),
            |(at, squares)| self.squares[at] += squares,
        );
        self.require_finite_gradients()
    }

    fn require_finite_gradients(&self) -> Result<()> {
        match self.squares.iter().position(|squares| !squares.is_finite()) {
            Some(at) => {
                Err(Error::NonFinite { what: self.changes[at].tensor.describe("gradient") })
            }
            None => Ok(()),
        }
    }

    /// Marks the changes whose buffers do not follow from `root`, and readies them. Gives the
    /// number of weights to compute, and of values to write.
    fn plan(&mut self, root: &Root, token: &Token<'_>) -> Result<(usize, usize)> {
        let shared = &*self.push.store.0;
        let mut pool = shared.pool.visit(&root.model.slots);
        let (mut weights, mut written) = (0, 0);
        // Neighbours mostly share their group and step count, and so their formula.
        let mut last: Option<(usize, u64, Formula)> = None;
        for (change, squares) in self.changes.iter_mut().zip(&mut self.squares) {
            let TensorInfo { id, len, group, .. } = *change.tensor;
            let Some(group) = group.filter(|_| !change.terms.is_empty()) else { continue };
            let Progress { moments, steps, changed_at } = root.progress.at(id.index);
            if change.basis >= Some(root.reset_at.max(*changed_at)) {
                continue;
            }
            let formula = match last {
                Some((of, after, formula)) if (of, after) == (group, *steps) => formula,
                _ => {
                    let rate = root.learning_rate(group) * shared.schedule.factor(*steps);
                    check_rate(rate)?;
                    token.beat();
                    Formula::new(&root.model.groups[group], rate, *steps)
                }
            };
            last = Some((group, *steps, formula));
            let moments_len = moments.as_ref().map_or(0, |moments| moments.len());
            if change.weights.is_none() {
                change.weights = Some(pool.take(&change.slot.weights, len)?);
                if moments.is_some() {
                    change.moments = Some(pool.take(&change.slot.moments, moments_len)?);
                }
            }
            if !self.measured {
                *squares = 0.0;
            }
            (change.basis, change.pending) = (Some(root.weights.serial), Some(formula));
            (weights, written) = (weights + len, written + len + moments_len);
        }
        Ok((weights, written))
    }

    /// Makes every change's buffers follow from `root`.
    fn update(&mut self, root: &Root, token: &Token<'_>) -> Result<()> {
        let (elements, written) = self.plan(root, token)?;
        let (shared, scale) = (&*self.push.store.0, self.push.scale);
        let mode = if written >= STREAM_FROM { Mode::Stream } else { Mode::Copy };
        let global = Shaping::new(scale, shared.clip, self.norm());
        let (measure, terms) = (!self.measured, &self.terms);
        let squares = std::cell::Cell::from_mut(&mut self.squares[..]).as_slice_of_cells();

        let updates = self.changes.iter_mut().enumerate().filter_map(|(at, change)| {
            let formula = change.pending.take()?;
            let shaping = match shared.clip {
                Some(Clip::TensorNorm(_)) => {
                    Shaping::new(scale, shared.clip, squares[at].get().sqrt() * scale)
                }
                _ => global,
            };
            let gradient = Gradient::new(&terms[change.terms.clone()]);
            let places = change.places(root)?;
            let update = Update { mode, formula, shaping, gradient, places, measure, copy: None };
            Some(update.chunks().map(move |chunk| (at, chunk)))
        });
        let mut overflow = None;
        shared.threads.map(
            elements,
            updates.flatten(),
            |(at, chunk)| {
                token.beat();
                reach(Stage::Computing);
                (at, chunk.apply())
            },
            |(at, found)| {
                squares[at].update(|sum| sum + found.squares);
                overflow = overflow.or((!found.finite).then_some(at));
            },
        );
        self.require_finite_gradients()?;
        match overflow {
            Some(at) => Err(Error::Overflow { what: self.changes[at].tensor.describe("gradient") }),
            None => Ok(()),
        }
    }
}

impl Change<'_> {
    /// The old values in `root`, each with the buffer for the new ones.
    #[inline]
    fn places<'p>(&'p mut self, root: &'p Root) -> Option<[Place<'p>; 3]> {
        let TensorInfo { id, len, .. } = *self.tensor;
        let old = root.progress.at(id.index).moments.as_ref();
        let [old_m, old_v] = Optimizer::split(old.map_or(&[], |moments| moments), len);
        let [m, v] = Optimizer::split_mut(self.moments.as_mut().map_or(&mut [], unshared), len);
        let weights = unshared(self.weights.as_mut()?);
        Some([
            Place { from: root.weights.values.at(id.index), to: weights },
            Place { from: old_m, to: m },
            Place { from: old_v, to: v },
        ])
    }

    /// The tensor's optimizer state after this change, in the root numbered `serial`.
    #[inline]
    fn progress(&self, root: &Root, serial: u64) -> Progress {
        let old = root.progress.at(self.tensor.id.index);
        if self.terms.is_empty() {
            Progress { changed_at: serial, ..old.clone() }
        } else {
            let steps = old.steps.saturating_add(1);
            Progress { moments: self.moments.clone(), steps, changed_at: serial }
        }
    }

    fn give_back(&mut self, pool: &mut Visit<'_>) {
        let buffers = [self.weights.take(), self.moments.take()];
        for (spares, buffer) in [&self.slot.weights, &self.slot.moments].into_iter().zip(buffers) {
            buffer.into_iter().for_each(|buffer| pool.give(spares, buffer));
        }
    }
}

#[inline]
fn unshared(buffer: &mut Arc<Held>) -> &mut [f32] {
    Arc::get_mut(buffer).expect("a buffer is shared only by a root that has won its swap")
}

impl Write for Computation<'_> {
    fn tensors(&self) -> impl Iterator<Item = usize> {
        self.changes.iter().map(|change| change.tensor.id.index)
    }

    fn build(&mut self, root: &Root, token: &Token<'_>) -> Result<Option<Root>> {
        let old = &*root.weights;
        let Some(ledger) = self.push.admit(old)? else { return Ok(None) };
        self.update(root, token)?;

        let (serial, version, count) = (old.serial + 1, old.version + 1, old.layout.tensors.len());
        let changes = || self.changes.iter().map(|change| (change.tensor.id.index, change));
        let values = changes().filter_map(|(index, it)| Some((index, it.weights.clone()?)));
        let progress = changes().map(|(index, change)| (index, change.progress(root, serial)));
        let norms =
            changes().zip(&self.squares).filter(|((_, change), _)| !change.terms.is_empty());
        let applied = Applied {
            version,
            worker: self.push.worker.map(|worker| worker.name.clone()),
            staleness: self.push.staleness(old.version),
            scale: self.push.scale,
        };
        Ok(Some(Root {
            weights: Arc::new(Weights {
                serial,
                version,
                incarnation: old.incarnation,
                layout: old.layout.clone(),
                values: old.values.with(count, values),
                ledger,
            }),
            progress: root.progress.with(count, progress),
            model: root.model.clone(),
            history: root.history.with(applied, norms.map(|((index, _), &sum)| (index, sum))),
            ..*root
        }))
    }

    fn swapped(&mut self) {
        // The root owns the buffers now, and they can be reused only once it alone does.
        self.changes.clear();
    }
}

impl Drop for Computation<'_> {
    fn drop(&mut self) {
        let mut pool = self.push.store.0.pool.visit(&self.push.model.slots);
        self.changes.iter_mut().for_each(|change| change.give_back(&mut pool));
    }
}
