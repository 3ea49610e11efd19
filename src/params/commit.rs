//! Committing a push: the last checks of what it carries, and then the [write](super::write).

use super::compute::Computation;
use super::layout::TensorKey;
use super::outcome::{Outcome, Receipt};
use super::push::{Push, PushEntry};
use super::store::Store;
use crate::error::{Error, Result};
use crate::simd::Values;

impl Store {
    /// Takes one optimizer step on each tensor named, all or nothing.
    ///
    /// It is lock-free: no other pusher or reader can hold it up for long. It does wait for its own
    /// [`Threads`](crate::Threads), if it has any, to end the chunks that they have begun.
    ///
    /// A tensor that is not named sits the push out: no decay, no momentum and no step is counted.
    /// This is shorthand for [`prepare`](Self::prepare) with one set of gradients.
    pub fn push<'a, K: TensorKey, V: Into<Values<'a>>>(
        &self,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Receipt> {
        self.prepare().commit_gradients(shorten(gradients))
    }
}

impl<'a> Push<'a> {
    /// Applies all of the push, or none of it.
    #[inline]
    pub fn commit(mut self) -> Result<Outcome> {
        self.apply_and_count()
    }

    /// `gradients` and then `commit`, for a push that has no keys. It moves no builder about.
    #[inline]
    pub(super) fn commit_gradients<K: TensorKey, V: Into<Values<'a>>>(
        &mut self,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Receipt> {
        if let Err(mistake) = self.add_set(1.0, gradients) {
            self.mistake = Some(mistake);
        }
        Ok(self.apply_and_count()?.receipt().expect("only keys make a duplicate"))
    }

    fn apply_and_count(&mut self) -> Result<Outcome> {
        let outcome = self.apply();
        self.store.0.tally.count(&outcome);
        if let (Some(worker), Ok(Outcome::Applied(_))) = (self.worker, &outcome) {
            worker.count_push();
        }
        outcome
    }

    fn apply(&mut self) -> Result<Outcome> {
        if self.mistake.is_some() {
            self.mistake.take().map_or(Ok(()), Err)?;
        }
        if let (Some(limit), None) = (self.conditions.max_staleness, self.conditions.basis) {
            return Err(Error::setting("max_staleness", limit, "`computed_on` as well"));
        }
        if self.conditions.keys.len() > 1 {
            self.conditions.keys.sort_unstable();
            self.conditions.keys.dedup();
        }
        if self.entries.len() + self.edits.len() > 1 {
            self.sort()?;
        }
        loop {
            let outcome = self.attempt();
            if matches!(outcome, Ok(Outcome::Applied(_))) || !self.catch_up() {
                return outcome;
            }
        }
    }

    /// Puts the entries and the edits in the order of their tensors, and refuses a tensor named
    /// twice.
    fn sort(&mut self) -> Result<()> {
        self.entries.sort_unstable_by_key(|entry| (entry.tensor, entry.set));
        // An assignment sorts before the gradients of its tensor, and may have none.
        let clash = |a: &PushEntry, b: &PushEntry| {
            a.tensor == b.tensor && (a.set == b.set || a.set.is_none())
        };
        let pair = self.entries.windows(2).find(|pair| clash(&pair[0], &pair[1]));
        let mut twice = pair.map(|pair| pair[0].tensor);
        if !self.edits.is_empty() {
            twice = twice.or_else(|| self.merge_edits());
        }
        if let Some(index) = twice {
            let name = self.model.layout.tensors[index].name.to_string();
            return Err(Error::DuplicateName { what: "tensor", name });
        }
        Ok(())
    }

    /// Takes the store's clip and frozen tensors if they have changed, and says whether they had.
    #[cold]
    fn catch_up(&mut self) -> bool {
        let model = self.store.0.root.load().model.clone();
        std::mem::replace(&mut self.model, model).generation != self.model.generation
    }

    /// An attempt whose model is out of date ends as a duplicate does.
    #[inline]
    fn attempt(&self) -> Result<Outcome> {
        let mut computation = Computation::new(self);
        computation.prepare()?;
        let Some(version) = self.store.write(&self.model, &mut computation)? else {
            return Ok(Outcome::Duplicate);
        };
        let staleness = self.conditions.staleness(version - 1);
        Ok(Outcome::Applied(Receipt::new(version, computation.norm(), staleness)))
    }
}

/// Lets gradients that live long go into a push that borrows its store only briefly.
pub(super) fn shorten<'short, 'long: 'short, K, V: Into<Values<'long>>>(
    gradients: impl IntoIterator<Item = (K, V)>,
) -> impl Iterator<Item = (K, Values<'short>)> {
    gradients.into_iter().map(|(key, values)| -> (K, Values<'short>) { (key, values.into()) })
}
