//! The address of one cell, which spares a hot path the chain of loads that leads to it.

#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr::NonNull;

use crate::sync::Arc;

/// One cell, and a value that its clones share. It is two words, so an array of them stays small.
pub(crate) struct Pinned<C, T = ()> {
    /// Points into the page of `held`, which never moves.
    cell: NonNull<C>,
    held: Arc<(std::sync::Arc<[C]>, T)>,
}

// SAFETY: it stands for a `&C` beside an `Arc` of `C`s and a `T`, which these bounds make `Send`.
unsafe impl<C: Send + Sync, T: Send + Sync> Send for Pinned<C, T> {}
// SAFETY: likewise.
unsafe impl<C: Send + Sync, T: Send + Sync> Sync for Pinned<C, T> {}

impl<C, T> Pinned<C, T> {
    pub(super) fn new(page: std::sync::Arc<[C]>, offset: usize, value: T) -> Self {
        Self { cell: NonNull::from(&page[offset]), held: Arc::new((page, value)) }
    }

    #[inline]
    pub(crate) fn value(&self) -> &T {
        &self.held.1
    }
}

impl<C, T> Deref for Pinned<C, T> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        // SAFETY: `held` keeps the page alive, and while it does nobody can borrow that mutably.
        unsafe { self.cell.as_ref() }
    }
}

impl<C, T> Clone for Pinned<C, T> {
    fn clone(&self) -> Self {
        Self { cell: self.cell, held: self.held.clone() }
    }
}
