//! What can be wrong with a checkpoint or a model file.

use std::fmt;
use std::path::PathBuf;

use super::Error;

/// The cause in an [`Error::Checkpoint`].
#[derive(Debug)]
#[non_exhaustive]
pub enum CheckpointError {
    /// The file is something else than safetensors.
    #[non_exhaustive]
    NotSafetensors {
        /// What it is: a Git LFS pointer, say.
        found: &'static str,
    },
    /// The file ends before all that its header describes.
    #[non_exhaustive]
    Truncated {
        /// The length that the header implies.
        expected_bytes: u64,
    },
    /// The header, a shard index or the manifest contradicts itself or the format.
    #[non_exhaustive]
    Malformed {
        /// How.
        detail: String,
    },
    /// A file that paceline wrote has changed since.
    #[non_exhaustive]
    Checksum {
        /// `"header"` or `"data"`.
        part: &'static str,
    },
    /// The file was written in a later format than this release reads.
    #[non_exhaustive]
    NewerFormat {
        /// The file's format.
        found: u64,
        /// The latest that this release reads.
        supported: u64,
    },
    /// The header is past one of the limits on its size.
    #[non_exhaustive]
    TooLarge {
        /// What is counted.
        what: &'static str,
        /// The most that is allowed.
        limit: u64,
    },
    /// The file is sound, but needs something that this build does not have.
    #[non_exhaustive]
    Unsupported {
        /// What.
        detail: String,
    },
    /// A folder has checkpoints, and none of them loads.
    #[non_exhaustive]
    NoneIntact {
        /// Why each was skipped, newest first.
        skipped: Vec<Error>,
    },
    /// Another process has locked the folder, to save in it.
    #[non_exhaustive]
    InUse,
}

impl CheckpointError {
    pub(crate) fn malformed(detail: impl fmt::Display) -> Self {
        Self::Malformed { detail: detail.to_string() }
    }

    pub(crate) fn at(self, path: impl Into<PathBuf>) -> Error {
        Error::Checkpoint { path: path.into(), cause: self }
    }
}

impl fmt::Display for CheckpointError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotSafetensors { found } => write!(f, "expected safetensors, but it is {found}"),
            Self::Truncated { expected_bytes } => {
                write!(f, "it is cut short: its header describes {expected_bytes} bytes")
            }
            Self::Malformed { detail } | Self::Unsupported { detail } => f.write_str(detail),
            Self::Checksum { part } => write!(
                f,
                "its {part} does not match its checksum: it is damaged, or was edited by a tool \
                 that kept the \"paceline.\" metadata"
            ),
            Self::NewerFormat { found, supported } => write!(
                f,
                "it has format {found} and this release reads up to {supported}: upgrade paceline"
            ),
            Self::TooLarge { what, limit } => write!(f, "it has more than {limit} {what}"),
            Self::InUse => f.write_str(
                "another process is using this folder for its checkpoints, and has locked it; \
                 let that run end, or choose another folder",
            ),
            Self::NoneIntact { skipped } => {
                f.write_str("none of its checkpoints loads")?;
                skipped.iter().try_for_each(|error| write!(f, "; {error}"))
            }
        }
    }
}

impl std::error::Error for CheckpointError {}
