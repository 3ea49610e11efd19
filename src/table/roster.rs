//! Membership as an immutable value.

use std::fmt;

use super::Row;
use super::names::NameIndex;
use super::pages::BLOCK;
use super::series::Selection;
use super::storage::{Cell, Cells};
use crate::sync::{Arc, LOOM};
use crate::trie::Trie;

/// The mask of a block with no gap.
const FULL: u64 = u64::MAX >> (64 - BLOCK);
/// The masks in one item of their trie.
const MASKS: usize = if LOOM { 2 } else { 64 };

/// The members among `BLOCK` neighbouring slots.
type Block<D> = [Option<Row<D>>; BLOCK];

/// The value that a table swaps.
pub(super) struct TableMembers<D> {
    table: u64,
    blocks: Trie<Arc<Block<D>>>,
    /// For each block, a bit for each member. Apart from the blocks, because a scan needs nothing
    /// else, and would otherwise miss the cache once a block.
    masks: Trie<Arc<[u64; MASKS]>>,
    /// No block at or after this index has a member.
    end: usize,
    names: NameIndex,
}

impl<D> TableMembers<D> {
    pub(super) fn new(table: u64) -> Self {
        Self { table, blocks: Trie::new(), masks: Trie::new(), end: 0, names: NameIndex::new() }
    }

    pub(super) fn find(&self, name: &str) -> Option<&Row<D>> {
        let row = |index: usize| self.blocks.get(index / BLOCK)?[index % BLOCK].as_ref();
        self.names.candidates(name).filter_map(row).find(|row| row.name() == name)
    }

    /// A copy with `row`, whose name is not yet in it.
    pub(super) fn with(&self, row: &Row<D>) -> Self {
        let index = row.slot().index();
        self.changed(index, Some(row.clone()), self.names.with(row.name(), index))
    }

    /// A copy without `row`, which is a member.
    pub(super) fn without(&self, row: &Row<D>) -> Self {
        let index = row.slot().index();
        self.changed(index, None, self.names.without(row.name(), index))
    }

    fn changed(&self, index: usize, row: Option<Row<D>>, names: NameIndex) -> Self {
        let (at, offset) = (index / BLOCK, index % BLOCK);
        let mut masks = self.masks.get(at / MASKS).map_or([0; MASKS], |masks| **masks);
        let mask = &mut masks[at % MASKS];
        *mask = *mask & !(1 << offset) | u64::from(row.is_some()) << offset;
        let mut block = self.blocks.get(at).map_or([const { None }; BLOCK], |it| Block::clone(it));
        block[offset] = row;
        Self {
            table: self.table,
            blocks: self.blocks.with(at, (*mask != 0).then(|| Arc::new(block))),
            masks: self.masks.with(at / MASKS, Some(Arc::new(masks))),
            end: self.end.max(at + 1),
            names,
        }
    }
}

/// The rows of a table at one moment. It never changes; the values in their columns do.
///
/// Its order is that of the storage: the order of insertion, until a removed row's place is reused.
pub struct Roster<D = ()>(Arc<TableMembers<D>>);

impl<D> Roster<D> {
    pub(super) fn new(members: Arc<TableMembers<D>>) -> Self {
        Self(members)
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.0.names.len()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The row named `name`.
    pub fn find(&self, name: &str) -> Option<&Row<D>> {
        self.0.find(name)
    }

    /// The rows, in the order in which scans give their values.
    pub fn iter(&self) -> impl Iterator<Item = &Row<D>> {
        (0..self.0.end)
            .filter_map(|at| self.0.blocks.get(at))
            .flat_map(|block| block.iter().flatten())
    }

    /// The rows at the positions in `selection`, which comes from a series over this roster.
    pub fn select(&self, selection: &Selection) -> impl Iterator<Item = &Row<D>> {
        self.iter().enumerate().filter(|(at, _)| selection.contains(*at)).map(|(_, row)| row)
    }

    /// Whether nothing was added or removed between the two.
    #[cfg(not(paceline_loom))]
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn table(&self) -> u64 {
        self.0.table
    }

    /// The rows' cells in order, as runs of neighbours, none longer than 64.
    #[inline]
    pub(crate) fn runs<'a, C: Cell>(&self, cells: &'a Cells<C>) -> impl Iterator<Item = &'a [C]> {
        self.masks().flat_map(|(first, mask)| runs(cells.0.block(first, C::default), mask))
    }

    /// For each block with members, its first row's index and its mask.
    #[inline]
    pub(super) fn masks(&self) -> impl Iterator<Item = (usize, u64)> {
        let (masks, end) = (&self.0.masks, self.0.end);
        let leaves =
            (0..end.div_ceil(MASKS)).filter_map(|at| Some((at * MASKS, &**masks.get(at)?)));
        let all = leaves.flat_map(move |(first, leaf)| (first..end.min(first + MASKS)).zip(leaf));
        all.filter(|(_, mask)| **mask != 0).map(|(at, mask)| (at * BLOCK, *mask))
    }
}

/// The parts of `cells` under the runs of set bits in `mask`.
#[inline]
pub(super) fn runs<C>(cells: &[C; BLOCK], mut mask: u64) -> impl Iterator<Item = &[C]> {
    std::iter::from_fn(move || {
        if mask == 0 {
            return None;
        }
        if mask == FULL {
            mask = 0;
            return Some(&cells[..]);
        }
        let start = mask.trailing_zeros();
        let end = start + (mask >> start).trailing_ones();
        mask &= FULL.unbounded_shl(end);
        Some(&cells[start as usize..end as usize])
    })
}

impl<D> Clone for Roster<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D> fmt::Debug for Roster<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(Row::name)).finish()
    }
}
