//! The metrics of a fleet.

use std::collections::HashMap;
use std::time::Duration;

use crate::clock::Time;
use crate::monitor::Metric;
use crate::monitor::frame::{FrameSection, ratio};
use crate::scheduler::{Device, DeviceStatus, Fleet};

const METRICS: [Metric; 8] = [
    Metric::DeviceUp,
    Metric::DeviceUtilization,
    Metric::DeviceMemoryRatio,
    Metric::DeviceTemperatureCelsius,
    Metric::DevicePowerWatts,
    Metric::DeviceJobs,
    Metric::DeviceErrors,
    Metric::DeviceFailedJobsRatio,
];

pub(super) struct DeviceSource {
    fleet: Fleet,
    /// By device id, at the sample before.
    seen: HashMap<u64, DeviceTotals>,
}

/// A device's totals at one moment, and the shares that were measured last.
#[derive(Clone, Copy)]
struct DeviceTotals {
    time: Time,
    busy: Duration,
    ended: u64,
    failed: u64,
    utilization: f64,
    error_rate: f64,
}

impl DeviceSource {
    pub(super) fn new(fleet: Fleet) -> Self {
        Self { fleet, seen: HashMap::new() }
    }

    pub(super) fn read(&mut self) -> FrameSection {
        let (mut devices, now) = (self.fleet.devices(), self.fleet.clock().now());
        devices.retain(|device| !device.is_removed());
        let load = |device: &Device| DeviceTotals::of(device, now, self.seen.get(&device.id()));
        self.seen = devices.iter().map(|device| (device.id(), load(device))).collect();
        let rows: Vec<_> = devices.iter().map(|it| values(it, &self.seen[&it.id()])).collect();
        let section =
            FrameSection::of("device", devices.iter().map(|it| it.name().into()).collect());
        METRICS.into_iter().enumerate().fold(section, |section, (at, metric)| {
            section.with(metric, rows.iter().map(|row| row[at]))
        })
    }
}

impl DeviceTotals {
    fn of(device: &Device, time: Time, before: Option<&Self>) -> Self {
        let (counts, busy) = (device.counts(), device.busy_time());
        let failed = counts.failed + counts.timed_out;
        let ended = counts.finished + failed;
        let (utilization, error_rate) = match before {
            None => (device.utilization(), ratio(failed as f64, ended as f64)),
            Some(before) => {
                let (worked, passed) = (busy.saturating_sub(before.busy), time.since(before.time));
                let (failed, ended) = (failed - before.failed, ended - before.ended);
                // With nothing new to measure a share stays, so that its alert does not flap.
                let share = |part, whole, old| if whole > 0.0 { part / whole } else { old };
                (
                    share(
                        worked.min(passed).as_secs_f64(),
                        passed.as_secs_f64(),
                        before.utilization,
                    ),
                    share(failed as f64, ended as f64, before.error_rate),
                )
            }
        };
        Self { time, busy, ended, failed, utilization, error_rate }
    }
}

/// In the order of `METRICS`.
fn values(device: &Device, load: &DeviceTotals) -> [f64; METRICS.len()] {
    let reported = device.telemetry();
    let up = !matches!(device.status(), DeviceStatus::Error | DeviceStatus::Offline);
    let used = reported.memory_used_bytes.unwrap_or(0).max(device.reserved_bytes());
    [
        up.into(),
        reported.utilization.unwrap_or(load.utilization),
        if up { ratio(used as f64, device.spec().memory_bytes as f64) } else { f64::NAN },
        reported.temperature_celsius.unwrap_or(f64::NAN),
        reported.power_watts.unwrap_or(f64::NAN),
        device.jobs() as f64,
        reported.errors.map_or(f64::NAN, |count| count as f64),
        load.error_rate,
    ]
}
