//! Why shards refused something.

use std::fmt;

/// Why [`Shards`](crate::shards::Shards) or one of their workers refused an operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ShardsError {
    /// A worker that has not failed has this rank already.
    #[non_exhaustive]
    RankTaken {
        /// The rank.
        rank: usize,
    },
    /// The worker failed, and another has joined under its rank.
    #[non_exhaustive]
    Replaced {
        /// The rank.
        rank: usize,
    },
    /// The saved progress numbers other batches than these shards do.
    #[non_exhaustive]
    OtherBatches {
        /// The batches that it was made with, in words, unless it is a bare ledger.
        saved: Option<String>,
        /// The batches now given.
        given: String,
    },
    /// A text is not saved progress.
    #[non_exhaustive]
    Malformed {
        /// The first line that is wrong or missing, from 1.
        line: usize,
    },
}

impl fmt::Display for ShardsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RankTaken { rank } => write!(f, "a live worker has rank {rank} already"),
            Self::Replaced { rank } => write!(f, "worker {rank} failed and has been replaced"),
            Self::OtherBatches { saved, given } => {
                write!(
                    f,
                    "the saved progress is of {}, and this run is of {given}; give the same again, \
                     or start from an empty ledger, as a store's `new_stage` does",
                    saved.as_deref().unwrap_or("other samples, batches or order")
                )?;
                // A bare ledger may instead hold keys of the caller's own.
                let reserved = ". Sources in `ledger::RESERVED_SOURCES` are reserved for shards, \
                                so keys of your own must use others";
                f.write_str(if saved.is_none() { reserved } else { "" })
            }
            Self::Malformed { line } => {
                write!(f, "line {line} of the saved progress is malformed or missing")
            }
        }
    }
}

impl std::error::Error for ShardsError {}
