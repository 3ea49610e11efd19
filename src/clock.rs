//! Monotonic time that tests and simulations can control.
//!
//! ```
//! use std::time::Duration;
//! use paceline::clock::ManualClock;
//!
//! let time = ManualClock::new();
//! let clock = time.clock();
//! let start = clock.now();
//! time.advance(Duration::from_secs(5));
//! assert_eq!(clock.now().since(start), Duration::from_secs(5));
//! ```

use std::ops::{Add, Sub};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::sync::{AtomicU64, Ordering};

/// A reading of a [`Clock`]. Every system clock in a process counts from the same moment, so
/// their readings compare; a manual clock counts from zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time {
    nanos: u64,
}

impl Time {
    /// The time that has passed since `earlier`, or zero if that is in fact later.
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.nanos.saturating_sub(earlier.nanos))
    }

    #[inline]
    pub(crate) fn from_nanos(nanos: u64) -> Self {
        Self { nanos }
    }
}

/// Saturates, some 584 years in.
impl Add<Duration> for Time {
    type Output = Time;

    #[inline]
    fn add(self, duration: Duration) -> Time {
        Time::from_nanos(self.nanos.saturating_add(nanos(duration)))
    }
}

/// Saturates, at the clock's start.
impl Sub<Duration> for Time {
    type Output = Time;

    #[inline]
    fn sub(self, duration: Duration) -> Time {
        Time::from_nanos(self.nanos.saturating_sub(nanos(duration)))
    }
}

/// A duration in nanoseconds, saturating.
#[inline]
pub(crate) fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

/// A source of [`Time`]: the system's monotonic clock (the default), or a [`ManualClock`].
#[derive(Clone, Debug)]
pub struct Clock(TimeSource);

#[derive(Clone, Debug)]
enum TimeSource {
    System { origin: u64 },
    Manual(ManualClock),
}

impl Clock {
    /// The system's monotonic clock.
    pub fn system() -> Self {
        static ORIGIN: OnceLock<u64> = OnceLock::new();
        Self(TimeSource::System { origin: *ORIGIN.get_or_init(monotonic_nanos) })
    }

    /// The current time. It never goes back.
    #[inline]
    pub fn now(&self) -> Time {
        Time::from_nanos(match &self.0 {
            TimeSource::System { origin } => monotonic_nanos().saturating_sub(*origin),
            // Acquire: pairs with the release in `ManualClock::advance`.
            TimeSource::Manual(manual) => manual.nanos.load(Ordering::Acquire),
        })
    }
}

/// The clock behind `Instant`, without its checked arithmetic, which adds a tenth to a reading.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
#[allow(unsafe_code)]
#[inline]
fn monotonic_nanos() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`. It cannot fail for this clock, and would leave zero.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    (time.tv_sec as u64).wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec as u64)
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn monotonic_nanos() -> u64 {
    static START: OnceLock<std::time::Instant> = OnceLock::new();
    nanos(START.get_or_init(std::time::Instant::now).elapsed())
}

impl Default for Clock {
    fn default() -> Self {
        Self::system()
    }
}

/// Time that moves only when told to. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct ManualClock {
    nanos: Arc<AtomicU64>,
}

impl ManualClock {
    /// A clock that stands at zero.
    pub fn new() -> Self {
        Self::default()
    }

    /// A [`Clock`] that reads this time.
    pub fn clock(&self) -> Clock {
        Clock(TimeSource::Manual(self.clone()))
    }

    /// Moves the time forward.
    pub fn advance(&self, by: Duration) {
        // Release: pairs with the acquire in `Clock::now`, so whoever reads the new time also
        // sees what happened before it. The closure never declines.
        let _ = self.nanos.fetch_update(Ordering::Release, Ordering::Relaxed, |now| {
            Some(now.saturating_add(nanos(by)))
        });
    }
}
