//! An operator's connection. The Python half lets one thread at a time call it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use paceline_grpc::{Change, RuleChange, ServerStatus};
use pyo3::prelude::*;

use crate::connection::{Connection, Interruption};
use crate::error::{Result, invalid};
use crate::store::{Snapshot, exclusive};

/// The fields of the Python class.
#[derive(IntoPyObject)]
pub(crate) struct Status {
    version: Option<u64>,
    epoch: u64,
    batches_done: u64,
    batches: u64,
    workers: u64,
    stopped: bool,
    error: Option<String>,
    figures: HashMap<String, f64>,
    learning_rates: HashMap<String, f64>,
    frozen: Vec<String>,
    text: String,
}

/// The items of a dictionary, each of which may be `None`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct RuleSettings {
    lr: Option<f64>,
    weight_decay: Option<f64>,
    momentum: Option<f64>,
    betas: Option<[f64; 2]>,
    eps: Option<f64>,
}

impl From<ServerStatus> for Status {
    fn from(status: ServerStatus) -> Self {
        let text = status.to_string();
        let ServerStatus { stats, epoch, stopped, error, groups, frozen, .. } = status;
        let rates = groups.into_iter().flat_map(|group| {
            group.tensors.into_iter().map(move |name| (name, group.learning_rate))
        });
        Self {
            version: stats.version,
            batches_done: stats.batches_done,
            batches: stats.batches,
            workers: stats.workers,
            figures: stats.figures.into_iter().map(|it| (it.name, it.mean)).collect(),
            learning_rates: rates.collect(),
            epoch,
            stopped,
            error,
            frozen,
            text,
        }
    }
}

impl From<RuleSettings> for RuleChange {
    fn from(settings: RuleSettings) -> Self {
        let mut it = settings.lr.into_iter().fold(Self::new(), Self::learning_rate);
        it = settings.weight_decay.into_iter().fold(it, Self::weight_decay);
        it = settings.momentum.into_iter().fold(it, Self::momentum);
        it = settings.betas.into_iter().fold(it, |it, [one, two]| it.betas(one, two));
        settings.eps.into_iter().fold(it, Self::eps)
    }
}

#[pyclass(module = "paceline._native")]
pub(crate) struct Steering(Mutex<Option<paceline_grpc::Steering>>, Interruption);

impl Steering {
    fn call<T: Send>(
        &mut self,
        py: Python<'_>,
        call: impl FnOnce(&mut paceline_grpc::Steering) -> paceline_grpc::Result<T> + Send,
    ) -> Result<T> {
        let closed = || invalid("the steering connection has been closed");
        let steering = exclusive(&mut self.0).as_mut().ok_or_else(closed)?;
        self.1.around(py, || call(steering))
    }
}

#[pymethods]
impl Steering {
    #[new]
    fn new(py: Python<'_>, connection: Connection) -> Result<Self> {
        let (builder, interruption) = connection.builder(None)?;
        let steering = interruption.around(py, || builder.steer())?;
        Ok(Self(Mutex::new(Some(steering)), interruption))
    }

    fn status(&mut self, py: Python<'_>) -> Result<Status> {
        self.call(py, paceline_grpc::Steering::status).map(Status::from)
    }

    fn configure(
        &mut self,
        py: Python<'_>,
        rule: RuleSettings,
        groups: Vec<(String, RuleSettings)>,
        freeze: Vec<String>,
        unfreeze: Vec<String>,
        max_norm: Option<f64>,
    ) -> Result<Status> {
        let mut change = Change::new().rule(rule.into());
        change =
            groups.into_iter().fold(change, |it, (pattern, rule)| it.group(pattern, rule.into()));
        change = freeze.into_iter().fold(change, Change::freeze);
        change = unfreeze.into_iter().fold(change, Change::unfreeze);
        change = max_norm.into_iter().fold(change, Change::clip_norm);
        self.call(py, |it| it.configure(&change)).map(Status::from)
    }

    fn save(&mut self, py: Python<'_>) -> Result<PathBuf> {
        self.call(py, paceline_grpc::Steering::save)
    }

    fn export(&mut self, py: Python<'_>, averaged: bool) -> Result<Snapshot> {
        self.call(py, |it| it.export(averaged)).map(Snapshot)
    }

    fn stop(&mut self, py: Python<'_>) -> Result<Option<PathBuf>> {
        self.call(py, paceline_grpc::Steering::stop)
    }

    fn close(&mut self) {
        *exclusive(&mut self.0) = None;
    }
}
