//! Devices, and placing work on them.

mod builder;
mod choice;
mod device;
mod load;
mod policy;
mod predictor;
mod record;
mod reservation;
mod rest;
mod spec;
mod telemetry;

use std::fmt;
use std::sync::Arc;

pub use builder::FleetBuilder;
pub use device::{Device, DeviceData, DeviceStatus};
pub use policy::{Candidate, Policy};
pub(super) use record::Count;
pub use record::{FleetStats, JobCounts};
pub use reservation::Reservation;
pub use spec::DeviceSpec;
pub use telemetry::Telemetry;

use super::job::{Needs, Work};
use super::timing::Timer;
use super::{Job, Misfit, SchedulerError};
use crate::clock::{Clock, Time};
use crate::error::{Error, Result};
use crate::sync::{AtomicU64, CachePadded, Ordering, Signal, Swap};
use crate::table::{Cells, Column, Roster, Table, Value};
use choice::{Choice, Lineup, Seat};
use load::{Limits, Load};
use predictor::{Accuracy, Model, Rates, Shape};
use record::{Record, Striped};
use rest::Rest;
use spec::Abilities;
use telemetry::Gauges;

/// One decision in this many is timed: two readings of the clock cost more than it does.
const TIMED: u64 = 64;

/// Another thread changed the chosen device before it was reserved.
struct Raced;

/// A set of devices, and the policy that places jobs on them. Clones share it.
#[derive(Clone)]
pub struct Fleet(Arc<Shared>);

struct Shared {
    table: Table<DeviceData>,
    /// Follows the table's roster.
    lineup: Swap<Lineup>,
    core: Arc<Core>,
}

/// What devices share. It names no device, so that they can hold it.
struct Core {
    clock: Clock,
    policy: Policy,
    sample_size: usize,
    memory: u32,
    rest: Rest,
    loads: Cells<Load>,
    records: Cells<Record>,
    models: Cells<Model>,
    gauges: Cells<Gauges>,
    /// Wakes those who wait for a job that they can place.
    signal: Signal,
    /// Rises whenever a device is taken out by hand.
    losses: AtomicU64,
    largest_share: AtomicU64,
    cursor: CachePadded<AtomicU64>,
    counters: Striped,
    accuracy: CachePadded<Accuracy>,
    /// The rates of all devices together.
    rates: CachePadded<Rates>,
    decisions: CachePadded<Timer>,
}

impl Core {
    /// Tells the schedulers that there may be room, or that jobs were `lost`.
    #[inline]
    fn announce(&self, lost: bool) {
        if lost {
            // Release: pairs with `Fleet::losses`, whose caller so sees the device down.
            self.losses.fetch_add(1, Ordering::Release);
        }
        self.signal.notify();
    }

    /// The seconds that `work` might take on a device of these speeds that has not been timed.
    fn guess(&self, work: &Work, ops_per_second: f64, bandwidth: f64) -> f64 {
        let roofline =
            (work.size as f64 / ops_per_second).max(work.needs.memory_bytes as f64 / bandwidth);
        let told = work.estimate.map_or(roofline, |time| time.as_secs_f64());
        self.rates.seconds(Shape::of(work)).unwrap_or(told).max(1e-9)
    }
}

impl Fleet {
    /// A fleet with the default settings.
    pub fn new() -> Self {
        Self::with(FleetBuilder::default())
    }

    /// Settings for a new fleet.
    pub fn builder() -> FleetBuilder {
        FleetBuilder::default()
    }

    fn with(FleetBuilder { clock, policy, sample_size, memory, rest }: FleetBuilder) -> Self {
        let table = Table::new();
        let core = Arc::new(Core {
            clock,
            policy,
            sample_size,
            memory,
            rest,
            loads: table.add_cells(),
            records: table.add_cells(),
            models: table.add_cells(),
            gauges: table.add_cells(),
            signal: Signal::new(),
            losses: AtomicU64::new(0),
            largest_share: AtomicU64::new(0),
            cursor: CachePadded::default(),
            counters: Striped::default(),
            accuracy: CachePadded::default(),
            rates: CachePadded::default(),
            decisions: CachePadded::default(),
        });
        Self(Arc::new(Shared { table, lineup: Swap::new(Lineup::default()), core }))
    }

    /// Adds an idle device. One of the same name is replaced, and its jobs count as lost.
    pub fn register(&self, name: &str, spec: DeviceSpec) -> Result<Device> {
        spec.check()?;
        let (abilities, limits, weight) = (Abilities::of(&spec), Limits::of(&spec), spec.weight);
        let (registered, core) = (self.clock().now(), self.0.core.clone());
        let draft = self.0.table.draft_with(name, |slot| {
            let (load, record) = (core.loads.pin(slot, ()), core.records.pin(slot, ()));
            let model = core.models.pin(slot, ());
            DeviceData { abilities, limits, load, record, model, spec, registered, core }
        })?;
        draft.data().load.set_weight(weight);
        let (row, replaced) = draft.replace();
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
        self.0.lineup.load().devices().cloned().collect()
    }

    /// Chooses a device for `job` and reserves its needs there, in one step and without waiting.
    ///
    /// The error is [`NoRoom`](SchedulerError::NoRoom) if it may succeed later, and
    /// [`Unfit`](SchedulerError::Unfit) if no device could ever run the job.
    #[inline(always)]
    pub fn place<T>(&self, job: &Job<T>) -> Result<Reservation> {
        let now = self.clock().now();
        let count = |device: &Device| device.count(Count::Placed);
        self.reserve(&job.work, now, count).ok_or_else(|| self.refusal(&job.work.needs))
    }

    /// What the fleet has measured.
    pub fn stats(&self) -> FleetStats {
        let (core, lineup) = (&self.0.core, self.0.lineup.load_full());
        let busy = lineup.devices().fold(0.0, |sum, device| sum + device.utilization());
        FleetStats {
            counts: core.counters.read(),
            decision_time: core.decisions.read(),
            utilization: busy / lineup.devices().len().max(1) as f64,
            prediction_error: core.accuracy.error(),
            confidence: core.accuracy.confidence(),
        }
    }

    /// Adds a column of the caller's own, to be reached through [`Device::row`], for instance by a
    /// [cost function](Policy::cost), and scanned over [`roster`](Self::roster).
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

    /// Reserves room by the policy, and shows the device to `count`.
    // Inlined, since a guard that is returned through memory stalls its first reader.
    #[inline(always)]
    pub(super) fn reserve(
        &self,
        work: &Work,
        now: Time,
        count: impl FnOnce(&Device),
    ) -> Option<Reservation> {
        let turn = self.0.core.counters.turn();
        let began = turn.is_multiple_of(TIMED).then(|| Clock::system().now());
        loop {
            let lineup = self.0.lineup.load();
            if let Ok(seat) = self.try_reserve(&lineup, work, now, turn) {
                let device = &seat?.device;
                began.inspect(|&began| self.decided(began));
                count(device);
                return Some(Reservation::new(device, work, now));
            }
        }
    }

    #[cold]
    fn decided(&self, began: Time) {
        self.0.core.decisions.add(Clock::system().now().since(began));
    }

    fn try_reserve<'a>(
        &'a self,
        lineup: &'a Lineup,
        work: &'a Work,
        now: Time,
        turn: u64,
    ) -> Result<Option<&'a Seat>, Raced> {
        let core = &*self.0.core;
        let Some(seat) = (Choice { core, lineup, work, now }).make(turn) else { return Ok(None) };
        let (load, limits) = (&*seat.load, &seat.device.0.data().limits);
        if !Rest::let_in(load, now) {
            return Err(Raced);
        }
        if !load.reserve(limits, limits.demand(&work.needs), now) {
            Rest::let_out(load, now);
            return Err(Raced);
        }
        Ok(Some(seat))
    }

    /// Whether `device`, or with `None` any device, would take a job that needs nothing.
    pub(super) fn has_room(&self, device: Option<u64>, now: Time) -> bool {
        let lineup = self.0.lineup.load();
        let open = |it: &Device| it.has_room(it.load(), it.load().word(), &Needs::default(), now);
        match device {
            Some(id) => lineup.find(id).is_some_and(open),
            None => lineup.devices().any(open),
        }
    }

    /// Whether the policy may refuse a job that has room.
    pub(super) fn may_refuse(&self) -> bool {
        self.0.core.policy.is_custom()
    }

    #[inline]
    pub(super) fn misfit(&self, needs: &Needs) -> Option<Misfit> {
        self.0.lineup.load().misfit(needs)
    }

    /// The seconds that `work` is expected to take, wherever it runs.
    pub(super) fn guess(&self, work: &Work) -> f64 {
        let lineup = self.0.lineup.load();
        self.0.core.guess(work, lineup.best_ops, lineup.best_bandwidth)
    }

    /// Whether the device `id` is registered and not down.
    pub(super) fn is_up(&self, id: u64) -> bool {
        self.0.lineup.load().find(id).is_some_and(Device::is_up)
    }

    /// Counts something for the device `id`, or for the fleet alone if that is gone.
    pub(super) fn count(&self, id: u64, count: Count) {
        match self.0.lineup.load().find(id) {
            Some(device) => device.count(count),
            None => self.0.core.counters.add(count),
        }
    }

    #[inline]
    pub(super) fn losses(&self) -> u64 {
        // Acquire: pairs with `Core::announce`.
        self.0.core.losses.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn signal(&self) -> &Signal {
        &self.0.core.signal
    }
}

impl Default for Fleet {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (policy, devices) = (&self.0.core.policy, self.0.table.roster().len());
        f.debug_struct("Fleet").field("policy", policy).field("devices", &devices).finish()
    }
}
