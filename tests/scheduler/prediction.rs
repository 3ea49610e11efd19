use std::time::Duration;

use paceline::scheduler::{Device, DeviceSpec, Fleet, Job, JobKind, Policy};

use crate::{equal, fleet_of, ms};

#[track_caller]
fn assert_near(device: &Device, job: &Job, millis: f64, tolerance: f64) {
    let predicted = device.predict(job).unwrap().as_secs_f64() * 1e3;
    assert!((predicted / millis - 1.0).abs() <= tolerance, "{predicted} ms for {millis}");
}

#[test]
fn a_job_of_900_microseconds_is_predicted_so() {
    let (time, fleet, [device]) = equal(Policy::default());
    let job = Job::new(());
    assert_eq!((device.predict(&job), fleet.stats().prediction_error), (None, None));
    for micros in [900, 1_000] {
        let reservation = fleet.place(&job).unwrap();
        time.advance(Duration::from_micros(micros));
        reservation.finish();
        assert_near(&device, &job, (900 + micros) as f64 / 2e3, 1e-6);
    }
    assert!((fleet.stats().prediction_error.unwrap() - 0.1).abs() < 1e-6);
}

#[test]
fn times_need_not_be_linear_in_the_size() {
    let (_, _, [device]) = equal(Policy::default());
    let job = |size| Job::new(()).kind(JobKind::Attention).size(size);
    device.observe(&job(10), ms(1));
    assert_near(&device, &job(1_000), 100.0, 1e-6);
    device.observe(&job(1_000), ms(10_000));
    assert_near(&device, &job(10), 1.0, 1e-6);
    assert_near(&device, &job(1_000), 10_000.0, 1e-6);
    assert_eq!(device.predict(&job(10).kind(JobKind::Custom(5))), None);
}

#[test]
fn estimates_are_corrected_for_the_device() {
    let (_, _, [device]) = equal(Policy::default());
    device.observe(&Job::new(()).estimate(ms(10)), ms(30));
    assert_near(&device, &Job::new(()).estimate(ms(200)), 600.0, 1e-6);
}

#[test]
fn the_memory_decides_how_fast_old_timings_fade() {
    for (memory, expected) in [(1_000, 101.0), (10, 110.0)] {
        let builder = Fleet::builder().predictor_memory(memory);
        let (_, _, [device]) = fleet_of(builder, [DeviceSpec::new()]);
        for millis in [100; 900].into_iter().chain([110; 100]) {
            device.observe(&Job::new(()), ms(millis));
        }
        assert_near(&device, &Job::new(()), expected, 1e-3);
    }
}

#[test]
fn a_slowdown_is_noticed_in_three_jobs_for_every_kind() {
    let (_, _, [device]) = equal(Policy::default());
    let jobs = [JobKind::Reduction, JobKind::Transfer].map(|kind| Job::new(()).kind(kind));
    for _ in 0..2_000 {
        device.observe(&jobs[0], ms(10));
        device.observe(&jobs[1], ms(50));
    }
    device.observe(&jobs[0], ms(100));
    device.observe(&jobs[0], ms(10));
    assert_near(&device, &jobs[1], 50.0, 1e-3);
    (0..3).for_each(|_| device.observe(&jobs[0], ms(40)));
    assert_near(&device, &jobs[1], 200.0, 0.02);
    (0..3).for_each(|_| device.observe(&jobs[1], ms(50)));
    assert_near(&device, &jobs[0], 10.0, 0.02);
}

#[test]
fn noise_is_not_taken_for_a_change_of_speed() {
    let (_, _, [device]) = equal(Policy::default());
    let (mut random, job) = (fastrand::Rng::with_seed(4), Job::new(()));
    for round in 0..5_000 {
        device.observe(&job, ms(random.u64(50..=150)));
        if round > 200 {
            assert_near(&device, &job, 100.0, 0.1);
        }
    }
}

#[test]
fn extreme_timings_and_many_kinds_do_no_lasting_harm() {
    let (_, fleet, [device]) = equal(Policy::predictive());
    let usual = Job::new(()).size(5);
    (0..20).for_each(|_| device.observe(&usual, ms(7)));
    for kind in 0..=u8::MAX {
        for (size, time) in [(0, Duration::MAX), (u64::MAX, Duration::ZERO)] {
            let job = Job::new(()).kind(JobKind::Custom(kind)).size(size);
            device.observe(&job, time);
            drop(fleet.place(&job).unwrap());
        }
    }
    assert_near(&device, &usual, 7.0, 1e-6);
    assert!((0.0..=1.0).contains(&fleet.stats().confidence));
}

#[test]
fn a_device_keeps_its_own_speed_for_a_new_size() {
    let (_, _, [fast, slow]) = equal(Policy::default());
    let [small, large] = [10, 1_000].map(|size| Job::new(()).size(size));
    fast.observe(&large, ms(100));
    slow.observe(&small, ms(8));
    assert_near(&slow, &large, 800.0, 1e-6);
}

#[test]
fn a_tiny_job_does_not_shut_a_device_out_of_large_ones() {
    let (_, fleet, [a, b]) = equal(Policy::predictive());
    let [tiny, large] = [1, 1 << 30].map(|size| Job::new(()).size(size));
    [&a, &b].iter().for_each(|device| device.observe(&tiny, Duration::from_micros(100)));
    a.observe(&large, ms(10));
    assert_near(&b, &large, 10.0, 1e-6);
    // The other is tried first, and its backlog is then that of a job of 10 ms.
    let held = [(); 10].map(|()| fleet.place(&large).unwrap());
    assert_eq!((held[0].device(), a.jobs(), b.jobs()), (&b, 5, 5));
    drop(held);

    // It is tried also when the fleet's mean speaks against it, and then goes by its own time.
    a.observe(&large, ms(10));
    fleet.register("slow", DeviceSpec::new()).unwrap().observe(&large, ms(1_000));
    assert_eq!(fleet.place(&large).unwrap().device(), &b);
    b.observe(&large, ms(50));
    assert_eq!(fleet.place(&large).unwrap().device(), &a);
}
