//! Building a scheduler.

use std::marker::PhantomData;
use std::time::Duration;

use super::entry::MAX_RETRIES;
use super::scheduler::Scheduler;
use super::settings::{Order, Settings};
use crate::error::{Result, require};
use crate::scheduler::Fleet;

/// The settings of a [`Scheduler`].
#[derive(Debug)]
#[must_use]
pub struct SchedulerBuilder<T> {
    fleet: Fleet,
    settings: Settings,
    payload: PhantomData<fn() -> T>,
}

impl<T> Scheduler<T> {
    /// Settings for a new scheduler.
    pub fn builder(fleet: &Fleet) -> SchedulerBuilder<T> {
        SchedulerBuilder::new(fleet)
    }
}

impl<T> SchedulerBuilder<T> {
    fn new(fleet: &Fleet) -> Self {
        Self { fleet: fleet.clone(), settings: Settings::default(), payload: PhantomData }
    }

    /// The most jobs that are waiting or running at once. Running ones count so that there is
    /// always room to take one back. The default is 1,000.
    pub fn capacity(mut self, jobs: usize) -> Self {
        self.settings.capacity = jobs;
        self
    }

    /// Which job goes first. The default is by priority.
    pub fn order(mut self, order: Order) -> Self {
        self.settings.order = order;
        self
    }

    /// Keeps every job from starving: after this many jobs in order, one goes out of order, from
    /// each priority or class of time in turn. The default is 32; `u64::MAX` keeps a strict order.
    pub fn patience(mut self, jobs: u64) -> Self {
        self.settings.patience = jobs;
        self
    }

    /// The time from submission within which a job must end, unless it has a timeout of its own.
    /// The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// How often a job that failed or was lost is handed out again, up to 255. The default is 3.
    pub fn retries(mut self, retries: u32) -> Self {
        self.settings.retries = retries;
        self
    }

    /// The scheduler, or an error that names a setting outside its range.
    pub fn build(self) -> Result<Scheduler<T>> {
        let Settings { capacity, patience, timeout, retries, .. } = self.settings;
        require(capacity > 0, "capacity", capacity, "at least 1")?;
        require(patience > 0, "patience", patience, "at least 1")?;
        require(!timeout.is_zero(), "timeout", timeout, "more than zero")?;
        require(retries <= MAX_RETRIES, "retries", retries, "at most 255")?;
        Ok(Scheduler::with(self.fleet, self.settings))
    }
}
