//! What the members tell each other about a call: which operation it is, or that it was given up.

use super::CollectiveError;
use crate::error::Error;
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;

/// How an all-reduce combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum.
    Sum,
    /// Their sum, divided by the number of members.
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    AllReduce(Reduce),
    /// From this rank.
    Broadcast(usize),
}

impl Operation {
    pub(super) fn pack(self) -> u64 {
        match self {
            Self::AllReduce(Reduce::Sum) => 0,
            Self::AllReduce(Reduce::Mean) => 1,
            // Roots so large that they run together are all vacant.
            Self::Broadcast(root) => (root as u64).saturating_add(2),
        }
    }

    pub(super) fn describe((packed, len): (u64, u64)) -> String {
        match packed {
            0 => format!("a sum of {len} values"),
            1 => format!("a mean of {len} values"),
            root => format!("a broadcast of {len} values from rank {}", root - 2),
        }
    }
}

/// What a member is calling.
///
/// Every access is relaxed. The opening round orders a write before the reads, and the next
/// call's orders those before the next write.
#[derive(Debug, Default)]
pub(super) struct Notice {
    operation: AtomicU64,
    len: AtomicU64,
}

impl Notice {
    pub(super) fn post(&self, request: (u64, u64)) {
        // Most calls repeat the last, and then the line can stay in everybody's cache.
        if self.request() != request {
            self.operation.store(request.0, Relaxed);
            self.len.store(request.1, Relaxed);
        }
    }

    pub(super) fn request(&self) -> (u64, u64) {
        (self.operation.load(Relaxed), self.len.load(Relaxed))
    }
}

/// The latest call that a member gave up.
#[derive(Clone, Debug)]
pub(super) struct Abandoned {
    /// The calls given up so far, with this one.
    pub(super) count: u64,
    pub(super) cause: AbandonCause,
}

#[derive(Clone, Debug)]
pub(super) enum AbandonCause {
    Missing(CollectiveError),
    OutOfMemory { bytes: usize },
}

impl From<AbandonCause> for Error {
    fn from(cause: AbandonCause) -> Self {
        match cause {
            AbandonCause::Missing(missing) => missing.into(),
            AbandonCause::OutOfMemory { bytes } => Self::OutOfMemory { bytes },
        }
    }
}
