//! An immutable map from each tensor's index to an item: a plain list if there are few tensors, and
//! otherwise a [`Trie`]. So a push to one tensor costs about the same in a model of 10,000 as in a
//! model of two.

use smallvec::SmallVec;

use crate::trie::{FAN, Trie};

/// So many items take no allocation.
const INLINE: usize = 2;

#[derive(Clone, Debug)]
pub(super) enum TensorMap<T> {
    /// No more items than a leaf holds. A copy of so few costs less than a node to share them.
    Flat(SmallVec<[Option<T>; INLINE]>),
    Nested(Trie<T>),
}

impl<T> Default for TensorMap<T> {
    fn default() -> Self {
        Self::Flat(SmallVec::new())
    }
}

impl<T: Clone> TensorMap<T> {
    /// The item at `index`, which must have been set.
    #[inline]
    pub(super) fn at(&self, index: usize) -> &T {
        let item = match self {
            Self::Flat(items) => items[index].as_ref(),
            Self::Nested(trie) => trie.get(index),
        };
        item.expect("every tensor of a layout has an item")
    }

    /// A copy with room for `len` items, and with `changes`, whose indices ascend.
    #[inline(always)]
    pub(super) fn with(&self, len: usize, changes: impl Iterator<Item = (usize, T)>) -> Self {
        let (Self::Flat(old), ..=FAN) = (self, len) else { return self.nested_with(len, changes) };
        let kept = |at: usize| old.get(at).cloned().flatten();
        let mut items = if len <= INLINE { SmallVec::new() } else { SmallVec::with_capacity(len) };
        for (index, item) in changes {
            while items.len() < index {
                items.push(kept(items.len()));
            }
            items.push(Some(item));
        }
        while items.len() < len {
            items.push(kept(items.len()));
        }
        Self::Flat(items)
    }

    #[inline(never)]
    fn nested_with(&self, len: usize, changes: impl Iterator<Item = (usize, T)>) -> Self {
        let leaf;
        let trie = match self {
            Self::Flat(items) => {
                leaf = Trie::leaf(std::array::from_fn(|at| items.get(at).cloned().flatten()));
                &leaf
            }
            Self::Nested(trie) => trie,
        };
        Self::Nested(trie.with_all(len, changes.map(|(index, item)| (index, Some(item)))))
    }

    /// A copy with only the items at `indices`, which ascend.
    pub(super) fn only(&self, indices: impl Iterator<Item = usize>) -> Self {
        let empty = match self {
            Self::Flat(_) => Self::default(),
            Self::Nested(trie) => Self::Nested(trie.cleared()),
        };
        empty.with(0, indices.map(|index| (index, self.at(index).clone())))
    }

    /// Empties the map, handing `each` the items that are not in a node that another map shares.
    #[inline(always)]
    pub(super) fn dismantle(&mut self, mut each: impl FnMut(usize, T)) {
        match self {
            Self::Flat(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    item.take().into_iter().for_each(|item| each(index, item));
                }
            }
            Self::Nested(trie) => trie.dismantle(&mut each),
        }
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn copies_behave_as_vectors_and_leave_their_originals_alone() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut copies = vec![(TensorMap::default(), Vec::new())];
        for _ in 0..200 {
            let (map, mut plain) = copies[rng.usize(copies.len() / 2..copies.len())].clone();
            let (old_len, len) =
                (plain.len(), plain.len() + rng.usize(..300) * rng.usize(..2) / rng.usize(1..60));
            plain.resize(len, 0);
            let changed: Vec<_> = (0..len).filter(|&i| i >= old_len || rng.u8(..50) == 0).collect();
            changed.iter().for_each(|&index| plain[index] = rng.u32(..));
            copies.push((map.with(len, changed.iter().map(|&i| (i, plain[i]))), plain));
        }
        for (mut map, plain) in copies {
            assert!(plain.iter().enumerate().all(|(index, item)| map.at(index) == item));
            map.dismantle(|index, item| assert_eq!(item, plain[index]));
        }
    }

    #[test]
    fn dismantling_yields_only_the_leaves_that_were_replaced() {
        let mut old = TensorMap::default().with(1000, (0..1000).map(|index| (index, index)));
        let new = old.with(1000, [(500, 0)].into_iter());
        let mut yielded = Vec::new();
        old.dismantle(|index, _| yielded.push(index));
        assert!(yielded.len() == FAN && yielded.contains(&500), "{yielded:?}");
        assert_eq!((*new.at(500), *new.at(501)), (0, 501));
    }
}
