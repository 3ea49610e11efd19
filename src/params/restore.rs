//! Going back to a saved state: with the live settings, or with those that a run goes on with.

use std::sync::Arc as StdArc;

use super::amend::{Claims, refuse, refuse_store_settings};
use super::builder::StoreBuilder;
use super::draft::TensorDraft;
use super::layout::TensorInfo;
use super::resume::{Continuation, SavedRole, SettingDifference};
use super::root::{Model, Root, new_incarnation};
use super::settings::Settings;
use super::store::Store;
use crate::error::{Error, Result};

impl Store {
    /// Goes back to the weights, moments, step counts, version and ledger of `saved`, which comes
    /// from [`to_builder`](Self::to_builder) or from a file.
    ///
    /// The store gets a new incarnation, so pushes computed on any earlier snapshot are refused.
    /// Its settings, the learning rate included, stay as they are, and ids stay valid. So `saved`
    /// must have exactly the store's tensors: give it any that were added since, with
    /// [`tensor`](StoreBuilder::tensor).
    pub fn restore(&self, saved: StoreBuilder) -> Result<()> {
        self.go_back(saved, |root, _, _| Ok(Model::clone(&root.model)))
    }

    /// Begins or continues a run. With a checkpoint it is as [`restore`](Self::restore), except
    /// that what was changed while training goes on.
    ///
    /// Each setting is decided by itself: a group's rate, its decay, the clip, whether a tensor is
    /// frozen, and so on. If this store has the value that the run began with, it takes the saved
    /// one. If it has any other, the program has changed, and it keeps its own. The result lists
    /// every setting that was saved otherwise than this store had it.
    ///
    /// With `None`, for a run that has no checkpoint yet, it records the store's settings as those
    /// that the run begins with. Without that call they are those of the builder.
    ///
    /// ```
    /// use paceline::optim::Sgd;
    /// use paceline::params::Store;
    ///
    /// let program = |rate| Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(rate)).build();
    /// let first = program(0.1)?;
    /// first.set_learning_rate(0.001)?;
    ///
    /// let (same, other) = (program(0.1)?, program(0.5)?);
    /// for difference in same.resume(first.to_builder())? {
    ///     println!("{difference}");
    /// }
    /// other.resume(first.to_builder())?;
    /// assert_eq!((same.learning_rate(), other.learning_rate()), (0.001, 0.5));
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn resume(&self, saved: impl Into<Option<StoreBuilder>>) -> Result<Vec<SettingDifference>> {
        let mut differences = Vec::new();
        let Some(saved) = saved.into() else { return self.begin().map(|()| differences) };
        if saved.saved.is_model {
            return self.restore(saved).and_then(|()| self.resume(None));
        }
        self.go_back(saved, |root, saved, roles| {
            let has_trained = root.history.pushes > 0;
            let mut it = Continuation { saved, roles, has_trained, differences: Vec::new() };
            let model = it.of(&root.model)?;
            differences = it.differences;
            Ok(model)
        })?;
        Ok(differences)
    }

    fn begin(&self) -> Result<()> {
        self.amend(Claims::Everything, |root| {
            let mut model = Model::clone(&root.model);
            model.settings.begin();
            if model.layout.tensors.iter().any(|it| it.freezing.toggled) {
                let tensors = &mut StdArc::make_mut(&mut model.layout).tensors;
                tensors.iter_mut().for_each(|it| it.freezing.toggled = false);
            } else if model.settings == root.model.settings {
                return Ok(None);
            }
            Ok(Some(root.next_with(model, |_| {})))
        })
    }

    /// `decide` gives the model to go on with, from the live root and what was saved.
    fn go_back(
        &self,
        mut builder: StoreBuilder,
        mut decide: impl FnMut(&Root, &Settings, &[SavedRole]) -> Result<Model>,
    ) -> Result<()> {
        let ledger = builder.given.ledger.take().unwrap_or_else(|| builder.saved.ledger.clone());
        refuse_store_settings(&builder.given)?;
        refuse("optimizer", builder.given.optimizer.is_some())?;
        refuse("group or freeze", !builder.given.groups.is_empty())?;
        let names = builder.index()?;

        let (saved, mut tensors) = (builder.saved, builder.tensors);
        let layout = self.snapshot().0.layout.clone();
        for draft in &tensors {
            let Some(&index) = layout.names.get(&draft.name) else {
                return Err(mismatch(&draft.name, "the store has no such tensor".into()));
            };
            require_alike(draft, &layout.tensors[index])?;
        }
        tensors.sort_by_cached_key(|draft| layout.names[&draft.name]);
        let roles: Vec<_> = tensors.iter().map(|it| (it.group, it.freezing)).collect();

        // The tensors are settled again only if some were frozen or unfrozen meanwhile.
        let (mut settled_for, incarnation) = (None, new_incarnation());
        let mut build = |root: &Root| {
            // Look for missing tensors in each root, since a tensor may be added at any time.
            let live = &root.weights.layout.tensors;
            if let Some(missing) = live.iter().find(|it| !names.contains_key(&it.name)) {
                return Err(mismatch(&missing.name, "the saved state has no such tensor".into()));
            }
            let model = decide(root, &saved.settings, &roles)?;
            if settled_for.replace(root.model.generation) != Some(root.model.generation) {
                let settle = |(draft, live): (TensorDraft, &TensorInfo)| {
                    let optimizer = live.group.map(|group| model.settings.optimizer(group));
                    TensorDraft { freezing: live.freezing, ..draft }.settle(&self.0.pool, optimizer)
                };
                let pairs = std::mem::take(&mut tensors).into_iter().zip(&model.layout.tensors);
                tensors = pairs.map(settle).collect::<Result<_>>()?;
            }
            let (len, version) = (tensors.len(), saved.version);
            let next = root.next_with(model, |weights| {
                let values = tensors.iter().map(|it| it.value(version)).enumerate();
                weights.values = weights.values.with(len, values);
                (weights.version, weights.incarnation) = (version, incarnation);
                weights.ledger = ledger.clone();
            });
            let progress = tensors.iter().map(|it| it.progress(next.weights.serial)).enumerate();
            let progress = root.progress.with(len, progress);
            Ok(Some(Root { progress, global_step: saved.global_step, ..next }))
        };
        // Build once without the claims, so that the long part is done before any push has to wait.
        build(&self.0.root.load_full())?;
        self.amend(Claims::Everything, build)
    }
}

fn require_alike(saved: &TensorDraft, live: &TensorInfo) -> Result<()> {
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
