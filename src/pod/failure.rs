//! Failures, and the ways to recover from them.

use std::fmt;

use crate::clock::Time;
use crate::error::Error;

/// What went wrong with a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// Its device or machine is at fault. By default a spare is brought in.
    Hardware,
    /// It panicked, or returned an error of no other kind. By default it is restarted.
    Software,
    /// A link or a collective failed. By default it is restarted.
    Communication,
    /// It fell silent, or gave up waiting. By default its work is reassigned.
    Timeout,
    /// It ran out of memory. By default its work is reassigned.
    Memory,
}

impl FailureKind {
    pub(super) const ALL: [Self; 5] =
        [Self::Hardware, Self::Software, Self::Communication, Self::Timeout, Self::Memory];

    pub(super) fn default_recovery(self) -> Recovery {
        match self {
            Self::Hardware => Recovery::Spare,
            Self::Software | Self::Communication => Recovery::Restart,
            Self::Timeout | Self::Memory => Recovery::Reassign,
        }
    }

    /// The kind of an error that a worker returned.
    pub(super) fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        use std::io::ErrorKind::*;
        let io = match error.downcast_ref::<Error>() {
            Some(Error::OutOfMemory { .. }) => return Self::Memory,
            Some(Error::Timeout { .. }) => return Self::Timeout,
            Some(Error::Collective(_)) => return Self::Communication,
            Some(Error::Io { source, .. }) => Some(source),
            _ => error.downcast_ref::<std::io::Error>(),
        };
        match io.map(std::io::Error::kind) {
            Some(OutOfMemory) => Self::Memory,
            Some(TimedOut) => Self::Timeout,
            Some(BrokenPipe | ConnectionAborted | ConnectionRefused | ConnectionReset) => {
                Self::Communication
            }
            _ => Self::Software,
        }
    }
}

impl fmt::Display for FailureKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["hardware", "software", "communication", "timeout", "memory"][*self as usize])
    }
}

/// What is done about a failure. Whichever it is, the others take over the worker's batches at
/// once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Recovery {
    /// A new worker starts under the same rank.
    Restart,
    /// The others go on without it.
    Reassign,
    /// A new worker starts under the next spare rank. With no spare left, this is `Reassign`.
    Spare,
    /// The store goes back to the last checkpoint, and the worker is restarted.
    Rollback,
}

/// One failure of one worker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Failure {
    /// How many failures came before it.
    pub number: usize,
    /// The worker's rank.
    pub rank: usize,
    /// What kind of failure it was.
    pub kind: FailureKind,
    /// The panic's message, the error, or what was reported.
    pub message: String,
    /// The store's version at the time.
    pub version: u64,
    /// When it was recorded.
    pub time: Time,
    /// What was done, or `None` if the run was over or ended with it. A restart or a spare that
    /// does not join within the recovery timeout becomes `Reassign`.
    pub recovery: Option<Recovery>,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, kind, message, version, .. } = self;
        write!(f, "worker {rank} failed at version {version} ({kind}): {message:?}")
    }
}
