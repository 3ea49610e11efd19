//! An immutable sparse array. A changed copy shares all but one path with the original.

use crate::sync::{Arc, LOOM};

const BITS: u32 = if LOOM { 1 } else { 4 };
const FAN: usize = 1 << BITS;

pub(super) struct Tree<T> {
    root: Option<Link<T>>,
    /// The levels of branches above the leaves.
    height: u32,
}

enum Link<T> {
    Branch(Arc<[Option<Link<T>>; FAN]>),
    Leaf(Arc<T>),
}

impl<T> Tree<T> {
    pub(super) fn new() -> Self {
        Self { root: None, height: 0 }
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        let mut shift = self.height * BITS;
        let mut link = self.root.as_ref().filter(|_| index >> shift == 0)?;
        loop {
            match link {
                Link::Leaf(value) => return Some(value),
                Link::Branch(children) => {
                    shift -= BITS;
                    link = children[(index >> shift) % FAN].as_ref()?;
                }
            }
        }
    }

    /// A copy that has `value` at `index`.
    pub(super) fn with(&self, index: usize, value: Option<T>) -> Self {
        let Self { mut root, mut height } = self.clone();
        while index >> (height * BITS) != 0 {
            root = Some(Link::Branch(Arc::new(std::array::from_fn(|_| root.take()))));
            height += 1;
        }
        let leaf = value.map(|value| Link::Leaf(Arc::new(value)));
        Self { root: replace(root.as_ref(), height, index, leaf), height }
    }
}

fn replace<T>(
    link: Option<&Link<T>>,
    height: u32,
    index: usize,
    leaf: Option<Link<T>>,
) -> Option<Link<T>> {
    let Some(below) = height.checked_sub(1) else { return leaf };
    let child = |at: usize| match link {
        Some(Link::Branch(children)) => children[at].as_ref(),
        _ => None,
    };
    let path = (index >> (below * BITS)) % FAN;
    let mut changed = replace(child(path), below, index, leaf);
    let children =
        std::array::from_fn(|at| if at == path { changed.take() } else { child(at).cloned() });
    children.iter().any(Option::is_some).then(|| Link::Branch(Arc::new(children)))
}

impl<T> Clone for Tree<T> {
    fn clone(&self) -> Self {
        Self { root: self.root.clone(), height: self.height }
    }
}

impl<T> Clone for Link<T> {
    fn clone(&self) -> Self {
        match self {
            Self::Branch(children) => Self::Branch(children.clone()),
            Self::Leaf(value) => Self::Leaf(value.clone()),
        }
    }
}
