//! From a builder to a store: the checks, and which group each tensor joins.

use std::collections::HashMap;
use std::sync::Arc as StdArc;

use super::builder::StoreBuilder;
use super::claim::WriterSeats;
use super::draft::{Checked, TensorDraft};
use super::layout::{DataType, Freezing, Layout};
use super::pool::Pool;
use super::requests::Requests;
use super::root::{Model, Root, Weights, new_incarnation};
use super::settings::{GroupSettings, Settings};
use super::store::{Store, StoreInner};
use crate::error::{Error, Result};
use crate::optim::Optimizer;
use crate::simd::InstructionSet;
use crate::sync::{self, Arc, AtomicU64, Swap};

/// What a builder's methods make of one tensor.
#[derive(Clone, Copy, PartialEq)]
enum Placement {
    AsSaved,
    Frozen,
    Group(usize),
}

impl StoreBuilder {
    /// Checks everything, and makes the store.
    pub fn build(mut self) -> Result<Store> {
        InstructionSet::active()?;
        let (given, saved) = (&mut self.given, &self.saved.settings);
        let default = |it: Optimizer| GroupSettings::new(it, it.learning_rate());
        let settings = Settings {
            groups: vec![given.optimizer.take().map_or(saved.groups[0], default)],
            clip: given.clip.map_or(saved.clip, Into::into),
            schedule: given.schedule.take().map_or_else(|| saved.schedule.clone(), Into::into),
        };
        settings.check()?;
        let threads = given.threads.take().unwrap_or_default();
        let ledger = given.ledger.take().unwrap_or_else(|| self.saved.ledger.clone());

        let layout = Layout { store: sync::unique(), tensors: Vec::new(), names: HashMap::new() };
        let layout = StdArc::new(layout);
        let empty = Root {
            weights: Arc::new(Weights {
                serial: 0,
                version: self.saved.version,
                incarnation: new_incarnation(),
                layout: layout.clone(),
                values: Default::default(),
                ledger,
            }),
            progress: Default::default(),
            model: StdArc::new(Model { layout, settings, generation: 0, slots: Vec::new() }),
            global_step: self.saved.global_step,
            reset_at: 0,
            history: Default::default(),
            combined: Vec::new(),
        };
        let pool = Pool::default();
        let root = self.check(&pool, empty.model.settings.optimizer(0))?.added_to(&empty, 0)?;
        Ok(Store(StdArc::new(StoreInner {
            announced: AtomicU64::new(root.weights.serial).into(),
            root: Swap::new(root).into(),
            published: Default::default(),
            seats: WriterSeats::new(),
            root_claim: Default::default(),
            requests: Requests::new().into(),
            pool: pool.into(),
            threads,
            workers: Swap::new(Default::default()),
            tally: Default::default(),
        })))
    }

    /// Checks the tensors, and settles their groups. `default` is the rule of the store's default
    /// group. A rule that this builder was given for its own default makes a group beside that.
    pub(super) fn check(self, pool: &Pool, default: &Optimizer) -> Result<Checked> {
        let mut groups = self.saved.settings.groups.clone();
        let default_rate = groups[0].rate();
        let mut add = |optimizer: Optimizer| {
            groups.push(GroupSettings::new(optimizer, default_rate));
            optimizer.check().map(|()| groups.len() - 1)
        };
        let own_default = self.given.optimizer.map_or(Ok(0), &mut add)?;
        let placements = self.placements(add)?;
        let tensors = self.tensors.into_iter().zip(placements).map(|(draft, placement)| {
            let (group, freezing) = match placement {
                Placement::AsSaved if draft.group == Some(0) => (Some(own_default), draft.freezing),
                Placement::AsSaved => (draft.group, draft.freezing),
                Placement::Frozen => (None, Freezing::default()),
                Placement::Group(group) => (Some(group), Freezing::default()),
            };
            let rule = |at: usize| if at == 0 { default } else { &groups[at].optimizer.current };
            TensorDraft { group, freezing, ..draft }.settle(pool, group.map(rule))
        });
        Ok(Checked { tensors: tensors.collect::<Result<_>>()?, groups })
    }

    /// Exact names come first, then what a pattern or a predicate freezes, and then the first such
    /// group that matches. `add` gives a new group its number.
    fn placements(
        &self,
        mut add: impl FnMut(Optimizer) -> Result<usize>,
    ) -> Result<Vec<Placement>> {
        let (index, mut choices) = (self.index()?, Vec::new());
        for (selection, optimizer) in &self.given.groups {
            let group = optimizer.map(&mut add).transpose()?;
            choices.push((selection, group.map_or(Placement::Frozen, Placement::Group)));
        }
        choices.sort_by_key(|(it, placement)| (!it.is_exact(), *placement != Placement::Frozen));

        let mut placements = vec![Placement::AsSaved; self.tensors.len()];
        for (selection, placement) in choices {
            for at in selection.positions(self.tensors(), |name| index.get(name).copied())? {
                let (tensor, earlier) = (&self.tensors[at], placements[at]);
                let (name, trains) = (|| tensor.name.to_string(), placement != Placement::Frozen);
                if !selection.is_exact() {
                    let frozen = tensor.freezing.tracked(tensor.group).current;
                    if earlier != Placement::AsSaved || (trains && frozen) {
                        continue;
                    }
                } else if trains && tensor.data_type != DataType::F32 {
                    return Err(Error::NotFloat { tensor: name() });
                } else if earlier != Placement::AsSaved && earlier != placement {
                    let what = "grouped or frozen tensor";
                    return Err(Error::DuplicateName { what, name: name() });
                }
                placements[at] = placement;
            }
        }
        Ok(placements)
    }
}
