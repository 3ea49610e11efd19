//! Storage that grows without moving: page `p` holds `BLOCK << p` rows.

use std::sync::Arc;

use super::Pinned;
use crate::sync::{LOOM, OnceBox};

/// The rows of the first page. No aligned run of this many rows straddles two pages.
pub(super) const BLOCK: usize = if LOOM { 2 } else { 64 };
/// Enough for every page number that a slot can hold, so that indexing needs no check.
const PAGES: usize = if LOOM { 4 } else { 32 };
const OFFSET_BITS: u32 = 27;
/// The rows in all the pages whose offsets fit a slot.
pub(super) const MAX_ROWS: usize =
    if LOOM { (BLOCK << PAGES) - BLOCK } else { (2 << OFFSET_BITS) - BLOCK };

/// Where a row lies in every column: the page in the high bits, the offset in the low ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RowSlot(u32);

impl RowSlot {
    /// The slot of row `index`, which is below `MAX_ROWS`.
    #[inline]
    pub(super) fn at(index: usize) -> Self {
        let page = (index / BLOCK + 1).ilog2();
        Self(page << OFFSET_BITS | (index + BLOCK - (BLOCK << page)) as u32)
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        (BLOCK << self.page()) - BLOCK + self.offset()
    }

    #[inline]
    fn page(self) -> usize {
        (self.0 >> OFFSET_BITS) as usize
    }

    #[inline]
    fn offset(self) -> usize {
        (self.0 & ((1 << OFFSET_BITS) - 1)) as usize
    }
}

/// A cell for every row, allocated a page at a time.
pub(super) struct Pages<C>([OnceBox<Arc<[C]>>; PAGES]);

impl<C> Pages<C> {
    pub(super) fn new() -> Self {
        Self(std::array::from_fn(|_| OnceBox::new()))
    }

    /// The cell at `slot`. A missing page is filled by `fresh`; of racing threads one page stays.
    #[inline]
    pub(super) fn cell(&self, slot: RowSlot, fresh: impl Fn() -> C) -> &C {
        &self.page(slot, fresh)[slot.offset()]
    }

    pub(super) fn pin<T>(&self, slot: RowSlot, value: T, fresh: impl Fn() -> C) -> Pinned<C, T> {
        Pinned::new(self.page(slot, fresh).clone(), slot.offset(), value)
    }

    /// The `BLOCK` cells from `first` on, which is a multiple of `BLOCK`.
    #[inline]
    pub(super) fn block(&self, first: usize, fresh: impl Fn() -> C) -> &[C; BLOCK] {
        let slot = RowSlot::at(first);
        &self.page(slot, fresh).as_chunks().0[slot.offset() / BLOCK]
    }

    /// Allocates the pages of the first `rows` rows.
    pub(super) fn reserve(&self, rows: usize, fresh: impl Fn() -> C) {
        let firsts = (0..PAGES).map(|page| (BLOCK << page) - BLOCK);
        for first in firsts.take_while(|&first| first < rows) {
            self.page(RowSlot::at(first), &fresh);
        }
    }

    #[inline]
    fn page(&self, slot: RowSlot, fresh: impl Fn() -> C) -> &Arc<[C]> {
        match self.0[slot.page()].get() {
            Some(page) => page,
            None => self.allocate(slot.page(), fresh),
        }
    }

    #[cold]
    #[inline(never)]
    fn allocate(&self, page: usize, fresh: impl Fn() -> C) -> &Arc<[C]> {
        self.0[page].get_or_init(|| Box::new((0..BLOCK << page).map(|_| fresh()).collect()))
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn slots_round_trip_at_every_page_boundary() {
        for page in 0..=21 {
            let (first, rows) = ((BLOCK << page) - BLOCK, BLOCK << page);
            for offset in [0, 1, rows - 1] {
                let slot = RowSlot::at(first + offset);
                assert_eq!((slot.page(), slot.offset()), (page, offset));
                assert_eq!(slot.index(), first + offset);
            }
        }
        assert_eq!(RowSlot::at(MAX_ROWS - 1).page(), 21);
    }
}
