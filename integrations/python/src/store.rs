//! A store, its builder and its snapshots.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use paceline::optim::{Clip, Schedule};
use paceline::params::{self, DataType, Selection};
use paceline::{Threads, checkpoint};
use pyo3::prelude::*;

use crate::error::{Result, choose, duration, invalid};
use crate::rule::Rule;
use crate::span::{Span, read_all};

/// NumPy's name for each type.
const DATA_TYPES: [(&str, DataType); 10] = [
    ("float32", DataType::F32),
    ("bool", DataType::Bool),
    ("uint8", DataType::U8),
    ("int8", DataType::I8),
    ("uint16", DataType::U16),
    ("int16", DataType::I16),
    ("uint32", DataType::U32),
    ("int32", DataType::I32),
    ("uint64", DataType::U64),
    ("int64", DataType::I64),
];

pub(crate) fn numpy_type(tensor: &str, data_type: DataType) -> Result<&'static str> {
    let known = DATA_TYPES.iter().find(|it| it.1 == data_type).map(|it| it.0);
    known.ok_or_else(|| invalid(format!("NumPy has no type for {tensor:?}")))
}

/// The value in a mutex that is there only because Python wants its objects to be `Sync`.
pub(crate) fn exclusive<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(module = "paceline._native")]
pub(crate) struct StoreBuilder(Mutex<Option<params::StoreBuilder>>);

impl StoreBuilder {
    fn take(&mut self) -> params::StoreBuilder {
        exclusive(&mut self.0).take().unwrap_or_else(params::Store::builder)
    }

    fn change(&mut self, change: impl FnOnce(params::StoreBuilder) -> params::StoreBuilder) {
        *exclusive(&mut self.0) = Some(change(self.take()));
    }
}

#[pymethods]
impl StoreBuilder {
    #[new]
    fn new(py: Python<'_>, path: Option<PathBuf>) -> Result<Self> {
        Ok(Self(Mutex::new(py.detach(|| path.map(checkpoint::load)).transpose()?)))
    }

    fn tensor(&mut self, name: &str, shape: Vec<usize>, dtype: &str, values: Span) -> Result<()> {
        let data_type = choose(&format!("the type of {name:?}"), dtype, &DATA_TYPES)?;
        let bytes = values.read()?;
        self.change(|it| it.tensor_bytes(name, shape, data_type, bytes));
        Ok(())
    }

    fn optimizer(&mut self, rule: &Rule) {
        self.change(|it| it.optimizer(rule.optimizer));
    }

    fn group(&mut self, pattern: &str, rule: &Rule) {
        self.change(|it| it.group_matching(Selection::pattern(pattern), rule.optimizer));
    }

    fn freeze(&mut self, pattern: &str) {
        self.change(|it| it.freeze_matching(Selection::pattern(pattern)));
    }

    fn clip(&mut self, max_norm: f64) {
        self.change(|it| it.clip(Clip::GlobalNorm(max_norm)));
    }

    fn schedule(&mut self, curve: &str, steps: u64, floor: f64, warmup: u64) -> Result<()> {
        type Constructor = fn(u64, f64) -> Schedule;
        let curves: [(_, Constructor); 3] = [
            ("constant", |_, _| Schedule::constant()),
            ("cosine", Schedule::cosine),
            ("linear", Schedule::linear),
        ];
        let schedule = choose("the schedule's curve", curve, &curves)?(steps, floor);
        self.change(|it| it.schedule(schedule.warmup(warmup)));
        Ok(())
    }

    fn new_stage(&mut self) {
        self.change(params::StoreBuilder::new_stage);
    }

    fn build(&mut self, py: Python<'_>, threads: usize) -> Result<Store> {
        let builder = self.take().threads(&Threads::new(threads)?);
        Ok(Store(py.detach(|| builder.build())?))
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct Store(pub(crate) params::Store);

#[pymethods]
impl Store {
    fn snapshot(&self) -> Snapshot {
        Snapshot(self.0.snapshot())
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn set_learning_rate(&self, rate: f64) -> Result<()> {
        Ok(self.0.set_learning_rate(rate)?)
    }

    /// Gives the version that the push made and its norm, or `None` for a duplicate.
    fn push(
        &self,
        py: Python<'_>,
        gradients: Vec<(String, Span)>,
        assigned: Vec<(String, Span)>,
        keys: Vec<(u64, u64)>,
        computed_on: Option<&Snapshot>,
        max_staleness: Option<u64>,
    ) -> Result<Option<(u64, f64)>> {
        let (gradients, assigned) = (read_all::<f32>(&gradients)?, read_all::<u8>(&assigned)?);
        let outcome = py.detach(|| {
            let mut push = self.0.prepare().assign_bytes(assigned).keys(keys);
            if !gradients.is_empty() {
                push = push.gradients(gradients);
            }
            if let Some(snapshot) = computed_on {
                push = push.computed_on(&snapshot.0);
            }
            if let Some(versions) = max_staleness {
                push = push.max_staleness(versions);
            }
            push.commit()
        })?;
        Ok(outcome.receipt().map(|it| (it.version(), it.grad_norm())))
    }

    fn wait_newer(&self, py: Python<'_>, snapshot: &Snapshot, seconds: f64) -> Result<Snapshot> {
        let timeout = duration("timeout", seconds)?;
        Ok(Snapshot(py.detach(|| self.0.wait_newer(&snapshot.0, timeout))?))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| checkpoint::save(&self.0, path))?)
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct Snapshot(pub(crate) params::Snapshot);

#[pymethods]
impl Snapshot {
    fn version(&self) -> u64 {
        self.0.version()
    }

    fn names(&self) -> Vec<&str> {
        self.0.tensors().iter().map(params::TensorInfo::name).collect()
    }

    /// A tensor's address, shape and type. The memory lasts as long as this snapshot.
    fn tensor(&self, name: &str) -> Result<(usize, Vec<usize>, &'static str)> {
        let info = self.0.info(name)?;
        let dtype = numpy_type(name, info.data_type())?;
        Ok((self.0.tensor_bytes(name)?.as_ptr().expose_provenance(), info.shape().to_vec(), dtype))
    }

    /// What is equal for two snapshots only if they hold the same values of a tensor.
    fn stamp(&self, name: &str) -> Result<(u64, u64)> {
        Ok((self.0.incarnation(), self.0.changed_at(name)?))
    }
}
