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
struct Device {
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

/// Least-loaded placement that checks for room, and keeps counts and busy time.
pub struct Fleet {
    clock: Clock,
    devices: Mutex<HashMap<usize, Device, RandomState>>,
}

impl Fleet {
    pub fn new(devices: usize) -> Self {
        let clock = Clock::system();
        let device =
            || Device { weight: 1.0, max_jobs: 1_000, free_bytes: MEMORY, ..Device::default() };
        Self { clock, devices: Mutex::new((0..devices).map(|id| (id, device())).collect()) }
    }

    pub fn place(&self, now: Time) -> Option<usize> {
        let mut devices = self.devices.lock().unwrap();
        let mut best = (f64::INFINITY, None);
        for (&id, it) in devices.iter_mut() {
            let cost = f64::from(it.jobs) / it.weight;
            let fits = it.jobs < it.max_jobs && it.free_bytes >= JOB_BYTES;
            if cost < best.0 && fits && !it.down && it.rest_until <= now {
                best = (cost, Some((id, it)));
            }
        }
        let (id, device) = best.1?;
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
        let device = devices.get_mut(&id).unwrap();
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
pub struct Heap<T>(Mutex<(BinaryHeap<Ranked<T>>, u64)>);

struct Ranked<T>((u8, Reverse<u64>), T);

impl<T> Heap<T> {
    pub fn new() -> Self {
        Self(Mutex::new((BinaryHeap::new(), 0)))
    }

    pub fn push(&self, priority: u8, item: T) -> bool {
        let (heap, count) = &mut *self.0.lock().unwrap();
        *count += 1;
        (heap.len() < CAPACITY)
            .then(|| heap.push(Ranked((priority, Reverse(*count)), item)))
            .is_some()
    }

    pub fn pop(&self) -> Option<T> {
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
pub struct Scheduler(pub Heap<Arc<(AtomicBool, Time)>>, pub Fleet);

impl Scheduler {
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
