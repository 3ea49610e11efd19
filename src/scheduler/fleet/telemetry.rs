//! What a device reports of itself. Every access is relaxed: each value stands alone.

use crate::clock::Time;
use crate::error::{Result, require};
use crate::sync::{AtomicU64, Ordering::Relaxed};
use crate::table::Value;

/// Readings from a device, for [`Device::record`](super::Device::record) and from
/// [`Device::telemetry`](super::Device::telemetry).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
#[must_use]
pub struct Telemetry {
    /// How busy it says it is, from 0 to 1.
    pub utilization: Option<f64>,
    /// The memory in use, by jobs and by anything else.
    pub memory_used_bytes: Option<u64>,
    /// Its temperature.
    pub temperature_celsius: Option<f64>,
    /// The power that it draws.
    pub power_watts: Option<f64>,
    /// Its rate of work, in the caller's unit.
    pub throughput: Option<f64>,
    /// Its own count of errors, such as corrected memory faults.
    pub errors: Option<u64>,
}

impl Telemetry {
    /// No readings: only a heartbeat.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the utilisation.
    pub fn utilization(self, share: f64) -> Self {
        Self { utilization: Some(share), ..self }
    }

    /// Sets the memory in use.
    pub fn memory_used_bytes(self, bytes: u64) -> Self {
        Self { memory_used_bytes: Some(bytes), ..self }
    }

    /// Sets the temperature.
    pub fn temperature_celsius(self, degrees: f64) -> Self {
        Self { temperature_celsius: Some(degrees), ..self }
    }

    /// Sets the power.
    pub fn power_watts(self, watts: f64) -> Self {
        Self { power_watts: Some(watts), ..self }
    }

    /// Sets the throughput.
    pub fn throughput(self, rate: f64) -> Self {
        Self { throughput: Some(rate), ..self }
    }

    /// Sets the count of errors.
    pub fn errors(self, count: u64) -> Self {
        Self { errors: Some(count), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        const POSITIVE: &str = "finite and not negative";
        for (name, value, range, expected) in [
            ("utilization", self.utilization, 0.0..=1.0, "from 0 to 1"),
            ("temperature_celsius", self.temperature_celsius, -273.15..=1e6, "-273.15 to 1e6"),
            ("power_watts", self.power_watts, 0.0..=f64::MAX, POSITIVE),
            ("throughput", self.throughput, 0.0..=f64::MAX, POSITIVE),
        ] {
            value.map_or(Ok(()), |it| require(range.contains(&it), name, it, expected))?;
        }
        Ok(())
    }
}

#[derive(Default)]
#[repr(align(64))]
pub(super) struct Gauges {
    heartbeat: AtomicU64,
    /// In the order of `Telemetry`, and inverted, so that zero means "not reported".
    values: [AtomicU64; 6],
}

impl Gauges {
    pub(super) fn store(&self, readings: &Telemetry, now: Time) {
        let count = |count: Option<u64>| count.map(|it| it.min(u64::MAX - 1));
        let words = [
            readings.utilization.map(f64::to_bits),
            count(readings.memory_used_bytes),
            readings.temperature_celsius.map(f64::to_bits),
            readings.power_watts.map(f64::to_bits),
            readings.throughput.map(f64::to_bits),
            count(readings.errors),
        ];
        for (value, word) in self.values.iter().zip(words) {
            word.inspect(|word| value.store(!word, Relaxed));
        }
        self.heartbeat.fetch_max(now.pack(), Relaxed);
    }

    #[inline]
    pub(super) fn read(&self) -> Telemetry {
        let word = |at: usize| Some(!self.values[at].load(Relaxed)).filter(|&it| it != u64::MAX);
        Telemetry {
            utilization: word(0).map(f64::from_bits),
            memory_used_bytes: word(1),
            temperature_celsius: word(2).map(f64::from_bits),
            power_watts: word(3).map(f64::from_bits),
            throughput: word(4).map(f64::from_bits),
            errors: word(5),
        }
    }

    pub(super) fn heartbeat(&self) -> Time {
        Time::unpack(self.heartbeat.load(Relaxed))
    }
}
