//! The same placement and queue, each under a mutex. Clocks are read only where paceline
//! reads them.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::fast::RandomState;
use paceline::clock::{Clock, Time};

use super::{CAPACITY, JOB_BYTES, MEMORY};

#[derive(Default)]
pub struct Device {
    down: bool,
    weight: f64,
    jobs: u32,
    max_jobs: u32,
    free_bytes: u64,
    rest_until: Time,
    placed: u64,
    busy_since: Time,
    busy: Duration,
    finished: u64,
    mean_seconds: f64,
}

impl Device {
    fn new() -> Self {
        Self { weight: 1.0, max_jobs: 1_000, free_bytes: MEMORY, ..Self::default() }
    }

    /// Its jobs for its weight, if it has room and that is below `best`.
    fn beats(&self, best: f64, now: Time) -> Option<f64> {
        let cost = f64::from(self.jobs) / self.weight;
        let fits = self.jobs < self.max_jobs && self.free_bytes >= JOB_BYTES;
        (cost < best && fits && !self.down && self.rest_until <= now).then_some(cost)
    }
}

/// What a fleet keeps under its mutex.
pub trait Devices {
    fn least_loaded(&mut self, now: Time) -> Option<(usize, &mut Device)>;
    fn device(&mut self, id: usize) -> &mut Device;
}

/// A map that is scanned whole.
pub struct Scanned(HashMap<usize, Device, RandomState>);

impl Scanned {
    pub fn new(devices: usize) -> Self {
        Self((0..devices).map(|id| (id, Device::new())).collect())
    }
}

impl Devices for Scanned {
    fn least_loaded(&mut self, now: Time) -> Option<(usize, &mut Device)> {
        let mut best = (f64::INFINITY, None);
        for (&id, device) in &mut self.0 {
            if let Some(cost) = device.beats(best.0, now) {
                best = (cost, Some((id, device)));
            }
        }
        best.1
    }

    fn device(&mut self, id: usize) -> &mut Device {
        self.0.get_mut(&id).unwrap()
    }
}

/// An array of which four random devices are compared, as paceline does on a large fleet.
pub struct Sampled(Vec<Device>, fastrand::Rng);

impl Sampled {
    pub fn new(devices: usize) -> Self {
        Self((0..devices).map(|_| Device::new()).collect(), fastrand::Rng::with_seed(0))
    }
}

impl Devices for Sampled {
    fn least_loaded(&mut self, now: Time) -> Option<(usize, &mut Device)> {
        let mut best = (f64::INFINITY, None);
        for id in [(); 4].map(|()| self.1.usize(..self.0.len())) {
            if let Some(cost) = self.0[id].beats(best.0, now) {
                best = (cost, Some(id));
            }
        }
        best.1.map(|id| (id, &mut self.0[id]))
    }

    fn device(&mut self, id: usize) -> &mut Device {
        &mut self.0[id]
    }
}

/// Least-loaded placement that checks for room, and keeps counts and busy time.
pub struct Fleet<D> {
    clock: Clock,
    devices: Mutex<D>,
}

impl<D: Devices> Fleet<D> {
    pub fn new(devices: D) -> Self {
        Self { clock: Clock::system(), devices: Mutex::new(devices) }
    }

    pub fn place(&self, now: Time) -> Option<usize> {
        let mut devices = self.devices.lock().unwrap();
        let (id, device) = devices.least_loaded(now)?;
        if device.jobs == 0 {
            device.busy_since = now;
        }
        device.jobs += 1;
        device.placed += 1;
        device.free_bytes -= JOB_BYTES;
        Some(id)
    }

    /// With the time of the placement, the job counts as finished and its time is learned.
    pub fn release(&self, id: usize, finished: Option<Time>) {
        let finished = finished.map(|placed| self.now().since(placed));
        let mut devices = self.devices.lock().unwrap();
        let device = devices.device(id);
        device.jobs -= 1;
        device.free_bytes += JOB_BYTES;
        if device.jobs == 0 {
            device.busy += self.now().since(device.busy_since);
        }
        if let Some(time) = finished {
            device.finished += 1;
            device.mean_seconds += (time.as_secs_f64() - device.mean_seconds) / 1e3;
        }
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }
}

/// A bounded queue by priority, first come within one.
struct Heap<T>(Mutex<(BinaryHeap<Ranked<T>>, u64)>);

struct Ranked<T>((u8, Reverse<u64>), T);

impl<T> Heap<T> {
    fn new() -> Self {
        Self(Mutex::new((BinaryHeap::new(), 0)))
    }

    fn push(&self, priority: u8, item: T) -> bool {
        let (heap, count) = &mut *self.0.lock().unwrap();
        *count += 1;
        (heap.len() < CAPACITY)
            .then(|| heap.push(Ranked((priority, Reverse(*count)), item)))
            .is_some()
    }

    fn pop(&self) -> Option<T> {
        self.0.lock().unwrap().0.pop().map(|ranked| ranked.1)
    }
}

impl<T> Ord for Ranked<T> {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.0.cmp(&other.0)
    }
}

impl<T> PartialOrd for Ranked<T> {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl<T> PartialEq for Ranked<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Ranked<T> {}

/// The heap in front of the fleet, with a ticket and a deadline for each job.
pub struct Scheduler(Heap<Arc<(AtomicBool, Time)>>, Fleet<Scanned>);

impl Scheduler {
    pub fn new(devices: usize) -> Self {
        Self(Heap::new(), Fleet::new(Scanned::new(devices)))
    }

    pub fn submit(&self, priority: u8) -> bool {
        let ticket = Arc::new((AtomicBool::new(false), self.1.now() + Duration::from_secs(30)));
        self.0.push(priority, ticket.clone())
    }

    pub fn run_one(&self) -> bool {
        let Some(job) = self.0.pop() else { return false };
        let now = self.1.now();
        self.1.release(self.1.place(now).unwrap(), Some(now));
        job.0.store(now <= job.1, Ordering::Release);
        true
    }
}
