//! The settings that a scheduler keeps after it is built.

use std::time::Duration;

/// Which waiting job goes first. In every order, jobs that are handed out again go before the
/// rest, and a job that has no room yet lets the next one pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The one that came first.
    FirstCome,
    /// The highest [priority](crate::Priority), and within it the one that came first.
    #[default]
    Priority,
    /// The shortest, as predicted when it was submitted. Times within the same power of two, from
    /// a microsecond to 18 minutes, go by arrival.
    ShortestFirst,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) capacity: usize,
    pub(super) order: Order,
    pub(super) patience: u64,
    pub(super) timeout: Duration,
    pub(super) retries: u32,
}

impl Default for Settings {
    fn default() -> Self {
        let timeout = Duration::from_secs(30);
        Self { capacity: 1_000, order: Order::default(), patience: 32, timeout, retries: 3 }
    }
}
