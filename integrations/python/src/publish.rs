//! Publishers and followers. Python reads and writes their slots in place.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use paceline::Error;
use paceline::checkpoint::Precision;
use paceline::publish::{self, ElementType, PublishError, PublisherBuilder, TensorLayout};
use pyo3::prelude::*;

use crate::error::{Result, choose, duration, invalid};
use crate::span::{Span, read_all};
use crate::store::Store;

/// PyTorch's name for each type.
const TYPES: [(&str, ElementType); 13] = [
    ("float32", ElementType::F32),
    ("bfloat16", ElementType::Bf16),
    ("float16", ElementType::F16),
    ("float64", ElementType::F64),
    ("bool", ElementType::Bool),
    ("uint8", ElementType::U8),
    ("int8", ElementType::I8),
    ("uint16", ElementType::U16),
    ("int16", ElementType::I16),
    ("uint32", ElementType::U32),
    ("int32", ElementType::I32),
    ("uint64", ElementType::U64),
    ("int64", ElementType::I64),
];

/// The longest that a wait goes without answering Ctrl-C.
const NAP: Duration = Duration::from_millis(100);

/// Each tensor's name, shape, type and offset.
type SlotLayout = Vec<(String, Vec<usize>, &'static str, usize)>;

fn layout(tensors: &[TensorLayout]) -> SlotLayout {
    let describe = |tensor: &TensorLayout| {
        let dtype = TYPES.iter().find(|it| it.1 == tensor.element_type()).map_or("", |it| it.0);
        (tensor.name().into(), tensor.shape().into(), dtype, tensor.offset())
    };
    tensors.iter().map(describe).collect()
}

fn builder(name: &str, max_followers: usize, folder: PathBuf) -> PublisherBuilder {
    publish::Publisher::builder(name).max_followers(max_followers).folder(folder)
}

fn open<T>(handle: Option<T>) -> Result<T> {
    handle.ok_or_else(|| invalid("it has been closed"))
}

fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::Timeout { .. })
}

/// Repeats `wait` in naps, without the GIL, for as long as its error is one to `retry`.
fn in_naps<T: Send>(
    py: Python<'_>,
    seconds: f64,
    retry: fn(&Error) -> bool,
    mut wait: impl FnMut(Duration) -> paceline::Result<T> + Send,
) -> Result<T> {
    let (timeout, start) = (duration("timeout", seconds)?, Instant::now());
    loop {
        let left = timeout.saturating_sub(start.elapsed());
        match py.detach(|| wait(left.min(NAP))) {
            Err(error) if retry(&error) && left > NAP => py.check_signals()?,
            Err(mut error) => {
                if let Error::Timeout { after, .. } = &mut error {
                    *after = timeout;
                }
                return Err(error.into());
            }
            Ok(value) => return Ok(value),
        }
    }
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct SlotMemory {
    memory: publish::SlotMemory,
    /// So that a model needs no copy of its version when nothing else refers to its follower.
    _follower: Option<Py<Follower>>,
}

#[pymethods]
impl SlotMemory {
    /// Its address and size. It is writable, and mapped for as long as this object lives.
    fn span(&self) -> (usize, usize) {
        (self.memory.as_ptr().expose_provenance(), self.memory.size())
    }
}

#[pyclass(module = "paceline._native")]
pub(crate) struct Publisher(Option<publish::Publisher>);

#[pymethods]
impl Publisher {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        tensors: Vec<(String, Vec<usize>, String)>,
        max_followers: usize,
        folder: PathBuf,
    ) -> Result<Self> {
        let mut builder = builder(name, max_followers, folder);
        for (name, shape, dtype) in tensors {
            let element_type = choose(&format!("the type of {name:?}"), &dtype, &TYPES)?;
            builder = builder.tensor(name, shape, element_type);
        }
        Ok(Self(Some(py.detach(|| builder.build())?)))
    }

    fn layout(&self) -> Result<SlotLayout> {
        Ok(layout(open(self.0.as_ref())?.tensors()))
    }

    /// Has `fill` write every tensor of the next version, and publishes that unless it raises.
    fn publish(&mut self, py: Python<'_>, fill: &Bound<'_, PyAny>) -> Result<u64> {
        let publisher = open(self.0.as_mut())?;
        let mut draft = py.detach(|| publisher.draft())?;
        fill.call1((SlotMemory { memory: draft.memory(), _follower: None },))?;
        Ok(draft.commit()?)
    }

    fn close(&mut self) {
        self.0 = None;
    }
}

#[pyclass(module = "paceline._native")]
pub(crate) struct Publication(Option<publish::Publication>);

#[pymethods]
impl Publication {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        store: &Store,
        precision: &str,
        max_followers: usize,
        folder: PathBuf,
    ) -> Result<Self> {
        let precisions =
            [("f32", Precision::F32), ("bf16", Precision::Bf16), ("f16", Precision::F16)];
        let builder = builder(name, max_followers, folder).precision(choose(
            "precision",
            precision,
            &precisions,
        )?);
        Ok(Self(Some(py.detach(|| builder.start(&store.0))?)))
    }

    fn flush(&self, py: Python<'_>) -> Result<()> {
        let publication = open(self.0.as_ref())?;
        Ok(py.detach(|| publication.flush())?)
    }

    fn close(&mut self, py: Python<'_>) {
        py.detach(|| self.0 = None);
    }
}

#[pyclass(module = "paceline._native")]
pub(crate) struct Follower(Option<publish::Follower>);

#[pymethods]
impl Follower {
    #[new]
    fn new(py: Python<'_>, name: &str, seconds: f64, folder: PathBuf) -> Result<Self> {
        let builder = publish::Follower::builder(name).folder(folder).copy_on_write(true);
        Ok(Self(Some(in_naps(py, seconds, is_timeout, |nap| builder.attach(nap))?)))
    }

    fn layout(&self) -> Result<SlotLayout> {
        Ok(layout(open(self.0.as_ref())?.tensors()))
    }

    /// Gives the version now held, and its incarnation.
    fn refresh(&mut self) -> Result<(u64, u64)> {
        let follower = open(self.0.as_mut())?;
        Ok((follower.refresh()?, follower.incarnation()))
    }

    fn wait_newer(&mut self, py: Python<'_>, seconds: f64) -> Result<u64> {
        let follower = open(self.0.as_mut())?;
        let may_come = |error: &Error| {
            matches!(
                error,
                Error::Timeout { .. } | Error::Publish { cause: PublishError::Gone, .. }
            )
        };
        in_naps(py, seconds, may_come, |nap| follower.wait_newer(nap))
    }

    fn memory(slf: PyRef<'_, Self>) -> Result<SlotMemory> {
        Ok(SlotMemory { memory: open(slf.0.as_ref())?.memory()?, _follower: Some(slf.into()) })
    }

    fn is_publisher_alive(&self) -> Result<bool> {
        Ok(open(self.0.as_ref())?.is_publisher_alive())
    }

    /// Gives the version that the push made and its norm, or `None` for a duplicate.
    fn push(
        &mut self,
        py: Python<'_>,
        gradients: Vec<(String, Span)>,
        keys: Vec<(u64, u64)>,
        max_staleness: Option<u64>,
        seconds: f64,
    ) -> Result<Option<(u64, f64)>> {
        let (follower, mut sent) = (open(self.0.as_mut())?, false);
        let gradients = read_all::<f32>(&gradients)?;
        let outcome = in_naps(py, seconds, is_timeout, |nap| {
            if sent {
                return follower.wait_outcome(nap);
            }
            let mut push = follower.prepare(nap)?.gradients(gradients.clone()).keys(keys.clone());
            if let Some(versions) = max_staleness {
                push = push.max_staleness(versions);
            }
            sent = true;
            push.commit().map(Some)
        })?;
        Ok(outcome.and_then(|it| it.receipt()).map(|it| (it.version(), it.grad_norm())))
    }

    fn close(&mut self) {
        self.0 = None;
    }
}
