//! Troubles that fail no worker.

use std::fmt;

/// What a [`Warning`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WarningKind {
    /// A checkpoint was damaged, and passed over for an older one.
    Checkpoint,
    /// A save that nobody waited for failed.
    Save,
    /// An attempt at a [task](super::Task) failed.
    Job,
    /// A worker that had already been failed for its silence gave an error.
    Worker,
    /// A setting of the resumed run differs from the program's or from the checkpoint's.
    Setting,
    /// The run began with no batch left to do, or with a learning rate of zero.
    NothingToTrain,
    /// A tensor gets only gradients of zero, so weight decay alone changes it.
    UnusedTensor,
}

/// A trouble that failed no worker.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Warning {
    /// What it is about.
    pub kind: WarningKind,
    /// What happened, in words.
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.message)
    }
}
