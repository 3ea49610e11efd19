//! The guard of a placement.

use std::time::Duration;

use super::load::Word;
use super::predictor::Shape;
use super::record::{Count, Record};
use super::rest::Rest;
use super::{Device, DeviceData};
use crate::clock::Time;
use crate::scheduler::job::Work;
use crate::sync::{AtomicU64, Ordering::Relaxed};

/// The longest that one job adds to a backlog, so that the sum cannot overflow: some 39 hours.
const MAX_BACKLOG_NANOS: f64 = (1_u64 << 47) as f64;

/// A job's slot, cores and memory on a device. They are released when this is finished, failed or
/// dropped. A drop says nothing about the device, except in a panic, when it counts as a failure.
#[derive(Debug)]
#[must_use = "the device is released when this is dropped"]
pub struct Reservation {
    device: Device,
    demand: Word,
    shape: Shape,
    pledge: Pledge,
    placed: Time,
    started: Option<Time>,
    released: bool,
}

/// What a job adds to its device's expected work. Relaxed: it only steers placement.
#[derive(Clone, Copy, Debug)]
enum Pledge {
    /// The policy does not look at it.
    Nothing,
    Unpredicted,
    Nanos(u64),
}

impl Pledge {
    /// Adds a job of `shape` to the device's expected work.
    fn make(device: &DeviceData, shape: Shape) -> Self {
        let nanos =
            |seconds: f64| (seconds / device.model.drift() * 1e9).min(MAX_BACKLOG_NANOS) as u64;
        let seconds = device.model.seconds(shape, &device.core.rates);
        let pledge = seconds.map_or(Self::Unpredicted, |seconds| Self::Nanos(nanos(seconds)));
        pledge.word(&device.record).inspect(|(word, amount)| _ = word.fetch_add(*amount, Relaxed));
        pledge
    }

    #[inline]
    fn word(self, record: &Record) -> Option<(&AtomicU64, u64)> {
        match self {
            Self::Nothing => None,
            Self::Unpredicted => Some((&record.unpredicted, 1)),
            Self::Nanos(nanos) => Some((&record.backlog, nanos)),
        }
    }
}

impl Reservation {
    /// The guard for the room that `work` has just been given on `device`.
    #[inline(always)]
    pub(super) fn new(device: &Device, work: &Work, now: Time) -> Self {
        let (core, demand) = (device.core(), device.0.data().limits.demand(&work.needs));
        let shape = Shape::of(work);
        let pledge = if core.policy.predicts() {
            Pledge::make(device.0.data(), shape)
        } else {
            Pledge::Nothing
        };
        Self {
            device: device.clone(),
            demand,
            shape,
            pledge,
            placed: now,
            started: None,
            released: false,
        }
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
        self.succeed(now)
    }

    /// Releases the device, and holds the failure against it.
    pub fn fail(mut self) {
        self.count(Count::Failed);
        self.blame(self.now());
    }

    #[inline]
    pub(in crate::scheduler) fn now(&self) -> Time {
        self.device.core().clock.now()
    }

    #[inline]
    pub(in crate::scheduler) fn count(&self, count: Count) {
        self.device.count(count);
    }

    #[inline]
    pub(in crate::scheduler) fn count_finished(&self, now: Time) {
        self.device.history().response.add(now.since(self.placed));
        self.count(Count::Finished);
    }

    /// Learns from a success and releases, counting nothing.
    pub(in crate::scheduler) fn succeed(&mut self, now: Time) -> Duration {
        let time = now.since(self.started.unwrap_or(self.placed));
        self.device.learn(self.shape, time);
        Rest::succeeded(self.device.load(), self.device.history());
        self.release(now);
        time
    }

    /// Learns from a failure and releases, counting nothing.
    pub(in crate::scheduler) fn blame(&mut self, now: Time) {
        let device = &self.device;
        device.core().rest.failed(device.load(), device.history(), self.placed, now);
        self.release(now);
    }

    #[inline]
    pub(in crate::scheduler) fn release(&mut self, now: Time) {
        self.release_at(Some(now));
    }

    #[inline]
    fn release_at(&mut self, now: Option<Time>) {
        let (device, core, load) = (&self.device, self.device.core(), self.device.load());
        self.released = true;
        self.pledge
            .word(device.history())
            .inspect(|(word, amount)| _ = word.fetch_sub(*amount, Relaxed));
        if self.started.is_some() {
            device.history().active.fetch_sub(1, Relaxed);
        }
        load.release(self.demand, now, &core.clock);
        Rest::let_out(load, self.placed);
        core.announce(false);
    }

    #[inline]
    pub(in crate::scheduler) fn is_released(&self) -> bool {
        self.released
    }
}

impl Drop for Reservation {
    #[inline]
    fn drop(&mut self) {
        if !self.released && std::thread::panicking() {
            self.count(Count::Failed);
            self.blame(self.now());
        } else if !self.released {
            // Only predictions need the time of every release.
            self.release_at((!matches!(self.pledge, Pledge::Nothing)).then(|| self.now()));
        }
    }
}
