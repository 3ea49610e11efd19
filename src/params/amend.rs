//! The writes that are not pushes. Each is one atomic step, between two pushes.

use super::builder::{Given, StoreBuilder};
use super::claim::WriterToken;
use super::layout::{TensorId, TensorInfo};
use super::root::Root;
use super::store::Store;
use super::write::{NextRoot, RootWrite};
use crate::error::Result;
use crate::sync::Arc;

/// What a write claims.
pub(super) enum Claims {
    /// It changes no tensor that a push could be computing.
    Nothing,
    /// It would waste the pass of any push in flight, so it lets those end first.
    Everything,
}

struct Amendment<F> {
    claims: usize,
    build: F,
}

impl<F: FnMut(&Root) -> Result<Option<Root>>> RootWrite for Amendment<F> {
    fn tensors(&self) -> impl Iterator<Item = usize> {
        0..self.claims
    }

    fn build(&mut self, root: &Root, _: &WriterToken<'_>) -> Result<NextRoot> {
        Ok((self.build)(root)?.map_or(NextRoot::Nothing, |next| NextRoot::Ready(Arc::new(next))))
    }
}

impl Store {
    /// Adds the tensors of a builder, as one new version, and gives their ids. Ids given out before
    /// stay valid.
    ///
    /// The builder's optimizer, groups and frozen names apply to its own tensors, at exactly the
    /// rates given; those with none join the store's default group. A call takes time in proportion
    /// to all tensors of the store, so add many at once rather than one by one.
    pub fn add_tensors(&self, tensors: StoreBuilder) -> Result<Vec<TensorId>> {
        refuse_store_settings(&tensors.given)?;
        let default = *self.0.root.load().model.settings.optimizer(0);
        let mut checked = tensors.check(&self.0.pool, &default)?;
        // However they came to be as they are, that is how this store is first given them.
        checked.tensors.iter_mut().for_each(|it| it.freezing.toggled = false);
        checked.groups.iter_mut().for_each(|it| it.optimizer = it.optimizer.current.into());
        let mut ids = Vec::new();
        self.amend(Claims::Nothing, |root| {
            let next = checked.added_to(root, 1)?;
            let added = &next.weights.layout.tensors[root.weights.layout.tensors.len()..];
            ids = added.iter().map(TensorInfo::id).collect();
            Ok(Some(next))
        })?;
        Ok(ids)
    }

    /// Swaps in the root that `build` gives, unless it has nothing to change.
    pub(super) fn amend(
        &self,
        claims: Claims,
        build: impl FnMut(&Root) -> Result<Option<Root>>,
    ) -> Result<()> {
        let model = self.0.root.load().model.clone();
        let claims = match claims {
            Claims::Nothing => 0,
            Claims::Everything => model.slots.len(),
        };
        self.write(&model, &mut Amendment { claims, build }).map(drop)
    }
}

/// A live store cannot take these, and ignoring them would hide a mistake.
pub(super) fn refuse_store_settings(given: &Given) -> Result<()> {
    refuse("clip", given.clip.is_some())?;
    refuse("schedule", given.schedule.is_some())?;
    refuse("threads", given.threads.is_some())?;
    refuse("ledger", given.ledger.is_some())
}

pub(super) fn refuse(setting: &'static str, given: bool) -> Result<()> {
    let expected = "it to be left alone, since a live store keeps its own";
    crate::error::require(!given, setting, format_args!("set on the builder"), expected)
}
