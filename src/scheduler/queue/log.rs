//! An ordered list that threads append to and walk in place.
//!
//! A queue that can only be popped has to take out a job to learn that it must wait, and then has
//! nowhere to put it back. Here nothing is taken out: an item goes stale by itself, when its job
//! moves on, and never becomes live again.
//!
//! An item may be kept for longer than it is live, and a second kind of walk finds those.
//!
//! An append sets the first empty slot of the page, so the filled slots are always a prefix, and a
//! full page never changes. Whoever finds it full swaps in a new one that starts with the items
//! still kept. No step waits for another thread.

use crate::simd::prefetch_address;
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Arc, AtomicUsize, CachePadded, LOOM, OnceBox, Swap};

/// The room in a new page, besides twice its items.
const SPARE: usize = if LOOM { 2 } else { 128 };

/// The items that a walk is for. One that has left either set never comes back to it.
#[derive(Clone, Copy)]
pub(super) enum Which {
    Live,
    /// Those, and the others that move on to a new page.
    Kept,
}

pub(super) trait Item: Clone {
    /// What a walk is shown.
    type Found;
    /// `None` unless the item is one of `which`.
    fn get(&self, which: Which) -> Option<Self::Found>;
    /// Starts to bring what it points to into the cache.
    fn prefetch(&self);
}

struct Page<I> {
    slots: Box<[OnceBox<I>]>,
    /// For each kind of walk, it can pass all slots from `i` up to `skips[i]`, if that is larger.
    /// Relaxed: any value that was ever written stays true.
    skips: [Box<[AtomicUsize]>; 2],
    /// All slots before this one are filled.
    tail: CachePadded<AtomicUsize>,
}

impl<I> Page<I> {
    fn new(items: Vec<I>) -> Self {
        let (filled, room) = (items.len(), 2 * items.len() + SPARE);
        let slots = items.into_iter().map(|item| OnceBox::with_value(Box::new(item)));
        Self {
            slots: slots.chain((filled..room).map(|_| OnceBox::new())).collect(),
            skips: [(); 2].map(|()| (0..room).map(|_| AtomicUsize::new(0)).collect()),
            tail: AtomicUsize::new(filled).into(),
        }
    }
}

pub(super) struct Log<I>(Swap<Page<I>>);

impl<I: Item> Log<I> {
    pub(super) fn new() -> Self {
        Self(Swap::new(Page::new(Vec::new())))
    }

    pub(super) fn push(&self, item: I) {
        let mut item = Box::new(item);
        loop {
            let page = self.0.load();
            // Acquire and release: the slots that the tail leads past must not look empty below,
            // or the new page would lack their items.
            for at in page.tail.load(Acquire)..page.slots.len() {
                match page.slots[at].set(item) {
                    Ok(()) => return page.tail.store(at + 1, Release),
                    Err(back) => item = back,
                }
            }
            let mut kept = Vec::new();
            page.walk(Which::Kept, |item, _| -> Option<()> {
                kept.push(item.clone());
                None
            });
            self.0.compare_and_swap(&page, Arc::new(Page::new(kept)));
        }
    }

    /// Shows `visit` the live items, oldest first, until it gives a result.
    #[inline]
    pub(super) fn find<R>(&self, mut visit: impl FnMut(I::Found) -> Option<R>) -> Option<R> {
        self.0.load().walk(Which::Live, |_, found| visit(found))
    }

    /// Shows `visit` every item that is kept, oldest first.
    pub(super) fn for_each_kept(&self, mut visit: impl FnMut(I::Found)) {
        self.0.load().walk(Which::Kept, |_, found| -> Option<()> {
            visit(found);
            None
        });
    }
}

impl<I: Item> Page<I> {
    #[inline]
    fn walk<R>(&self, which: Which, mut visit: impl FnMut(&I, I::Found) -> Option<R>) -> Option<R> {
        let (skips, mut from) = (&self.skips[which as usize], 0);
        loop {
            let skip = skips.get(from)?;
            let known = skip.load(Relaxed).max(from);
            let mut at = known;
            let found = loop {
                let Some(item) = self.slots.get(at).and_then(OnceBox::get) else { break None };
                match item.get(which) {
                    Some(found) => break Some((item, found)),
                    None => at = skips[at].load(Relaxed).max(at + 1),
                }
            };
            if at > known {
                skip.store(at, Relaxed);
            }
            let (item, found) = found?;
            self.prefetch_after(at);
            if let Some(result) = visit(item, found) {
                return Some(result);
            }
            from = at + 1;
        }
    }

    /// Another thread wrote the items, so each costs a chain of cache misses unless asked for early.
    #[inline]
    fn prefetch_after(&self, at: usize) {
        // Under loom these loads would only add interleavings.
        let item = |ahead: usize| self.slots.get(at + ahead).filter(|_| !LOOM)?.get();
        item(1).inspect(|next| next.prefetch());
        item(2).inspect(|later| prefetch_address::<I>(*later));
    }
}
