//! Tensors on their way into a store, or out of one.

use std::sync::Arc as StdArc;

use super::buffer::MeteredBuffer;
use super::layout::{DataType, Freezing, TensorId, TensorInfo};
use super::pool::Pool;
use super::root::{Root, TensorProgress, TensorWeights};
use super::settings::GroupSettings;
use crate::error::{Error, Result, require_len};
use crate::optim::{Optimizer, Packing};
use crate::simd::all_finite;
use crate::sync::Arc;

/// A tensor that is not in a store.
#[derive(Clone, Debug)]
pub(crate) struct TensorDraft {
    pub(crate) name: StdArc<str>,
    pub(crate) shape: StdArc<[usize]>,
    pub(crate) data_type: DataType,
    /// Other types than `F32` fill it with their bytes.
    pub(crate) values: Arc<MeteredBuffer>,
    /// Its saved group, or none if it was built frozen.
    pub(crate) group: Option<usize>,
    pub(crate) freezing: Freezing,
    /// The rule that it was being trained with, and its state under that rule.
    pub(crate) trained: Option<Trained>,
}

#[derive(Clone, Debug)]
pub(crate) struct Trained {
    pub(crate) optimizer: Optimizer,
    /// The rule's columns, [packed](Packing::without_average).
    pub(crate) moments: Option<Arc<MeteredBuffer>>,
    pub(crate) average: Option<Arc<MeteredBuffer>>,
    pub(crate) steps: u64,
}

impl TensorDraft {
    /// The tensor at `index` of `root`, sharing its buffers.
    pub(super) fn of(root: &Root, index: usize) -> Self {
        let (tensor, settings) = (&root.weights.layout.tensors[index], &root.model.settings);
        let TensorProgress { moments, steps, .. } = root.progress.at(index).clone();
        let TensorWeights { buffer, average, .. } = root.weights.values.at(index).clone();
        let optimizer = tensor.group.map(|group| *settings.optimizer(group));
        Self {
            name: tensor.name.clone(),
            shape: tensor.shape.clone(),
            data_type: tensor.data_type,
            values: buffer,
            group: tensor.group,
            freezing: tensor.freezing,
            trained: optimizer.map(|optimizer| Trained { optimizer, moments, average, steps }),
        }
    }

    /// Checks the tensor against the rule that it will have (none if it has no group), and gives it
    /// that rule's state, in buffers of `pool`.
    pub(super) fn settle(self, pool: &Pool, optimizer: Option<&Optimizer>) -> Result<Self> {
        let what = || format!("data for {:?}", self.name);
        if self.data_type == DataType::F32 {
            require_len(self.values.len(), self.elements(), what)?;
        }
        if optimizer.is_some() && !self.freezing.paused && !all_finite(&self.values) {
            let what = format!("tensor {:?}, which is not frozen,", self.name);
            return Err(Error::NonFinite { what });
        }
        if let (Some(given), Some(saved)) = (optimizer, &self.trained) {
            saved.optimizer.require_family(given, &self.name)?;
        }
        let trained = optimizer.map(|&it| Trained::new(pool, it, self.values.len(), self.trained));
        let trained = trained.transpose()?;
        Ok(Self { values: pool.adopt(self.values)?, trained, ..self })
    }

    /// Its elements' bytes.
    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.values)[..self.elements() * self.data_type.bytes()]
    }

    /// The product of the shape, saturating.
    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// Its weights, for a root at `version`.
    pub(super) fn value(&self, version: u64) -> TensorWeights {
        let average = self.trained.as_ref().and_then(|it| it.average.clone());
        TensorWeights { buffer: self.values.clone(), average, since: version }
    }

    /// Its optimizer state, for the root numbered `serial`.
    pub(super) fn progress(&self, serial: u64) -> TensorProgress {
        let (moments, steps) =
            self.trained.as_ref().map_or((None, 0), |it| (it.moments.clone(), it.steps));
        TensorProgress { moments, steps, changed_at: serial }
    }
}

impl Trained {
    /// The state of `len` weights under `optimizer`: new, or going on from `saved`, which is of the
    /// same family.
    fn new(pool: &Pool, optimizer: Optimizer, len: usize, saved: Option<Self>) -> Result<Self> {
        let packing = Packing::without_average(&optimizer, len);
        let (steps, average, old) = saved.map_or((0, None, None), |it| {
            let old = Packing::without_average(&it.optimizer, len);
            (it.steps, it.average, it.moments.map(|moments| (old, moments)))
        });
        let moments = match old {
            _ if optimizer.moments() == 0 => None,
            Some((old, moments)) if old.matches(&packing) => Some(moments),
            old => {
                let mut moments = packing.allocate()?;
                old.inspect(|(old, from)| packing.convert(&mut moments, old, from));
                Some(Arc::new(moments.into()))
            }
        };
        let adopt = |buffer: Option<_>| buffer.map(|it| pool.adopt(it)).transpose();
        let average = average.filter(|_| optimizer.average_decay().is_some());
        Ok(Self { optimizer, moments: adopt(moments)?, average: adopt(average)?, steps })
    }
}

/// Tensors that are ready to join a store.
pub(super) struct Checked {
    pub(super) tensors: Vec<TensorDraft>,
    /// The first stands for the store's default group. Its rate is what the proportions are of.
    pub(super) groups: Vec<GroupSettings>,
}

impl Checked {
    /// The root after `root`, with these tensors at its end and its version raised by `versions`.
    pub(super) fn added_to(&self, root: &Root, versions: u64) -> Result<Root> {
        let mut model = (*root.model).clone();
        let layout = StdArc::make_mut(&mut model.layout);
        let first = layout.tensors.len();
        let numbers = self.add_groups(&mut model.settings.groups);
        for (index, tensor) in (first..).zip(&self.tensors) {
            if layout.names.insert(tensor.name.clone(), index).is_some() {
                return Err(Error::DuplicateName { what: "tensor", name: tensor.name.to_string() });
            }
            layout.tensors.push(TensorInfo {
                id: TensorId { store: layout.store, index },
                name: tensor.name.clone(),
                shape: tensor.shape.clone(),
                len: tensor.elements(),
                data_type: tensor.data_type,
                group: tensor.group.map(|group| numbers[group]),
                freezing: tensor.freezing,
            });
        }
        let len = layout.tensors.len();
        model.slots.resize_with(len, StdArc::default);
        let added = || (first..).zip(&self.tensors);
        let mut next = root.next(|weights| {
            weights.version += versions;
            weights.layout = model.layout.clone();
            let values = added().map(|(i, it)| (i, it.value(weights.version)));
            weights.values = weights.values.with(len, values);
        });
        let serial = next.weights.serial;
        next.progress = root.progress.with(len, added().map(|(i, it)| (i, it.progress(serial))));
        next.model = StdArc::new(model);
        Ok(next)
    }

    /// Adds each group that has a tensor to `all`, and gives the groups' numbers there.
    fn add_groups(&self, all: &mut Vec<GroupSettings>) -> Vec<usize> {
        let (mut numbers, mut used) = (vec![0; self.groups.len()], vec![false; self.groups.len()]);
        self.tensors.iter().filter_map(|it| it.group).for_each(|group| used[group] = true);
        let default_rate = all[0].rate();
        for (at, group) in self.groups.iter().enumerate().skip(1).filter(|(at, _)| used[*at]) {
            numbers[at] = all.len();
            let moved = default_rate != self.groups[0].rate();
            all.push(if moved { group.beside(default_rate) } else { *group });
        }
        numbers
    }
}
