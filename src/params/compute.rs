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
use super::root::{Progress, Root, Slot, Value, Weights};
use super::write::{Stage, Write, reach};
use crate::error::{Error, Result};
use crate::optim::{Gradient, Refusal, Rewrite, Step, Term, all_finite, first_non_finite, total};
use crate::sync::{Arc, LOOM, Swap};

/// Above this many values a tensor, holding each by itself costs little beside its pass.
const LARGE: usize = if LOOM { 1 } else { 16 << 10 };

pub(super) struct Computation<'a> {
    push: &'a Push<'a>,
    terms: Vec<Term<'a>>,
    /// One for each tensor that the push names, ascending.
    changes: Vec<Change<'a>>,
    /// The sum of squares of each change's gradient, before the scale.
    squares: Vec<f64>,
    step: Step<'a>,
}

struct Change<'a> {
    tensor: &'a TensorInfo,
    slot: &'a Slot,
    /// Empty for an assignment.
    terms: Range<usize>,
    weights: Option<Arc<Held>>,
    average: Option<Arc<Held>>,
    moments: Option<Arc<Held>>,
    /// The serial of the root that the buffers were computed from.
    basis: Option<u64>,
    /// The step count that goes with the new moments.
    steps: u64,
}

impl<'a> Computation<'a> {
    /// Does the work that needs no root, and so no claim: assignments, and norms for clipping.
    pub(super) fn new(push: &'a Push<'a>) -> Result<Self> {
        let (shared, model) = (&*push.store.0, &*push.model);
        let count = push.entries.len();
        let (terms, changes) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let step = Step::new().clip(model.settings.clip.current).gradient_scale(push.scale);
        let step = step.threads(&shared.threads);
        let mut this = Self { push, terms, changes, squares: Vec::new(), step };
        let mut pool = shared.pool.visit(&model.slots);
        for entries in push.entries.chunk_by(|a, b| a.tensor == b.tensor) {
            let first = entries[0];
            let (tensor, slot) = (&model.layout.tensors[first.tensor], &*model.slots[first.tensor]);
            if first.set.is_some() && tensor.is_frozen() {
                continue;
            }
            let start = this.terms.len();
            if first.set.is_some() {
                this.terms.extend(entries.iter().map(|entry| Term {
                    values: entry.values,
                    weight: (entry.weight / push.total_weight) as f32,
                }));
            }
            let (at, terms) = (this.changes.len(), start..this.terms.len());
            // Built in its place: `push` would copy it from the stack, and stall on that.
            this.changes.resize_with(at + 1, || {
                let (terms, weights, average, moments) = (terms.clone(), None, None, None);
                Change { tensor, slot, terms, weights, average, moments, basis: None, steps: 0 }
            });
            if first.set.is_none() {
                let values = pool.fill(&mut this.changes[at].weights, &slot.weights, tensor.len)?;
                first.values.widen(values);
                if !all_finite(values) {
                    return Err(Error::NonFinite { what: tensor.describe("assignment") });
                }
            }
        }
        this.squares.resize(this.changes.len(), 0.0);
        if step.needs_norm() {
            this.measure()?;
        }
        Ok(this)
    }

    /// The norm of all the gradients, once they have been read.
    pub(super) fn norm(&self) -> f64 {
        self.step.norm(total(&self.squares))
    }

    fn measure(&mut self) -> Result<()> {
        let stepped = self.changes.iter().enumerate().filter(|(_, it)| !it.terms.is_empty());
        let gradients = stepped.map(|(at, it)| (at, Gradient::new(&self.terms[it.terms.clone()])));
        self.step.sum_squares(gradients, &mut self.squares);
        first_non_finite(&self.squares).map_or(Ok(()), |at| Err(self.error(Refusal::NonFinite(at))))
    }

    fn error(&self, refusal: Refusal) -> Error {
        let what = |at: usize| self.changes[at].tensor.describe("gradient");
        match refusal {
            Refusal::NonFinite(at) => Error::NonFinite { what: what(at) },
            Refusal::Overflow(at) => Error::Overflow { what: what(at) },
        }
    }

    /// Makes every change's buffers follow from `root`.
    fn update(&mut self, root: &Root, token: &Token<'_>) -> Result<()> {
        let mut pool = self.push.store.0.pool.visit(&root.model.slots);
        let (mut tensors, mut optimizers) = (Vec::with_capacity(self.changes.len()), Vec::new());
        let mut last = None;
        for (index, change) in self.changes.iter_mut().enumerate() {
            let TensorInfo { id, len, group, .. } = *change.tensor;
            let Some(group) = group.filter(|_| !change.terms.is_empty()) else { continue };
            let Progress { ref moments, steps, changed_at } = *root.progress.at(id.index);
            if change.basis >= Some(root.reset_at.max(changed_at)) {
                continue;
            }
            // Neighbouring tensors mostly share their group and step count, and so their settings.
            if last.replace((group, steps)) != Some((group, steps)) {
                optimizers.push(root.optimizer(group, steps)?);
                token.beat();
            }
            let optimizer = optimizers.len() - 1;
            (change.basis, change.steps) = (Some(root.weights.serial), steps.saturating_add(1));
            let (old, slot) = (root.weights.values.at(id.index), change.slot);
            let mut pair = |old: Option<_>, new, spares| match old {
                Some::<&[f32]>(old) => pool.fill(new, spares, old.len()).map(|new| (old, new)),
                None => Ok((&[][..], &mut [][..])),
            };
            // An average starts from the weights.
            let average = optimizers[optimizer].average_decay();
            let average = average.map(|_| &old.average.as_ref().unwrap_or(&old.buffer)[..len]);
            if average.is_none() {
                change.average = None;
            }
            tensors.push(Rewrite {
                index,
                optimizer,
                steps,
                gradient: Gradient::new(&self.terms[change.terms.clone()]),
                weights: pair(Some(&old.buffer), &mut change.weights, &slot.weights)?,
                columns: pair(
                    moments.as_ref().map(|it| &it[..]),
                    &mut change.moments,
                    &slot.moments,
                )?,
                average: pair(average, &mut change.average, &slot.averages)?,
            });
        }
        drop(pool);
        let result = self.step.rewrite(tensors, &optimizers, &mut self.squares, |index, left| {
            // A beat waits for the stores before it, which costs a small tensor dearly.
            if index % 8 == 0 || left > 1024 {
                token.beat();
            }
            reach(Stage::Computing);
        });
        result.map_err(|refusal| self.error(refusal))
    }
}

impl Change<'_> {
    /// The tensor's optimizer state after this change, in the root numbered `serial`.
    #[inline]
    fn take_progress(&mut self, root: &Root, serial: u64) -> Progress {
        if self.terms.is_empty() {
            Progress { changed_at: serial, ..root.progress.at(self.tensor.id.index).clone() }
        } else {
            Progress { moments: self.moments.take(), steps: self.steps, changed_at: serial }
        }
    }

    fn give_back(&mut self, pool: &mut Visit<'_>) {
        if let Some(weights) = self.weights.take() {
            pool.give(&self.slot.weights, weights);
        }
        if let Some(average) = self.average.take() {
            pool.give(&self.slot.averages, average);
        }
        if let Some(moments) = self.moments.take() {
            pool.give(&self.slot.moments, moments);
        }
    }
}

impl Write for Computation<'_> {
    fn tensors(&self) -> impl Iterator<Item = usize> {
        self.changes.iter().map(|change| change.tensor.id.index)
    }

    /// Holding a root through a long pass would keep other writers from reusing their buffers: each
    /// would go round three sets instead of two, and drive the others out of the cache.
    ///
    /// `build` keeps each result whose `basis` is still good, as after a lost swap.
    fn work_ahead(&mut self, current: &Swap<Root>, token: &Token<'_>) -> Result<bool> {
        let stepped = || self.changes.iter().filter(|change| !change.terms.is_empty());
        let elements = || stepped().map(|change| change.tensor.len).sum::<usize>();
        if self.changes.len() == self.push.model.slots.len()
            || elements() <= stepped().count() * LARGE
        {
            return Ok(false);
        }
        let own = current.load().only(stepped().map(|change| change.tensor.id.index));
        let admitted = self.push.admit(&own)?.is_some();
        if admitted {
            self.update(&own, token)?;
        }
        Ok(admitted)
    }

    fn build(&mut self, root: &Root, token: &Token<'_>) -> Result<Option<Root>> {
        let old = &*root.weights;
        let Some(ledger) = self.push.admit(root)? else { return Ok(None) };
        self.update(root, token)?;

        let (serial, version, count) = (old.serial + 1, old.version + 1, old.layout.tensors.len());
        let values = self.changes.iter_mut();
        let values = values.filter_map(|it| {
            let (buffer, average) = (it.weights.take()?, it.average.take());
            Some((it.tensor.id.index, Value { buffer, average, since: version }))
        });
        let values = old.values.with(count, values);
        let progress = self.changes.iter_mut();
        let progress = progress.map(|it| (it.tensor.id.index, it.take_progress(root, serial)));
        let progress = root.progress.with(count, progress);
        let norms = self.changes.iter().zip(&self.squares).filter(|(it, _)| !it.terms.is_empty());
        let applied = Applied {
            version,
            worker: self.push.worker.map(|worker| worker.name.clone()),
            staleness: self.push.staleness(old.version),
            scale: self.push.scale,
        };
        let mut next = Root {
            weights: Arc::new(Weights {
                serial,
                version,
                incarnation: old.incarnation,
                layout: old.layout.clone(),
                values,
                ledger,
            }),
            progress,
            model: root.model.clone(),
            history: root.history.with(applied, norms.map(|(it, &sum)| (it.tensor.id.index, sum))),
            ..*root
        };
        if !self.terms.is_empty() {
            next.count_step();
        }
        if !self.push.edits.is_empty() {
            self.push.apply_edits(&mut next)?;
        }
        Ok(Some(next))
    }

    fn lost(&mut self, next: &Root) {
        for change in &mut self.changes {
            let index = change.tensor.id.index;
            let Value { buffer, average, .. } = next.weights.values.at(index).clone();
            (change.weights, change.average) = (Some(buffer), average);
            if !change.terms.is_empty() {
                change.moments.clone_from(&next.progress.at(index).moments);
            }
        }
    }
}

impl Drop for Computation<'_> {
    fn drop(&mut self) {
        let mut pool = self.push.store.0.pool.visit(&self.push.model.slots);
        self.changes.iter_mut().for_each(|change| change.give_back(&mut pool));
    }
}
