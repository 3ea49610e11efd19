//! Devices, and placing jobs on them.

use std::ffi::c_char;

use paceline::scheduler::{
    Device, DeviceSpec, DeviceStatus, Fleet, Job, JobKind, Policy, Reservation, Telemetry,
};

use crate::cluster::{PACELINE_THROUGHPUT, PacelineNode};
use crate::field::{PacelineField, PacelineKey, fold, unknown};
use crate::pointer::{In, InOut, Out, Owned};
use crate::status::{
    Failure, PACELINE_ERROR_ARGUMENT, PACELINE_ERROR_NOT_FOUND, PacelineStatus, Result, guard,
};

/// A set of devices, and the policy that places jobs on them. Any threads may use it at once.
pub struct PacelineFleet(Fleet);

/// One device of a fleet. Any threads may use it at once.
pub struct PacelineDevice(Device);

/// A job's slot, cores and memory on a device, for one thread at a time.
pub struct PacelineReservation(Option<Reservation>);

/// How a fleet chooses among the devices that have room for a job.
pub type PacelinePolicy = i32;

/// The fewest jobs for its weight.
pub const PACELINE_POLICY_LEAST_LOADED: PacelinePolicy = 41;
/// Each in turn.
pub const PACELINE_POLICY_ROUND_ROBIN: PacelinePolicy = 42;
/// Each in turn, in proportion to its weight.
pub const PACELINE_POLICY_WEIGHTED_ROUND_ROBIN: PacelinePolicy = 43;
/// The best sum of load, peak performance and availability.
pub const PACELINE_POLICY_WEIGHTED_SCORE: PacelinePolicy = 44;
/// The lowest product of its jobs and their recent time.
pub const PACELINE_POLICY_FASTEST_LATELY: PacelinePolicy = 45;
/// The earliest predicted finish.
pub const PACELINE_POLICY_PREDICTIVE: PacelinePolicy = 46;
/// Predictive while the predictions are good, otherwise least loaded.
pub const PACELINE_POLICY_ADAPTIVE: PacelinePolicy = 47;

/// A setting of a fleet: the failures in a row that rest a device. The default is 3.
pub const PACELINE_REST_AFTER_FAILURES: PacelineKey = 300;
/// A setting of a fleet: the length of a first rest. The default is 1.
pub const PACELINE_REST_SECONDS: PacelineKey = 301;
/// A setting of a device, 1 by default, or what a job reserves of it.
pub const PACELINE_CORES: PacelineKey = 320;
/// A setting of a device, 0 by default, or what a job reserves of it.
pub const PACELINE_MEMORY_BYTES: PacelineKey = 321;
/// A setting of a device: its most operations in a second.
pub const PACELINE_OPS_PER_SECOND: PacelineKey = 322;
/// A setting of a device: its memory bandwidth.
pub const PACELINE_MEMORY_BYTES_PER_SECOND: PacelineKey = 323;
/// A setting of a device: the jobs that it may hold at once.
pub const PACELINE_MAX_JOBS: PacelineKey = 324;
/// A setting and a metric of a device: its share of the work. The default is 1.
pub const PACELINE_DEVICE_WEIGHT: PacelineKey = 325;
/// Of a job: a kind of your own, from 0 to 255. Times are learned for each kind.
pub const PACELINE_JOB_KIND: PacelineKey = 340;
/// Of a job: its size, in any unit that is the same for its kind.
pub const PACELINE_JOB_SIZE: PacelineKey = 341;
/// Of a job: your own estimate of its time.
pub const PACELINE_JOB_ESTIMATE_SECONDS: PacelineKey = 342;
/// A reading of a device, from 0 to 1.
pub const PACELINE_UTILIZATION: PacelineKey = 360;
/// A reading of a device.
pub const PACELINE_MEMORY_USED_BYTES: PacelineKey = 361;
/// A reading of a device.
pub const PACELINE_TEMPERATURE_CELSIUS: PacelineKey = 362;
/// A reading of a device.
pub const PACELINE_POWER_WATTS: PacelineKey = 363;
/// A metric of a device: the jobs placed on it and not yet released.
pub const PACELINE_DEVICE_JOBS: PacelineKey = 380;
/// A metric of a device: the memory that its jobs hold.
pub const PACELINE_RESERVED_BYTES: PacelineKey = 381;
/// A metric of a device: the cores that its jobs hold.
pub const PACELINE_RESERVED_CORES: PacelineKey = 382;

fn policy(policy: PacelinePolicy) -> Result<Policy> {
    Ok(match policy {
        PACELINE_POLICY_LEAST_LOADED => Policy::least_loaded(),
        PACELINE_POLICY_ROUND_ROBIN => Policy::round_robin(),
        PACELINE_POLICY_WEIGHTED_ROUND_ROBIN => Policy::weighted_round_robin(),
        PACELINE_POLICY_WEIGHTED_SCORE => Policy::weighted_score(),
        PACELINE_POLICY_FASTEST_LATELY => Policy::fastest_lately(),
        PACELINE_POLICY_PREDICTIVE => Policy::predictive(),
        PACELINE_POLICY_ADAPTIVE => Policy::adaptive(),
        _ => return Err(Failure::argument("policy", policy, "a PacelinePolicy")),
    })
}

fn ended() -> Failure {
    Failure::new(PACELINE_ERROR_ARGUMENT, "the reservation has finished or failed already")
}

/// Makes a fleet with no devices. `fields` are its settings.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_fleet_new(
    policy: PacelinePolicy,
    fields: In<PacelineField>,
    count: usize,
    fleet: Out<*mut PacelineFleet>,
) -> PacelineStatus {
    guard(|| {
        fleet.make("fleet", || {
            let rest = (3, std::time::Duration::from_secs(1));
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            let (failures, rest) = fold(rest, fields, |(failures, rest), field| match field.key {
                PACELINE_REST_AFTER_FAILURES => {
                    Ok((field.whole("PACELINE_REST_AFTER_FAILURES")?, rest))
                }
                PACELINE_REST_SECONDS => Ok((failures, field.seconds("PACELINE_REST_SECONDS")?)),
                key => Err(unknown(key, "a fleet's settings")),
            })?;
            let builder = Fleet::builder().policy(self::policy(policy)?).rest(failures, rest);
            Ok(PacelineFleet(builder.build()?))
        })
    })
}

/// Adds a device, in place of any of the same name. `fields` are its settings. Unless `node` is
/// null, the device takes no jobs while that node has failed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_fleet_register(
    fleet: In<PacelineFleet>,
    name: In<c_char>,
    node: In<PacelineNode>,
    fields: In<PacelineField>,
    count: usize,
    device: Out<*mut PacelineDevice>,
) -> PacelineStatus {
    guard(|| {
        device.make("device", || {
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            let mut spec = fold(DeviceSpec::new(), fields, |spec, field| {
                Ok(match field.key {
                    PACELINE_CORES => spec.cores(field.whole("PACELINE_CORES")?),
                    PACELINE_MEMORY_BYTES => {
                        spec.memory_bytes(field.whole("PACELINE_MEMORY_BYTES")?)
                    }
                    PACELINE_OPS_PER_SECOND => spec.ops_per_second(field.value),
                    PACELINE_MEMORY_BYTES_PER_SECOND => spec.memory_bytes_per_second(field.value),
                    PACELINE_MAX_JOBS => spec.max_jobs(field.whole("PACELINE_MAX_JOBS")?),
                    PACELINE_DEVICE_WEIGHT => spec.weight(field.value),
                    key => return Err(unknown(key, "a device's settings")),
                })
            })?;
            if let Some(node) = node.optional("node")? {
                spec = spec.node(&node.node);
            }
            Ok(PacelineDevice(fleet.get("fleet")?.0.register(name.text("name")?, spec)?))
        })
    })
}

/// Removes the device of this name.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_fleet_remove(
    fleet: In<PacelineFleet>,
    name: In<c_char>,
) -> PacelineStatus {
    guard(|| {
        let name = name.text("name")?;
        let missing =
            || Failure::new(PACELINE_ERROR_NOT_FOUND, format!("no device named {name:?}"));
        fleet.get("fleet")?.0.remove(name).then_some(()).ok_or_else(missing)
    })
}

/// Chooses a device for the job that `fields` describe, and reserves its needs there, without
/// waiting. `device_id`, which may be null, gets that device's id.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_fleet_place(
    fleet: In<PacelineFleet>,
    fields: In<PacelineField>,
    count: usize,
    device_id: Out<u64>,
    reservation: Out<*mut PacelineReservation>,
) -> PacelineStatus {
    guard(|| {
        reservation.make("reservation", || {
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            let job = fold(Job::new(()), fields, |job, field| {
                Ok(match field.key {
                    PACELINE_CORES => job.cores(field.whole("PACELINE_CORES")?),
                    PACELINE_MEMORY_BYTES => {
                        job.memory_bytes(field.whole("PACELINE_MEMORY_BYTES")?)
                    }
                    PACELINE_JOB_KIND => {
                        job.kind(JobKind::Custom(field.whole("PACELINE_JOB_KIND")?))
                    }
                    PACELINE_JOB_SIZE => job.size(field.whole("PACELINE_JOB_SIZE")?),
                    PACELINE_JOB_ESTIMATE_SECONDS => {
                        job.estimate(field.seconds("PACELINE_JOB_ESTIMATE_SECONDS")?)
                    }
                    key => return Err(unknown(key, "a job's fields")),
                })
            })?;
            let device_id = device_id.optional("device_id")?;
            let placed = fleet.get("fleet")?.0.place(&job)?;
            device_id.set(placed.device().id());
            Ok(PacelineReservation(Some(placed)))
        })
    })
}

/// Frees a fleet's handle. Its devices and reservations stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_fleet_free(fleet: Owned<PacelineFleet>) {
    fleet.free();
}

/// Gives the number that tells this device from every other of its fleet.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_id(device: In<PacelineDevice>, id: Out<u64>) -> PacelineStatus {
    guard(|| {
        id.required("id")?.set(device.get("device")?.0.id());
        Ok(())
    })
}

/// Records the readings in `fields`: all of them, or none.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_record(
    device: In<PacelineDevice>,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        let readings = fold(Telemetry::new(), fields, |readings, field| {
            Ok(match field.key {
                PACELINE_UTILIZATION => readings.utilization(field.value),
                PACELINE_MEMORY_USED_BYTES => {
                    readings.memory_used_bytes(field.whole("PACELINE_MEMORY_USED_BYTES")?)
                }
                PACELINE_TEMPERATURE_CELSIUS => readings.temperature_celsius(field.value),
                PACELINE_POWER_WATTS => readings.power_watts(field.value),
                PACELINE_THROUGHPUT => readings.throughput(field.value),
                key => return Err(unknown(key, "a device's readings")),
            })
        })?;
        Ok(device.get("device")?.0.record(readings)?)
    })
}

/// Gives a metric of a device, or its last reading of that key: NaN if it has reported none.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_metric(
    device: In<PacelineDevice>,
    key: PacelineKey,
    value: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let device = &device.get("device")?.0;
        let metric = match key {
            PACELINE_DEVICE_JOBS => Some(device.jobs() as f64),
            PACELINE_RESERVED_BYTES => Some(device.reserved_bytes() as f64),
            PACELINE_RESERVED_CORES => Some(device.reserved_cores().into()),
            PACELINE_DEVICE_WEIGHT => Some(device.weight()),
            PACELINE_UTILIZATION => device.telemetry().utilization,
            PACELINE_MEMORY_USED_BYTES => device.telemetry().memory_used_bytes.map(|it| it as f64),
            PACELINE_TEMPERATURE_CELSIUS => device.telemetry().temperature_celsius,
            PACELINE_POWER_WATTS => device.telemetry().power_watts,
            PACELINE_THROUGHPUT => device.telemetry().throughput,
            _ => return Err(unknown(key, "a device's metrics")),
        };
        value.required("value")?.set(metric.unwrap_or(f64::NAN));
        Ok(())
    })
}

/// Sets a device's weight. At 0 it keeps its jobs and takes no more.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_set_weight(
    device: In<PacelineDevice>,
    weight: f64,
) -> PacelineStatus {
    guard(|| Ok(device.get("device")?.0.set_weight(weight)?))
}

/// Switches a device off with 0, so that it takes no jobs, or on again with any other number.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_set_online(
    device: In<PacelineDevice>,
    online: i32,
) -> PacelineStatus {
    guard(|| {
        let status = if online == 0 { DeviceStatus::Offline } else { DeviceStatus::Idle };
        Ok(device.get("device")?.0.set_status(status)?)
    })
}

/// Frees a device's handle. The device stays in its fleet.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_device_free(device: Owned<PacelineDevice>) {
    device.free();
}

/// Says that the job begins to run now, so that its wait is not learned as part of its time.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_reservation_start(
    mut reservation: InOut<PacelineReservation>,
) -> PacelineStatus {
    guard(|| {
        reservation.get("reservation")?.0.as_mut().ok_or_else(ended)?.start();
        Ok(())
    })
}

/// Releases the device, which learns the job's time. `seconds`, which may be null, gets that
/// time. The handle must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_reservation_finish(
    mut reservation: InOut<PacelineReservation>,
    seconds: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let seconds = seconds.optional("seconds")?;
        let held = reservation.get("reservation")?.0.take().ok_or_else(ended)?;
        seconds.set(held.finish().as_secs_f64());
        Ok(())
    })
}

/// Releases the device, and holds the failure against it. The handle must still be freed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_reservation_fail(
    mut reservation: InOut<PacelineReservation>,
) -> PacelineStatus {
    guard(|| {
        reservation.get("reservation")?.0.take().ok_or_else(ended)?.fail();
        Ok(())
    })
}

/// Frees a reservation, and releases the device if the job has neither finished nor failed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_reservation_free(reservation: Owned<PacelineReservation>) {
    reservation.free();
}
