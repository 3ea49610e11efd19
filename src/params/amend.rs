//! The writes that are not pushes. Each is one atomic step, between two pushes.

use super::builder::{Given, StoreBuilder};
use super::claim::Token;
use super::draft::Draft;
use super::layout::{TensorId, TensorInfo};
use super::root::{Root, new_incarnation};
use super::store::Store;
use super::write::Write;
use crate::error::{Error, Result};
use crate::optim::check_rate;

/// What a write claims.
enum Claims {
    /// It changes no tensor that a push could be computing.
    Nothing,
    /// It would waste the pass of any push in flight, so it lets those end first.
    Everything,
}

struct Amendment<F> {
    claims: usize,
    build: F,
}

impl<F: FnMut(&Root) -> Result<Root>> Write for Amendment<F> {
    fn tensors(&self) -> impl Iterator<Item = usize> {
        0..self.claims
    }

    fn build(&mut self, root: &Root, _: &Token<'_>) -> Result<Option<Root>> {
        (self.build)(root).map(Some)
    }
}

impl Store {
    /// Sets the default group's learning rate for every push applied after this returns. Other
    /// groups keep their proportion to it, and the schedule still multiplies them all.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        check_rate(rate)?;
        self.amend(Claims::Everything, |root| {
            let next = root.next(|_| {});
            Ok(Root { rate: Some(rate), reset_at: next.weights.serial, ..next })
        })
    }

    /// Adds the tensors of a builder, as one new version, and gives their ids. Ids given out before
    /// stay valid.
    ///
    /// The builder's optimizer, groups and frozen names apply to its own tensors; those with none
    /// join the store's default group. A call takes time in proportion to all tensors of the store,
    /// so add many at once rather than one by one.
    pub fn add_tensors(&self, tensors: StoreBuilder) -> Result<Vec<TensorId>> {
        refuse_store_settings(&tensors.given)?;
        let default = tensors.given.optimizer.unwrap_or(self.0.root.load().model.groups[0]);
        let checked = tensors.check(&self.0.pool, default)?;
        let mut ids = Vec::new();
        self.amend(Claims::Nothing, |root| {
            let next = checked.added_to(root, 1)?;
            let added = &next.weights.layout.tensors[root.weights.layout.tensors.len()..];
            ids = added.iter().map(TensorInfo::id).collect();
            Ok(next)
        })?;
        Ok(ids)
    }

    /// Goes back to the weights, moments, step counts, version and ledger of `saved`, which comes
    /// from [`to_builder`](Self::to_builder) or from a file.
    ///
    /// The store gets a new incarnation, so pushes computed on any earlier snapshot are refused.
    /// Its settings, the learning rate included, stay as they are, and ids stay valid. So `saved`
    /// must have exactly the store's tensors: give it any that were added since, with
    /// [`tensor`](StoreBuilder::tensor).
    pub fn restore(&self, mut saved: StoreBuilder) -> Result<()> {
        let ledger = saved.given.ledger.take().unwrap_or_else(|| saved.saved.ledger.clone());
        refuse_store_settings(&saved.given)?;
        refuse("optimizer", saved.given.optimizer.is_some())?;
        refuse("group or freeze", !saved.given.groups.is_empty())?;
        let names = saved.index()?;

        let model = self.0.root.load().model.clone();
        let mut tensors = Vec::with_capacity(saved.tensors.len());
        for draft in saved.tensors {
            let Some(&index) = model.layout.names.get(&draft.name) else {
                return Err(mismatch(&draft.name, "the store has no such tensor".into()));
            };
            let live = &model.layout.tensors[index];
            require_alike(&draft, live)?;
            let optimizer = live.group.map(|group| &model.groups[group]);
            tensors.push((index, draft.settle(&self.0.pool, optimizer)?));
        }
        tensors.sort_unstable_by_key(|(index, _)| *index);

        let (version, len, incarnation) = (saved.saved.version, tensors.len(), new_incarnation());
        self.amend(Claims::Everything, |root| {
            // Checked here, since a tensor may be added at any time.
            let live = &root.weights.layout.tensors;
            if let Some(missing) = live.iter().find(|it| !names.contains_key(&it.name)) {
                return Err(mismatch(&missing.name, "the saved state has no such tensor".into()));
            }
            let next = root.next(|weights| {
                let values = tensors.iter().map(|(index, it)| (*index, it.value(version)));
                weights.values = weights.values.with(len, values);
                (weights.version, weights.incarnation) = (version, incarnation);
                weights.ledger = ledger.clone();
            });
            let serial = next.weights.serial;
            let progress = tensors.iter().map(|(index, it)| (*index, it.progress(serial)));
            Ok(Root { progress: root.progress.with(len, progress), ..next })
        })
    }

    fn amend(&self, claims: Claims, build: impl FnMut(&Root) -> Result<Root>) -> Result<()> {
        let model = self.0.root.load().model.clone();
        let claims = match claims {
            Claims::Nothing => 0,
            Claims::Everything => model.slots.len(),
        };
        self.write(&model, &mut Amendment { claims, build }).map(drop)
    }
}

/// A live store cannot take these, and ignoring them would hide a mistake.
fn refuse_store_settings(given: &Given) -> Result<()> {
    refuse("clip", given.clip.is_some())?;
    refuse("schedule", given.schedule.is_some())?;
    refuse("threads", given.threads.is_some())?;
    refuse("ledger", given.ledger.is_some())
}

fn refuse(setting: &'static str, given: bool) -> Result<()> {
    let expected = "it to be left alone, since a live store keeps its own";
    crate::error::require(!given, setting, format_args!("set on the builder"), expected)
}

fn require_alike(saved: &Draft, live: &TensorInfo) -> Result<()> {
    if (saved.data_type, &saved.shape) == (live.data_type, &live.shape) {
        return Ok(());
    }
    let problem = format!(
        "it was saved as {:?} {:?}, and the store has {:?} {:?}",
        saved.data_type, saved.shape, live.data_type, live.shape
    );
    Err(mismatch(&saved.name, problem))
}

fn mismatch(tensor: &str, problem: String) -> Error {
    Error::RestoreMismatch { tensor: tensor.to_owned(), problem }
}
