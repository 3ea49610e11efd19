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
use crate::optim::{
    Clip, Formula, Gradient, Mode, Optimizer, Place, Shaping, Term, Update, all_finite,
};
use crate::simd::STAGGERED;
use crate::sync::{Arc, LOOM, Swap};

/// A push to this many weights or more asks for its buffers ahead. They do not fit its core's own
/// cache, and may lie in that of the last pusher's. Below it, asking costs more than it saves.
const DISTANT_FROM: usize = 128 << 10;

/// A push that writes this many values or more writes them past the cache. They would not fit in
/// it, and it saves reading the lines that are about to be overwritten.
const STREAM_FROM: usize = 6 << 20;

/// Above this many values a tensor, holding each by itself costs little beside its pass.
const LARGE: usize = if LOOM { 1 } else { 16 << 10 };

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
    /// The step count that goes with the new moments.
    steps: u64,
}

impl<'a> Computation<'a> {
    /// Does the work that needs no root, and so no claim: assignments, and norms for clipping.
    pub(super) fn new(push: &'a Push<'a>) -> Result<Self> {
        let (shared, model) = (&*push.store.0, &*push.model);
        let count = push.entries.len();
        let (terms, changes) = (Vec::with_capacity(count), Vec::with_capacity(count));
        let measured = model.settings.clip.current.is_some_and(Clip::needs_norm);
        let mut this = Self { push, terms, changes, squares: Vec::new(), measured };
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
                let (terms, weights, moments) = (terms.clone(), None, None);
                Change { tensor, slot, terms, weights, moments, basis: None, steps: 0 }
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
        let passes = gradients().map(|(at, it)| (at, Gradient::new(&self.terms[it.terms.clone()])));
        self.push.store.0.threads.map(
            gradients().map(|(_, change)| change.tensor.len).sum(),
            &mut passes.collect::<Vec<_>>(),
            |_, gradient| gradient.squares(),
            |at, squares| self.squares[at] += squares,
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

    /// Makes every change's buffers follow from `root`.
    fn update(&mut self, root: &Root, token: &Token<'_>) -> Result<()> {
        let (shared, scale, measure) = (&*self.push.store.0, self.push.scale, !self.measured);
        let clip = self.push.model.settings.clip.current;
        let global = Shaping::new(scale, clip, if measure { 0.0 } else { self.norm() });
        let mut pool = shared.pool.visit(&root.model.slots);
        let mut formulas = Formulas { root, token, last: None };
        let (mut updates, mut elements, mut written) =
            (Vec::with_capacity(self.changes.len()), 0, 0);
        for (at, change) in self.changes.iter_mut().enumerate() {
            let TensorInfo { id, len, group, .. } = *change.tensor;
            let Some(group) = group.filter(|_| !change.terms.is_empty()) else { continue };
            let progress = root.progress.at(id.index);
            if change.basis >= Some(root.reset_at.max(progress.changed_at)) {
                continue;
            }
            let shaping = match clip {
                Some(Clip::TensorNorm(_)) => {
                    Shaping::new(scale, clip, self.squares[at].sqrt() * scale)
                }
                _ => global,
            };
            if measure {
                self.squares[at] = 0.0;
            }
            elements += len;
            written += len + progress.moments.as_ref().map_or(0, |moments| moments.len());
            let update = Update {
                mode: Mode::Copy,
                formula: formulas.of(group, progress.steps)?,
                shaping,
                gradient: Gradient::new(&self.terms[change.terms.clone()]),
                places: change.ready(root, progress, &mut pool)?,
                measure,
                distant: None,
                copy: None,
            };
            updates.push((at, update));
        }
        drop(pool);
        if elements >= DISTANT_FROM {
            updates.iter_mut().for_each(|(_, update)| update.distant = shared.write_prefetch);
        }
        if written >= STREAM_FROM {
            // Streaming into buffers that are too small to be staggered is slower than not.
            let large = updates.iter_mut().filter(|(_, update)| update.gradient.len() >= STAGGERED);
            large.for_each(|(_, update)| update.mode = Mode::Stream);
        }

        let mut overflow = None;
        shared.threads.map(
            elements,
            &mut updates,
            |at, update| {
                // A beat waits for the stores before it, which costs a small tensor dearly.
                if at % 8 == 0 || update.gradient.len() > 1024 {
                    token.beat();
                }
                reach(Stage::Computing);
                update.apply()
            },
            |at, found| {
                self.squares[at] += found.squares;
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

/// Works out formulas. Neighbouring tensors mostly share their group and step count, and so theirs.
struct Formulas<'a> {
    root: &'a Root,
    token: &'a Token<'a>,
    last: Option<(usize, u64, Formula)>,
}

impl Formulas<'_> {
    #[inline]
    fn of(&mut self, group: usize, steps: u64) -> Result<Formula> {
        if let Some((.., formula)) = self.last.filter(|last| (last.0, last.1) == (group, steps)) {
            return Ok(formula);
        }
        let optimizer = self.root.optimizer(group, steps)?;
        self.token.beat();
        let formula = Formula::new(&optimizer, optimizer.learning_rate(), steps);
        self.last = Some((group, steps, formula));
        Ok(formula)
    }
}

impl Change<'_> {
    /// Bases the change on `root`, and pairs each of its old values with a buffer for the new ones.
    #[inline(always)]
    fn ready<'p>(
        &'p mut self,
        root: &'p Root,
        progress: &'p Progress,
        pool: &mut Visit<'_>,
    ) -> Result<[Place<'p>; 3]> {
        let TensorInfo { id, len, .. } = *self.tensor;
        (self.basis, self.steps) = (Some(root.weights.serial), progress.steps.saturating_add(1));
        let weights = pool.fill(&mut self.weights, &self.slot.weights, len)?;
        let (old, new): (&[f32], &mut [f32]) = match &progress.moments {
            Some(old) => (old, pool.fill(&mut self.moments, &self.slot.moments, old.len())?),
            None => (&[], &mut []),
        };
        let ([old_m, old_v], [m, v]) = (Optimizer::split(old, len), Optimizer::split_mut(new, len));
        Ok([
            Place { from: &root.weights.values.at(id.index).buffer, to: weights },
            Place { from: old_m, to: m },
            Place { from: old_v, to: v },
        ])
    }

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
            Some((it.tensor.id.index, Value { buffer: it.weights.take()?, since: version }))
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
            change.weights = Some(next.weights.values.at(index).buffer.clone());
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
