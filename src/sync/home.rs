//! Small numbers that tell living threads apart, so that each can keep to memory of its own.

use super::AtomicU64;
use super::Ordering::{Acquire, Relaxed, Release};

/// The most threads that have a home at once.
pub(super) const HOMES: usize = u64::BITS as usize;

/// A bit for each home that a thread has.
#[derive(Debug, Default)]
pub struct Homes(AtomicU64);

impl Homes {
    /// Takes the lowest home that is free, if one is.
    pub fn take(&self) -> Option<usize> {
        let take = |taken: u64| taken.checked_add(1).map(|next| taken | next);
        // Acquire: pairs with `give_back`, so a thread finds what the last one left in its home.
        let taken = self.0.fetch_update(Acquire, Relaxed, take).ok()?;
        Some(taken.trailing_ones() as usize)
    }

    /// Frees a `home` that was taken.
    pub fn give_back(&self, home: usize) {
        // Release: pairs with `take`.
        self.0.fetch_and(!(1 << home), Release);
    }
}

/// The calling thread's number. If it is below [`HOMES`], no other living thread has it. It changes
/// once at most, as the thread ends.
#[cfg(not(paceline_loom))]
#[inline]
pub(crate) fn home() -> usize {
    use std::cell::Cell;

    const UNKNOWN: usize = usize::MAX;
    static ALL: Homes = Homes(AtomicU64::new(0));
    thread_local! {
        static HOME: Cell<usize> = const { Cell::new(UNKNOWN) };
        static TENANT: Tenant = const { Tenant };
    }

    /// Gives the home back when its thread ends. Later destructors of that thread go without.
    struct Tenant;

    impl Drop for Tenant {
        fn drop(&mut self) {
            if let home @ ..HOMES = HOME.replace(homeless()) {
                ALL.give_back(home);
            }
        }
    }

    fn homeless() -> usize {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: the numbers only spread threads out.
        HOMES + usize::from(NEXT.fetch_add(1, Relaxed) as u16)
    }

    #[cold]
    fn settle() -> usize {
        HOME.set(TENANT.try_with(|_| ALL.take()).ok().flatten().unwrap_or_else(homeless));
        HOME.get()
    }

    match HOME.get() {
        UNKNOWN => settle(),
        home => home,
    }
}

/// loom runs all threads on one, so none has a home. A model takes one from [`Homes`] by itself.
#[cfg(paceline_loom)]
pub(crate) fn home() -> usize {
    HOMES
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread::{scope, spawn};

    use super::*;

    #[test]
    fn no_two_living_threads_share_a_home_and_those_that_end_give_theirs_back() {
        let all_there = Barrier::new(HOMES + 8);
        let numbers = scope(|scope| {
            let live = || (home(), all_there.wait()).0;
            let threads = Vec::from_iter((0..HOMES + 8).map(|_| scope.spawn(live)));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().unwrap()))
        });
        let homes = Vec::from_iter(numbers.into_iter().filter(|&number| number < HOMES));
        assert_eq!(HashSet::<_>::from_iter(&homes).len(), homes.len());
        // The threads of other tests may have all homes for a while.
        assert!((0..10_000).any(|_| spawn(home).join().unwrap() < HOMES));
    }
}
