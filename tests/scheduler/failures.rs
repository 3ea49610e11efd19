use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use paceline::cluster::{Cluster, NodeSpec};
use paceline::scheduler::{
    DeviceSpec, DeviceStatus, Fleet, Job, JobStatus, Misfit, Policy, Scheduler, SchedulerError,
};

use crate::simulation::presets;
use crate::{cause, equal, fleet_of, ms, place};

#[test]
fn a_device_that_fails_fast_does_not_draw_the_work() {
    for policy in presets().into_iter().chain([Policy::cost(|it| it.device().id() as f64)]) {
        let (time, fleet, [bad, good]) = equal(policy.clone());
        for _ in 0..500 {
            let reservation = fleet.place(&Job::new(())).unwrap();
            let fails = reservation.device() == &bad;
            time.advance(ms(if fails { 1 } else { 50 }));
            if fails { reservation.fail() } else { _ = reservation.finish() }
        }
        assert!(good.counts().finished >= 490, "{policy:?}");
        assert!(bad.counts().failed > 3, "{policy:?} never probed");
    }
}

#[test]
fn a_rested_device_is_probed_with_one_job_at_growing_intervals() {
    let (time, fleet, [device]) = fleet_of(Fleet::builder().rest(2, ms(100)), [DeviceSpec::new()]);
    let try_place = || fleet.place(&Job::new(())).ok();
    try_place().unwrap().fail();
    try_place().unwrap().finish();
    try_place().unwrap().fail();
    assert!(!device.is_resting());
    // Jobs that fail together do not lengthen the rest.
    place(&fleet, 5).into_iter().for_each(|it| it.fail());
    for rest in [100, 200, 400, 800, 1_600, 3_200, 3_200] {
        time.advance(ms(rest - 1));
        assert!(device.is_resting() && try_place().is_none());
        time.advance(ms(1));
        let probe = try_place().unwrap();
        assert!(try_place().is_none());
        probe.fail();
    }
    time.advance(ms(3_200));
    try_place().unwrap().finish();
    assert_eq!(place(&fleet, 5).len(), 5);
}

#[test]
fn a_device_removed_between_choice_and_reservation_passes_the_job_on() {
    let shared = Arc::new(Mutex::new(None::<Fleet>));
    let inside = shared.clone();
    let (_, fleet, [first, second]) = equal(Policy::cost(move |it| {
        if it.device().name() == "0" {
            inside.lock().unwrap().take().unwrap().remove("0");
        }
        it.device().id() as f64
    }));
    *shared.lock().unwrap() = Some(fleet.clone());
    assert_eq!(place(&fleet, 1)[0].device(), &second);
    assert_eq!(
        (first.is_removed(), first.counts().placed, fleet.stats().counts.placed),
        (true, 0, 1)
    );
}

#[test]
fn the_job_of_a_lost_device_goes_to_another_once() {
    for loss in 0..5 {
        let node = Cluster::new().register("node", NodeSpec::new()).unwrap();
        let specs = [DeviceSpec::new().node(&node), DeviceSpec::new()];
        let (time, fleet, [lost, spare]) = fleet_of(Fleet::builder(), specs);
        let scheduler = Scheduler::new(&fleet);
        let ticket = scheduler.submit(Job::new(())).unwrap();
        let hung = scheduler.try_take_on(&lost).unwrap();
        match loss {
            0 => assert!(fleet.remove("0")),
            1 => drop(fleet.register("0", DeviceSpec::new().weight(0.0)).unwrap()),
            2 => lost.set_status(DeviceStatus::Error).unwrap(),
            3 => lost.set_status(DeviceStatus::Offline).unwrap(),
            _ => {
                node.fail().unwrap();
                time.advance(ms(50));
            }
        }
        let again = scheduler.try_take().unwrap();
        assert_eq!((again.device(), again.retries()), (&spare, 1));
        assert!(scheduler.try_take().is_none() && !hung.is_wanted());
        assert!(!hung.finish() && again.finish());
        let counts = fleet.stats().counts;
        assert_eq!((counts.placed, counts.finished, counts.failed), (2, 1, 1));
        assert_eq!((ticket.status(), scheduler.stats().retried), (JobStatus::Finished, 1));
    }
}

#[test]
fn a_device_follows_its_node() {
    let node = Cluster::new().register("node", NodeSpec::new()).unwrap();
    let (_, fleet, [device]) = fleet_of(Fleet::builder(), [DeviceSpec::new().node(&node)]);
    let status = || (device.status(), fleet.place(&Job::new(())).is_ok());
    node.fail().unwrap();
    assert_eq!(status(), (DeviceStatus::Offline, false));
    node.recover().unwrap();
    assert_eq!(status(), (DeviceStatus::Idle, true));
}

#[test]
fn retries_go_first_and_are_limited() {
    for (retries, attempts) in [(None, 4), (Some(0), 1), (Some(255), 256)] {
        let (_, fleet, [_]) = equal(Policy::default());
        let builder = Scheduler::builder(&fleet).patience(u64::MAX);
        let scheduler = retries.into_iter().fold(builder, |it, n| it.retries(n)).build().unwrap();
        let [doomed, _] = [true, false].map(|it| scheduler.submit(Job::new(it)).unwrap());
        let dropped = std::iter::from_fn(|| scheduler.try_take().filter(|it| *it.job().payload()));
        assert_eq!((dropped.count(), doomed.status()), (attempts, JobStatus::Failed));
    }
}

#[test]
fn a_panic_is_a_failure_and_a_rejection_is_not_the_devices() {
    let (_, fleet, [device]) = equal(Policy::default());
    let scheduler = Scheduler::new(&fleet);
    let ticket = scheduler.submit(Job::new(())).unwrap();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        let _held = (scheduler.try_take().unwrap(), place(&fleet, 1));
        std::panic::resume_unwind(Box::new(()));
    }));
    assert!(panicked.is_err());
    assert_eq!(
        (ticket.status(), device.jobs(), device.counts().failed),
        (JobStatus::Waiting, 0, 2)
    );
    scheduler.try_take().unwrap().reject();
    assert_eq!((ticket.status(), device.jobs(), device.counts().failed), (JobStatus::Failed, 0, 2));
}

#[test]
fn a_job_fails_once_the_device_that_it_requires_is_gone_for_good() {
    for loss in 0..4 {
        let cluster = Cluster::new();
        let node = cluster.register("node", NodeSpec::new()).unwrap();
        let (_, fleet, [device]) = fleet_of(Fleet::builder(), [DeviceSpec::new().node(&node)]);
        let scheduler = Scheduler::new(&fleet);
        let jobs = [Job::new(()).device(&device), Job::new(()).device(&device), Job::new(())];
        let tickets = jobs.map(|job| scheduler.submit(job).unwrap());
        let _hung = scheduler.try_take().unwrap();
        match loss {
            0 => assert!(fleet.remove("0")),
            1 => drop(fleet.register("0", DeviceSpec::new()).unwrap()),
            2 => _ = cluster.remove("node"),
            _ => assert!(node.fail().is_ok()),
        }
        scheduler.sweep();
        let pinned = if loss < 3 { JobStatus::Failed } else { JobStatus::Waiting };
        assert_eq!(tickets.map(|it| it.status()), [pinned, pinned, JobStatus::Waiting]);
        assert_eq!(fleet.stats().counts.failed, 1);
    }
}

#[test]
fn a_device_whose_node_was_removed_fits_nothing() {
    let cluster = Cluster::new();
    let node = cluster.register("node", NodeSpec::new()).unwrap();
    let (_, fleet, [device]) = fleet_of(Fleet::builder(), [DeviceSpec::new().node(&node)]);
    let jobs = [Job::new(()), Job::new(()).device(&device)];
    let causes = || jobs.each_ref().map(|job| cause(&fleet.place(job).unwrap_err()));
    node.fail().unwrap();
    assert_eq!(causes(), [SchedulerError::NoRoom, SchedulerError::NoRoom]);
    cluster.remove("node");
    assert_eq!(causes(), [Misfit::NoDevices, Misfit::RequiredDevice].map(SchedulerError::Unfit));
}

#[test]
fn a_long_probe_stays_the_only_one_until_it_is_let_go() {
    let (time, fleet, [device]) = fleet_of(Fleet::builder().rest(1, ms(100)), [DeviceSpec::new()]);
    let try_place = || fleet.place(&Job::new(())).ok();
    let earlier = try_place().unwrap();
    try_place().unwrap().fail();
    time.advance(ms(100));
    let probe = try_place().unwrap();
    time.advance(ms(10_000));
    drop(earlier);
    assert!(device.is_resting() && try_place().is_none());
    drop(probe);
    let _next = try_place().unwrap();
    assert!(try_place().is_none());
}

#[test]
fn a_probe_that_loses_a_race_is_not_spent() {
    // The policy runs between the look at a device and its reservation.
    let (meanwhile, steps) = std::sync::mpsc::channel::<Box<dyn FnOnce() + Send>>();
    let steps = Mutex::new(steps);
    let policy = Policy::cost(move |_| {
        steps.lock().unwrap().try_iter().for_each(|step| step());
        0.0
    });
    let builder = Fleet::builder().policy(policy).rest(1, ms(100));
    let (time, fleet, [device]) = fleet_of(builder, [DeviceSpec::new()]);
    fleet.place(&Job::new(())).unwrap().fail();
    time.advance(ms(100));

    let same = device.clone();
    meanwhile.send(Box::new(move || same.set_status(DeviceStatus::Offline).unwrap())).unwrap();
    assert!(fleet.place(&Job::new(())).is_err());
    device.set_status(DeviceStatus::Idle).unwrap();
    assert!(!device.is_resting());

    let scheduler = Scheduler::new(&fleet);
    let [first, second] = [(); 2].map(|()| scheduler.submit(Job::new(())).unwrap());
    meanwhile.send(Box::new(move || assert!(first.cancel()))).unwrap();
    assert_eq!(scheduler.try_take().unwrap().id(), second.id());
}
