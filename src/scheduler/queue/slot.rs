//! A weak reference that is set once, in one word. A `OnceBox` would take an allocation for it.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::Weak;

use crate::sync::AtomicPtr;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// Null, or a pointer from `Weak::into_raw` whose count the slot owns.
pub(super) struct WeakSlot<I>(AtomicPtr<I>, PhantomData<Weak<I>>);

impl<I> WeakSlot<I> {
    pub(super) fn new(item: Option<Weak<I>>) -> Self {
        Self(AtomicPtr::new(item.map_or(null_mut(), |it| it.into_raw().cast_mut())), PhantomData)
    }

    /// Fills the slot, or hands `item` back if it is full.
    #[inline]
    pub(super) fn set(&self, item: Weak<I>) -> Result<(), Weak<I>> {
        let pointer = item.into_raw().cast_mut();
        // Release: pairs with `get`. A thread that loses reads nothing through the pointer.
        let found = self.0.compare_exchange(null_mut(), pointer, Release, Relaxed);
        // SAFETY: the pointer was not stored, so its count is still this call's.
        found.map(drop).map_err(|_| unsafe { Weak::from_raw(pointer) })
    }

    /// Shows `look` the item, if there is one.
    #[inline]
    pub(super) fn get<R>(&self, look: impl FnOnce(&Weak<I>) -> R) -> Option<R> {
        // Acquire: pairs with `set`, so the item is seen as it was made.
        let pointer = self.0.load(Acquire);
        // SAFETY: the slot owns a weak count for as long as it is borrowed, and this copy of the
        // reference is never dropped.
        (!pointer.is_null()).then(|| look(&ManuallyDrop::new(unsafe { Weak::from_raw(pointer) })))
    }
}

impl<I> Drop for WeakSlot<I> {
    fn drop(&mut self) {
        // Relaxed: whatever made this the only owner has ordered `set` before it.
        let pointer = self.0.load(Relaxed);
        if !pointer.is_null() {
            // SAFETY: the slot owns this count, and nobody can reach the slot any more.
            drop(unsafe { Weak::from_raw(pointer) });
        }
    }
}
