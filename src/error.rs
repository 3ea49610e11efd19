//! The crate's error type.

mod checkpoint;
pub(crate) mod cluster;
pub(crate) mod collective;
pub(crate) mod embedding;
mod memory;
pub(crate) mod pod;
#[cfg(feature = "publish")]
pub(crate) mod publish;
mod refused;
pub(crate) mod scheduler;
pub(crate) mod shards;
pub(crate) mod table;

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

pub use checkpoint::CheckpointError;
pub(crate) use memory::require_memory;
pub use refused::Refused;

/// The result of anything in this crate that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error, as your closures return it to the library.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation was refused. A refused operation has changed nothing.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// A setting is outside its range.
    #[non_exhaustive]
    Setting {
        /// The setting, as the API names it.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// What the setting accepts.
        expected: &'static str,
    },
    /// No tensor has this name.
    #[non_exhaustive]
    UnknownTensor {
        /// The name that was asked for.
        name: String,
    },
    /// A tensor id comes from another store, or names a tensor added after the snapshot.
    #[non_exhaustive]
    ForeignId,
    /// A name that must be unique appears twice.
    #[non_exhaustive]
    DuplicateName {
        /// What kind of thing it names.
        what: &'static str,
        /// The name.
        name: String,
    },
    /// A slice has the wrong number of values.
    #[non_exhaustive]
    Length {
        /// The slice: `gradient for "fc.bias"`, say.
        what: String,
        /// Its length.
        len: usize,
        /// The length of the tensor.
        expected: usize,
    },
    /// Some input holds a NaN or an infinity.
    #[non_exhaustive]
    NonFinite {
        /// The input: `gradient for "fc.bias"`, say.
        what: String,
    },
    /// A finite gradient would turn a weight or a moment into a NaN or an infinity.
    #[non_exhaustive]
    Overflow {
        /// The gradient.
        what: String,
    },
    /// A gradient was given for a frozen tensor.
    #[non_exhaustive]
    Frozen {
        /// The tensor's name.
        tensor: String,
    },
    /// A tensor of integers or booleans was used as one of floats.
    #[non_exhaustive]
    NotFloat {
        /// The tensor's name.
        tensor: String,
    },
    /// A tensor of floats or booleans was used as a counter.
    #[non_exhaustive]
    NotInteger {
        /// The tensor's name.
        tensor: String,
    },
    /// An increment would take a counter out of its type's range.
    #[non_exhaustive]
    CounterOverflow {
        /// The tensor's name.
        tensor: String,
    },
    /// A gradient was computed on a snapshot too many versions old.
    #[non_exhaustive]
    Stale {
        /// The snapshot's version.
        computed_on: u64,
        /// The store's version.
        version: u64,
        /// The most versions that may lie between them.
        limit: u64,
    },
    /// A gradient was computed on a snapshot of another store, or from before a restore.
    #[non_exhaustive]
    Incarnation,
    /// Some keys of a set are done and others are not.
    #[non_exhaustive]
    KeyConflict {
        /// Those that are done, as (source, number).
        done: Vec<(u64, u64)>,
    },
    /// A key would give its source more separate runs than the ledger allows.
    #[non_exhaustive]
    LedgerFull {
        /// The source.
        source: u64,
        /// The most runs that a source may have.
        limit: usize,
    },
    /// An applier has as many buffers in flight as it may.
    #[non_exhaustive]
    ApplierFull {
        /// That number.
        capacity: usize,
    },
    /// Saved optimizer state belongs to another update rule than the one now given.
    #[non_exhaustive]
    OptimizerChanged {
        /// The first tensor that this affects.
        tensor: String,
        /// The rule that it was saved with.
        saved: &'static str,
        /// The rule that it has now.
        given: &'static str,
    },
    /// A saved state does not have the tensors of the store that it should restore.
    #[non_exhaustive]
    RestoreMismatch {
        /// The first tensor that differs.
        tensor: String,
        /// How it differs.
        problem: String,
    },
    /// A checkpoint, a model file or a folder of checkpoints cannot be used.
    #[non_exhaustive]
    Checkpoint {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: CheckpointError,
    },
    /// A checkpoint does not have a section, or it has been taken out already.
    #[non_exhaustive]
    MissingSection {
        /// Its kind and name.
        section: String,
    },
    /// A closure of yours failed on one of the library's threads.
    #[non_exhaustive]
    Callback {
        /// What it returned.
        source: BoxError,
    },
    /// A closure of yours panicked on one of the library's threads.
    #[non_exhaustive]
    Panicked {
        /// The panic's message, if it was a string.
        message: String,
    },
    /// A wait reached its deadline.
    #[non_exhaustive]
    Timeout {
        /// What did not happen in time.
        waiting_for: String,
        /// The time that was allowed.
        after: Duration,
    },
    /// The allocator could not provide a buffer. Linux promises more memory than it has, and kills
    /// a process that then uses too much, as a container's limit does. So expect this error only
    /// for a size beyond the whole machine, under `ulimit -v`, or with overcommit turned off.
    #[non_exhaustive]
    OutOfMemory {
        /// The size that was asked for, or `usize::MAX` if it is larger still.
        bytes: usize,
    },
    /// The operating system refused a request.
    #[non_exhaustive]
    Io {
        /// What was being done, and to which file.
        action: String,
        /// The system's error.
        source: io::Error,
    },
    /// A table refused a row, a column or a value.
    Table(table::TableError),
    /// A node refused a sample or a change.
    Cluster(cluster::ClusterError),
    /// A fleet or a scheduler refused a job or a change.
    Scheduler(scheduler::SchedulerError),
    /// A barrier, a message or a collective failed.
    Collective(collective::CollectiveError),
    /// An embedding table refused a row or a bag.
    Embedding(embedding::EmbeddingError),
    /// Shards refused a worker, or saved progress.
    Shards(shards::ShardsError),
    /// A pod refused something, or its run has stopped.
    Pod(pod::PodError),
    /// A publisher or a follower refused something.
    #[cfg(feature = "publish")]
    #[non_exhaustive]
    Publish {
        /// The file of their segment.
        segment: PathBuf,
        /// Why.
        cause: publish::PublishError,
    },
    /// Something whose threads run in another process was used in a child that `fork` made of it.
    #[non_exhaustive]
    Forked {
        /// What it is: "the applier", say.
        what: &'static str,
    },
}

impl Error {
    pub(crate) fn setting(
        name: &'static str,
        value: impl fmt::Debug,
        expected: &'static str,
    ) -> Self {
        let value = format!("{value:?}");
        Self::Setting { name, value, expected }
    }

    pub(crate) fn timeout(waiting_for: impl Into<String>, after: Duration) -> Self {
        Self::Timeout { waiting_for: waiting_for.into(), after }
    }

    pub(crate) fn panicked(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied());
        Self::Panicked { message: text.unwrap_or("no message").to_owned() }
    }

    pub(crate) fn io(action: impl Into<String>, source: io::Error) -> Self {
        Self::Io { action: action.into(), source }
    }
}

/// Refuses the setting `name` unless `valid`.
pub(crate) fn require(
    valid: bool,
    name: &'static str,
    value: impl fmt::Debug,
    expected: &'static str,
) -> Result<()> {
    if valid { Ok(()) } else { Err(Error::setting(name, value, expected)) }
}

/// Refuses a slice, which `what` describes, unless it has the `expected` length.
#[inline]
pub(crate) fn require_len(len: usize, expected: usize, what: impl Fn() -> String) -> Result<()> {
    if len == expected { Ok(()) } else { Err(Error::Length { what: what(), len, expected }) }
}

/// Lets `?` turn each module's cause into its variant.
macro_rules! causes {
    ($($cause:ty => $variant:ident,)*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                Self::$variant(cause)
            }
        }
    )*};
}

causes! {
    cluster::ClusterError => Cluster,
    collective::CollectiveError => Collective,
    embedding::EmbeddingError => Embedding,
    pod::PodError => Pod,
    scheduler::SchedulerError => Scheduler,
    shards::ShardsError => Shards,
    table::TableError => Table,
}

#[cfg(feature = "publish")]
impl publish::PublishError {
    pub(crate) fn at(self, segment: &std::path::Path) -> Error {
        Error::Publish { segment: segment.into(), cause: self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting { name, value, expected } => {
                write!(f, "{name} is {value}, expected {expected}")
            }
            Self::UnknownTensor { name } => write!(f, "no tensor is named {name:?}"),
            Self::ForeignId => {
                f.write_str("the tensor id is from another store, or newer than this snapshot")
            }
            Self::DuplicateName { what, name } => write!(f, "{what} {name:?} is named twice"),
            Self::Length { what, len, expected } => {
                write!(f, "{what} has {len} values, the tensor has {expected}")
            }
            Self::NonFinite { what } => write!(f, "{what} holds a NaN or an infinity"),
            Self::Overflow { what } => write!(
                f,
                "{what} would make a weight or a moment non-finite; clip it or lower the rate"
            ),
            Self::Frozen { tensor } => write!(f, "{tensor:?} is frozen and takes no gradient"),
            Self::NotFloat { tensor } => {
                write!(f, "{tensor:?} holds integers or booleans, expected floats")
            }
            Self::NotInteger { tensor } => {
                write!(f, "{tensor:?} holds floats or booleans, expected integers")
            }
            Self::CounterOverflow { tensor } => {
                write!(f, "the increment for {tensor:?} would take it out of its type's range")
            }
            Self::Stale { computed_on, version, limit } => write!(
                f,
                "the gradient is from version {computed_on} and the store is at {version}, \
                 expected at most {limit} apart"
            ),
            Self::Incarnation => f.write_str(
                "the gradient was computed before a restore, or on a snapshot of another store",
            ),
            Self::KeyConflict { done } => {
                let shown = &done[..done.len().min(16)];
                write!(f, "{} of the keys are done and the rest are not: {shown:?}", done.len())?;
                f.write_str(if shown.len() < done.len() { " and more" } else { "" })
            }
            Self::LedgerFull { source, limit } => write!(
                f,
                "source {source} would have more than {limit} separate runs of keys; \
                 fill its gaps or raise its floor"
            ),
            Self::ApplierFull { capacity } => write!(
                f,
                "the applier is full at {capacity} buffers; wait for a ticket, or give it more capacity"
            ),
            Self::OptimizerChanged { tensor, saved, given } => write!(
                f,
                "{tensor:?} was saved with the state of {saved} and is now given {given}; \
                 call `reset_optimizer()` on the builder to drop that state on purpose"
            ),
            Self::RestoreMismatch { tensor, problem } => {
                write!(f, "cannot restore {tensor:?}: {problem}")
            }
            Self::Checkpoint { path, cause } => write!(f, "{}: {cause}", path.display()),
            Self::MissingSection { section } => write!(f, "the checkpoint has no {section}"),
            Self::Callback { source } => write!(f, "a callback failed: {source}"),
            Self::Panicked { message } => write!(f, "a callback panicked: {message}"),
            Self::Timeout { waiting_for, after } => {
                write!(f, "timed out after {after:?} waiting for {waiting_for}")
            }
            Self::OutOfMemory { bytes } => write!(f, "cannot allocate {bytes} bytes"),
            Self::Io { action, source } => write!(f, "cannot {action}: {source}"),
            Self::Table(cause) => cause.fmt(f),
            Self::Cluster(cause) => cause.fmt(f),
            Self::Scheduler(cause) => cause.fmt(f),
            Self::Collective(cause) => cause.fmt(f),
            Self::Embedding(cause) => cause.fmt(f),
            Self::Shards(cause) => cause.fmt(f),
            Self::Pod(cause) => cause.fmt(f),
            #[cfg(feature = "publish")]
            Self::Publish { segment, cause } => write!(f, "{}: {cause}", segment.display()),
            Self::Forked { what } => write!(
                f,
                "{what} belongs to the process that this one was forked from; make a new one here"
            ),
        }
    }
}

impl std::error::Error for Error {}
