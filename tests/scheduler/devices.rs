use paceline::Error;
use paceline::scheduler::{
    ComputeType, DeviceSpec, DeviceStatus, Fleet, Job, Misfit, Policy, Scheduler, SchedulerError,
    Telemetry,
};

use crate::simulation::presets;
use crate::{allocations, cause, equal, fleet_of, ms, place};

#[test]
fn a_reservation_holds_a_slot_cores_and_memory_until_it_ends() {
    let spec = DeviceSpec::new().cores(8).memory_bytes(100).max_jobs(3);
    let (_, fleet, [device]) = fleet_of(Fleet::builder(), [spec]);
    let job = || Job::new(());
    let no_room = |job| assert_eq!(cause(&fleet.place(&job).unwrap_err()), SchedulerError::NoRoom);
    let mut first = fleet.place(&job().cores(5).memory_bytes(60)).unwrap();
    no_room(job().cores(4));
    no_room(job().memory_bytes(41));
    let second = fleet.place(&job().cores(3).memory_bytes(40)).unwrap();
    let third = fleet.place(&job()).unwrap();
    no_room(job());
    first.start();
    first.start();
    assert_eq!((device.reserved_cores(), device.reserved_bytes()), (8, 100));
    assert_eq!((device.active_jobs(), device.queued_jobs()), (1, 2));

    first.finish();
    second.fail();
    drop(third);
    assert_eq!((device.reserved_cores(), device.reserved_bytes()), (0, 0));
    assert_eq!((device.jobs(), device.active_jobs()), (0, 0));
    let counts = device.counts();
    assert_eq!((counts.placed, counts.finished, counts.failed), (3, 1, 1));
    fleet.remove("0");
    assert_eq!(fleet.stats().counts, counts);
}

#[test]
fn large_memories_are_never_over_reserved_and_can_be_taken_whole() {
    for bytes in [(80 << 30) + 1, (1 << 28) - 1, u64::MAX] {
        let (_, fleet, _) = fleet_of(Fleet::builder(), [DeviceSpec::new().memory_bytes(bytes)]);
        let take = |bytes| fleet.place(&Job::new(()).memory_bytes(bytes));
        for first in [bytes, bytes - 1, bytes / 2, 1] {
            let _held = take(first).unwrap();
            assert!(take(bytes - first + 1).is_err());
        }
    }
}

#[test]
fn a_job_that_could_never_run_is_refused_with_the_reason() {
    let reason = |fleet: &Fleet, job| fleet.place(&job).unwrap_err().to_string();
    let job = || Job::new(());
    assert_eq!(reason(&Fleet::new(), job()), "no device can run the job: the fleet is empty");

    let spec = DeviceSpec::new().compute_types([ComputeType::F32]).max_matrix(64, 32).cores(4);
    let specs =
        [spec.clone().memory_bytes(20), spec.compute_types([ComputeType::I8]).memory_bytes(30)];
    let (_, fleet, [floats, bytes]) = fleet_of(Fleet::builder(), specs);
    for (job, ending) in [
        (job().compute_type(ComputeType::Bf16), "it needs support for Bf16"),
        (job().matrix(1, 33), "it needs a matrix of [1, 33], the closest device takes [64, 32]"),
        (job().cores(u32::MAX), "it needs 4294967295 cores, the closest device has 4"),
        (job().memory_bytes(31), "it needs 31 bytes, the closest device has 30"),
        (job().memory_bytes(21).compute_type(ComputeType::F32), "the closest device has 20"),
        (job().memory_bytes(21).device(&floats), "the closest device has 20"),
    ] {
        assert!(reason(&fleet, job).ends_with(ending), "{ending}");
    }
    assert_eq!(fleet.place(&job().compute_type(ComputeType::I8)).unwrap().device(), &bytes);

    let (_, _, [stranger]) = equal(Policy::default());
    let refused = Scheduler::new(&fleet).submit(Job::new(7).device(&stranger)).unwrap_err();
    assert_eq!(cause(&refused.error), SchedulerError::Unfit(Misfit::RequiredDevice));
    assert_eq!(refused.value.into_payload(), 7);
}

#[test]
fn states_and_weights_decide_who_takes_jobs() {
    use DeviceStatus::*;
    let (_, fleet, [device]) = equal(Policy::default());
    let held = place(&fleet, 1);
    assert_eq!(device.status(), Computing);
    drop(held);
    for status in [Computing, Waiting, Communicating, Error, Offline, Idle] {
        device.set_status(status).unwrap();
        assert_eq!(device.status(), status);
        assert_eq!(fleet.place(&Job::new(())).is_err(), matches!(status, Error | Offline));
    }
    for policy in presets() {
        let (_, fleet, [drained, other]) = equal(policy);
        drained.set_weight(0.0).unwrap();
        assert!(place(&fleet, 9).iter().all(|it| *it.device() == other));
    }
}

#[test]
fn a_replaced_device_refuses_changes() {
    let (_, fleet, [old]) = equal(Policy::default());
    let new = fleet.register("0", DeviceSpec::new()).unwrap();
    for result in
        [old.set_status(DeviceStatus::Idle), old.set_weight(2.0), old.record(Telemetry::new())]
    {
        assert!(matches!(cause(&result.unwrap_err()), SchedulerError::Removed { .. }));
    }
    assert!(old.is_removed() && old.status() == DeviceStatus::Offline);
    assert_eq!((fleet.find("0"), fleet.devices()), (Some(new.clone()), vec![new]));
}

#[test]
fn telemetry_keeps_the_last_good_reading() {
    let (time, fleet, [device]) = equal(Policy::default());
    assert_eq!(device.telemetry(), Telemetry::new());
    let all = Telemetry::new().utilization(0.0).memory_used_bytes(0).temperature_celsius(-4.5);
    let all = all.power_watts(300.0).throughput(9.0).errors(2);
    device.record(all).unwrap();
    time.advance(ms(5));
    device.record(Telemetry::new().power_watts(310.0)).unwrap();
    let beat = fleet.clock().now();
    time.advance(ms(5));
    for bad in [all.utilization(1.1), all.temperature_celsius(f64::NAN), all.throughput(-1.0)] {
        assert!(device.record(bad).is_err());
    }
    assert_eq!((device.telemetry(), device.last_heartbeat()), (all.power_watts(310.0), beat));
}

#[test]
fn utilisation_and_response_time_are_measured() {
    let (time, fleet, [busy, _]) = equal(Policy::default());
    let place = || fleet.place(&Job::new(()).device(&busy)).unwrap();
    time.advance(ms(1_000));
    let long = place();
    time.advance(ms(1_000));
    let mut short = place();
    time.advance(ms(300));
    short.start();
    time.advance(ms(200));
    assert_eq!(short.finish(), ms(200));
    time.advance(ms(1_500));
    assert_eq!(busy.utilization(), 0.75);
    long.finish();
    time.advance(ms(2_000));
    assert_eq!((busy.utilization(), fleet.stats().utilization), (0.5, 0.25));
    assert_eq!(busy.mean_response_time(), Some(ms(1_750)));
}

#[test]
fn the_time_to_decide_is_sampled_in_real_time() {
    let (_, fleet, [_]) = equal(Policy::cost(|_| {
        std::thread::sleep(ms(1));
        0.0
    }));
    place(&fleet, 65);
    let timing = fleet.stats().decision_time;
    assert!(timing.count == 2 && timing.mean >= ms(1), "{timing:?}");
}

#[test]
fn placing_and_releasing_do_not_allocate() {
    for policy in presets() {
        let (_, fleet, devices) = equal::<40>(policy);
        let (job, too_large) = (Job::new(()).size(9), Job::new(()).memory_bytes(1));
        let count = allocations::during(|| {
            for _ in 0..100 {
                fleet.place(&job).unwrap().finish();
                fleet.place(&job).unwrap().fail();
                drop(fleet.place(&job).unwrap());
                assert!(fleet.place(&too_large).is_err());
                devices[0].record(Telemetry::new().power_watts(1.0)).unwrap();
            }
        });
        assert_eq!(count, 0);
    }
}

#[test]
fn bad_settings_are_refused_by_name() {
    let (_, fleet, [device]) = equal(Policy::default());
    let register = |spec| fleet.register("0", spec).unwrap_err();
    let (new, queue) = (Fleet::builder, || Scheduler::<()>::builder(&fleet));
    let score = Policy::weighted_score_of(f64::NAN, 1.0, 1.0);
    for (error, setting) in [
        (register(DeviceSpec::new().cores(65_536)), "cores"),
        (register(DeviceSpec::new().max_jobs(0)), "max_jobs"),
        (register(DeviceSpec::new().ops_per_second(0.0)), "ops_per_second"),
        (register(DeviceSpec::new().memory_bytes_per_second(f64::NAN)), "memory_bytes_per_second"),
        (register(DeviceSpec::new().weight(-1.0)), "weight"),
        (device.set_weight(f64::INFINITY).unwrap_err(), "weight"),
        (new().sample_size(0).build().unwrap_err(), "sample_size"),
        (new().predictor_memory(0).build().unwrap_err(), "predictor_memory"),
        (new().rest(0, ms(1)).build().unwrap_err(), "rest"),
        (new().policy(score).build().unwrap_err(), "weighted_score_of"),
        (new().policy(Policy::adaptive_from(1.5)).build().unwrap_err(), "adaptive_from"),
        (queue().capacity(0).build().unwrap_err(), "capacity"),
        (queue().patience(0).build().unwrap_err(), "patience"),
        (queue().timeout(ms(0)).build().unwrap_err(), "timeout"),
        (queue().retries(256).build().unwrap_err(), "retries"),
    ] {
        assert!(matches!(error, Error::Setting { name, .. } if name == setting), "{error}");
    }
    assert!(!device.is_removed());
}

#[test]
fn a_mean_survives_a_sum_beyond_64_bits_of_nanoseconds() {
    let (time, fleet, [device]) = equal(Policy::default());
    let (held, century) = (place(&fleet, 20), ms(100 * 365 * 86_400_000));
    time.advance(century);
    held.into_iter().for_each(|it| _ = it.finish());
    assert_eq!(device.mean_response_time(), Some(century));
}
