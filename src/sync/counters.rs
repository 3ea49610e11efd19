//! Exact counters that most threads raise with a plain store, and on a cache line of their own.
//!
//! A thread with a low [home](super::home) is the only writer of one *stripe* of the counters. All
//! other threads share one more, and add to it atomically. Every access is relaxed: counts publish
//! nothing, and the handing over of a home orders the writers of its stripe.

use super::Ordering::Relaxed;
use super::home::{HOMES, home};
use super::{AtomicU64, LOOM};

/// Stripes for the threads of most programs.
const FEW: usize = if LOOM { 1 } else { 16 };
/// Stripes for all threads that have a home.
pub(crate) const ALL_HOMES: usize = if LOOM { 1 } else { HOMES };

/// Eight counters, each the sum of its stripes. The first `N` homes have one each, which takes 64
/// bytes, and which every reading visits.
#[derive(Debug)]
pub struct StripedCounters<const N: usize = FEW> {
    own: [Stripe; N],
    shared: Stripe,
}

#[derive(Debug, Default)]
#[repr(align(64))]
struct Stripe([AtomicU64; 8]);

impl<const N: usize> StripedCounters<N> {
    /// Adds to the counter `at`.
    #[inline]
    pub(crate) fn add(&self, at: usize, amount: u64) {
        self.add_from(home(), at, amount);
    }

    /// Adds to a counter of two words, `at` and the next. A reading in the instant of a carry
    /// misses it.
    #[inline]
    pub(crate) fn add_wide(&self, at: usize, amount: u64) {
        if self.add_from(home(), at, amount).checked_add(amount).is_none() {
            self.add(at + 1, 1);
        }
    }

    /// Adds for the thread that has `home`, and gives what its stripe held before.
    #[inline]
    pub fn add_from(&self, home: usize, at: usize, amount: u64) -> u64 {
        let Some(Stripe(own)) = self.own.get(home) else {
            return self.shared.0[at].fetch_add(amount, Relaxed);
        };
        let before = own[at].load(Relaxed);
        own[at].store(before.wrapping_add(amount), Relaxed);
        before
    }

    /// The parts of some counters that are in the calling thread's stripe.
    #[inline]
    pub(crate) fn own_parts<const M: usize>(&self, at: [usize; M]) -> [u64; M] {
        let Stripe(stripe) = self.own.get(home()).unwrap_or(&self.shared);
        at.map(|at| stripe[at].load(Relaxed))
    }

    /// The counter `at`.
    pub fn sum(&self, at: usize) -> u64 {
        self.parts(at).fold(0, u64::saturating_add)
    }

    /// The counter that [`add_wide`](Self::add_wide) raises.
    pub(crate) fn sum_wide(&self, at: usize) -> u128 {
        self.parts(at).map(u128::from).sum::<u128>() + (u128::from(self.sum(at + 1)) << 64)
    }

    fn parts(&self, at: usize) -> impl Iterator<Item = u64> {
        self.own.iter().chain([&self.shared]).map(move |stripe| stripe.0[at].load(Relaxed))
    }
}

impl<const N: usize> Default for StripedCounters<N> {
    fn default() -> Self {
        const { assert!(N <= HOMES, "higher numbers are not a thread's own") };
        Self { own: std::array::from_fn(|_| Stripe::default()), shared: Stripe::default() }
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;

    #[test]
    fn threads_with_and_without_stripes_lose_no_count_and_no_carry() {
        fn check<const N: usize>() {
            let counters = StripedCounters::<N>::default();
            let count = || {
                for _ in 0..10_000 {
                    counters.add(0, 1);
                    counters.add_wide(1, u64::MAX);
                }
            };
            std::thread::scope(|scope| (0..6).for_each(|_| _ = scope.spawn(count)));
            assert_eq!(counters.sum(0), 60_000);
            assert_eq!(counters.sum_wide(1), 60_000 * u128::from(u64::MAX));
        }
        check::<0>();
        check::<2>();
        check::<HOMES>();
    }
}
