//! A device's load, and reserving against it.
//!
//! All that a reservation checks shares one word, so one compare-and-swap takes a job slot, cores
//! and memory together, and fails if the device has gone down or been removed meanwhile:
//!
//! | bits | holds |
//! |---|---|
//! | 0 to 27 | memory, in the device's units |
//! | 28 to 43 | cores |
//! | 44 to 60 | jobs |
//! | 61 to 63 | the `DeviceStatus`, or `REMOVED` |
//!
//! The other words of a [`Load`] only advise policies and statistics, and are relaxed.

use std::time::Duration;

use super::record::Counter;
use super::spec::{DeviceSpec, MAX_CORES, MAX_JOBS};
use super::status::DeviceStatus;
use crate::clock::{Clock, Time, nanos};
use crate::scheduler::job::Needs;
use crate::scheduler::{ComputeType, Misfit};
use crate::sync::Ordering::{Acquire, Relaxed, SeqCst};
use crate::sync::{AtomicU64, StripedCounters};
use crate::table::Value;

const CORES: u32 = 28;
const JOBS: u32 = 44;
const STATUS: u32 = 61;
// The limits of a spec double as the masks of these fields.
const _: () = assert!(MAX_CORES + 1 == 1 << (JOBS - CORES) && MAX_JOBS + 1 == 1 << (STATUS - JOBS));
const REMOVED: u64 = 7;

/// A value of the load word, or an amount to add to it.
#[derive(Clone, Copy, Debug)]
pub(super) struct LoadWord(u64);

impl LoadWord {
    #[inline]
    pub(super) fn jobs(self) -> u32 {
        (self.0 >> JOBS) as u32 & MAX_JOBS
    }

    /// A number in the order of the jobs, with the low half free.
    #[inline]
    pub(super) fn jobs_key(self) -> u64 {
        self.0 & u64::from(MAX_JOBS) << JOBS
    }

    #[inline]
    pub(super) fn cores(self) -> u32 {
        (self.0 >> CORES) as u32 & MAX_CORES
    }

    #[inline]
    fn memory(self) -> u64 {
        self.0 % (1 << CORES)
    }

    /// `None` once the device is removed.
    pub(super) fn status(self) -> Option<DeviceStatus> {
        DeviceStatus::ALL.get((self.0 >> STATUS) as usize).copied()
    }

    #[inline]
    pub(super) fn is_up(self) -> bool {
        self.0 >> STATUS < DeviceStatus::Error as u64
    }
}

/// The part of a spec that jobs and the load word are checked against.
pub(super) struct DeviceLimits {
    memory_bytes: u64,
    /// The same in units of `1 << shift` bytes: the smallest with which the whole fits the word.
    memory: u64,
    shift: u32,
    jobs: u32,
    cores: u32,
    matrix: [u32; 2],
    compute_types: u8,
}

impl DeviceLimits {
    pub(super) fn of(spec: &DeviceSpec) -> Self {
        let DeviceSpec { memory_bytes, cores, max_matrix: matrix, max_jobs: jobs, .. } = *spec;
        let shift = (u64::BITS - memory_bytes.leading_zeros()).saturating_sub(CORES);
        let compute_types = spec.compute_types.iter().fold(0, |bits, it| bits | it.bit());
        let memory = memory_bytes >> shift;
        Self { memory_bytes, memory, shift, jobs, cores, matrix, compute_types }
    }

    /// Why the device could never meet `needs`, if so.
    #[inline(always)]
    pub(super) fn misfit(&self, needs: &Needs) -> Option<Misfit> {
        let missing = needs.compute_types & !self.compute_types;
        if missing != 0 {
            ComputeType::ALL.into_iter().find(|it| it.bit() & missing != 0).map(Misfit::ComputeType)
        } else if needs.matrix[0] > self.matrix[0] || needs.matrix[1] > self.matrix[1] {
            Some(Misfit::Matrix { needed: needs.matrix, most: self.matrix })
        } else if needs.cores > self.cores {
            Some(Misfit::Cores { needed: needs.cores, most: self.cores })
        } else if needs.memory_bytes > self.memory_bytes {
            Some(Misfit::Memory { needed_bytes: needs.memory_bytes, most_bytes: self.memory_bytes })
        } else {
            None
        }
    }

    /// What a job that fits the device adds to its load. Memory rounds up, but not past the
    /// limit, which rounds down: a job may ask for every byte, and then nobody else gets any.
    #[inline]
    pub(super) fn demand(&self, needs: &Needs) -> LoadWord {
        let units = needs.memory_bytes.saturating_add((1 << self.shift) - 1) >> self.shift;
        LoadWord(1 << JOBS | u64::from(needs.cores) << CORES | units.min(self.memory))
    }

    #[inline]
    pub(super) fn admits(&self, load: LoadWord, demand: LoadWord) -> bool {
        load.is_up()
            && load.jobs() < self.jobs
            && load.cores() + demand.cores() <= self.cores
            && load.memory() + demand.memory() <= self.memory
    }

    pub(super) fn memory_bytes(&self, load: LoadWord) -> u64 {
        load.memory() << self.shift
    }
}

/// All that placing writes of a device: one cache line, and a stripe of the counters.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Load {
    word: AtomicU64,
    weight: AtomicU64,
    /// One over the weight, as an `f32`: a scan need not divide.
    lightness: AtomicU64,
    /// When it last went from no jobs to one.
    busy_since: AtomicU64,
    /// When that last happened, or a job left.
    moved: AtomicU64,
    pub(super) counters: StripedCounters,
}

impl Load {
    #[inline]
    pub(super) fn word(&self) -> LoadWord {
        // Relaxed: only advice, until `reserve` checks it again.
        LoadWord(self.word.load(Relaxed))
    }

    /// Adds `demand`, if the device is up and it fits.
    #[inline(always)]
    pub(super) fn reserve(&self, limits: &DeviceLimits, demand: LoadWord, now: Time) -> bool {
        let add = |word| limits.admits(LoadWord(word), demand).then(|| word + demand.0);
        // Acquire: pairs with `release`, so a job sees what the last user of its room did.
        let Ok(before) = self.word.fetch_update(Acquire, Relaxed, add) else { return false };
        if LoadWord(before).jobs() == 0 {
            self.busy_since.store(now.pack(), Relaxed);
            self.moved.store(now.pack(), Relaxed);
        }
        true
    }

    /// Takes back a `demand` that was reserved. Without the time, `clock` is read only if the
    /// device falls idle.
    #[inline(always)]
    pub(super) fn release(&self, demand: LoadWord, now: Option<Time>, clock: &Clock) {
        let mut since = None;
        // Release: pairs with `reserve`. Acquire: pairs with other releases, so the last job sees
        // the `busy_since` of the first, which nobody can change before this step. SeqCst: for
        // `Signal::notify_in_order`.
        let _ = self.word.fetch_update(SeqCst, Acquire, |word| {
            since = (LoadWord(word).jobs() == 1).then(|| self.busy_since.load(Relaxed));
            Some(word - demand.0)
        });
        let Some(now) = now.or_else(|| since.map(|_| clock.now())) else { return };
        if let Some(since) = since {
            self.counters.add(Counter::Busy as usize, now.pack().saturating_sub(since));
        }
        self.moved.store(now.pack(), Relaxed);
    }

    /// Sets the status, or with `None` marks the device removed. Fails once it is removed.
    pub(super) fn set_status(&self, status: Option<DeviceStatus>) -> bool {
        let code = status.map_or(REMOVED, |status| status as u64);
        let set =
            |word| (word >> STATUS != REMOVED).then_some((code << STATUS) | (word % (1 << STATUS)));
        // Relaxed: the order of writes to this one word is all that `reserve` needs.
        self.word.fetch_update(Relaxed, Relaxed, set).is_ok()
    }

    #[inline]
    pub(super) fn weight(&self) -> f64 {
        f64::from_bits(self.weight.load(Relaxed))
    }

    /// Its jobs for its weight: NaN or infinite at a weight of zero.
    #[inline]
    pub(super) fn weighted_jobs(&self) -> f32 {
        self.word().jobs() as f32 * f32::unpack(self.lightness.load(Relaxed))
    }

    pub(super) fn set_weight(&self, weight: f64) {
        self.weight.store(weight.to_bits(), Relaxed);
        self.lightness.store((weight.abs().recip() as f32).pack(), Relaxed);
    }

    /// The time since a job last left, or since the first of the present ones came.
    #[inline]
    pub(super) fn unchanged_for(&self, now: Time) -> Duration {
        now.since(Time::unpack(self.moved.load(Relaxed)))
    }

    /// The time for which it has had a job.
    pub(super) fn busy_for(&self, now: Time) -> Duration {
        let ended = self.counters.sum(Counter::Busy as usize);
        let open = now.since(Time::unpack(self.busy_since.load(Relaxed)));
        Duration::from_nanos(ended.saturating_add(nanos(open) * u64::from(self.word().jobs() > 0)))
    }
}
