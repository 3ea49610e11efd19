//! A persistent radix trie: an immutable sparse array whose copies share what they have in common.
//!
//! A changed copy rebuilds only the paths to the changed items. Each leaf on such a path is copied
//! whole, so a large item belongs in an `Arc`.

use std::iter::{Peekable, once};

use crate::sync::{Arc, LOOM};

const BITS: u32 = if LOOM { 1 } else { 4 };
/// The items of a leaf, and the children of a branch.
pub(crate) const FAN: usize = 1 << BITS;

#[derive(Clone, Debug)]
pub(crate) struct Trie<T> {
    top: Option<Arc<Node<T>>>,
    /// The bits of an index that the nodes below the top consume.
    shift: u32,
}

#[derive(Debug)]
enum Node<T> {
    Leaf([Option<T>; FAN]),
    Branch([Option<Arc<Node<T>>>; FAN]),
}

impl<T: Clone> Trie<T> {
    pub(crate) fn new() -> Self {
        Self { top: None, shift: 0 }
    }

    /// A trie of one leaf.
    pub(crate) fn leaf(items: [Option<T>; FAN]) -> Self {
        Self { top: Some(Arc::new(Node::Leaf(items))), shift: 0 }
    }

    /// An empty trie with as much room as this one.
    pub(crate) fn cleared(&self) -> Self {
        Self { top: None, shift: self.shift }
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        let mut shift = self.shift;
        let mut node = self.top.as_deref().filter(|_| index >> shift < FAN)?;
        loop {
            match node {
                Node::Branch(children) => node = children[(index >> shift) % FAN].as_deref()?,
                Node::Leaf(items) => return items[index % FAN].as_ref(),
            }
            shift -= BITS;
        }
    }

    /// A copy that has `item` at `index`.
    pub(crate) fn with(&self, index: usize, item: Option<T>) -> Self {
        self.with_all(index + 1, once((index, item)))
    }

    /// A copy with room for at least `len` items, and with `changes`, whose indices ascend.
    #[inline]
    pub(crate) fn with_all(
        &self,
        len: usize,
        changes: impl Iterator<Item = (usize, Option<T>)>,
    ) -> Self {
        let Self { mut top, mut shift } = self.clone();
        while len.saturating_sub(1) >> shift >= FAN {
            let children = std::array::from_fn(|at| top.take_if(|_| at == 0));
            (top, shift) = (Some(Arc::new(Node::Branch(children))), shift + BITS);
        }
        let mut changes = changes.peekable();
        if changes.peek().is_some() {
            top = Some(rebuild(top.as_deref(), 0, shift, &mut changes));
        }
        Self { top, shift }
    }

    /// Empties the trie, handing `each` the items that are not in a node that another trie shares.
    #[inline(always)]
    pub(crate) fn dismantle(&mut self, each: &mut impl FnMut(usize, T)) {
        dismantle(self.top.take(), 0, self.shift, each);
    }
}

/// A changed copy of `old`, the node whose indices start at `base`.
fn rebuild<T: Clone>(
    old: Option<&Node<T>>,
    base: usize,
    shift: u32,
    changes: &mut Peekable<impl Iterator<Item = (usize, Option<T>)>>,
) -> Arc<Node<T>> {
    if shift == 0 {
        return Arc::new(Node::Leaf(std::array::from_fn(|at| {
            match (changes.next_if(|(index, _)| *index == base + at), old) {
                (Some((_, item)), _) => item,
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
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn copies_behave_as_maps_and_leave_their_originals_alone() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut copies = vec![(Trie::new(), BTreeMap::new())];
        for round in 1..300 {
            let (trie, mut map) = copies[rng.usize(copies.len() / 2..copies.len())].clone();
            let (index, item) = (rng.usize(..round * 2), rng.bool().then_some(round));
            map.insert(index, item);
            copies.push((trie.with(index, item), map));
        }
        for (trie, map) in copies {
            // Also beyond the trie's room, where an index must not wrap.
            assert!((0..5000).all(|at| trie.get(at) == map.get(&at).and_then(Option::as_ref)));
        }
    }
}
