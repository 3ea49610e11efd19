//! A client of a parameter server. The Python half lets one thread at a time call it.

use std::sync::Mutex;

use paceline_grpc::{Lease, Plan};
use pyo3::prelude::*;

use crate::connection::{Connection, Interruption};
use crate::error::{Result, duration, invalid};
use crate::shards::{Batch, Settings, no_batch};
use crate::span::{Span, read_all, write_all};
use crate::store::{Snapshot, exclusive, numpy_type};

type Spans = Vec<(String, Span)>;
/// A name, an address or 0, a shape, a type, whether it is frozen, and the version that it came with.
type Tensor = (String, usize, Vec<usize>, &'static str, bool, u64);

#[pyclass(module = "paceline._native")]
pub(crate) struct Client {
    client: Mutex<Option<paceline_grpc::Client>>,
    lease: Option<Lease>,
    interruption: Interruption,
}

impl Client {
    fn open(&mut self) -> Result<&mut paceline_grpc::Client> {
        exclusive(&mut self.client).as_mut().ok_or_else(|| invalid("the client has been closed"))
    }

    fn call<T: Send>(
        &mut self,
        py: Python<'_>,
        call: impl FnOnce(&mut paceline_grpc::Client) -> paceline_grpc::Result<T> + Send,
    ) -> Result<T> {
        let (interruption, client) = (self.interruption.clone(), self.open()?);
        interruption.around(py, || call(client))
    }
}

#[pymethods]
impl Client {
    /// A run is its shards, its take timeout and the hash of its data.
    #[new]
    fn new(
        py: Python<'_>,
        connection: Connection,
        run: Option<(Settings, f64, Option<u64>)>,
        bf16: bool,
        poll: Py<PyAny>,
    ) -> Result<Self> {
        let (mut builder, interruption) = connection.builder(Some(poll))?;
        if let Some((shards, take_timeout, data_hash)) = run {
            let plan = Plan::new(shards.samples)
                .batch_size(shards.batch_size)
                .epochs(shards.epochs)
                .seed(shards.seed)
                .shuffle(shards.shuffle);
            let plan = shards.fingerprint.into_iter().fold(plan, Plan::fingerprint);
            builder = builder
                .plan(data_hash.into_iter().fold(plan, Plan::data_hash))
                .wait_timeout(duration("take_timeout", take_timeout)?);
        }
        let client = interruption.around(py, || builder.bf16(bf16).connect())?;
        Ok(Self { client: Mutex::new(Some(client)), lease: None, interruption })
    }

    fn has_model(&mut self, py: Python<'_>) -> Result<bool> {
        self.call(py, |client| Ok(client.stats()?.version.is_some()))
    }

    fn initialize(&mut self, py: Python<'_>, model: &Snapshot) -> Result<bool> {
        self.call(py, |client| client.initialize(&model.0))
    }

    fn pull(&mut self, py: Python<'_>, newer_within: Option<f64>) -> Result<()> {
        match newer_within.map(|seconds| duration("timeout", seconds)).transpose()? {
            Some(timeout) => self.call(py, |client| client.pull_newer(timeout).map(drop)),
            None => self.call(py, |client| client.pull().map(drop)),
        }
    }

    /// The incarnation and version of the last pull or take, its tensors, and the ones `lent` to
    /// that. An address lasts until the next pull, take or close.
    fn pulled(&mut self, lent: Vec<String>) -> Result<(u64, u64, Vec<Tensor>)> {
        let weights = self.open()?.pulled();
        let describe = |name: &str| {
            let address =
                weights.tensor_bytes(name).map_or(0, |it| it.as_ptr().expose_provenance());
            let (shape, dtype) =
                (weights.shape(name)?, numpy_type(name, weights.data_type(name)?)?);
            let (is_frozen, came) = (weights.is_frozen(name)?, weights.received_at(name)?);
            Ok((name.into(), address, shape.to_vec(), dtype, is_frozen, came))
        };
        let tensors = weights.names().chain(lent.iter().map(String::as_str)).map(describe);
        Ok((weights.incarnation(), weights.version(), tensors.collect::<Result<_>>()?))
    }

    fn push(
        &mut self,
        py: Python<'_>,
        gradients: Spans,
        assigned: Spans,
        keys: Vec<(u64, u64)>,
        max_staleness: Option<u64>,
    ) -> Result<Option<(u64, f64)>> {
        let (gradients, assigned) = (read_all::<f32>(&gradients)?, read_all::<u8>(&assigned)?);
        let outcome = self.call(py, |client| {
            let push = client.prepare().gradients(gradients).assign_bytes(assigned).keys(keys);
            max_staleness.into_iter().fold(push, |push, most| push.max_staleness(most)).commit()
        })?;
        Ok(outcome.receipt().map(|it| (it.version(), it.grad_norm())))
    }

    /// The tensors in `lent` go straight there. Unless they `are_intact`, all are sent.
    fn take(&mut self, py: Python<'_>, lent: Spans, are_intact: bool) -> Result<Option<Batch>> {
        #[allow(unsafe_code)]
        // SAFETY: this call has no other spans.
        let lent = unsafe { write_all(&lent) }?;
        if !are_intact {
            self.open()?.forget();
        }
        self.lease = None;
        self.lease = self.call(py, |client| client.take_into(lent))?;
        let batch = self.lease.as_ref().map(Lease::batch);
        Ok(batch.map(|it| (it.number(), it.epoch(), it.seed(), it.samples().collect())))
    }

    fn commit(
        &mut self,
        py: Python<'_>,
        gradients: Spans,
        assigned: Spans,
        increments: Vec<(String, i64)>,
        figures: Vec<(String, f64)>,
    ) -> Result<()> {
        let (gradients, assigned) = (read_all::<f32>(&gradients)?, read_all::<u8>(&assigned)?);
        let lease = self.lease.take().ok_or_else(no_batch)?;
        self.call(py, |client| {
            let update = client.update(lease).gradients(gradients).assign_bytes(assigned);
            let update =
                figures.into_iter().fold(update, |it, (name, value)| it.figure(name, value));
            update.increment(increments).commit().map(drop)
        })
    }

    fn heartbeat(&mut self, py: Python<'_>) -> Result<()> {
        self.call(py, |client| client.heartbeat().map(drop))
    }

    fn close(&mut self, py: Python<'_>) {
        let client = exclusive(&mut self.client).take();
        py.detach(|| drop(client));
    }
}
