//! Shards, and their workers.

use std::sync::Mutex;
use std::task::Poll;

use paceline::shards::{self, Lease, Worker};
use pyo3::prelude::*;

use crate::error::{Exception, Result, duration, invalid};
use crate::store::exclusive;

/// A batch's number, epoch, seed and samples.
pub(crate) type Batch = (u64, u64, u64, Vec<usize>);

pub(crate) fn describe(batch: shards::Batch<'_>) -> Result<Batch> {
    let mut samples = Vec::new();
    samples.try_reserve_exact(batch.size()).map_err(|_| Exception::Named {
        class: "OutOfMemoryError",
        message: format!("cannot list a batch of {} samples", batch.size()),
    })?;
    samples.extend(batch.samples());
    Ok((batch.number(), batch.epoch(), batch.seed(), samples))
}

pub(crate) fn closed() -> Exception {
    invalid("the worker has been closed")
}

pub(crate) fn no_batch() -> Exception {
    invalid("the worker holds no batch")
}

/// The fields of the Python class.
#[derive(FromPyObject)]
pub(crate) struct Settings {
    pub(crate) samples: usize,
    pub(crate) batch_size: usize,
    pub(crate) epochs: u64,
    pub(crate) seed: u64,
    pub(crate) shuffle: bool,
    workers: usize,
    balance: bool,
    pub(crate) fingerprint: Option<u64>,
    lease_timeout: f64,
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct ShardsBuilder(pub(crate) shards::ShardsBuilder);

#[pymethods]
impl ShardsBuilder {
    #[new]
    fn new(settings: Settings) -> Result<Self> {
        let builder = shards::Shards::builder(settings.samples)
            .batch_size(settings.batch_size)
            .epochs(settings.epochs)
            .seed(settings.seed)
            .shuffle(settings.shuffle)
            .workers(settings.workers)
            .balance(settings.balance)
            .lease_timeout(duration("lease_timeout", settings.lease_timeout)?);
        Ok(Self(settings.fingerprint.into_iter().fold(builder, shards::ShardsBuilder::fingerprint)))
    }

    fn build(&self, progress: Option<&str>) -> Result<Shards> {
        let builder = self.0.clone();
        Ok(Shards(match progress {
            Some(text) => builder.resume(&text.parse()?),
            None => builder.build(),
        }?))
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct Shards(shards::Shards);

#[pymethods]
impl Shards {
    fn join(&self, rank: usize) -> Result<ShardsWorker> {
        Ok(ShardsWorker(Mutex::new((None, Some(self.0.join(rank)?)))))
    }

    /// The epoch, the batches done, and all batches.
    fn position(&self) -> (u64, u64, u64) {
        (self.0.epoch(), self.0.batches_done(), self.0.batches())
    }

    fn progress(&self) -> String {
        self.0.progress().to_string()
    }
}

/// A worker, with the one lease that it may hold.
#[pyclass(module = "paceline._native")]
pub(crate) struct ShardsWorker(Mutex<(Option<Lease>, Option<Worker>)>);

#[pymethods]
impl ShardsWorker {
    /// Says whether there is no need to wait, and gives the batch unless the run is over.
    fn try_take(&mut self) -> Result<(bool, Option<Batch>)> {
        let (lease, worker) = exclusive(&mut self.0);
        let Poll::Ready(taken) = worker.as_ref().ok_or_else(closed)?.try_take()? else {
            return Ok((false, None));
        };
        *lease = taken;
        Ok((true, lease.as_ref().map(|it| describe(it.batch())).transpose()?))
    }

    fn commit(&mut self) -> Result<()> {
        exclusive(&mut self.0).0.take().ok_or_else(no_batch)?.commit()?;
        Ok(())
    }

    fn heartbeat(&mut self) -> Result<()> {
        Ok(exclusive(&mut self.0).1.as_ref().ok_or_else(closed)?.heartbeat()?)
    }

    fn close(&mut self) {
        *exclusive(&mut self.0) = (None, None);
    }
}
