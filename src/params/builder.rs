//! A store's contents and settings, before they are checked.

use std::collections::HashMap;
use std::sync::Arc as Shared;

use super::claim::Seats;
use super::draft::{Checked, Draft, Trained};
use super::layout::{DataType, Layout};
use super::pool::Pool;
use super::root::{Model, Progress, Root, Weights, new_incarnation};
use super::store::{Inner, Store};
use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::optim::{Clip, Optimizer, Schedule};
use crate::simd::{Buffer, InstructionSet, WritePrefetch};
use crate::sync::{self, Arc, AtomicU64, Swap, Threads};

/// The tensors and settings of a store: new, [loaded from a file](crate::checkpoint::load), or
/// [captured from a live one](Store::to_builder). [`build`](Self::build) checks all of it.
///
/// A setting given here replaces the saved one. Clones share the tensors' memory.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StoreBuilder {
    pub(crate) tensors: Vec<Draft>,
    pub(crate) saved: Saved,
    pub(super) given: Given,
    /// What was wrong with the first tensor that could not be added.
    fault: Option<Fault>,
}

/// An error that can be cloned, until `build` reports it.
#[derive(Clone, Debug)]
enum Fault {
    OutOfMemory { bytes: usize },
    Length { name: Shared<str>, bytes: usize, expected: usize },
}

/// The state and settings that a store had.
#[derive(Clone, Debug)]
pub(crate) struct Saved {
    pub(crate) version: u64,
    pub(crate) ledger: Ledger,
    /// Never empty: the first is the default group.
    pub(crate) groups: Vec<Optimizer>,
    pub(crate) rate: Option<f64>,
    pub(crate) clip: Option<Clip>,
    /// None for a closure, which no file can hold.
    pub(crate) schedule: Option<Schedule>,
}

impl Default for Saved {
    fn default() -> Self {
        let (groups, schedule) = (vec![Optimizer::default()], Some(Schedule::constant()));
        Self { version: 0, ledger: Ledger::new(), groups, rate: None, clip: None, schedule }
    }
}

/// The settings that the builder's methods gave.
#[derive(Clone, Debug, Default)]
pub(super) struct Given {
    pub(super) optimizer: Option<Optimizer>,
    /// Tensor names with their rule, or with none to freeze them.
    pub(super) groups: Vec<(Vec<String>, Option<Optimizer>)>,
    pub(super) clip: Option<Option<Clip>>,
    pub(super) schedule: Option<Schedule>,
    pub(super) threads: Option<Threads>,
    pub(super) ledger: Option<Ledger>,
}

impl StoreBuilder {
    /// Adds a tensor with a copy of `values`, in row-major order. A scalar has the shape `[]`.
    pub fn tensor(
        mut self,
        name: impl AsRef<str>,
        shape: impl AsRef<[usize]>,
        values: impl AsRef<[f32]>,
    ) -> Self {
        let bytes = bytemuck::cast_slice(values.as_ref());
        self.add(name.as_ref(), shape.as_ref(), DataType::F32, bytes);
        self
    }

    /// Adds a tensor of any type with a copy of `bytes`, as a
    /// [snapshot gives them](super::Snapshot::tensor_bytes). One that is not `F32` is frozen.
    pub fn tensor_bytes(
        mut self,
        name: impl AsRef<str>,
        shape: impl AsRef<[usize]>,
        data_type: DataType,
        bytes: &[u8],
    ) -> Self {
        if let Some(draft) = self.add(name.as_ref(), shape.as_ref(), data_type, bytes) {
            let (name, expected) =
                (draft.name.clone(), draft.elements().saturating_mul(data_type.bytes()));
            if bytes.len() != expected {
                self.fault.get_or_insert(Fault::Length { name, bytes: bytes.len(), expected });
            }
        }
        self
    }

    fn add(
        &mut self,
        name: &str,
        shape: &[usize],
        data_type: DataType,
        bytes: &[u8],
    ) -> Option<&Draft> {
        let Ok(mut values) = Buffer::zeroed(bytes.len().div_ceil(4)) else {
            self.fault.get_or_insert(Fault::OutOfMemory { bytes: bytes.len() });
            return None;
        };
        bytemuck::cast_slice_mut(&mut values)[..bytes.len()].copy_from_slice(bytes);
        self.tensors.push(Draft {
            name: name.into(),
            shape: shape.into(),
            data_type,
            values: Arc::new(values.into()),
            group: (data_type == DataType::F32).then_some(0),
            trained: None,
        });
        self.tensors.last()
    }

    /// The rule for every tensor that is in no other group. Default: SGD at 0.01, momentum 0.9.
    pub fn optimizer(mut self, optimizer: impl Into<Optimizer>) -> Self {
        self.given.optimizer = Some(optimizer.into());
        self
    }

    /// Trains the named tensors with a rule of their own: no decay for biases, say.
    pub fn group(
        self,
        tensors: impl IntoIterator<Item = impl AsRef<str>>,
        optimizer: impl Into<Optimizer>,
    ) -> Self {
        self.assign(tensors, Some(optimizer.into()))
    }

    /// Freezes the named tensors. They keep no moments, refuse gradients, and may hold infinities,
    /// as attention masks do.
    pub fn freeze(self, tensors: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.assign(tensors, None)
    }

    /// Clips the gradients of every push. Default none.
    pub fn clip(mut self, clip: impl Into<Option<Clip>>) -> Self {
        self.given.clip = Some(clip.into());
        self
    }

    /// Multiplies every group's learning rate by `schedule`.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.given.schedule = Some(schedule);
        self
    }

    /// Shares large pushes with `threads`.
    pub fn threads(mut self, threads: &Threads) -> Self {
        self.given.threads = Some(threads.clone());
        self
    }

    /// Starts with this ledger: an empty one to begin a new run on saved weights, or one with
    /// [another limit on runs](Ledger::with_max_runs).
    pub fn ledger(mut self, ledger: Ledger) -> Self {
        self.given.ledger = Some(ledger);
        self
    }

    /// Drops the saved moments, step counts, rules, groups and schedule, so that training starts
    /// afresh from the saved weights. Frozen tensors stay frozen.
    pub fn reset_optimizer(mut self) -> Self {
        for tensor in &mut self.tensors {
            (tensor.group, tensor.trained) = (tensor.group.map(|_| 0), None);
        }
        let Saved { version, ledger, clip, .. } = self.saved;
        Self { saved: Saved { version, ledger, clip, ..Saved::default() }, ..self }
    }

    pub(crate) fn from_parts(tensors: Vec<Draft>, saved: Saved) -> Self {
        Self { tensors, saved, ..Self::default() }
    }

    /// The name and shape of each tensor so far: for choosing groups in a loaded model.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape))
    }

    /// Checks everything, and makes the store.
    pub fn build(mut self) -> Result<Store> {
        InstructionSet::active()?;
        let clip = self.given.clip.unwrap_or(self.saved.clip);
        clip.map_or(Ok(()), Clip::check)?;
        let schedule =
            self.given.schedule.take().or(self.saved.schedule.take()).ok_or_else(|| {
                let expected = "it to be given again with `schedule(..)`, as no file can hold one";
                Error::setting("the saved schedule", format_args!("a closure"), expected)
            })?;
        schedule.check()?;
        let threads = self.given.threads.take().unwrap_or_default();
        let ledger = self.given.ledger.take().unwrap_or_else(|| self.saved.ledger.clone());
        let rate = self.saved.rate.filter(|_| self.given.optimizer.is_none());
        let groups = vec![self.given.optimizer.unwrap_or(self.saved.groups[0])];
        groups[0].check()?;

        let layout = Layout { store: sync::unique(), tensors: Vec::new(), names: HashMap::new() };
        let layout = Shared::new(layout);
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
            model: Shared::new(Model { layout, groups, slots: Vec::new() }),
            rate,
            reset_at: 0,
            history: Default::default(),
        };
        let pool = Pool::default();
        let root = self.check(&pool, empty.model.groups[0])?.added_to(&empty, 0)?;
        Ok(Store(Shared::new(Inner {
            announced: AtomicU64::new(root.weights.serial).into(),
            root: Swap::new(root).into(),
            published: Default::default(),
            seats: Seats::new(),
            root_claim: Default::default(),
            pool: pool.into(),
            clip,
            schedule,
            threads,
            workers: Swap::new(Default::default()),
            write_prefetch: WritePrefetch::detect(),
            tally: Default::default(),
        })))
    }

    fn assign(
        mut self,
        tensors: impl IntoIterator<Item = impl AsRef<str>>,
        optimizer: Option<Optimizer>,
    ) -> Self {
        let names = tensors.into_iter().map(|name| name.as_ref().to_owned()).collect();
        self.given.groups.push((names, optimizer));
        self
    }

    /// Where each tensor is. Refuses a name that appears twice.
    pub(super) fn index(&self) -> Result<HashMap<Shared<str>, usize>> {
        match &self.fault {
            Some(Fault::OutOfMemory { bytes }) => return Err(Error::OutOfMemory { bytes: *bytes }),
            Some(Fault::Length { name, bytes, expected }) => {
                let what = format!("data for {name:?}, counted in bytes,");
                return Err(Error::Length { what, len: *bytes, expected: *expected });
            }
            None => {}
        }
        let mut index = HashMap::with_capacity(self.tensors.len());
        for (at, Draft { name, .. }) in self.tensors.iter().enumerate() {
            if index.insert(name.clone(), at).is_some() {
                return Err(Error::DuplicateName { what: "tensor", name: name.to_string() });
            }
        }
        Ok(index)
    }

    /// Checks the tensors, and settles their groups. `default` is the rule of the default group.
    pub(super) fn check(self, pool: &Pool, default: Optimizer) -> Result<Checked> {
        let index = self.index()?;
        let mut groups = self.saved.groups;
        groups[0] = default;
        let mut chosen = vec![None; self.tensors.len()];
        for (names, optimizer) in self.given.groups {
            let group = optimizer.map(|_| groups.len());
            groups.extend(optimizer);
            for name in names {
                let Some(&at) = index.get(&*name) else {
                    return Err(Error::UnknownTensor { name });
                };
                if group.is_some() && self.tensors[at].data_type != DataType::F32 {
                    return Err(Error::NotFloat { tensor: name });
                }
                if chosen[at].replace(group).is_some_and(|earlier| earlier != group) {
                    return Err(Error::DuplicateName { what: "grouped or frozen tensor", name });
                }
            }
        }
        groups.iter().try_for_each(Optimizer::check)?;
        let tensors = self.tensors.into_iter().zip(chosen).map(|(draft, chosen)| {
            let group = chosen.unwrap_or(draft.group);
            Draft { group, ..draft }.settle(pool, group.map(|group| &groups[group]))
        });
        Ok(Checked { tensors: tensors.collect::<Result<_>>()?, groups })
    }
}

impl Store {
    /// The whole state of one version: weights, moments, step counts, settings and ledger. It
    /// copies no tensor and stops no push. [`restore`](Self::restore) goes back to it, and
    /// [`build`](StoreBuilder::build) makes an independent store of it.
    pub fn to_builder(&self) -> StoreBuilder {
        let root = self.0.root.load_full();
        let (weights, groups) = (&root.weights, &root.model.groups);
        let tensors = weights.layout.tensors.iter().map(|tensor| {
            let Progress { moments, steps, .. } = root.progress.at(tensor.id.index).clone();
            Draft {
                name: tensor.name.clone(),
                shape: tensor.shape.clone(),
                data_type: tensor.data_type,
                values: weights.values.at(tensor.id.index).buffer.clone(),
                group: tensor.group,
                trained: tensor.group.map(|it| Trained { optimizer: groups[it], moments, steps }),
            }
        });
        let saved = Saved {
            version: weights.version,
            ledger: weights.ledger.clone(),
            groups: groups.clone(),
            rate: root.rate,
            clip: self.0.clip,
            schedule: Some(self.0.schedule.clone()),
        };
        StoreBuilder::from_parts(tensors.collect(), saved)
    }
}
