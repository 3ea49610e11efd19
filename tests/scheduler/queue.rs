use std::sync::Arc;

use paceline::Error;
use paceline::Priority::{Critical, High, Low, Normal};
use paceline::scheduler::{
    DeviceSpec, Fleet, Job, JobKind, JobStatus, Order, Policy, Scheduler, SchedulerError,
};

use crate::{allocations, cause, equal, fleet_of, ms};

/// Runs every job that has room, and gives their payloads in order.
fn drain<T: Copy>(scheduler: &Scheduler<T>) -> Vec<T> {
    let run = |it: paceline::scheduler::Assignment<T>| (*it.job().payload(), it.finish()).0;
    std::iter::from_fn(|| scheduler.try_take().map(run)).collect()
}

#[test]
fn each_order_is_kept() {
    for (order, expected) in
        [(Order::FirstCome, "abcde"), (Order::Priority, "debca"), (Order::ShortestFirst, "cbead")]
    {
        let (_, fleet, [_]) = equal(Policy::default());
        let scheduler = Scheduler::builder(&fleet).order(order).build().unwrap();
        let jobs = [('a', Low, 90), ('b', Normal, 9), ('c', Normal, 1), ('d', Critical, 900)];
        for (name, priority, millis) in jobs.into_iter().chain([('e', High, 9)]) {
            scheduler.submit(Job::new(name).priority(priority).estimate(ms(millis))).unwrap();
        }
        assert_eq!(String::from_iter(drain(&scheduler)), expected);
    }
}

#[test]
fn shortest_first_goes_by_what_was_learned() {
    let (_, fleet, [device]) = equal(Policy::default());
    let scheduler = Scheduler::builder(&fleet).order(Order::ShortestFirst).build().unwrap();
    let slow = Job::new("small but slow").kind(JobKind::Transfer).size(10);
    let quick = Job::new("large but quick").size(1_000_000);
    for (job, millis) in [(slow, 500), (quick, 5)] {
        device.observe(&job, ms(millis));
        scheduler.submit(job).unwrap();
    }
    assert_eq!(drain(&scheduler), ["large but quick", "small but slow"]);
}

#[test]
fn no_priority_starves_under_a_stream_of_critical_jobs() {
    for (patience, expected) in [(32, vec![32, 65]), (4, vec![4, 9]), (u64::MAX, vec![])] {
        let (_, fleet, [_]) = equal(Policy::default());
        let scheduler = Scheduler::builder(&fleet).patience(patience).build().unwrap();
        let _tickets = [Low, High]
            .map(|priority| scheduler.submit(Job::new(true).priority(priority)).unwrap());
        let turns = (0..200).filter(|_| {
            scheduler.submit(Job::new(false).priority(Critical)).unwrap();
            let assignment = scheduler.try_take().unwrap();
            (*assignment.job().payload(), assignment.finish()).0
        });
        assert_eq!(Vec::from_iter(turns), expected);
    }
}

#[test]
fn a_full_queue_hands_the_job_back_until_one_ends() {
    let (time, fleet, [_]) = equal(Policy::default());
    let scheduler = Scheduler::new(&fleet);
    let tickets: Vec<_> = (0..1_000).map(|n| scheduler.submit(Job::new(n)).unwrap()).collect();
    let running = scheduler.try_take().unwrap();
    let refused = scheduler.submit(Job::new(-1)).unwrap_err();
    assert_eq!(refused.to_string(), "the queue is full at 1000 jobs");
    assert!(running.finish() && tickets[5].cancel());
    scheduler.submit(refused.value).unwrap();
    scheduler.submit(Job::new(-2)).unwrap();
    assert!(scheduler.submit(Job::new(-3)).is_err());
    time.advance(ms(30_001));
    scheduler.submit(Job::new(-4)).unwrap();
    assert_eq!(drain(&scheduler), [-4]);
}

#[test]
fn a_job_that_must_wait_holds_up_nobody_and_keeps_its_place() {
    let (_, fleet, [_]) = fleet_of(Fleet::builder(), [DeviceSpec::new().memory_bytes(10)]);
    let scheduler = Scheduler::new(&fleet);
    let held = fleet.place(&Job::new(()).memory_bytes(5)).unwrap();
    let submit = |number, bytes| scheduler.submit(Job::new(number).memory_bytes(bytes)).unwrap();
    submit(-1, 6);
    submit(-2, 6);
    for number in 0..2_000 {
        submit(number, 5);
        assert_eq!(drain(&scheduler), [number]);
    }
    submit(-3, 1);
    drop(held);
    assert_eq!(drain(&scheduler), [-1, -2, -3]);
}

#[test]
fn jobs_time_out_waiting_or_running_and_their_owners_learn_of_it() {
    let (time, fleet, [device]) = equal(Policy::default());
    let scheduler = Scheduler::builder(&fleet).timeout(ms(100)).build().unwrap();
    let jobs = [Job::new(0), Job::new(1), Job::new(2).timeout(ms(200))];
    let [running, waiting, patient] = jobs.map(|job| scheduler.submit(job).unwrap());
    time.advance(ms(100));
    let assignment = scheduler.try_take().unwrap();
    assert!(assignment.is_wanted());
    assert!(matches!(waiting.wait(ms(1)), Err(Error::Timeout { .. })));
    time.advance(ms(1));
    assert_eq!(waiting.wait(ms(0)).unwrap(), JobStatus::TimedOut);
    assert!(!assignment.finish() && !running.cancel());
    assert_eq!((running.status(), patient.status()), (JobStatus::TimedOut, JobStatus::Waiting));
    assert_eq!(drain(&scheduler), [2]);

    let (stats, counts) = (scheduler.stats(), device.counts());
    assert_eq!((stats.submitted, stats.finished, stats.timed_out), (3, 1, 2));
    assert_eq!((counts.placed, counts.finished, counts.timed_out), (2, 1, 1));
    assert_eq!((stats.queue_wait.count, stats.queue_wait.mean), (2, ms(201) / 2));
    assert!(stats.queue_wait.p99.abs_diff(ms(101)) < ms(7));
}

#[test]
fn a_cancelled_job_is_not_handed_out_and_its_runner_can_tell() {
    let (_, fleet, [device]) = equal(Policy::default());
    let scheduler = Scheduler::new(&fleet);
    let [running, waiting] = [0, 1].map(|number| scheduler.submit(Job::new(number)).unwrap());
    let assignment = scheduler.try_take().unwrap();
    assert!(waiting.cancel() && !waiting.cancel() && running.cancel());
    assert!(scheduler.try_take().is_none() && !assignment.is_wanted());
    assert_eq!(device.jobs(), 1);
    assert!(!assignment.finish());
    assert_eq!((running.status(), scheduler.stats().cancelled), (JobStatus::Cancelled, 2));
    assert_eq!((device.jobs(), device.counts().finished), (0, 0));
}

#[test]
fn a_devices_own_thread_takes_only_what_may_run_there() {
    let (_, fleet, [a, b]) = equal(Policy::default());
    let scheduler = Scheduler::new(&fleet);
    let tickets = [Job::new(()).device(&b), Job::new(())].map(|job| scheduler.submit(job).unwrap());
    let on_a = scheduler.try_take_on(&a).unwrap();
    assert!(scheduler.take_on(&a, ms(1)).is_err());
    assert_eq!((scheduler.stats().waiting, scheduler.stats().running), (1, 1));
    let on_b = scheduler.take_on(&b, ms(1)).unwrap();
    for (assignment, device, ticket) in [(&on_a, &a, &tickets[1]), (&on_b, &b, &tickets[0])] {
        assert_eq!((assignment.id(), assignment.device()), (ticket.id(), device));
        let running = scheduler.running_on(device);
        assert_eq!(Vec::from_iter(running.iter().map(|it| it.id())), [ticket.id()]);
    }
}

#[test]
fn closing_tells_every_owner_and_frees_every_payload() {
    let (_, fleet, [_]) = equal(Policy::default());
    let (scheduler, payload) = (Scheduler::new(&fleet), Arc::new(()));
    let tickets = [(); 4].map(|()| scheduler.submit(Job::new(payload.clone())).unwrap());
    let [finishing, failing] = [(); 2].map(|()| scheduler.try_take().unwrap());
    scheduler.close();
    assert_eq!(cause(&scheduler.take(ms(60_000)).unwrap_err()), SchedulerError::Closed);
    let refused = scheduler.submit(Job::new(payload.clone())).unwrap_err();
    assert_eq!(cause(&refused.into()), SchedulerError::Closed);
    assert!(finishing.finish());
    failing.fail();
    let statuses = tickets.map(|ticket| ticket.status());
    assert_eq!(
        (statuses[0], &statuses[1..]),
        (JobStatus::Finished, &[JobStatus::Cancelled; 3][..])
    );
    assert_eq!(Arc::strong_count(&payload), 1);

    let scheduler = Scheduler::new(&fleet);
    scheduler.submit(Job::new(payload.clone())).unwrap();
    drop(scheduler);
    assert_eq!(Arc::strong_count(&payload), 1);
}

#[test]
fn taking_and_finishing_do_not_allocate() {
    let (_, fleet, [_, _]) = equal(Policy::predictive());
    let scheduler = Scheduler::new(&fleet);
    (0..500).for_each(|_| drop(scheduler.submit(Job::new(())).unwrap()));
    let run = || (0..500).for_each(|_| assert!(scheduler.try_take().unwrap().finish()));
    assert_eq!(allocations::during(run), 0);
}

#[test]
fn a_favour_that_finds_no_room_stays_owed() {
    for (by_device, crowd) in [(false, 0), (true, 0), (false, 50), (true, 50)] {
        let specs = [(); 3].map(|()| DeviceSpec::new().max_jobs(1));
        let (_, fleet, devices) = fleet_of(Fleet::builder(), specs);
        let scheduler = Scheduler::new(&fleet);
        let submit = |job| scheduler.submit(job).unwrap();
        (0..100).for_each(|_| drop(submit(Job::new(false).priority(Critical))));
        (0..2).for_each(|_| drop(submit(Job::new(true).priority(Low).device(&devices[0]))));
        (0..crowd).for_each(|_| drop(submit(Job::new(false).priority(Low))));
        let mut running = devices.each_ref().map(|device| scheduler.try_take_on(device));
        // The devices come free in rotation, so every favour falls on the last.
        let turns = (3..100).filter(|turn| {
            let (slot, device) = (&mut running[turn % 3], &devices[turn % 3]);
            assert!(slot.take().unwrap().finish());
            *slot = if by_device { scheduler.try_take_on(device) } else { scheduler.try_take() };
            *slot.as_ref().unwrap().job().payload()
        });
        // One favour pays for one job. If the crowd used it, the next goes to the critical jobs.
        assert_eq!(Vec::from_iter(turns), [33, if crowd == 0 { 66 } else { 99 }]);
    }
}

#[test]
fn a_favour_that_is_owed_for_long_changes_no_other_turn() {
    let (_, fleet, [drained, _]) = equal(Policy::default());
    drained.set_weight(0.0).unwrap();
    let scheduler = Scheduler::builder(&fleet).patience(4).build().unwrap();
    scheduler.submit(Job::new('l').priority(Low).device(&drained)).unwrap();
    for (name, priority, count) in [('n', Normal, 3), ('c', Critical, 12)] {
        (0..count).for_each(|_| drop(scheduler.submit(Job::new(name).priority(priority)).unwrap()));
    }
    assert_eq!(String::from_iter(drain(&scheduler)), "ccccnccccccccnn");
}

#[test]
fn jobs_that_are_handed_out_again_take_turns() {
    let (_, fleet, [_]) = equal(Policy::default());
    let scheduler = Scheduler::builder(&fleet).retries(200).patience(u64::MAX).build().unwrap();
    "ab".chars().for_each(|name| drop(scheduler.submit(Job::new(name)).unwrap()));
    drop([scheduler.try_take(), scheduler.try_take()]);
    // More turns than a page of the queue has slots.
    let turns = (0..300).map(|_| *scheduler.try_take().unwrap().job().payload());
    assert_eq!(String::from_iter(turns), "ab".repeat(150));
}
