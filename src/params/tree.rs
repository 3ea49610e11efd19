//! An immutable array whose copies share what they have in common.
//!
//! A changed copy rebuilds only the paths to the changed items, so a push to one tensor costs
//! about the same in a model of 10,000 as in a model of two.

use std::iter::Peekable;

use crate::sync::{Arc, LOOM};

const BITS: u32 = if LOOM { 1 } else { 4 };
const FAN: usize = 1 << BITS;

#[derive(Debug)]
pub(super) struct Tree<T> {
    top: Option<Arc<Node<T>>>,
    /// The bits of an index that the nodes below the top consume.
    shift: u32,
}

#[derive(Debug)]
enum Node<T> {
    Leaf([Option<T>; FAN]),
    Branch([Option<Arc<Node<T>>>; FAN]),
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self { top: None, shift: 0 }
    }
}

impl<T> Clone for Tree<T> {
    fn clone(&self) -> Self {
        Self { top: self.top.clone(), shift: self.shift }
    }
}

impl<T: Clone> Tree<T> {
    /// The item at `index`, which must have been set.
    #[inline]
    pub(super) fn at(&self, index: usize) -> &T {
        let (mut node, mut shift) = (&self.top, self.shift);
        loop {
            match node.as_deref() {
                Some(Node::Branch(children)) => node = &children[(index >> shift) % FAN],
                Some(Node::Leaf(items)) => match &items[index % FAN] {
                    Some(item) => return item,
                    None => break,
                },
                None => break,
            }
            shift -= BITS;
        }
        unreachable!("every tensor of a layout has an item")
    }

    /// A copy with room for `len` items, and with `changes`, whose indices ascend.
    pub(super) fn with(&self, len: usize, changes: impl Iterator<Item = (usize, T)>) -> Self {
        if len.saturating_sub(1) >> self.shift >= FAN {
            let mut children = [const { None }; FAN];
            children[0].clone_from(&self.top);
            let top = Some(Arc::new(Node::Branch(children)));
            return Self { top, shift: self.shift + BITS }.with(len, changes);
        }
        let mut changes = changes.peekable();
        if changes.peek().is_none() {
            return self.clone();
        }
        let top = Some(rebuild(self.top.as_deref(), 0, self.shift, &mut changes));
        Self { top, shift: self.shift }
    }

    /// A copy with only the items at `indices`, which ascend.
    pub(super) fn only(&self, indices: impl Iterator<Item = usize>) -> Self {
        let empty = Self { top: None, shift: self.shift };
        empty.with(0, indices.map(|index| (index, self.at(index).clone())))
    }

    /// Drops the tree, handing `each` the items of those nodes that no other tree shares.
    pub(super) fn dismantle(self, mut each: impl FnMut(usize, T)) {
        dismantle(self.top, 0, self.shift, &mut each);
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
            let (old_len, len) = (plain.len(), plain.len() + rng.usize(..300) * rng.usize(..2));
            plain.resize(len, 0);
            let changed: Vec<_> = (0..len).filter(|&i| i >= old_len || rng.u8(..50) == 0).collect();
            changed.iter().for_each(|&index| plain[index] = rng.u32(..));
            copies.push((tree.with(len, changed.iter().map(|&i| (i, plain[i]))), plain));
        }
        for (tree, plain) in copies {
            assert!(plain.iter().enumerate().all(|(index, item)| tree.at(index) == item));
            tree.dismantle(|index, item| assert_eq!(item, plain[index]));
        }
    }

    #[test]
    fn dismantling_yields_only_the_leaves_that_were_replaced() {
        let old = Tree::default().with(1000, (0..1000).map(|index| (index, index)));
        let new = old.with(1000, [(500, 0)].into_iter());
        let mut yielded = Vec::new();
        old.dismantle(|index, _| yielded.push(index));
        assert!(yielded.len() == FAN && yielded.contains(&500), "{yielded:?}");
        assert_eq!((*new.at(500), *new.at(501)), (0, 501));
    }
}
