//! Why a table refused something.

use std::fmt;

/// Why a [`Table`](crate::table::Table) or one of its columns refused an operation.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum TableError {
    /// Another row has this name.
    #[non_exhaustive]
    NameTaken {
        /// The name.
        name: String,
    },
    /// Another column has this name.
    #[non_exhaustive]
    ColumnTaken {
        /// The column's name.
        column: String,
    },
    /// No column has this name and type.
    #[non_exhaustive]
    UnknownColumn {
        /// The name that was asked for.
        column: String,
        /// The type that was asked for.
        of: &'static str,
    },
    /// The row or roster belongs to another table than the column.
    #[non_exhaustive]
    ForeignRow {
        /// The column's name.
        column: String,
    },
    /// The column's type does not accept the value: a NaN, for example.
    #[non_exhaustive]
    InvalidValue {
        /// The column's name.
        column: String,
        /// The value that was given.
        value: String,
    },
    /// The table has no room for another row.
    #[non_exhaustive]
    Full {
        /// The most that it holds, counting removed rows that still have a handle.
        rows: usize,
    },
}

impl fmt::Display for TableError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NameTaken { name } => write!(f, "the name {name:?} is taken"),
            Self::ColumnTaken { column } => write!(f, "there is already a column {column:?}"),
            Self::UnknownColumn { column, of } => {
                write!(f, "there is no column {column:?} of {of}")
            }
            Self::ForeignRow { column } => {
                write!(f, "column {column:?} was given a row of another table")
            }
            Self::InvalidValue { column, value } => {
                write!(f, "{value} is not a valid value for column {column:?}")
            }
            Self::Full { rows } => write!(f, "the table is full at {rows} rows"),
        }
    }
}

impl std::error::Error for TableError {}
