//! Why a pod refused something, or stopped.

use std::fmt;
use std::time::Duration;

/// Why a [`Pod`](crate::pod::Pod) or one of its workers refused an operation, or why the run
/// stopped.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PodError {
    /// The run stopped, since there were more failures than its limit.
    #[non_exhaustive]
    TooManyFailures {
        /// The limit.
        limit: usize,
        /// The failure that passed it, in words.
        last_message: String,
    },
    /// The run stopped, since its last worker failed and none joined in time.
    #[non_exhaustive]
    NoWorkers {
        /// The recovery timeout.
        after: Duration,
    },
    /// The run stopped, since a batch's gradient was refused every time.
    #[non_exhaustive]
    BatchRefused {
        /// The batch's number.
        batch: u64,
        /// How often it was tried.
        attempts: u64,
        /// Why it was refused the last time.
        message: String,
    },
    /// The run stopped, since it could not go back to a checkpoint.
    #[non_exhaustive]
    Rollback {
        /// Why not.
        message: String,
    },
    /// The pod has no folder for checkpoints, or there is none in it.
    NoCheckpoint,
    /// The worker has been recorded as failed, so its work no longer counts.
    #[non_exhaustive]
    Dismissed {
        /// Its rank.
        rank: usize,
    },
    /// No live worker has this rank.
    #[non_exhaustive]
    UnknownWorker {
        /// The rank.
        rank: usize,
    },
    /// The lease is from another pod.
    ForeignLease,
    /// The pod has been shut down, or is about to be.
    ShutDown,
}

impl fmt::Display for PodError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooManyFailures { limit, last_message } => {
                write!(
                    f,
                    "the run stopped after more than {limit} failures; the last: {last_message}"
                )
            }
            Self::NoWorkers { after } => {
                write!(f, "the run stopped: its last worker failed, and none joined in {after:?}")
            }
            Self::BatchRefused { batch, attempts, message } => {
                write!(f, "the run stopped at attempt {attempts} of batch {batch}: {message}")
            }
            Self::Rollback { message } => {
                write!(f, "the run stopped, unable to roll back: {message}")
            }
            Self::NoCheckpoint => {
                f.write_str("the pod was built without `checkpoints`, or its folder is empty")
            }
            Self::Dismissed { rank } => write!(f, "worker {rank} has been recorded as failed"),
            Self::UnknownWorker { rank } => write!(f, "no live worker has rank {rank}"),
            Self::ForeignLease => f.write_str("the lease is from another pod"),
            Self::ShutDown => f.write_str("the pod has been shut down"),
        }
    }
}

impl std::error::Error for PodError {}

impl From<PodError> for super::Error {
    fn from(cause: PodError) -> Self {
        Self::Pod(cause)
    }
}
