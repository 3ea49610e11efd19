//! A pod, and its workers. Python starts the threads.

use std::path::PathBuf;
use std::sync::Mutex;
use std::task::Poll;

use paceline::BoxError;
use paceline::pod::{self, Boundary, Every, FailureKind, Lease, Mode, OnRefusal, Worker};
use pyo3::prelude::*;

use crate::checkpoint::Folder;
use crate::error::{Result, choose, invalid};
use crate::shards::{Batch, ShardsBuilder, closed, describe, no_batch};
use crate::span::Span;
use crate::store::{Snapshot, Store, exclusive};

/// Python's hook gives back whether to keep these weights as the best, and whether to stop.
fn call_hook(hook: &Py<PyAny>, at: &Boundary<'_>) -> std::result::Result<(), BoxError> {
    let arguments = (at.epoch(), Snapshot(at.snapshot().clone()));
    let (is_best, stops) = Python::attach(|py| {
        let answer = hook.bind(py).call1(arguments).and_then(|it| it.extract::<(bool, bool)>());
        answer.map_err(|error| error.to_string())
    })?;
    if is_best {
        at.keep_as_best()?;
    }
    if stops {
        at.stop();
    }
    Ok(())
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct Pod(pod::Pod);

#[pymethods]
impl Pod {
    /// `failures` is the limit, and whether a refused batch is skipped. A hook comes with its steps.
    #[new]
    fn new(
        py: Python<'_>,
        store: &Store,
        shards: &ShardsBuilder,
        mode: (String, usize),
        folder: Option<&Folder>,
        failures: (usize, bool),
        hook: Option<(Py<PyAny>, Option<u64>)>,
    ) -> Result<Self> {
        type Constructor = fn(usize) -> Mode;
        let modes: [(_, Constructor); 5] = [
            ("sync", Mode::sync),
            ("quorum", Mode::quorum),
            ("bulk", Mode::bulk),
            ("stale", Mode::stale),
            ("async", |_| Mode::asynchronous()),
        ];
        let mut builder = pod::Pod::builder(&store.0, shards.0.clone())
            .mode(choose("mode", &mode.0, &modes)?(mode.1))
            .checkpoints(folder.map(|it| it.folder.clone()))
            .failure_limit(failures.0)
            .refusal_retries(2, if failures.1 { OnRefusal::Skip } else { OnRefusal::Stop });
        if let Some((hook, steps)) = hook {
            let every = steps.map_or(Every::Epoch, Every::Steps);
            builder = builder.hook(every, move |at| call_hook(&hook, at));
        }
        Ok(Self(py.detach(|| builder.build())?))
    }

    fn join(&self, rank: usize) -> Result<PodWorker> {
        Ok(PodWorker(Mutex::new((None, Some(self.0.join(rank)?)))))
    }

    /// The epoch, the batches done, and all batches.
    fn position(&self) -> (u64, u64, u64) {
        (self.0.epoch(), self.0.batches_done(), self.0.batches())
    }

    fn figures(&self) -> Vec<(String, f64)> {
        self.0.figures().into_iter().map(|it| (it.name, it.mean)).collect()
    }

    fn metadata(&self, key: &str) -> Option<String> {
        self.0.metadata(key)
    }

    fn set_metadata(&self, key: &str, value: &str) -> Result<()> {
        Ok(self.0.set_metadata(key, value)?)
    }

    fn fail(&self, py: Python<'_>, rank: usize, of_memory: bool, message: &str) -> Result<()> {
        let kind = if of_memory { FailureKind::Memory } else { FailureKind::Software };
        Ok(py.detach(|| self.0.fail(rank, kind, message))?)
    }

    /// Each failure's number, rank and description.
    fn failures(&self) -> Vec<(usize, usize, String)> {
        self.0.failures().iter().map(|it| (it.number, it.rank, it.to_string())).collect()
    }

    fn warnings(&self) -> Vec<String> {
        self.0.warnings().iter().map(ToString::to_string).collect()
    }

    fn vacancies(&self) -> Vec<usize> {
        self.0.vacancies()
    }

    fn save(&self, py: Python<'_>) -> Result<PathBuf> {
        Ok(py.detach(|| self.0.save())?)
    }

    fn check(&self) -> Result<()> {
        Ok(self.0.check()?)
    }

    fn stop(&self) {
        self.0.stop();
    }

    fn shutdown(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.shutdown())?)
    }
}

/// A worker, with the one lease that it may hold.
#[pyclass(module = "paceline._native")]
pub(crate) struct PodWorker(Mutex<(Option<Lease>, Option<Worker>)>);

impl PodWorker {
    fn lease(&mut self) -> Result<&mut Lease> {
        exclusive(&mut self.0).0.as_mut().ok_or_else(no_batch)
    }
}

#[pymethods]
impl PodWorker {
    /// Says whether there is no need to wait, and gives the batch unless the run is over.
    fn try_take(&mut self, py: Python<'_>) -> Result<(bool, Option<Batch>)> {
        let (lease, worker) = exclusive(&mut self.0);
        let worker = worker.as_mut().ok_or_else(closed)?;
        let Poll::Ready(taken) = py.detach(|| worker.try_take())? else {
            return Ok((false, None));
        };
        *lease = taken;
        // After `split`, a tensor that is given no gradient sits the step out.
        Ok((true, lease.as_mut().map(|it| describe(it.split().0)).transpose()?))
    }

    fn snapshot(&mut self) -> Result<Snapshot> {
        Ok(Snapshot(self.lease()?.snapshot().clone()))
    }

    fn gradient(&mut self, py: Python<'_>, name: &str, values: Span) -> Result<()> {
        let (mut update, values) = (self.lease()?.split().2, values.read::<f32>()?);
        let place = update.gradient_mut(name)?;
        if place.len() != values.len() {
            let (len, expected) = (values.len(), place.len());
            let problem = format!("has {len} values, the tensor has {expected}");
            return Err(invalid(format!("gradient for {name:?} {problem}")));
        }
        py.detach(|| place.copy_from_slice(values));
        Ok(())
    }

    fn assign(&mut self, name: &str, values: Span) -> Result<()> {
        Ok(self.lease()?.split().2.assign_bytes(name, values.read()?)?)
    }

    fn increment(&mut self, name: &str, amount: i64) -> Result<()> {
        Ok(self.lease()?.split().2.increment(name, amount)?)
    }

    fn figure(&mut self, name: &str, value: f64) -> Result<()> {
        Ok(self.lease()?.split().2.figure(name, value)?)
    }

    fn commit(&mut self, py: Python<'_>) -> Result<()> {
        let (lease, worker) = exclusive(&mut self.0);
        let worker = worker.as_mut().ok_or_else(closed)?;
        let lease = lease.take().ok_or_else(no_batch)?;
        py.detach(|| worker.commit(lease))?;
        Ok(())
    }

    fn heartbeat(&mut self) -> Result<()> {
        Ok(exclusive(&mut self.0).1.as_ref().ok_or_else(closed)?.heartbeat()?)
    }

    /// Gives the batch back, to be issued again.
    fn release(&mut self) {
        exclusive(&mut self.0).0 = None;
    }

    fn close(&mut self, py: Python<'_>) {
        let held = std::mem::take(exclusive(&mut self.0));
        py.detach(|| drop(held));
    }
}
