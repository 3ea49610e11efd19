//! The handle through which threads register devices and place jobs.

use std::fmt;
use std::sync::Arc;

use super::choice::{DeviceSearch, Lineup};
use super::data::{Core, Device, DeviceData};
use super::record::{Counter, FleetStats, JobCounts};
use super::reservation::Reservation;
use super::spec::DeviceSpec;
use crate::clock::{Clock, Time};
use crate::error::{Error, Result};
use crate::scheduler::job::{Needs, Work};
use crate::scheduler::timing::nanos_between;
use crate::scheduler::{Job, Misfit, SchedulerError};
use crate::sync::{CachedSwap, Ordering, Signal};
use crate::table::{Column, Roster, Table, Value};

/// One decision in this many is timed: two readings of the clock cost more than it does.
const TIMED: u64 = 64;

/// A set of devices, and the policy that places jobs on them. Clones share it.
#[derive(Clone)]
pub struct Fleet(pub(super) Arc<FleetInner>);

pub(super) struct FleetInner {
    pub(super) table: Table<DeviceData>,
    /// Follows the table's roster.
    pub(super) lineup: CachedSwap<Lineup>,
    pub(super) core: Arc<Core>,
}

impl Fleet {
    /// Adds an idle device. One of the same name is replaced, and its jobs count as lost.
    pub fn register(&self, name: &str, spec: DeviceSpec) -> Result<Device> {
        spec.check()?;
        let data = DeviceData::new(spec, self.0.core.clone());
        let (row, replaced) = self.0.table.draft(name, data)?.replace();
        self.line_up(replaced.map(Device));
        Ok(Device(row))
    }

    /// The device named `name`. This hashes the name, so keep the handle.
    pub fn find(&self, name: &str) -> Option<Device> {
        self.0.table.find(name).map(Device)
    }

    /// Removes the device named `name`, and says whether there was one. Nothing is placed on it
    /// after this returns, and its jobs count as lost.
    pub fn remove(&self, name: &str) -> bool {
        self.0.table.remove(name).map(|row| self.line_up(Some(Device(row)))).is_some()
    }

    /// Every device, in the order of registration.
    pub fn devices(&self) -> Vec<Device> {
        self.0.lineup.load().devices.clone()
    }

    /// Chooses a device for `job` and reserves its needs there, in one step and without waiting.
    ///
    /// The error is [`NoRoom`](SchedulerError::NoRoom) if it may succeed later, and
    /// [`Unfit`](SchedulerError::Unfit) if no device could ever run the job.
    // Inlining it into every test would only slow their build.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn place<T>(&self, job: &Job<T>) -> Result<Reservation> {
        let now = self.clock().now();
        let reservation = self.reserve(&job.work, job.work.needs.device, now);
        let reservation = reservation.ok_or_else(|| self.refusal(&job.work.needs))?;
        reservation.count(Counter::Placed);
        Ok(reservation)
    }

    /// What the fleet has measured.
    pub fn stats(&self) -> FleetStats {
        let (core, lineup) = (&self.0.core, self.0.lineup.load_full());
        let busy = lineup.devices.iter().fold(0.0, |sum, device| sum + device.utilization());
        FleetStats {
            counts: JobCounts::of(&core.counters),
            decision_time: core.decisions.read(),
            utilization: busy / lineup.devices.len().max(1) as f64,
            prediction_error: core.accuracy.error(),
            confidence: core.accuracy.confidence(),
        }
    }

    /// Adds a column of the caller's own, to be reached through [`Device::row`], for instance by a
    /// [cost function](super::Policy::cost), and scanned over [`roster`](Self::roster).
    pub fn add_column<T: Value>(&self, name: &str, initial: T) -> Result<Column<T>> {
        self.0.table.add_column(name, initial)
    }

    /// The devices at this moment, as rows.
    pub fn roster(&self) -> Roster<DeviceData> {
        self.0.table.roster()
    }

    /// The clock that jobs are timed on.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.0.core.clock
    }

    /// Brings the lineup up to date after a change of the table that took out `gone`.
    fn line_up(&self, gone: Option<Device>) {
        // The roster is read after the lineup that it replaces, so the lineup never goes back.
        let devices = || self.0.table.roster().iter().cloned().map(Device).collect();
        self.0.lineup.update(|_| Lineup::new(devices()));
        self.0.core.announce(gone.is_some_and(|device| device.load().set_status(None)));
    }

    #[cold]
    fn refusal(&self, needs: &Needs) -> Error {
        self.misfit(needs).map_or(SchedulerError::NoRoom, SchedulerError::Unfit).into()
    }

    /// Reserves room on the device `only`, or by the policy.
    // Inlined, since a guard that is returned through memory stalls its first reader.
    #[inline(always)]
    pub(in crate::scheduler) fn reserve(
        &self,
        work: &Work,
        only: Option<u64>,
        now: Time,
    ) -> Option<Reservation> {
        let core = &*self.0.core;
        let turn = core.turn();
        let began = turn.is_multiple_of(TIMED).then(|| Clock::system().now());
        let mut is_current = false;
        while !is_current {
            let reservation = self.0.lineup.with(
                #[inline(always)]
                |lineup| {
                    let found = DeviceSearch { core, lineup, work, only, now }.reserve(turn);
                    // A device may have been replaced meanwhile, by one that has room.
                    is_current =
                        found.is_some() || std::ptr::eq(&**lineup, &**self.0.lineup.load());
                    found.map(|(device, demand)| Reservation::new(device, demand, work, now))
                },
            );
            if reservation.is_some() {
                began.inspect(|&began| self.decided(began));
                return reservation;
            }
        }
        None
    }

    #[cold]
    fn decided(&self, began: Time) {
        self.0.core.decisions.add(nanos_between(began, Clock::system().now()));
    }

    /// Whether `device`, or with `None` any device, would take a job that needs nothing.
    pub(in crate::scheduler) fn has_room(&self, device: Option<u64>, now: Time) -> bool {
        let lineup = self.0.lineup.load();
        let open = |it: &Device| it.has_room(it.load().word(), &Needs::default(), now);
        match device {
            Some(id) => lineup.find(id).is_some_and(open),
            None => lineup.devices.iter().any(open),
        }
    }

    /// Whether the policy may refuse a job that has room.
    pub(in crate::scheduler) fn may_refuse(&self) -> bool {
        self.0.core.policy.is_custom()
    }

    #[inline(always)]
    pub(in crate::scheduler) fn misfit(&self, needs: &Needs) -> Option<Misfit> {
        self.0.lineup.with(|it| it.misfit(needs))
    }

    /// The seconds that `work` is expected to take, wherever it runs.
    pub(in crate::scheduler) fn guess(&self, work: &Work) -> f64 {
        self.0.lineup.with(|it| self.0.core.guess(work, it.best_ops, it.best_bandwidth))
    }

    /// Whether the device `id` is registered and not down.
    pub(in crate::scheduler) fn is_up(&self, id: u64) -> bool {
        self.0.lineup.load().find(id).is_some_and(Device::is_up)
    }

    /// Counts something for the device `id`, or for the fleet alone if that is gone.
    pub(in crate::scheduler) fn count(&self, id: u64, count: Counter) {
        match self.0.lineup.load().find(id) {
            Some(device) => device.count(count),
            None => self.0.core.counters.add(count as usize, 1),
        }
    }

    #[inline]
    pub(in crate::scheduler) fn losses(&self) -> u64 {
        // Acquire: pairs with `Core::announce`.
        self.0.core.losses.load(Ordering::Acquire)
    }

    #[inline]
    pub(in crate::scheduler) fn signal(&self) -> &Signal {
        &self.0.core.signal
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (policy, devices) = (&self.0.core.policy, self.0.table.roster().len());
        f.debug_struct("Fleet").field("policy", policy).field("devices", &devices).finish()
    }
}
