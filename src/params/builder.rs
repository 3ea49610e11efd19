//! A store's contents and settings, before they are checked.

use std::collections::HashMap;
use std::sync::Arc as StdArc;

use super::draft::TensorDraft;
use super::layout::{DataType, Freezing};
use super::selection::Selection;
use super::settings::Settings;
use super::store::Store;
use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::optim::{Clip, Optimizer, Schedule};
use crate::simd::Buffer;
use crate::sync::{Arc, Threads};

/// The tensors and settings of a store: new, [loaded from a file](crate::checkpoint::load), or
/// [captured from a live one](Store::to_builder). [`build`](Self::build) checks all of it.
///
/// A setting given here replaces the saved one, and no other. Clones share the tensors' memory.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StoreBuilder {
    pub(crate) tensors: Vec<TensorDraft>,
    pub(crate) saved: SavedStore,
    pub(super) given: Given,
    /// What was wrong with the first tensor that could not be added.
    fault: Option<Fault>,
}

/// An error that can be cloned, until `build` reports it.
#[derive(Clone, Debug)]
enum Fault {
    OutOfMemory { bytes: usize },
    Length { name: StdArc<str>, bytes: usize, expected: usize },
}

/// The state and settings that a store had.
#[derive(Clone, Debug)]
pub(crate) struct SavedStore {
    pub(crate) version: u64,
    pub(crate) global_step: u64,
    pub(crate) ledger: Ledger,
    pub(crate) settings: Settings,
    /// Whether these are only weights, so that `settings` are defaults which nobody gave.
    pub(crate) is_model: bool,
}

impl Default for SavedStore {
    fn default() -> Self {
        let (ledger, settings) = (Ledger::new(), Settings::default());
        Self { version: 0, global_step: 0, ledger, settings, is_model: true }
    }
}

/// The settings that the builder's methods gave.
#[derive(Clone, Debug, Default)]
pub(super) struct Given {
    pub(super) optimizer: Option<Optimizer>,
    /// Tensors with their rule, or with none to freeze them.
    pub(super) groups: Vec<(Selection, Option<Optimizer>)>,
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
    ) -> Option<&TensorDraft> {
        let Ok(mut values) = Buffer::zeroed(bytes.len().div_ceil(4)) else {
            self.fault.get_or_insert(Fault::OutOfMemory { bytes: bytes.len() });
            return None;
        };
        bytemuck::cast_slice_mut(&mut values)[..bytes.len()].copy_from_slice(bytes);
        self.tensors.push(TensorDraft {
            name: name.into(),
            shape: shape.into(),
            data_type,
            values: Arc::new(values.into()),
            group: (data_type == DataType::F32).then_some(0),
            freezing: Freezing::default(),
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
        self.group_matching(tensors.into(), optimizer)
    }

    /// As [`group`](Self::group), for the tensors that match when the store is built.
    ///
    /// A pattern or a predicate passes over tensors that are frozen, or that are given a group by
    /// their exact name. A tensor that several match joins the first of those groups.
    pub fn group_matching(mut self, tensors: Selection, optimizer: impl Into<Optimizer>) -> Self {
        self.given.groups.push((tensors, Some(optimizer.into())));
        self
    }

    /// Freezes the named tensors. They keep no moments, refuse gradients, and may hold infinities,
    /// as attention masks do.
    pub fn freeze(self, tensors: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.freeze_matching(tensors.into())
    }

    /// As [`freeze`](Self::freeze), for the tensors that match when the store is built. A pattern
    /// or a predicate passes over those that are given a group by their exact name.
    pub fn freeze_matching(mut self, tensors: Selection) -> Self {
        self.given.groups.push((tensors, None));
        self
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
        let settings = Settings { clip: self.saved.settings.clip, ..Settings::default() };
        Self {
            saved: SavedStore { global_step: 0, settings, is_model: true, ..self.saved },
            ..self
        }
    }

    /// Starts a new stage from the saved weights, as fine-tuning does: at version 0, with an empty
    /// ledger, and with none of the saved moments, step counts or settings. Frozen tensors stay
    /// frozen, and what this builder has been given still applies.
    pub fn new_stage(mut self) -> Self {
        self.tensors.iter_mut().for_each(|it| it.freezing.toggled = false);
        let ledger = Ledger::with_max_runs(self.saved.ledger.max_runs()).unwrap_or_default();
        Self { saved: SavedStore { ledger, ..SavedStore::default() }, ..self.reset_optimizer() }
    }

    /// The default group's saved optimizer, for changing one of its settings on loading. A model
    /// file has none.
    pub fn saved_optimizer(&self) -> Option<Optimizer> {
        (!self.saved.is_model).then(|| *self.saved.settings.optimizer(0))
    }

    /// The saved schedule, likewise. There is none for a closure that a file could not hold.
    pub fn saved_schedule(&self) -> Option<Schedule> {
        let schedule = &self.saved.settings.schedule.current;
        (!self.saved.is_model && schedule.check().is_ok()).then(|| schedule.clone())
    }

    pub(crate) fn from_parts(tensors: Vec<TensorDraft>, saved: SavedStore) -> Self {
        Self { tensors, saved, ..Self::default() }
    }

    /// The name and shape of each tensor so far: for choosing groups in a loaded model.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|tensor| (&*tensor.name, &*tensor.shape))
    }

    /// Where each tensor is. Refuses a name that appears twice.
    pub(super) fn index(&self) -> Result<HashMap<StdArc<str>, usize>> {
        match &self.fault {
            Some(Fault::OutOfMemory { bytes }) => return Err(Error::OutOfMemory { bytes: *bytes }),
            Some(Fault::Length { name, bytes, expected }) => {
                let what = format!("data for {name:?}, counted in bytes,");
                return Err(Error::Length { what, len: *bytes, expected: *expected });
            }
            None => {}
        }
        let mut index = HashMap::with_capacity(self.tensors.len());
        for (at, TensorDraft { name, .. }) in self.tensors.iter().enumerate() {
            if index.insert(name.clone(), at).is_some() {
                return Err(Error::DuplicateName { what: "tensor", name: name.to_string() });
            }
        }
        Ok(index)
    }
}

impl Store {
    /// Begins a store.
    pub fn builder() -> StoreBuilder {
        StoreBuilder::default()
    }

    /// The whole state of one version: weights, moments, step counts, settings and ledger. It
    /// copies no tensor and stops no push. [`restore`](Self::restore) goes back to it, and
    /// [`build`](StoreBuilder::build) makes an independent store of it.
    pub fn to_builder(&self) -> StoreBuilder {
        let root = self.0.root.load_full();
        let tensors =
            (0..root.weights.layout.tensors.len()).map(|index| TensorDraft::of(&root, index));
        let saved = SavedStore {
            version: root.weights.version,
            global_step: root.global_step,
            ledger: root.weights.ledger.clone(),
            settings: root.model.settings.clone(),
            is_model: false,
        };
        StoreBuilder::from_parts(tensors.collect(), saved)
    }
}
