//! Building a fleet.

use std::sync::Arc;
use std::time::Duration;

use super::breaker::BreakerSettings;
use super::choice::Lineup;
use super::data::{Core, Policy};
use super::handle::{Fleet, FleetInner};
use super::predictor::MAX_MEMORY;
use crate::clock::Clock;
use crate::error::{Result, require};
use crate::sync::{AtomicBool, AtomicU64, CachePadded, CachedSwap, Signal, StripedCounters};
use crate::table::Table;

/// The settings of a [`Fleet`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FleetBuilder {
    clock: Clock,
    policy: Policy,
    sample_size: usize,
    memory: u32,
    rest: BreakerSettings,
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
        let core = Arc::new(Core {
            clock,
            policy,
            sample_size,
            memory,
            rest,
            weighted: AtomicBool::new(false),
            signal: Signal::new(),
            losses: AtomicU64::new(0),
            largest_share: AtomicU64::new(0),
            cursor: CachePadded::default(),
            counters: StripedCounters::default(),
            stripes_used: 0.into(),
            accuracy: CachePadded::default(),
            rates: CachePadded::default(),
            decisions: CachePadded::default(),
        });
        Self(Arc::new(FleetInner {
            table: Table::new(),
            lineup: CachedSwap::new(Lineup::default()),
            core,
        }))
    }
}

impl Default for Fleet {
    fn default() -> Self {
        Self::new()
    }
}

impl FleetBuilder {
    /// The source of time, also for schedulers on this fleet. The default is the system's.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// How devices are chosen. The default is least loaded.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// How many random devices a cost function compares on a large fleet: one of more than eight
    /// times this many. The default is 4. `usize::MAX` always compares all.
    pub fn sample_size(self, devices: usize) -> Self {
        Self { sample_size: devices, ..self }
    }

    /// About how many timings the predictor remembers for each kind and size on each device, up
    /// to 65,535. The default is 1,000.
    pub fn predictor_memory(self, timings: u32) -> Self {
        Self { memory: timings, ..self }
    }

    /// A device that fails `after_failures` jobs in a row takes none for `length`, and is then
    /// probed with one at a time. Each failed probe doubles the rest, up to 32 times the length.
    /// The default is 3 failures and 1 s.
    pub fn rest(self, after_failures: u32, length: Duration) -> Self {
        Self { rest: BreakerSettings { after_failures, length }, ..self }
    }

    /// The fleet, or an error that names a setting outside its range.
    pub fn build(self) -> Result<Fleet> {
        let Self { sample_size, memory, rest: BreakerSettings { after_failures, length }, .. } =
            self;
        self.policy.check()?;
        require(sample_size > 0, "sample_size", sample_size, "at least 1")?;
        require((1..=MAX_MEMORY).contains(&memory), "predictor_memory", memory, "1 to 65,535")?;
        let rests = after_failures > 0 && !length.is_zero();
        require(rests, "rest", (after_failures, length), "both more than zero")?;
        Ok(Fleet::with(self))
    }
}

impl Default for FleetBuilder {
    fn default() -> Self {
        Self {
            clock: Clock::system(),
            policy: Policy::default(),
            sample_size: 4,
            memory: 1_000,
            rest: BreakerSettings { after_failures: 3, length: Duration::from_secs(1) },
        }
    }
}
