//! A fleet's settings.

use std::time::Duration;

use super::breaker::Rest;
use super::predictor::MAX_MEMORY;
use super::{Fleet, Policy};
use crate::clock::Clock;
use crate::error::{Result, require};

/// The settings of a [`Fleet`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FleetBuilder {
    pub(super) clock: Clock,
    pub(super) policy: Policy,
    pub(super) sample_size: usize,
    pub(super) memory: u32,
    pub(super) rest: Rest,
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
        Self { rest: Rest { after_failures, length }, ..self }
    }

    /// The fleet, or an error that names a setting outside its range.
    pub fn build(self) -> Result<Fleet> {
        let Self { sample_size, memory, rest: Rest { after_failures, length }, .. } = self;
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
            rest: Rest { after_failures: 3, length: Duration::from_secs(1) },
        }
    }
}
