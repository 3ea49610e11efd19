//! Why an embedding table refused something.

use std::fmt;

/// Why an [`Embedding`](crate::params::Embedding) refused a gather or a push.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum EmbeddingError {
    /// A row is past the end of the table.
    #[non_exhaustive]
    UnknownRow {
        /// The row that was asked for.
        row: usize,
        /// Where it stands in the list of rows.
        position: usize,
        /// The number of rows in the table.
        rows: usize,
    },
    /// A bag starts before the one ahead of it or past the last row, or the first is not at 0.
    #[non_exhaustive]
    Offset {
        /// The bag.
        bag: usize,
        /// Its offset.
        offset: usize,
        /// The least that the offset may be.
        least: usize,
        /// The most that it may be.
        most: usize,
    },
    /// Rows were given with no bag to hold them.
    #[non_exhaustive]
    NoBags {
        /// How many rows.
        len: usize,
    },
    /// The pod has no table of this name.
    #[non_exhaustive]
    UnknownTable {
        /// The name, which a commit or a checkpoint gave.
        name: String,
    },
}

impl fmt::Display for EmbeddingError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownRow { row, position, rows } => {
                write!(f, "row {row}, at position {position}, is past the table's {rows} rows")
            }
            Self::Offset { bag, offset, least, most } if least == most => {
                write!(f, "bag {bag} starts at {offset}, expected {least}")
            }
            Self::Offset { bag, offset, least, most } => {
                write!(f, "bag {bag} starts at {offset}, expected {least} to {most}")
            }
            Self::NoBags { len } => {
                write!(f, "{len} rows were given with no offsets, expected a first offset of 0")
            }
            Self::UnknownTable { name } => {
                write!(f, "the pod has no table {name:?}; give it one with `embedding`")
            }
        }
    }
}

impl std::error::Error for EmbeddingError {}
