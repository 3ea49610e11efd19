//! A [`Swap`] whose readers keep the value that they last loaded, so that a look at one that has
//! not changed takes no atomic write.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use arc_swap::{ArcSwap, Cache};

use super::backend::Swap;
use super::home::home;

/// The homes whose threads keep a value. The others load it each time.
const KEEPERS: usize = 16;

/// For a value that seldom changes, and that may outlive its replacement: each keeper holds on to
/// it until that thread, or the next with its home, looks again.
pub(crate) struct CachedSwap<T> {
    swap: Arc<Swap<T>>,
    kept: Box<[Kept<T>; KEEPERS]>,
}

#[repr(align(64))]
struct Kept<T>(RefCell<Option<Cache<Source<T>, Arc<T>>>>);

// SAFETY: only `CachedSwap::with` reaches a cell through a shared reference, and only that of the
// calling thread's home, which no other living thread has. A thread keeps its home throughout that
// call, and handing it over orders all its accesses before those of the next thread. So a cell is
// sent from thread to thread, which these bounds allow, and never shared.
unsafe impl<T: Send + Sync> Sync for Kept<T> {}

/// What a cache loads from.
struct Source<T>(Arc<Swap<T>>);

impl<T> Deref for Source<T> {
    type Target = ArcSwap<T>;

    #[inline]
    fn deref(&self) -> &ArcSwap<T> {
        &self.0.0
    }
}

impl<T> CachedSwap<T> {
    pub(crate) fn new(value: T) -> Self {
        let kept = Box::new(std::array::from_fn(|_| Kept(RefCell::new(None))));
        Self { swap: Arc::new(Swap::new(value)), kept }
    }

    /// Shows `look` the value. It may miss a swap that does not happen before it, as a relaxed read
    /// may.
    #[inline(always)]
    pub(crate) fn with<R>(&self, look: impl FnOnce(&Arc<T>) -> R) -> R {
        // The cell is in use if a `look` has come back here.
        let mut kept = self.kept.get(home()).and_then(|kept| kept.0.try_borrow_mut().ok());
        let loaded;
        look(match &mut kept {
            Some(kept) => kept.get_or_insert_with(|| Cache::new(Source(self.swap.clone()))).load(),
            None => {
                loaded = self.swap.load();
                &loaded
            }
        })
    }
}

impl<T> Deref for CachedSwap<T> {
    type Target = Swap<T>;

    #[inline]
    fn deref(&self) -> &Swap<T> {
        &self.swap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_sees_each_swap_also_from_within_another_and_lets_the_old_value_go() {
        let cached = CachedSwap::new(0);
        let first = cached.with(|outer| {
            cached.update(|it| it + 1);
            assert_eq!((**outer, cached.with(|inner| **inner)), (0, 1));
            Arc::downgrade(outer)
        });
        assert_eq!(cached.with(|it| **it), 1);
        assert_eq!(first.strong_count(), 0);
    }
}
