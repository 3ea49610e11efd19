//! What is to be done, and what it needs.

use std::time::Duration;

use super::ComputeType;
use crate::priority::Priority;

/// What sort of work a job is. The predictor learns each kind on its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum JobKind {
    /// Work of no stated kind.
    #[default]
    General,
    /// A product of matrices.
    MatrixProduct,
    /// A convolution.
    Convolution,
    /// A sum, maximum or the like over a tensor.
    Reduction,
    /// An operation on each element, such as an activation.
    Elementwise,
    /// An attention layer.
    Attention,
    /// A normalisation layer.
    Normalization,
    /// A copy to or from the device.
    Transfer,
    /// A kind of the caller's own.
    Custom(u8),
}

impl JobKind {
    /// A number below 512 that no other kind has.
    #[inline]
    pub(super) fn code(self) -> u32 {
        match self {
            Self::General => 0,
            Self::MatrixProduct => 1,
            Self::Convolution => 2,
            Self::Reduction => 3,
            Self::Elementwise => 4,
            Self::Attention => 5,
            Self::Normalization => 6,
            Self::Transfer => 7,
            Self::Custom(code) => 256 + u32::from(code),
        }
    }
}

/// All that decides whether a device can take a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Needs {
    pub(super) memory_bytes: u64,
    pub(super) cores: u32,
    /// Rows and columns.
    pub(super) matrix: [u32; 2],
    /// A bit for each.
    pub(super) compute_types: u8,
    /// The id of the one device that will do.
    pub(super) device: Option<u64>,
}

/// A job without its payload and its place in a queue.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub(super) kind: JobKind,
    pub(super) size: u64,
    pub(super) estimate: Option<Duration>,
    pub(super) needs: Needs,
}

/// A payload of the caller's, and a description of the work that it stands for.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job<T = ()> {
    payload: T,
    pub(super) work: Work,
    pub(super) priority: Priority,
    pub(crate) timeout: Option<Duration>,
}

impl<T> Job<T> {
    /// A job of normal priority that needs nothing but a turn on some device.
    #[inline]
    pub fn new(payload: T) -> Self {
        Self { payload, work: Work::default(), priority: Priority::Normal, timeout: None }
    }

    /// Sets the kind.
    pub fn kind(mut self, kind: JobKind) -> Self {
        self.work.kind = kind;
        self
    }

    /// Sets the size, in any unit that is the same for all jobs of the kind. Until a device has
    /// been timed, it is read as a number of operations.
    pub fn size(mut self, size: u64) -> Self {
        self.work.size = size;
        self
    }

    /// Gives the caller's own estimate of the time. It takes the place of the size: the predictor
    /// starts from it, and learns how far off such estimates are on each device.
    pub fn estimate(mut self, time: Duration) -> Self {
        self.work.estimate = Some(time);
        self
    }

    /// Sets the device memory to reserve.
    pub fn memory_bytes(mut self, bytes: u64) -> Self {
        self.work.needs.memory_bytes = bytes;
        self
    }

    /// Sets the cores to reserve.
    pub fn cores(mut self, cores: u32) -> Self {
        self.work.needs.cores = cores;
        self
    }

    /// Adds a compute type that the device must support.
    pub fn compute_type(mut self, compute_type: ComputeType) -> Self {
        self.work.needs.compute_types |= compute_type.bit();
        self
    }

    /// Sets the largest matrix that the device must handle.
    pub fn matrix(mut self, rows: u32, columns: u32) -> Self {
        self.work.needs.matrix = [rows, columns];
        self
    }

    /// Sets the priority, which counts under [`Order::Priority`](super::Order::Priority).
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Overrides the [scheduler's timeout](super::SchedulerBuilder::timeout).
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// The payload.
    pub fn payload(&self) -> &T {
        &self.payload
    }

    /// The payload, giving up the rest.
    pub fn into_payload(self) -> T {
        self.payload
    }
}
