//! What rows and columns share: the list of columns, and the slots that are free.
//!
//! Free slots form a Treiber stack. Its head word holds the top slot's index plus one in the low
//! half (zero: empty), and in the high half a count of changes, which defeats ABA. A slot goes
//! there when the last reference to its row is dropped, and is reset when it is taken again.

use std::any::Any;
use std::sync::Arc;

use super::pages::{MAX_ROWS, Pages, RowSlot};
use super::{Pinned, TableError};
use crate::error::Result;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{AtomicU64, AtomicUsize, Average, Swap, unique};

const INDEX: u64 = u32::MAX as u64;

/// A column, whatever its type.
pub(super) trait AnyColumn: Any + Send + Sync {
    /// The name that users look it up by, if it is theirs.
    fn name(&self) -> Option<&str>;
    /// Gives `slot` the initial value, allocating its page if need be.
    fn reset(&self, slot: RowSlot);
    /// Allocates the pages of the first `rows` rows.
    fn reserve(&self, rows: usize);
}

pub(super) struct Storage {
    /// Tells this table's rows and columns from another's.
    pub(super) id: u64,
    columns: Swap<Vec<Arc<dyn AnyColumn>>>,
    /// The slots that have ever been taken.
    used: AtomicUsize,
    free: AtomicU64,
    /// For a free slot, the index plus one of the slot below it in the stack.
    below: Pages<AtomicU64>,
}

impl Storage {
    pub(super) fn new() -> Self {
        Self {
            id: unique(),
            columns: Swap::new(Vec::new()),
            used: AtomicUsize::new(0),
            free: AtomicU64::new(0),
            below: Pages::new(),
        }
    }

    /// Lists `column`, unless another has its name.
    pub(super) fn add_column(&self, column: Arc<dyn AnyColumn>) -> bool {
        let mut added = false;
        self.columns.update(|list| {
            added = column.name().is_none() || list.iter().all(|it| it.name() != column.name());
            list.iter().cloned().chain(added.then(|| column.clone())).collect()
        });
        if added {
            // Relaxed: a page that this misses is allocated at its first use instead.
            column.reserve(self.used.load(Relaxed));
        }
        added
    }

    pub(super) fn add_cells<C: Cell>(&self) -> Cells<C> {
        let pages = Arc::new(Pages::new());
        self.add_column(pages.clone());
        Cells(pages)
    }

    pub(super) fn column(&self, name: &str) -> Option<Arc<dyn AnyColumn>> {
        self.columns.load().iter().find(|column| column.name() == Some(name)).cloned()
    }

    /// A slot that nobody else refers to, at its initial value in every column.
    pub(super) fn take(&self) -> Result<RowSlot> {
        let slot = self.pop().or_else(|| self.grow()).ok_or(TableError::Full { rows: MAX_ROWS })?;
        // A column that the slot's last owner wrote was listed before that, so it is seen here.
        self.columns.load().iter().for_each(|column| column.reset(slot));
        Ok(slot)
    }

    /// Frees a slot that nothing refers to any more.
    pub(super) fn give_back(&self, slot: RowSlot) {
        // Release: pairs with the acquire in `pop`, which so sees the link, and resets the cells
        // only after the last owner's writes. The closure never declines.
        let _ = self.free.fetch_update(Release, Relaxed, |head| {
            self.link(slot).store(head & INDEX, Relaxed);
            Some(next_count(head) | (slot.index() as u64 + 1))
        });
    }

    fn pop(&self) -> Option<RowSlot> {
        let top =
            |head: u64| (head & INDEX).checked_sub(1).map(|index| RowSlot::at(index as usize));
        // Acquire: pairs with the release in `give_back`. A link read too late is never used,
        // since the count has moved.
        let head = self.free.fetch_update(Acquire, Acquire, |head| {
            Some(next_count(head) | self.link(top(head)?).load(Relaxed))
        });
        top(head.ok()?)
    }

    fn grow(&self) -> Option<RowSlot> {
        // Relaxed: only the atomicity matters.
        let index = self.used.fetch_update(Relaxed, Relaxed, |n| (n < MAX_ROWS).then_some(n + 1));
        let slot = RowSlot::at(index.ok()?);
        // Allocate the row's link now, so that dropping the row never allocates.
        self.link(slot);
        Some(slot)
    }

    fn link(&self, slot: RowSlot) -> &AtomicU64 {
        self.below.cell(slot, AtomicU64::default)
    }
}

/// The high half of the head word after one more change.
fn next_count(head: u64) -> u64 {
    (head | INDEX).wrapping_add(1)
}

/// One row's part of a column of the crate's own.
pub(crate) trait Cell: Default + Send + Sync + 'static {
    /// Returns to the default, for a new row. Nobody else can reach the cell, and the swap that
    /// publishes the row orders the writes, so they may be relaxed.
    fn reset(&self);
}

impl Cell for AtomicU64 {
    fn reset(&self) {
        self.store(0, Relaxed);
    }
}

impl Cell for Average {
    fn reset(&self) {
        self.clear();
    }
}

impl<C: Cell> AnyColumn for Pages<C> {
    fn name(&self) -> Option<&str> {
        None
    }

    fn reset(&self, slot: RowSlot) {
        self.cell(slot, C::default).reset();
    }

    fn reserve(&self, rows: usize) {
        self.reserve(rows, C::default);
    }
}

/// A column of the crate's own. Unlike [`Column`](super::Column) it trusts its caller to hold a
/// row of the right table for as long as it uses that row's cell.
pub(crate) struct Cells<C>(pub(super) Arc<Pages<C>>);

impl<C: Cell> Cells<C> {
    #[inline]
    pub(crate) fn at(&self, slot: RowSlot) -> &C {
        self.0.cell(slot, C::default)
    }

    pub(crate) fn pin<T>(&self, slot: RowSlot, value: T) -> Pinned<C, T> {
        self.0.pin(slot, value, C::default)
    }
}

impl<C> std::fmt::Debug for Cells<C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cells").finish_non_exhaustive()
    }
}
