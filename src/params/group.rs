//! Reading and changing settings while training. Each change is one atomic step, between two
//! pushes.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use super::amend::Claims;
use super::layout::{TensorId, TensorKey};
use super::root::Model;
use super::selection::Selection;
use super::settings::{Settings, copy_group};
use super::store::Store;
use crate::error::Result;
use crate::optim::{Clip, Optimizer, Schedule};

/// A parameter group of a store: tensors that share an optimizer. From [`Store::group`] or
/// [`Store::groups`].
///
/// A change holds for every push that is applied after it returns, and touches no other group.
///
/// ```
/// use paceline::optim::AdamW;
/// use paceline::params::Store;
///
/// let builder = Store::builder().tensor("body", [], [0.0]).tensor("head", [], [0.0]);
/// let store = builder.optimizer(AdamW::new(0.5)).group(["head"], AdamW::new(0.5)).build()?;
/// store.group("head")?.set_learning_rate(2.0)?;
/// store.set_learning_rate(0.25)?; // moves all groups in proportion
/// assert_eq!(store.group("head")?.optimizer().learning_rate(), 1.0);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct ParamGroup {
    store: Store,
    index: usize,
}

impl ParamGroup {
    /// Its current rule and settings, with the rate before the schedule.
    pub fn optimizer(&self) -> Optimizer {
        *self.store.0.root.load().model.settings.optimizer(self.index)
    }

    /// Its tensors, in the store's order.
    pub fn tensors(&self) -> Vec<TensorId> {
        let snapshot = self.store.snapshot();
        snapshot
            .tensors()
            .iter()
            .filter(|it| it.group == Some(self.index))
            .map(|it| it.id)
            .collect()
    }

    /// Sets its learning rate, which the schedule still multiplies.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        self.change(|optimizer| Ok(optimizer.with_learning_rate(rate)))
    }

    /// Sets its weight decay.
    pub fn set_weight_decay(&self, weight_decay: f64) -> Result<()> {
        self.change(|optimizer| Ok(optimizer.with_weight_decay(weight_decay)))
    }

    /// Sets its betas, or gives an error if its rule has none.
    pub fn set_betas(&self, beta1: f64, beta2: f64) -> Result<()> {
        self.change(|optimizer| optimizer.with_betas(beta1, beta2))
    }

    /// Replaces all its settings. The moments go on, so the rule must be of the same family, and
    /// keep them in the same format.
    pub fn set_optimizer(&self, optimizer: impl Into<Optimizer>) -> Result<()> {
        let optimizer = optimizer.into();
        self.change(|_| Ok(optimizer))
    }

    fn change(&self, change: impl Fn(Optimizer) -> Result<Optimizer>) -> Result<()> {
        self.store.change(|it| it.set_optimizer(self.index, change(*it.optimizer(self.index))?))
    }
}

impl PartialEq for ParamGroup {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.store.0, &other.store.0) && self.index == other.index
    }
}

impl Eq for ParamGroup {}

impl fmt::Debug for ParamGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ParamGroup").field(&self.index).field(&self.optimizer()).finish()
    }
}

impl Store {
    /// Every group: the default one, and then the others in the order that they were given.
    pub fn groups(&self) -> Vec<ParamGroup> {
        let count = self.0.root.load().model.settings.groups.len();
        (0..count).map(|index| ParamGroup { store: self.clone(), index }).collect()
    }

    /// The group of a tensor. One that was built frozen has none.
    pub fn group(&self, tensor: impl TensorKey) -> Result<ParamGroup> {
        let index = self.snapshot().info(tensor)?.require_group()?;
        Ok(ParamGroup { store: self.clone(), index })
    }

    /// Groups that hold these tensors and no others, so that they can be set by themselves. A group
    /// that holds others too is split, and both parts go on with its settings. Tensors that were
    /// built frozen have no group, and are passed over.
    ///
    /// A [resume](Self::resume) makes the split again if the parts' settings have come to differ.
    ///
    /// ```
    /// use paceline::optim::Sgd;
    /// use paceline::params::{Selection, Store};
    ///
    /// let builder = Store::builder().tensor("body", [], [0.0]).tensor("head", [], [0.0]);
    /// let store = builder.optimizer(Sgd::new(0.5)).build()?;
    /// for group in store.split_groups(Selection::pattern("head*"))? {
    ///     group.set_learning_rate(2.0)?;
    /// }
    /// assert_eq!(store.effective_learning_rate("head")?, 2.0);
    /// assert_eq!(store.effective_learning_rate("body")?, 0.5);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn split_groups(&self, tensors: impl Into<Selection>) -> Result<Vec<ParamGroup>> {
        let chosen: BTreeSet<_> =
            tensors.into().find(&self.snapshot())?.iter().map(|it| it.id.index).collect();
        let mut parts = BTreeMap::new();
        self.amend(Claims::Everything, |root| {
            let (mut model, all) = (Model::clone(&root.model), &root.model.layout.tensors);
            let others = all.iter().filter(|it| !chosen.contains(&it.id.index));
            let mixed: BTreeSet<_> = others.filter_map(|it| it.group).collect();
            let (groups, layout) = (&mut model.settings.groups, Arc::make_mut(&mut model.layout));
            parts.clear();
            for &index in &chosen {
                let Some(group) = &mut layout.tensors[index].group else { continue };
                *group = *parts.entry(*group).or_insert_with(|| {
                    if mixed.contains(group) { copy_group(groups, *group) } else { *group }
                });
            }
            let has_split = groups.len() > root.model.settings.groups.len();
            Ok(has_split.then(|| root.next_with(model, |_| {})))
        })?;
        Ok(parts.into_values().map(|index| ParamGroup { store: self.clone(), index }).collect())
    }

    /// The default group's learning rate, before the schedule's factor.
    pub fn learning_rate(&self) -> f64 {
        self.0.root.load().model.settings.groups[0].rate()
    }

    /// Sets the default group's learning rate for every push applied after this returns. Other
    /// groups keep their proportion to it, and the schedule still multiplies them all.
    pub fn set_learning_rate(&self, rate: f64) -> Result<()> {
        self.change(|settings| settings.set_learning_rate(rate))
    }

    /// The rate of a tensor's next step: its group's, times the schedule's factor. It is 0 for a
    /// frozen tensor.
    pub fn effective_learning_rate(&self, tensor: impl TensorKey) -> Result<f64> {
        let root = self.0.root.load_full();
        let tensor = root.weights.layout.find(tensor)?;
        let Some(group) = tensor.group.filter(|_| !tensor.is_frozen()) else { return Ok(0.0) };
        Ok(root.optimizer(group, root.progress.at(tensor.id.index).steps, 0)?.learning_rate())
    }

    /// The run's steps: how many pushes have applied a gradient to any tensor. It is saved and
    /// restored with the weights.
    pub fn global_step(&self) -> u64 {
        self.0.root.load().global_step
    }

    /// The current clip.
    pub fn clip(&self) -> Option<Clip> {
        self.0.root.load().model.settings.clip.current
    }

    /// Sets the clip for every push applied after this returns.
    pub fn set_clip(&self, clip: impl Into<Option<Clip>>) -> Result<()> {
        let clip = clip.into();
        self.change(|settings| {
            settings.clip.current = clip;
            Ok(())
        })
    }

    /// The current schedule.
    pub fn schedule(&self) -> Schedule {
        self.0.root.load().model.settings.schedule.current.clone()
    }

    /// Sets the schedule for every push applied after this returns. Step counts go on as they are.
    pub fn set_schedule(&self, schedule: Schedule) -> Result<()> {
        self.change(|settings| {
            settings.schedule.current = schedule.clone();
            Ok(())
        })
    }

    /// Puts the groups' settings, the clip and the schedule back to those that the run began with.
    /// Moments, step counts and frozen tensors stay as they are.
    pub fn reset_settings(&self) -> Result<()> {
        self.change(|settings| {
            *settings = settings.initial();
            Ok(())
        })
    }

    fn change(&self, change: impl Fn(&mut Settings) -> Result<()>) -> Result<()> {
        self.amend(Claims::Everything, |root| {
            let mut model = Model::clone(&root.model);
            change(&mut model.settings)?;
            model.settings.check()?;
            Ok(Some(root.next_with(model, |_| {})))
        })
    }
}
