//! The crate's error type.

pub(crate) mod cluster;
pub(crate) mod collective;
pub(crate) mod table;

use std::time::Duration;
use std::{fmt, io};

/// The result of anything in this crate that can be refused.
pub type Result<T, E = Error> = std::result::Result<T, E>;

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
    /// A wait reached its deadline.
    #[non_exhaustive]
    Timeout {
        /// What did not happen in time.
        waiting_for: String,
        /// The time that was allowed.
        after: Duration,
    },
    /// The allocator could not provide a buffer.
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
    /// A barrier, a message or a collective failed.
    Collective(collective::CollectiveError),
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

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Setting { name, value, expected } => {
                write!(f, "{name} is {value}, expected {expected}")
            }
            Self::Timeout { waiting_for, after } => {
                write!(f, "timed out after {after:?} waiting for {waiting_for}")
            }
            Self::OutOfMemory { bytes } => write!(f, "cannot allocate {bytes} bytes"),
            Self::Io { action, source } => write!(f, "cannot {action}: {source}"),
            Self::Table(cause) => cause.fmt(f),
            Self::Cluster(cause) => cause.fmt(f),
            Self::Collective(cause) => cause.fmt(f),
        }
    }
}

impl std::error::Error for Error {}
