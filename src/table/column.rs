//! Typed columns.
//!
//! Every access is relaxed: a value stands alone and publishes nothing. What was written to a
//! draft is ordered by the swap that adds the row.

use std::any::{Any, type_name};
use std::fmt;
use std::sync::Arc;

use super::pages::{Pages, RowSlot};
use super::roster::runs;
use super::storage::{AnyColumn, Storage};
use super::{Roster, Row, TableError, Value};
use crate::error::{Error, Result, require};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, CachePadded};

/// A value of type `T` for every row of one table. Clones share the values.
///
/// Each operation is atomic on its own, and orders no other memory. A row or roster of another
/// table is an error.
pub struct Column<T>(Arc<Typed<T>>);

struct Typed<T> {
    table: u64,
    name: Box<str>,
    initial: T,
    words: Words,
}

enum Words {
    Dense(Pages<AtomicU64>),
    Padded(Pages<CachePadded<AtomicU64>>),
}

impl<T: Value> Column<T> {
    pub(super) fn add_to(storage: &Storage, name: &str, initial: T, padded: bool) -> Result<Self> {
        require(!name.is_empty(), "column name", name, "at least one character")?;
        let words = if padded { Words::Padded(Pages::new()) } else { Words::Dense(Pages::new()) };
        let column = Self(Arc::new(Typed { table: storage.id, name: name.into(), initial, words }));
        column.accept(initial)?;
        match storage.add_column(column.0.clone()) {
            true => Ok(column),
            false => Err(TableError::ColumnTaken { column: name.into() }.into()),
        }
    }

    pub(super) fn find_in(storage: &Storage, name: &str) -> Result<Self> {
        let typed =
            storage.column(name).and_then(|it| (it as Arc<dyn Any + Send + Sync>).downcast().ok());
        let missing =
            || TableError::UnknownColumn { column: name.into(), of: type_name::<T>() }.into();
        typed.map(Self).ok_or_else(missing)
    }

    /// The name that the column was added under.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The value in `row`.
    #[inline]
    pub fn get<D>(&self, row: &Row<D>) -> Result<T> {
        Ok(T::unpack(self.word(row)?.load(Relaxed)))
    }

    /// Stores `value` in `row`, if it [is valid](Value::is_valid).
    #[inline]
    pub fn set<D>(&self, row: &Row<D>, value: T) -> Result<()> {
        self.word(row)?.store(self.accept(value)?, Relaxed);
        Ok(())
    }

    /// Replaces the value with `change(value)`, if that is valid, and returns it. No concurrent
    /// update is lost, so `change` may run more than once.
    #[inline]
    pub fn update<D>(&self, row: &Row<D>, mut change: impl FnMut(T) -> T) -> Result<T> {
        let word = self.word(row)?;
        let mut old = word.load(Relaxed);
        loop {
            let new = change(T::unpack(old));
            match word.compare_exchange_weak(old, self.accept(new)?, Relaxed, Relaxed) {
                Ok(_) => return Ok(new),
                Err(seen) => old = seen,
            }
        }
    }

    /// The live values of the rows of `roster`, in its order. Each is read at its own moment.
    ///
    /// `sum`, `fold`, `for_each` and their like are several times faster on it than a `for` loop.
    #[inline]
    pub fn scan<D>(&self, roster: &Roster<D>) -> Result<impl Iterator<Item = T>> {
        self.owns(roster.table())?;
        let typed = &*self.0;
        // One of the two is empty. Chained, each still folds as a plain loop.
        let (dense, padded) = match &typed.words {
            Words::Dense(pages) => (Some(cells(pages, roster, || typed.fresh())), None),
            Words::Padded(pages) => (None, Some(cells(pages, roster, || typed.fresh().into()))),
        };
        let words = dense.into_iter().flatten().chain(padded.into_iter().flatten().map(|it| &**it));
        Ok(words.map(|word| T::unpack(word.load(Relaxed))))
    }

    #[inline]
    fn word<D>(&self, row: &Row<D>) -> Result<&AtomicU64> {
        self.owns(row.table)?;
        Ok(self.0.word(row.slot()))
    }

    #[inline]
    fn owns(&self, table: u64) -> Result<()> {
        if table == self.0.table { Ok(()) } else { Err(self.foreign()) }
    }

    #[inline]
    fn accept(&self, value: T) -> Result<u64> {
        if value.is_valid() { Ok(value.pack()) } else { Err(self.invalid(value)) }
    }

    #[cold]
    fn foreign(&self) -> Error {
        TableError::ForeignRow { column: self.name().into() }.into()
    }

    #[cold]
    fn invalid(&self, value: T) -> Error {
        TableError::InvalidValue { column: self.name().into(), value: format!("{value:?}") }.into()
    }
}

impl Column<u64> {
    /// Adds to a counter, wrapping, in one step that is never retried.
    #[inline]
    pub fn add<D>(&self, row: &Row<D>, amount: u64) -> Result<()> {
        self.word(row)?.fetch_add(amount, Relaxed);
        Ok(())
    }
}

#[inline]
fn cells<'a, C, D>(
    pages: &'a Pages<C>,
    roster: &Roster<D>,
    fresh: impl Fn() -> C + Copy,
) -> impl Iterator<Item = &'a C> {
    roster.masks().flat_map(move |(first, mask)| runs(pages.block(first, fresh), mask)).flatten()
}

impl<T: Value> Typed<T> {
    #[inline]
    fn word(&self, slot: RowSlot) -> &AtomicU64 {
        match &self.words {
            Words::Dense(pages) => pages.cell(slot, || self.fresh()),
            Words::Padded(pages) => pages.cell(slot, || self.fresh().into()),
        }
    }

    fn fresh(&self) -> AtomicU64 {
        AtomicU64::new(self.initial.pack())
    }
}

impl<T: Value> AnyColumn for Typed<T> {
    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn reset(&self, slot: RowSlot) {
        self.word(slot).store(self.initial.pack(), Relaxed);
    }

    fn reserve(&self, rows: usize) {
        match &self.words {
            Words::Dense(pages) => pages.reserve(rows, || self.fresh()),
            Words::Padded(pages) => pages.reserve(rows, || self.fresh().into()),
        }
    }
}

impl<T> Clone for Column<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Column<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Column").field(&self.0.name).finish()
    }
}
