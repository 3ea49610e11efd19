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
        /// The run's first failure, in words.
        first_message: String,
        /// The failure that passed it, in words.
        last_message: String,
    },
    /// The run stopped, since its last worker failed and none joined in time.
    #[non_exhaustive]
    NoWorkers {
        /// The recovery timeout.
        after: Duration,
        /// The run's first failure, in words.
        first_message: String,
        /// The failure that left no worker, in words.
        last_message: String,
    },
    /// The run stopped, since the last of its own threads ran out of memory.
    #[non_exhaustive]
    OutOfMemory {
        /// The run's first failure, in words.
        first_message: String,
        /// The failure that left no worker, in words.
        last_message: String,
    },
    /// The run stopped, since its hook gave an error, panicked or did not return in time.
    #[non_exhaustive]
    Hook {
        /// What went wrong.
        message: String,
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
    /// The caller's check refused the checkpoint that the pod would have resumed from.
    #[non_exhaustive]
    ResumeRefused {
        /// The check's error.
        message: String,
    },
    /// A hook asked for a rollback, which waits for the hook.
    RollbackInHook,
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
            Self::TooManyFailures { limit, first_message, last_message } => {
                write!(f, "the run stopped after more than {limit} failures")?;
                causes(f, first_message, last_message)
            }
            Self::NoWorkers { after, first_message, last_message } => {
                write!(f, "the run stopped: its last worker failed, and none joined in {after:?}")?;
                causes(f, first_message, last_message)
            }
            Self::OutOfMemory { first_message, last_message } => {
                f.write_str("the run stopped: its last worker ran out of memory")?;
                causes(f, first_message, last_message)
            }
            Self::Hook { message } => write!(f, "the run stopped in its hook: {message}"),
            Self::ResumeRefused { message } => write!(f, "cannot resume: {message}"),
            Self::RollbackInHook => f.write_str("a hook cannot roll its pod back"),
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

fn causes(f: &mut fmt::Formatter<'_>, first: &str, last: &str) -> fmt::Result {
    match first == last {
        true => write!(f, "; the cause: {first}"),
        false => write!(f, "; the first cause: {first}; the last: {last}"),
    }
}

impl std::error::Error for PodError {}
