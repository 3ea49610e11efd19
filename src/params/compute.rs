//! The arithmetic of a push: from the buffers of one root into those of the next.
//!
//! The copy is the update: the rule reads the old weights and moments and writes spare buffers. A
//! push that loses its swap keeps the results for every tensor that the winner left alone, and
//! recomputes only the others.

use std::ops::Range;

use smallvec::SmallVec;

use super::buffer::MeteredBuffer;
use super::claim::{WriteClaim, WriterToken};
use super::combine::{NotPosted, Posting, is_worthwhile};
use super::history::Applied;
use super::layout::TensorInfo;
use super::pool::PoolAccess;
use super::push::Push;
use super::requests::Request;
use super::root::{Root, TensorProgress, TensorSlot, TensorWeights, Weights};
use super::stage::{WritePoint, reach};
use super::wait::Courtesy;
use super::write::{NextRoot, RootWrite};
use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::optim::{Gradient, Refusal, Rewrite, Step, Term, first_non_finite, total};
use crate::simd::all_finite;
use crate::sync::{Arc, LOOM, Swap};

/// Above this many values a tensor, holding each by itself costs little beside its pass.
const LARGE: usize = if LOOM { 1 } else { 16 << 10 };

/// Under loom, where waiters revoke at once, only a push of this many values gives way. Smaller
/// ones race, so that models reach both.
const GIVES_WAY_FROM: usize = 200;

/// A list with an item for each tensor. Those of a small push allocate nothing.
type PerTensor<T> = SmallVec<[T; 4]>;

pub(super) struct Computation<'a> {
    push: &'a Push<'a>,
    terms: PerTensor<Term<'a>>,
    /// One for each tensor that the push names, ascending.
    changes: PerTensor<Change<'a>>,
    /// The sum of squares of each change's gradient, before the scale.
    squares: PerTensor<f64>,
    step: Step<'a>,
    /// Whether its next root is to take in the requests of others.
    combines: bool,
    /// Whether it has tried that, which it does once at most.
    has_combined: bool,
}

struct Change<'a> {
    tensor: &'a TensorInfo,
    slot: &'a TensorSlot,
    /// Empty for an assignment.
    terms: Range<usize>,
    weights: Option<Arc<MeteredBuffer>>,
    average: Option<Arc<MeteredBuffer>>,
    moments: Option<Arc<MeteredBuffer>>,
    /// The serial of the root that the buffers were computed from.
    basis: Option<u64>,
    /// The step count that goes with the new moments.
    steps: u64,
}

impl<'a> Computation<'a> {
    #[inline(always)]
    pub(super) fn new(push: &'a Push<'a>) -> Self {
        let step = Step::new().clip(push.model.settings.clip.current).gradient_scale(push.scale);
        let step = step.threads(&push.store.0.threads);
        let (terms, changes, squares) = (SmallVec::new(), SmallVec::new(), SmallVec::new());
        Self { push, terms, changes, squares, step, combines: false, has_combined: false }
    }

    /// Does the work that needs no root, and so no claim: assignments, and norms for clipping.
    #[inline]
    pub(super) fn prepare(&mut self) -> Result<()> {
        let Self { push, terms, changes, squares, .. } = self;
        let (model, count) = (&*push.model, push.entries.len());
        if count > terms.inline_size() {
            terms.grow(count);
            changes.grow(count);
            squares.grow(count);
        }
        for entries in push.entries.chunk_by(|a, b| a.tensor == b.tensor) {
            let first = &entries[0];
            let (tensor, slot) = (&model.layout.tensors[first.tensor], &*model.slots[first.tensor]);
            let (start, mut weights) = (terms.len(), None);
            if first.set.is_none() {
                let values =
                    push.store.0.pool.access(&[]).fill(&mut weights, &slot.weights, tensor.len)?;
                first.values.widen(values);
            } else if tensor.is_frozen() {
                continue;
            } else {
                for entry in entries {
                    let weight = (entry.weight / push.total_weight) as f32;
                    terms.push(Term { values: entry.values, weight });
                }
            }
            let finite = weights.as_ref().is_none_or(|values| all_finite(values));
            let (terms, average, moments) = (start..terms.len(), None, None);
            changes.push(Change {
                tensor,
                slot,
                terms,
                weights,
                average,
                moments,
                basis: None,
                steps: 0,
            });
            squares.push(0.0);
            if !finite {
                return Err(Error::NonFinite { what: tensor.describe("assignment") });
            }
        }
        if self.step.needs_norm() { self.measure() } else { Ok(()) }
    }

    /// The number of values in its gradients.
    fn values(&self) -> usize {
        self.changes.iter().filter(|it| !it.terms.is_empty()).map(|it| it.tensor.len).sum()
    }

    /// Whether it can be [combined](super::combine): it is large enough, steps every trained
    /// tensor by a rule that can be chained, and does nothing else.
    #[cold]
    fn is_combinable(&self) -> bool {
        let trained = || self.push.model.layout.tensors.iter().filter(|it| !it.is_frozen()).count();
        let settings = &self.push.model.settings;
        let chains =
            |it: &TensorInfo| it.group.is_some_and(|group| settings.optimizer(group).chains());
        is_worthwhile(&self.push.store.0, self.values())
            && self.push.edits.is_empty()
            && self.changes.iter().all(|it| !it.terms.is_empty() && chains(it.tensor))
            && self.changes.len() == trained()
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

    /// Counts in `next` a push to its tensors, whose gradients have these sums of `squares`.
    #[inline(always)]
    fn record(&self, next: &mut Root, push: Applied, squares: &[f64]) {
        let stepped = self.changes.iter().zip(squares).filter(|(it, _)| !it.terms.is_empty());
        next.history.record(push, stepped.map(|(it, &sum)| (it.tensor.id.index, sum)));
        if !self.terms.is_empty() {
            next.count_step();
        }
    }

    #[cold]
    fn error(&self, refusal: Refusal) -> Error {
        let what = |at: usize| self.changes[at].tensor.describe("gradient");
        match refusal {
            Refusal::NonFinite(at) => Error::NonFinite { what: what(at) },
            Refusal::Overflow(at) => Error::Overflow { what: what(at) },
        }
    }

    /// Takes the steps of the requests that wait, after its own, and gives those requests. If there
    /// are none, or a step is refused, it has computed nothing.
    #[cold]
    fn combine(
        &mut self,
        root: &Root,
        token: &WriterToken<'_>,
        ledger: &mut Ledger,
    ) -> Vec<Request> {
        let (requests, mut after) = (&self.push.store.0.requests, ledger.clone());
        let batch = requests.gather(root, self.changes.len(), &mut after);
        self.changes.iter_mut().for_each(|change| change.basis = None);
        let done = !batch.is_empty() && matches!(self.update(root, token, &batch), Ok(true));
        // The buffers are of no use to a later root, which will have no other steps.
        self.changes.iter_mut().for_each(|change| change.basis = None);
        if !done {
            return Vec::new();
        }
        *ledger = after;
        batch
    }

    /// Makes every change's buffers follow from `root`, by its own step and then those of `batch`.
    /// Says whether it did. It may give way to another writer, and with a batch a refusal has no
    /// cause.
    fn update(&mut self, root: &Root, token: &WriterToken<'_>, batch: &[Request]) -> Result<bool> {
        let races = LOOM && self.values() < GIVES_WAY_FROM;
        let mut pool = self.push.store.0.pool.access(&root.model.slots);
        let mut tensors = PerTensor::new();
        if self.changes.spilled() {
            tensors.reserve_exact(self.changes.len());
        }
        let (mut optimizers, mut last) = (SmallVec::<[_; 2]>::new(), None);
        let later = batch.len() as u64;
        for (index, change) in self.changes.iter_mut().enumerate() {
            let TensorInfo { id, len, group, .. } = *change.tensor;
            let Some(group) = group.filter(|_| !change.terms.is_empty()) else { continue };
            let TensorProgress { ref moments, steps, changed_at } = *root.progress.at(id.index);
            if change.basis >= Some(root.reset_at.max(changed_at)) {
                continue;
            }
            // Neighbouring tensors mostly share their group and step count, and so their settings.
            if last.replace((group, steps)) != Some((group, steps)) {
                for later in 0..later + 1 {
                    optimizers.push(root.optimizer(group, steps, later)?);
                }
                token.beat();
            }
            let optimizer = optimizers.len() - 1 - batch.len();
            (change.basis, change.steps) =
                (Some(root.weights.serial), steps.saturating_add(1 + later));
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
        let beat = || {
            token.beat();
            reach(WritePoint::Computing);
        };
        let (step, squares) = (&self.step, &mut self.squares);
        if !batch.is_empty() {
            let followers = Vec::from_iter(batch.iter().map(Request::follower));
            return Ok(step.rewrite_chain(&mut tensors, &optimizers, squares, &followers, beat));
        }
        let goes_on = || {
            beat();
            races || !token.must_give_way()
        };
        let result = step.rewrite(&mut tensors, &optimizers, squares, goes_on);
        drop(tensors);
        let is_done = result.map_err(|refusal| self.error(refusal))?;
        if !is_done {
            self.discard_steps();
        }
        Ok(is_done)
    }

    /// Forgets what it has computed, and leaves the buffers to whoever writes next.
    #[cold]
    fn discard_steps(&mut self) {
        let mut pool = self.push.store.0.pool.access(&self.push.model.slots);
        for change in self.changes.iter_mut().filter(|it| !it.terms.is_empty()) {
            change.basis = None;
            change.give_back(&mut pool);
        }
    }
}

impl Change<'_> {
    /// The tensor's optimizer state after this change, in the root numbered `serial`.
    #[inline]
    fn take_progress(&mut self, root: &Root, serial: u64) -> TensorProgress {
        if self.terms.is_empty() {
            TensorProgress { changed_at: serial, ..root.progress.at(self.tensor.id.index).clone() }
        } else {
            TensorProgress { moments: self.moments.take(), steps: self.steps, changed_at: serial }
        }
    }

    #[inline]
    fn give_back(&mut self, pool: &mut PoolAccess<'_>) {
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

impl RootWrite for Computation<'_> {
    fn tensors(&self) -> impl Iterator<Item = usize> {
        self.changes.iter().map(|change| change.tensor.id.index)
    }

    #[cold]
    fn wait_for(&mut self, claim: &WriteClaim, token: &WriterToken<'_>) -> Option<u64> {
        let combinable = self.is_combinable();
        let mut posting = Err(if combinable { NotPosted::Busy } else { NotPosted::Unfit });
        let Self { push, terms, changes, squares, .. } = self;
        let courtesy = Courtesy { writes: &push.store.0.announced, attentive: combinable };
        token.wait_for(claim, Some(courtesy), |looped| {
            // Where pushers only meet now and then, a copy would take time from their other work.
            let is_busy = || looped || push.store.0.requests.any();
            if matches!(posting, Err(NotPosted::Busy)) && is_busy() {
                let gradients = changes.iter().map(|it| Gradient::new(&terms[it.terms.clone()]));
                posting = Posting::new(push, gradients, squares, token);
            }
            posting.as_ref().is_ok_and(Posting::is_applied)
        });
        posting.ok()?.withdraw()
    }

    #[inline]
    fn wants_root(&mut self) -> bool {
        self.combines =
            self.push.store.0.requests.any() && !self.has_combined && self.is_combinable();
        self.combines
    }

    /// Holding a root through a long pass would keep other writers from reusing their buffers: each
    /// would go round three sets instead of two, and drive the others out of the cache.
    ///
    /// `build` keeps each result whose `basis` is still good, as after a lost swap.
    #[inline]
    fn work_ahead(&mut self, current: &Swap<Root>, token: &WriterToken<'_>) -> Result<bool> {
        let stepped = || self.changes.iter().filter(|change| !change.terms.is_empty());
        if self.changes.len() == self.push.model.slots.len()
            || self.combines
            || self.values() <= stepped().count() * LARGE
        {
            return Ok(false);
        }
        let own = current.load().only(stepped().map(|change| change.tensor.id.index));
        let admitted = self.push.admit(&own)?.is_some();
        if admitted {
            self.update(&own, token, &[])?;
        }
        Ok(admitted)
    }

    fn build(&mut self, root: &Root, token: &WriterToken<'_>) -> Result<NextRoot> {
        let (old, mut batch) = (&*root.weights, Vec::new());
        let Some(mut ledger) = self.push.admit(root)? else { return Ok(NextRoot::Nothing) };
        if self.combines {
            (batch, self.has_combined) = (self.combine(root, token, &mut ledger), true);
        }
        if batch.is_empty() && !self.update(root, token, &[])? {
            return Ok(NextRoot::Interrupted);
        }

        let (serial, count) = (old.serial + 1, old.layout.tensors.len());
        let (own_version, version) = (old.version + 1, old.version + 1 + batch.len() as u64);
        let values = self.changes.iter_mut().filter_map(|it| {
            let (buffer, average) = (it.weights.take()?, it.average.take());
            Some((it.tensor.id.index, TensorWeights { buffer, average, since: version }))
        });
        let (values, layout) = (old.values.with(count, values), old.layout.clone());
        let weights =
            Weights { serial, version, incarnation: old.incarnation, layout, values, ledger };
        let progress = self.changes.iter_mut();
        let progress = progress.map(|it| (it.tensor.id.index, it.take_progress(root, serial)));
        let mut next = Root {
            weights: Arc::new(weights),
            progress: root.progress.with(count, progress),
            model: root.model.clone(),
            history: root.history.clone(),
            combined: Vec::new(),
            ..*root
        };
        let applied = Applied {
            version: own_version,
            worker: self.push.worker.map(|worker| worker.name.clone()),
            staleness: self.push.conditions.staleness(old.version),
            scale: self.push.scale,
        };
        self.record(&mut next, applied, &self.squares);
        for (version, request) in (own_version + 1..).zip(batch) {
            self.record(&mut next, request.applied(version), &request.squares);
            next.combined.push((request.reply, version));
        }
        if !self.push.edits.is_empty() {
            self.push.apply_edits(&mut next)?;
        }
        Ok(NextRoot::Ready(Arc::new(next)))
    }

    fn lost(&mut self, next: &Root) {
        for change in &mut self.changes {
            let index = change.tensor.id.index;
            let TensorWeights { buffer, average, .. } = next.weights.values.at(index).clone();
            (change.weights, change.average) = (Some(buffer), average);
            if !change.terms.is_empty() {
                change.moments.clone_from(&next.progress.at(index).moments);
            }
        }
    }
}

impl Drop for Computation<'_> {
    #[inline]
    fn drop(&mut self) {
        let mut pool = self.push.store.0.pool.access(&self.push.model.slots);
        self.changes.iter_mut().for_each(|change| change.give_back(&mut pool));
    }
}
