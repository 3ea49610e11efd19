//! loom's atomics, wrapped so that `loom-tests/weaken.py` can weaken one call in one build.
//!
//! | `PACELINE_WEAKEN` | effect |
//! |---|---|
//! | not set | none |
//! | `trace` | prints the place of each call, the first time that it is reached |
//! | `src/clock.rs:79:52 acquire` | takes that [`Strength`] from the call at that place |

use std::collections::HashSet;
use std::ops::Deref;
use std::panic::Location;
use std::sync::{LazyLock, Mutex};

use loom::sync::atomic as loom_atomic;

use crate::sync::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};

/// What a call can lose.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strength {
    Acquire,
    Release,
    /// Its place in the one order of sequentially consistent operations.
    SeqCst,
    /// The ordering of a compare-and-swap that fails.
    Failure,
    /// The atomicity of a comparison and the write that it guards.
    Guard,
}

enum Plan {
    Trace(Mutex<HashSet<&'static Location<'static>>>),
    Weaken { file: String, line: u32, column: u32, strength: Strength },
}

static PLAN: LazyLock<Option<Plan>> = LazyLock::new(|| {
    let text = std::env::var("PACELINE_WEAKEN").ok()?;
    Some(Plan::parse(&text).expect("PACELINE_WEAKEN is `trace` or `FILE:LINE:COLUMN STRENGTH`"))
});

impl Plan {
    fn parse(text: &str) -> Option<Self> {
        let [file, line, column, strength] = text.split([':', ' ']).collect::<Vec<_>>()[..] else {
            return (text == "trace").then(|| Self::Trace(Mutex::default()));
        };
        let strength = match strength {
            "acquire" => Strength::Acquire,
            "release" => Strength::Release,
            "seqcst" => Strength::SeqCst,
            "failure" => Strength::Failure,
            "guard" => Strength::Guard,
            _ => return None,
        };
        let (line, column) = (line.parse().ok()?, column.parse().ok()?);
        Some(Self::Weaken { file: file.into(), line, column, strength })
    }
}

/// What the calling site has lost in this process.
#[track_caller]
pub(super) fn lost() -> Option<Strength> {
    let site = Location::caller();
    match PLAN.as_ref()? {
        Plan::Trace(seen) => {
            if seen.lock().unwrap().insert(site) {
                eprintln!("reached {site}");
            }
            None
        }
        Plan::Weaken { file, line, column, strength } => {
            let here = (site.line(), site.column()) == (*line, *column);
            (here && site.file().ends_with(file)).then_some(*strength)
        }
    }
}

/// What is left of `order` at the calling site. `unordered` is what `SeqCst` falls back to there.
#[track_caller]
fn left(order: Ordering, unordered: Ordering) -> Ordering {
    match (lost(), order) {
        (Some(Strength::SeqCst), SeqCst) => unordered,
        (Some(Strength::Acquire), AcqRel) => Release,
        (Some(Strength::Release), AcqRel) => Acquire,
        (Some(Strength::Acquire), Acquire) | (Some(Strength::Release), Release) => Relaxed,
        _ => order,
    }
}

/// The same for the two orderings of a compare-and-swap.
#[track_caller]
fn both_left(success: Ordering, failure: Ordering) -> (Ordering, Ordering) {
    let failure = if lost() == Some(Strength::Failure) { Relaxed } else { left(failure, Acquire) };
    (left(success, AcqRel), failure)
}

#[track_caller]
pub(crate) fn fence(order: Ordering) {
    match left(order, AcqRel) {
        Relaxed => {}
        order => loom_atomic::fence(order),
    }
}

/// A method that is not listed is loom's own, and the script finds its calls never reached.
macro_rules! atomic {
    ($name:ident $(<$t:ident>)?, $value:ty, $($modify:ident),*) => {
        #[derive(Debug)]
        pub(crate) struct $name$(<$t>)?(loom_atomic::$name$(<$t>)?);

        #[allow(dead_code, reason = "not every type needs every method")]
        impl$(<$t>)? $name$(<$t>)? {
            pub(crate) fn new(value: $value) -> Self {
                Self(loom_atomic::$name::new(value))
            }

            #[track_caller]
            pub(crate) fn load(&self, order: Ordering) -> $value {
                self.0.load(left(order, Acquire))
            }

            #[track_caller]
            pub(crate) fn store(&self, value: $value, order: Ordering) {
                self.0.store(value, left(order, Release));
            }

            $(#[track_caller]
            pub(crate) fn $modify(&self, value: $value, order: Ordering) -> $value {
                self.0.$modify(value, left(order, AcqRel))
            })*

            #[track_caller]
            pub(crate) fn compare_exchange(
                &self,
                current: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                if lost() == Some(Strength::Guard) {
                    return self.fetch_update(success, failure, |it| (it == current).then_some(new));
                }
                let (success, failure) = both_left(success, failure);
                self.0.compare_exchange(current, new, success, failure)
            }

            #[track_caller]
            pub(crate) fn compare_exchange_weak(
                &self,
                current: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                self.compare_exchange(current, new, success, failure)
            }

            #[track_caller]
            pub(crate) fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut next: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                if lost() == Some(Strength::Guard) {
                    let old = self.0.load(failure);
                    self.0.swap(next(old).ok_or(old)?, success);
                    return Ok(old);
                }
                let (success, failure) = both_left(success, failure);
                self.0.fetch_update(success, failure, next)
            }
        }

        impl$(<$t>)? Default for $name$(<$t>)? {
            fn default() -> Self {
                Self(Default::default())
            }
        }

        impl$(<$t>)? From<$value> for $name$(<$t>)? {
            fn from(value: $value) -> Self {
                Self::new(value)
            }
        }

        impl$(<$t>)? Deref for $name$(<$t>)? {
            type Target = loom_atomic::$name$(<$t>)?;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    };
}

atomic!(AtomicBool, bool, swap, fetch_and, fetch_or);
atomic!(AtomicPtr<T>, *mut T, swap);
atomic!(AtomicU64, u64, swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_max, fetch_min);
atomic!(AtomicUsize, usize, swap, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_max, fetch_min);
