//! A bounded, wait-free pool of values to use again.

use std::fmt;
use std::marker::PhantomData;

use super::AtomicCell;

/// Room for one spare. `T` must be one pointer, or the cell takes a lock.
type Cell<T> = AtomicCell<Option<T>>;

/// Spares with room for `N` inside the struct, so that reaching them follows no pointer.
pub(crate) type InlineSpares<T, const N: usize> = Spares<T, [Cell<T>; N]>;

/// Spare values, each in a cell that is only ever swapped.
pub(crate) struct Spares<T, Cells = Box<[Cell<T>]>>(Cells, PhantomData<fn() -> T>);

impl<T> Spares<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self((0..capacity).map(|_| Cell::default()).collect(), PhantomData)
    }
}

impl<T, const N: usize> Default for InlineSpares<T, N> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Cell::default()), PhantomData)
    }
}

impl<T, Cells: AsRef<[Cell<T>]>> Spares<T, Cells> {
    #[inline]
    pub(crate) fn take(&self) -> Option<T> {
        const { assert!(Cell::<T>::is_lock_free()) };
        self.0.as_ref().iter().find_map(|cell| cell.swap(None))
    }

    /// Keeps `spare`. If the cells are full, gives back the spare that has lost its place.
    #[inline]
    pub(crate) fn give(&self, spare: T) -> Option<T> {
        self.0.as_ref().iter().try_fold(spare, |spare, cell| cell.swap(Some(spare)))
    }
}

impl<T, Cells> fmt::Debug for Spares<T, Cells> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spares")
    }
}
