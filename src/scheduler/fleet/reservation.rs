//! The guard of a placement.

use std::time::Duration;

use super::data::Device;
use super::load::LoadWord;
use super::predictor::JobShape;
use super::record::{Counter, Pledge};
use crate::clock::Time;
use crate::scheduler::job::Work;
use crate::scheduler::timing::nanos_between;
use crate::sync::Ordering::Relaxed;

/// A job's slot, cores and memory on a device. They are released when this is finished, failed or
/// dropped. A drop says nothing about the device, except in a panic, when it counts as a failure.
#[derive(Debug)]
#[must_use = "the device is released when this is dropped"]
pub struct Reservation {
    device: Device,
    demand: LoadWord,
    shape: JobShape,
    /// What it adds to the device's backlog, if the policy looks at that.
    pledge: Option<Pledge>,
    placed: Time,
    started: Option<Time>,
    released: bool,
}

impl Reservation {
    /// The guard for the room that `work` has just been given on `device`.
    #[inline(always)]
    pub(super) fn new(device: &Device, demand: LoadWord, work: &Work, now: Time) -> Self {
        let (device, shape) = (device.clone(), JobShape::of(work));
        let pledge = device.core().policy.predicts().then(|| device.pledge(shape));
        Self { device, demand, shape, pledge, placed: now, started: None, released: false }
    }

    /// The device that the job is to run on.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Says that the job begins to run now. Call it if jobs wait their turn on the device, or the
    /// wait is learned as part of their time. Only the first call counts.
    pub fn start(&mut self) {
        if self.started.is_none() {
            self.started = Some(self.now());
            // Relaxed: a statistic.
            self.device.history().active.fetch_add(1, Relaxed);
        }
    }

    /// Releases the device, and teaches the predictor the time since the start, or since the
    /// placement if there was none. Returns that time.
    #[inline]
    pub fn finish(mut self) -> Duration {
        let now = self.now();
        self.count_finished(now);
        Duration::from_nanos(self.succeed(now))
    }

    /// Releases the device, and holds the failure against it.
    pub fn fail(mut self) {
        self.count(Counter::Failed);
        self.blame(self.now());
    }

    #[inline]
    pub(in crate::scheduler) fn now(&self) -> Time {
        self.device.core().clock.now()
    }

    #[inline]
    pub(in crate::scheduler) fn count(&self, count: Counter) {
        self.device.count(count);
    }

    #[inline]
    pub(in crate::scheduler) fn count_finished(&self, now: Time) {
        let nanos = nanos_between(self.placed, now);
        self.device.load().counters.add_wide(Counter::Response as usize, nanos);
        self.count(Counter::Finished);
    }

    /// Learns from a success and releases, counting nothing. Gives the job's nanoseconds.
    #[inline]
    pub(in crate::scheduler) fn succeed(&mut self, now: Time) -> u64 {
        let nanos = nanos_between(self.started.unwrap_or(self.placed), now);
        self.device.learn(self.shape, nanos);
        self.device.0.data().breaker.succeeded();
        self.release(now);
        nanos
    }

    /// Learns from a failure and releases, counting nothing.
    pub(in crate::scheduler) fn blame(&mut self, now: Time) {
        self.device.0.data().breaker.failed(self.device.core().rest, self.placed, now);
        self.release(now);
    }

    #[inline]
    pub(in crate::scheduler) fn release(&mut self, now: Time) {
        self.release_at(Some(now));
    }

    #[inline(always)]
    fn release_at(&mut self, now: Option<Time>) {
        let (device, core, load) = (&self.device, self.device.core(), self.device.load());
        self.released = true;
        if let Some(pledge) = self.pledge {
            device.history().share(pledge).fetch_sub(pledge.unwrap_or(1), Relaxed);
        }
        if self.started.is_some() {
            device.history().active.fetch_sub(1, Relaxed);
        }
        device.0.data().breaker.let_out(self.placed);
        load.release(self.demand, now, &core.clock);
        core.signal.notify_in_order();
    }

    /// Ends a reservation that was dropped.
    #[inline]
    fn abandon(&mut self) {
        if std::thread::panicking() {
            self.count(Counter::Failed);
            self.blame(self.now());
        } else {
            // Only predictions need the time of every release.
            self.release_at(self.pledge.map(|_| self.now()));
        }
    }

    #[inline]
    pub(in crate::scheduler) fn is_released(&self) -> bool {
        self.released
    }
}

impl Drop for Reservation {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.released {
            self.abandon();
        }
    }
}
