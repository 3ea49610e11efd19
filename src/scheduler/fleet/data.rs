//! The types of a fleet that contain each other: a device holds its fleet's core, the core holds
//! the policy, and a policy of the caller's is shown devices. Their operations are in other files.

use std::sync::Arc;

use super::breaker::{BreakerSettings, CircuitBreaker};
use super::load::{DeviceLimits, Load, LoadWord};
use super::predictor::{Accuracy, DeviceModel, JobShape, RateCache};
use super::record::{Counter, DeviceRecord};
use super::spec::DeviceSpec;
use super::telemetry::Gauges;
use crate::clock::{Clock, Time};
use crate::scheduler::job::Work;
use crate::scheduler::timing::Timer;
use crate::sync::{
    ALL_HOMES, AtomicBool, AtomicU64, CachePadded, LOOM, Ordering, Signal, Statistic,
    StripedCounters,
};
use crate::table::Row;

/// What devices share. It names no device, so that they can hold it.
pub(super) struct Core {
    pub(super) clock: Clock,
    pub(super) policy: Policy,
    pub(super) sample_size: usize,
    pub(super) memory: u32,
    pub(super) rest: BreakerSettings,
    /// Whether any device has ever had another weight than 1.
    pub(super) weighted: AtomicBool,
    /// Wakes those who wait for a job that they can place.
    pub(super) signal: Signal,
    /// Rises whenever a device is taken out by hand.
    pub(super) losses: AtomicU64,
    pub(super) largest_share: AtomicU64,
    pub(super) cursor: CachePadded<AtomicU64>,
    pub(super) counters: StripedCounters<ALL_HOMES>,
    /// How many stripes of the counters have taken a turn.
    pub(super) stripes_used: Statistic,
    pub(super) accuracy: CachePadded<Accuracy>,
    /// The rates of all devices together.
    pub(super) rates: CachePadded<RateCache>,
    pub(super) decisions: CachePadded<Timer>,
}

impl Core {
    /// A number that moves with each placement, and differs between threads. It depends on the
    /// order in which they first placed, so a lone thread always gets the same turns.
    #[inline]
    pub(super) fn turn(&self) -> u64 {
        // As a Fibonacci number plus one, it moves the winner of ties as far as one turn does, and
        // gives other samples.
        const STRIDE: u64 = 832_041;
        let at = [Counter::Placed as usize, Counter::FirstTurn as usize];
        let [placed, mut first] = self.counters.own_parts(at);
        if LOOM {
            // All threads share one stripe there.
            return placed;
        } else if first == 0 {
            // Relaxed: turns only steer.
            first = 1 + STRIDE * self.stripes_used.fetch_add(1, Ordering::Relaxed);
            self.counters.add(Counter::FirstTurn as usize, first);
        }
        placed + first - 1
    }

    /// Tells the schedulers that there may be room, or that jobs were `lost`.
    #[inline]
    pub(super) fn announce(&self, lost: bool) {
        if lost {
            // Release: pairs with `Fleet::losses`, whose caller so sees the device down.
            self.losses.fetch_add(1, Ordering::Release);
        }
        self.signal.notify();
    }

    /// The seconds that `work` might take on a device of these speeds that has not been timed.
    pub(super) fn guess(&self, work: &Work, ops_per_second: f64, bandwidth: f64) -> f64 {
        let roofline =
            (work.size as f64 / ops_per_second).max(work.needs.memory_bytes as f64 / bandwidth);
        let told = work.estimate.map_or(roofline, |time| time.as_secs_f64());
        self.rates.seconds(JobShape::of(work)).unwrap_or(told).max(1e-9)
    }
}

/// The fixed data of a device's [row](Device::row).
// In this order, placing touches few cache lines.
#[repr(C)]
pub struct DeviceData {
    pub(super) limits: DeviceLimits,
    pub(super) breaker: CircuitBreaker,
    pub(super) core: Arc<Core>,
    pub(super) spec: DeviceSpec,
    pub(super) registered: Time,
    pub(super) model: Box<DeviceModel>,
    pub(super) load: Load,
    pub(super) record: DeviceRecord,
    pub(super) gauges: Gauges,
}

/// A handle to one device. Any threads may use it and its clones at once.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device(pub(super) Row<DeviceData>);

/// How a [`Fleet`](super::Fleet) chooses among the devices that have room for a job: a rotation,
/// or a cost function. The default is least loaded.
#[derive(Clone)]
pub struct Policy(pub(super) PolicyKind);

#[derive(Clone)]
pub(super) enum PolicyKind {
    RoundRobin,
    WeightedRoundRobin,
    LeastLoaded,
    Score([f64; 3]),
    FastestLately,
    Predictive,
    Adaptive(f64),
    Rotation(Rate),
    Cost(Rate),
}

type Rate = Arc<dyn Fn(&Candidate<'_>) -> f64 + Send + Sync>;

/// A job, and a device that has room for it.
pub struct Candidate<'a> {
    pub(super) device: &'a Device,
    pub(super) word: LoadWord,
    pub(super) work: &'a Work,
    pub(super) now: Time,
}
