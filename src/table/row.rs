//! The handle that owns a row.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::pages::RowSlot;
use super::storage::Storage;
use crate::error::Result;
use crate::sync::{Arc, AtomicBool, Ordering, unique};

/// A handle to one entity. Clones are equal; a row that replaces it under its name is not.
///
/// After a removal the handle still reads and writes its own values, which no new roster shows.
pub struct Row<D = ()> {
    // Copies of what the entry knows, so that reaching a cell does not touch the entry.
    pub(super) table: u64,
    slot: RowSlot,
    entry: Arc<RowEntry<D>>,
}

struct RowEntry<D> {
    storage: std::sync::Arc<Storage>,
    slot: RowSlot,
    removed: AtomicBool,
    id: u64,
    name: std::sync::Arc<str>,
    data: D,
}

impl<D> Row<D> {
    pub(super) fn new(
        storage: &std::sync::Arc<Storage>,
        name: &str,
        data: impl FnOnce(RowSlot) -> D,
    ) -> Result<Self> {
        let slot = storage.take()?;
        let entry = RowEntry {
            storage: storage.clone(),
            slot,
            removed: AtomicBool::new(false),
            id: unique(),
            name: name.into(),
            data: data(slot),
        };
        Ok(Self { table: storage.id, slot, entry: Arc::new(entry) })
    }

    /// The name, which no other row of the table has at the same time.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// A number that no other row in this process ever has.
    pub fn id(&self) -> u64 {
        self.entry.id
    }

    /// The data that the row was added with.
    #[inline]
    pub fn data(&self) -> &D {
        &self.entry.data
    }

    /// Whether the row has been removed or replaced.
    #[inline]
    pub fn is_removed(&self) -> bool {
        // Acquire: pairs with `mark_removed`, so a roster taken after `true` lacks the row.
        self.entry.removed.load(Ordering::Acquire)
    }

    pub(super) fn mark_removed(&self) {
        // Release: pairs with `is_removed`.
        self.entry.removed.store(true, Ordering::Release);
    }

    #[inline]
    pub(crate) fn slot(&self) -> RowSlot {
        self.slot
    }

    /// The name, to keep without keeping the row.
    pub(crate) fn shared_name(&self) -> std::sync::Arc<str> {
        self.entry.name.clone()
    }
}

impl<D> Drop for RowEntry<D> {
    fn drop(&mut self) {
        // The `Arc` has ordered every handle's writes before this.
        self.storage.give_back(self.slot);
    }
}

impl<D> Clone for Row<D> {
    #[inline]
    fn clone(&self) -> Self {
        Self { table: self.table, slot: self.slot, entry: self.entry.clone() }
    }
}

impl<D> PartialEq for Row<D> {
    fn eq(&self, other: &Self) -> bool {
        // Two rows that both exist never share a slot.
        (self.table, self.slot) == (other.table, other.slot)
    }
}

impl<D> Eq for Row<D> {}

impl<D> Hash for Row<D> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl<D> fmt::Debug for Row<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Row").field(&self.name()).finish()
    }
}
