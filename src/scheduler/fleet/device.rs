//! The handle to one device.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::data::{Core, Device, DeviceData};
use super::load::{DeviceLimits, Load, LoadWord};
use super::predictor::{DeviceModel, JobShape};
use super::record::{Counter, DeviceRecord, JobCounts, Pledge};
use super::spec::{DeviceSpec, check_weight};
use super::status::DeviceStatus;
use super::telemetry::Telemetry;
use crate::clock::{Time, nanos};
use crate::cluster::{Node, NodeStatus};
use crate::error::Result;
use crate::scheduler::job::Needs;
use crate::scheduler::timing::mean;
use crate::scheduler::{Job, SchedulerError};
use crate::sync::Ordering::Relaxed;
use crate::table::Row;

impl DeviceData {
    pub(super) fn new(spec: DeviceSpec, core: Arc<Core>) -> Self {
        let (limits, registered) = (DeviceLimits::of(&spec), core.clock.now());
        let (load, breaker, model, record, gauges) = Default::default();
        let data = Self { load, limits, breaker, core, spec, registered, model, record, gauges };
        data.set_weight(data.spec.weight);
        data
    }

    fn set_weight(&self, weight: f64) {
        if weight != 1.0 {
            // Relaxed: the flag only steers placement.
            self.core.weighted.store(true, Relaxed);
        }
        self.load.set_weight(weight);
    }

    /// What the device registered with.
    pub fn spec(&self) -> &DeviceSpec {
        &self.spec
    }
}

impl fmt::Debug for DeviceData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceData").field(&self.spec).finish()
    }
}

impl Device {
    /// The name that it registered under.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// A number that tells this device from every other, also one of the same name.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id()
    }

    /// What it registered with.
    #[inline]
    pub fn spec(&self) -> &DeviceSpec {
        &self.0.data().spec
    }

    /// Its row, for [columns of the caller's own](super::Fleet::add_column).
    pub fn row(&self) -> &Row<DeviceData> {
        &self.0
    }

    /// Its status. One set to idle reads as computing while it has a job.
    pub fn status(&self) -> DeviceStatus {
        let word = self.load().word();
        match word.status().filter(|_| self.node_is_up()) {
            Some(DeviceStatus::Idle) if word.jobs() > 0 => DeviceStatus::Computing,
            status => status.unwrap_or(DeviceStatus::Offline),
        }
    }

    /// Sets its status.
    pub fn set_status(&self, status: DeviceStatus) -> Result<()> {
        self.changed(self.load().set_status(Some(status)), !self.load().word().is_up())
    }

    /// Its weight.
    #[inline]
    pub fn weight(&self) -> f64 {
        self.load().weight()
    }

    /// Sets its share of the work under weighted round robin, least loaded and the weighted score.
    /// Under every policy a weight of zero drains it: it keeps its jobs and takes no more.
    pub fn set_weight(&self, weight: f64) -> Result<()> {
        check_weight(weight)?;
        let registered = !self.is_removed();
        if registered {
            self.0.data().set_weight(weight);
        }
        self.changed(registered, false)
    }

    /// Whether it has been removed, or replaced by another of its name.
    pub fn is_removed(&self) -> bool {
        self.load().word().status().is_none()
    }

    /// Whether it is [resting](super::FleetBuilder::rest) after failures, or being probed.
    pub fn is_resting(&self) -> bool {
        self.0.data().breaker.is_resting(self.core().clock.now())
    }

    /// Records a heartbeat and all of `readings`, or nothing if one is out of range.
    pub fn record(&self, readings: Telemetry) -> Result<()> {
        readings.check()?;
        self.require_registered(!self.is_removed())?;
        self.0.data().gauges.store(&readings, self.core().clock.now());
        Ok(())
    }

    /// The last value that it reported of each reading.
    #[inline]
    pub fn telemetry(&self) -> Telemetry {
        self.0.data().gauges.read()
    }

    /// When it last reported, or registered.
    pub fn last_heartbeat(&self) -> Time {
        self.0.data().gauges.heartbeat().max(self.0.data().registered)
    }

    /// The jobs placed on it and not yet released.
    #[inline]
    pub fn jobs(&self) -> usize {
        self.load().word().jobs() as usize
    }

    /// Those of its jobs that have been [started](super::Reservation::start).
    pub fn active_jobs(&self) -> usize {
        // Relaxed: a statistic.
        self.history().active.load(Relaxed) as usize
    }

    /// Those of its jobs that have not been started.
    pub fn queued_jobs(&self) -> usize {
        self.jobs().saturating_sub(self.active_jobs())
    }

    /// The cores that its jobs hold.
    pub fn reserved_cores(&self) -> u32 {
        self.load().word().cores()
    }

    /// The memory that its jobs hold, each rounded up to at most 2<sup>-27</sup> of the whole.
    #[inline]
    pub fn reserved_bytes(&self) -> u64 {
        self.0.data().limits.memory_bytes(self.load().word())
    }

    /// Its placements, and how they ended.
    pub fn counts(&self) -> JobCounts {
        JobCounts::of(&self.load().counters)
    }

    /// The mean time from placement to finish, once a job has finished.
    pub fn mean_response_time(&self) -> Option<Duration> {
        mean(self.load().counters.sum_wide(Counter::Response as usize), self.counts().finished)
    }

    /// The measured share of the time since it registered for which it has had a job.
    pub fn utilization(&self) -> f64 {
        let now = self.core().clock.now();
        let age = now.since(self.0.data().registered).max(Duration::from_nanos(1));
        self.load().busy_for(now).div_duration_f64(age).min(1.0)
    }

    /// The time for which it has had a job.
    #[cfg(not(paceline_loom))]
    pub(crate) fn busy_time(&self) -> Duration {
        self.load().busy_for(self.core().clock.now())
    }

    /// How long `job` would take on it, once it has been timed on a job of that kind.
    pub fn predict<T>(&self, job: &Job<T>) -> Option<Duration> {
        self.seconds(JobShape::of(&job.work)).map(duration)
    }

    /// Teaches the predictor a time that was measured elsewhere, as if `job` had finished here.
    pub fn observe<T>(&self, job: &Job<T>, time: Duration) {
        self.learn(JobShape::of(&job.work), nanos(time));
    }

    #[inline]
    pub(super) fn seconds(&self, shape: JobShape) -> Option<f64> {
        self.model().seconds(shape, &self.core().rates)
    }

    /// Adds a job of `shape` to the expected work.
    pub(super) fn pledge(&self, shape: JobShape) -> Pledge {
        // Some 39 hours at most, so that the sum cannot overflow. Relaxed: it only steers
        // placement.
        let nanos = |seconds: f64| ((seconds / self.model().drift() * 1e9) as u64).min(1 << 47);
        let pledge = self.seconds(shape).map(nanos);
        self.history().share(pledge).fetch_add(pledge.unwrap_or(1), Relaxed);
        pledge
    }

    pub(super) fn learn(&self, shape: JobShape, nanos: u64) {
        let (core, seconds) = (self.core(), nanos.max(1) as f64 * 1e-9);
        core.accuracy.add(self.seconds(shape), seconds);
        self.model().learn(shape, seconds, core.memory);
        core.rates.learn(shape, seconds, core.memory);
        if core.policy.reads_times() {
            self.history().add_time(seconds);
        }
    }

    /// Whether a job with `needs` could be reserved now, given the `word` of the device's load.
    #[inline(always)]
    pub(super) fn has_room(&self, word: LoadWord, needs: &Needs, now: Time) -> bool {
        let DeviceData { limits, breaker, .. } = self.0.data();
        self.takes(needs) && limits.admits(word, limits.demand(needs)) && !breaker.is_resting(now)
    }

    /// Reserves `needs` if there is room, and gives what that added to the load.
    #[inline(always)]
    pub(super) fn reserve(&self, needs: &Needs, now: Time) -> Option<LoadWord> {
        let DeviceData { load, limits, breaker, .. } = self.0.data();
        if !(self.takes(needs) && breaker.let_in(now)) {
            return None;
        }
        let demand = limits.demand(needs);
        if !load.reserve(limits, demand, now) {
            breaker.let_out(now);
            return None;
        }
        Some(demand)
    }

    /// The part of having room that depends on no other job.
    #[inline(always)]
    fn takes(&self, needs: &Needs) -> bool {
        self.0.data().limits.misfit(needs).is_none() && self.weight() > 0.0 && self.node_is_up()
    }

    #[inline]
    pub(in crate::scheduler) fn is_up(&self) -> bool {
        self.load().word().is_up() && self.node_is_up()
    }

    /// Unlike a failure of its node, this is for good.
    #[inline]
    pub(super) fn node_is_removed(&self) -> bool {
        self.spec().node.as_ref().is_some_and(Node::is_removed)
    }

    #[inline(always)]
    fn node_is_up(&self) -> bool {
        !matches!(&self.spec().node, Some(node) if node.status() == NodeStatus::Failed)
    }

    /// Counts something for the device and for its fleet.
    #[inline]
    pub(super) fn count(&self, count: Counter) {
        self.load().counters.add(count as usize, 1);
        self.core().counters.add(count as usize, 1);
    }

    fn changed(&self, registered: bool, lost: bool) -> Result<()> {
        self.require_registered(registered)?;
        self.core().announce(lost);
        Ok(())
    }

    fn require_registered(&self, registered: bool) -> Result<()> {
        let removed = || SchedulerError::Removed { device: self.name().into() }.into();
        registered.then_some(()).ok_or_else(removed)
    }

    #[inline]
    pub(super) fn core(&self) -> &Core {
        &self.0.data().core
    }

    #[inline]
    pub(super) fn load(&self) -> &Load {
        &self.0.data().load
    }

    #[inline]
    pub(super) fn history(&self) -> &DeviceRecord {
        &self.0.data().record
    }

    #[inline]
    pub(super) fn model(&self) -> &DeviceModel {
        &self.0.data().model
    }
}

impl<T> Job<T> {
    /// Requires this very device, whatever the policy would choose.
    pub fn device(mut self, device: &Device) -> Self {
        self.work.needs.device = Some(device.id());
        self
    }
}

/// Saturates.
pub(super) fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).field(&self.status()).finish()
    }
}
