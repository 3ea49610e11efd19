//! An immutable array whose copies share what they have in common.
//!
//! A changed copy rebuilds only the paths to the changed items, so a push to one tensor costs
//! about the same in a model of 10,000 as in a model of two.

use std::iter::Peekable;

use smallvec::SmallVec;

use crate::sync::{Arc, LOOM};

const BITS: u32 = if LOOM { 1 } else { 4 };
const FAN: usize = 1 << BITS;
/// So many items take no allocation.
const INLINE: usize = 2;

#[derive(Clone, Debug)]
pub(super) enum Tree<T> {
    /// No more items than a leaf holds. A copy of so few costs less than a node to share them.
    Flat(SmallVec<[Option<T>; INLINE]>),
    /// `shift` is the bits of an index that the nodes below the top consume.
    Nested { top: Option<Arc<Node<T>>>, shift: u32 },
}

#[derive(Debug)]
pub(super) enum Node<T> {
    Leaf([Option<T>; FAN]),
    Branch([Option<Arc<Node<T>>>; FAN]),
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self::Flat(SmallVec::new())
    }
}

impl<T: Clone> Tree<T> {
    /// The item at `index`, which must have been set.
    #[inline]
    pub(super) fn at(&self, index: usize) -> &T {
        let item = match self {
            Self::Flat(items) => items[index].as_ref(),
            Self::Nested { top, shift } => find(top, *shift, index),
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
        let (mut top, mut shift) = match self {
            Self::Flat(items) => {
                let leaf = Node::Leaf(std::array::from_fn(|at| items.get(at).cloned().flatten()));
                (Some(Arc::new(leaf)), 0)
            }
            Self::Nested { top, shift } => (top.clone(), *shift),
        };
        while len.saturating_sub(1) >> shift >= FAN {
            let children = std::array::from_fn(|at| top.take_if(|_| at == 0));
            (top, shift) = (Some(Arc::new(Node::Branch(children))), shift + BITS);
        }
        let mut changes = changes.peekable();
        if changes.peek().is_some() {
            top = Some(rebuild(top.as_deref(), 0, shift, &mut changes));
        }
        Self::Nested { top, shift }
    }

    /// A copy with only the items at `indices`, which ascend.
    pub(super) fn only(&self, indices: impl Iterator<Item = usize>) -> Self {
        let empty = match *self {
            Self::Flat(_) => Self::default(),
            Self::Nested { shift, .. } => Self::Nested { top: None, shift },
        };
        empty.with(0, indices.map(|index| (index, self.at(index).clone())))
    }

    /// Empties the tree, handing `each` the items that are not in a node that another tree shares.
    #[inline(always)]
    pub(super) fn dismantle(&mut self, mut each: impl FnMut(usize, T)) {
        match self {
            Self::Flat(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    item.take().into_iter().for_each(|item| each(index, item));
                }
            }
            Self::Nested { top, shift } => dismantle(top.take(), 0, *shift, &mut each),
        }
    }
}

#[inline]
fn find<T>(mut node: &Option<Arc<Node<T>>>, mut shift: u32, index: usize) -> Option<&T> {
    loop {
        match node.as_deref()? {
            Node::Branch(children) => node = &children[(index >> shift) % FAN],
            Node::Leaf(items) => return items[index % FAN].as_ref(),
        }
        shift -= BITS;
    }
}

/// A changed copy of `old`, the node whose indices start at `base`.
fn rebuild<T: Clone>(
    old: Option<&Node<T>>,
    base: usize,
    shift: u32,
    changes: &mut Peekable<impl Iterator<Item = (usize, T)>>,
) -> Arc<Node<T>> {
    if shift == 0 {
        return Arc::new(Node::Leaf(std::array::from_fn(|at| {
            match (changes.next_if(|(index, _)| *index == base + at), old) {
                (Some((_, item)), _) => Some(item),
                (None, Some(Node::Leaf(items))) => items[at].clone(),
                (None, _) => None,
            }
        })));
    }
    Arc::new(Node::Branch(std::array::from_fn(|at| {
        let child = match old {
            Some(Node::Branch(children)) => children[at].as_ref(),
            _ => None,
        };
        let start = base + (at << shift);
        if changes.peek().is_some_and(|(index, _)| index >> shift == start >> shift) {
            Some(rebuild(child.map(|child| &**child), start, shift - BITS, changes))
        } else {
            child.cloned()
        }
    })))
}

fn dismantle<T>(
    node: Option<Arc<Node<T>>>,
    base: usize,
    shift: u32,
    each: &mut impl FnMut(usize, T),
) {
    // The count is looked at first because a read is cheaper than a failed unwrap.
    match node.filter(|node| Arc::strong_count(node) == 1).map(Arc::try_unwrap) {
        Some(Ok(Node::Leaf(items))) => {
            let items = items.into_iter().enumerate();
            items.for_each(|(at, item)| item.into_iter().for_each(|item| each(base + at, item)));
        }
        Some(Ok(Node::Branch(children))) => {
            for (at, child) in children.into_iter().enumerate().filter(|it| it.1.is_some()) {
                dismantle(child, base + (at << shift), shift - BITS, each);
            }
        }
        _ => {}
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn copies_behave_as_vectors_and_leave_their_originals_alone() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut copies = vec![(Tree::default(), Vec::new())];
        for _ in 0..200 {
            let (tree, mut plain) = copies[rng.usize(copies.len() / 2..copies.len())].clone();
            let (old_len, len) =
                (plain.len(), plain.len() + rng.usize(..300) * rng.usize(..2) / rng.usize(1..60));
            plain.resize(len, 0);
            let changed: Vec<_> = (0..len).filter(|&i| i >= old_len || rng.u8(..50) == 0).collect();
            changed.iter().for_each(|&index| plain[index] = rng.u32(..));
            copies.push((tree.with(len, changed.iter().map(|&i| (i, plain[i]))), plain));
        }
        for (mut tree, plain) in copies {
            assert!(plain.iter().enumerate().all(|(index, item)| tree.at(index) == item));
            tree.dismantle(|index, item| assert_eq!(item, plain[index]));
        }
    }

    #[test]
    fn dismantling_yields_only_the_leaves_that_were_replaced() {
        let mut old = Tree::default().with(1000, (0..1000).map(|index| (index, index)));
        let new = old.with(1000, [(500, 0)].into_iter());
        let mut yielded = Vec::new();
        old.dismantle(|index, _| yielded.push(index));
        assert!(yielded.len() == FAN && yielded.contains(&500), "{yielded:?}");
        assert_eq!((*new.at(500), *new.at(501)), (0, 501));
    }
}
