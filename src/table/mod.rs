//! Named entities as rows, and their metrics as typed columns that any thread can write.
//!
//! A [`Row`] is a handle: through it a metric is one atomic operation, with no lock, hashing or
//! allocation. A [`Roster`] is the membership at one moment, and a [`Column`] is scanned over one.
//!
//! ```
//! use paceline::table::{Series, Table};
//!
//! let links = Table::new();
//! let gigabits = links.add_column("gigabits", 0.0)?;
//! let east = links.insert("east", ())?;
//! let west = links.insert("west", ())?;
//! gigabits.set(&east, 400.0)?;
//! gigabits.set(&west, 100.0)?;
//!
//! let roster = links.roster();
//! assert_eq!(gigabits.scan(&roster)?.sum::<f64>(), 500.0);
//!
//! let series: Series = gigabits.scan(&roster)?.collect();
//! let fast = series.within(200.0..);
//! assert_eq!(roster.select(&fast).map(|row| row.name()).collect::<Vec<_>>(), ["east"]);
//! # Ok::<(), paceline::Error>(())
//! ```
//!
//! A row's storage is reused only after its last handle and the last roster that names it are
//! gone, so a late write can never land on another entity.

mod column;
mod names;
mod pages;
mod pinned;
mod roster;
mod row;
mod series;
mod storage;
mod value;

use std::fmt;
use std::ops::Deref;

pub use crate::error::table::TableError;
pub use column::Column;
pub(crate) use pages::RowSlot;
pub(crate) use pinned::Pinned;
pub use roster::Roster;
pub use row::Row;
pub use series::{Selection, Series};
pub(crate) use storage::{Cell, Cells};
pub use value::Value;

use crate::error::{Result, require};
use crate::sync::{Arc, Swap};
use roster::TableMembers;
use storage::Storage;

/// Rows with unique names, each with immutable data of type `D`. Clones share the table.
pub struct Table<D = ()> {
    storage: std::sync::Arc<Storage>,
    members: std::sync::Arc<Swap<TableMembers<D>>>,
}

impl<D> Table<D> {
    /// A table with no rows and no columns.
    pub fn new() -> Self {
        let storage = std::sync::Arc::new(Storage::new());
        let members = Swap::new(TableMembers::new(storage.id)).into();
        Self { storage, members }
    }

    /// Adds a column in which every row, present or future, starts at `initial`. Its values lie
    /// side by side, which suits scans.
    pub fn add_column<T: Value>(&self, name: &str, initial: T) -> Result<Column<T>> {
        Column::add_to(&self.storage, name, initial, false)
    }

    /// Like [`add_column`](Self::add_column), with a cache line for each value. That suits a
    /// column whose rows different threads write all the time.
    pub fn add_padded_column<T: Value>(&self, name: &str, initial: T) -> Result<Column<T>> {
        Column::add_to(&self.storage, name, initial, true)
    }

    /// The column that was added under `name`, with type `T`.
    pub fn column<T: Value>(&self, name: &str) -> Result<Column<T>> {
        Column::find_in(&self.storage, name)
    }

    /// Adds a column of whole cells, for values that are written together or need orderings.
    pub(crate) fn add_cells<C: Cell>(&self) -> Cells<C> {
        self.storage.add_cells()
    }

    /// Adds a row, unless the name is taken.
    pub fn insert(&self, name: &str, data: D) -> Result<Row<D>> {
        self.draft(name, data)?.insert()
    }

    /// A row that nobody else can see yet, so that its columns can be filled first.
    pub fn draft(&self, name: &str, data: D) -> Result<Draft<'_, D>> {
        self.draft_with(name, |_| data)
    }

    /// The same, with data that depends on where the row lies.
    pub(crate) fn draft_with(
        &self,
        name: &str,
        data: impl FnOnce(RowSlot) -> D,
    ) -> Result<Draft<'_, D>> {
        require(!name.is_empty(), "name", name, "at least one character")?;
        Ok(Draft { table: self, row: Row::new(&self.storage, name, data)? })
    }

    /// The row named `name`.
    pub fn find(&self, name: &str) -> Option<Row<D>> {
        self.members.load().find(name).cloned()
    }

    /// Removes the row named `name`, and returns it. Its handles stay safe to use.
    pub fn remove(&self, name: &str) -> Option<Row<D>> {
        self.remove_if(name, |_| true)
    }

    /// Removes this very row, and never one that replaced it. Of several callers one gets `true`.
    pub fn remove_row(&self, row: &Row<D>) -> bool {
        self.remove_if(row.name(), |found| found == row).is_some()
    }

    /// The rows at this moment.
    pub fn roster(&self) -> Roster<D> {
        Roster::new(self.members.load_full())
    }

    fn remove_if(&self, name: &str, wanted: impl Fn(&Row<D>) -> bool) -> Option<Row<D>> {
        loop {
            let members = self.members.load_full();
            let row = members.find(name).filter(|row| wanted(row))?;
            if self.members.compare_and_swap(&members, Arc::new(members.without(row))) {
                row.mark_removed();
                return Some(row.clone());
            }
        }
    }
}

impl<D> Clone for Table<D> {
    fn clone(&self) -> Self {
        Self { storage: self.storage.clone(), members: self.members.clone() }
    }
}

impl<D> Default for Table<D> {
    fn default() -> Self {
        Self::new()
    }
}

impl<D> fmt::Debug for Table<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("rows", &self.roster().len()).finish_non_exhaustive()
    }
}

/// A row on its way into a table. Whoever sees it there also sees what was written to it before.
#[derive(Debug)]
#[must_use = "a draft joins the table only through `insert` or `replace`"]
pub struct Draft<'a, D> {
    table: &'a Table<D>,
    row: Row<D>,
}

impl<D> Draft<'_, D> {
    /// Adds the row, unless its name is taken.
    pub fn insert(self) -> Result<Row<D>> {
        loop {
            let members = self.table.members.load_full();
            if members.find(self.name()).is_some() {
                self.row.mark_removed();
                return Err(TableError::NameTaken { name: self.name().into() }.into());
            }
            if self.table.members.compare_and_swap(&members, Arc::new(members.with(&self.row))) {
                return Ok(self.row);
            }
        }
    }

    /// Adds the row in place of any other of its name, in one step. Returns it, and that other.
    pub fn replace(self) -> (Row<D>, Option<Row<D>>) {
        loop {
            let members = self.table.members.load_full();
            let old = members.find(self.name());
            let next = match old {
                Some(old) => members.without(old).with(&self.row),
                None => members.with(&self.row),
            };
            if self.table.members.compare_and_swap(&members, Arc::new(next)) {
                return (self.row, old.inspect(|old| old.mark_removed()).cloned());
            }
        }
    }
}

impl<D> Deref for Draft<'_, D> {
    type Target = Row<D>;

    fn deref(&self) -> &Row<D> {
        &self.row
    }
}
