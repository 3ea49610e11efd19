//! Why a publisher or a follower refused.

use std::fmt;

/// Why a [publisher or a follower](crate::publish) refused an operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum PublishError {
    /// A live publisher has the name.
    InUse,
    /// The publisher has ended or died, and none has taken its place.
    Gone,
    /// Every seat or inbox is taken.
    #[non_exhaustive]
    TooManyFollowers {
        /// The publisher's `max_followers`.
        limit: usize,
    },
    /// The publisher's successor has other tensors.
    #[non_exhaustive]
    OtherLayout {
        /// The first difference.
        detail: String,
    },
    /// What has the name is not an intact segment.
    #[non_exhaustive]
    Damaged {
        /// What is wrong with it.
        detail: String,
    },
    /// The segment is in a format that a later release writes.
    #[non_exhaustive]
    NewerFormat {
        /// That format.
        format: u32,
    },
    /// The file system of the segment has no room for another version or inbox.
    #[non_exhaustive]
    Full {
        /// The room that was needed.
        bytes: usize,
    },
    /// The publisher has no store to push to.
    NoStore,
    /// A first version leaves a tensor out.
    #[non_exhaustive]
    Unwritten {
        /// Its name.
        tensor: String,
    },
    /// The store refused a push, for a cause that has no type in the follower.
    #[non_exhaustive]
    Refused {
        /// The store's message.
        message: String,
    },
}

impl PublishError {
    pub(crate) fn damaged(detail: impl ToString) -> Self {
        Self::Damaged { detail: detail.to_string() }
    }
}

impl fmt::Display for PublishError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InUse => {
                f.write_str("a live publisher has this name; end it, or choose another name")
            }
            Self::Gone => f.write_str("the publisher has ended or died"),
            Self::TooManyFollowers { limit } => {
                write!(f, "it has {limit} followers already; raise the publisher's max_followers")
            }
            Self::OtherLayout { detail } => {
                write!(f, "the new publisher has another layout: {detail}")
            }
            Self::Damaged { detail } => write!(f, "the segment is damaged: {detail}"),
            Self::NewerFormat { format } => {
                write!(f, "the segment is in format {format}, which needs a newer paceline")
            }
            Self::Full { bytes } => write!(
                f,
                "shared memory has no room for {bytes} more bytes; \
                 enlarge it, as Docker's --shm-size does, or choose another folder"
            ),
            Self::NoStore => f.write_str("the publisher has no store, so it takes no pushes"),
            Self::Unwritten { tensor } => {
                write!(f, "the first version has no values for {tensor:?}")
            }
            Self::Refused { message } => write!(f, "the store refused the push: {message}"),
        }
    }
}

impl std::error::Error for PublishError {}
