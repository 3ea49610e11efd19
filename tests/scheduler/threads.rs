use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use paceline::scheduler::{DeviceSpec, Fleet, Job, JobStatus, Order, Policy, Scheduler};

use crate::{equal, fleet_of, ms};

#[test]
fn only_one_thread_at_a_time_gets_60_percent_of_the_memory() {
    let (_, fleet, [_]) = fleet_of(Fleet::builder(), [DeviceSpec::new().memory_bytes(100)]);
    let (holders, job) = (AtomicU64::new(0), Job::new(()).memory_bytes(60));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _held in (0..20_000).filter_map(|_| fleet.place(&job).ok()) {
                    assert_eq!(holders.fetch_add(1, Relaxed), 0);
                    holders.fetch_sub(1, Relaxed);
                }
            });
        }
    });
    assert!(fleet.stats().counts.placed > 0 && fleet.place(&job).is_ok());
}

#[test]
fn one_taker_sees_each_submitters_order() {
    let (_, fleet, [_]) = equal(Policy::default());
    let builder = Scheduler::builder(&fleet).order(Order::FirstCome).capacity(usize::MAX);
    let scheduler = &builder.build().unwrap();
    thread::scope(|scope| {
        for who in 0..3 {
            let submit = move |number| drop(scheduler.submit(Job::new((who, number))).unwrap());
            scope.spawn(move || (0..10_000).for_each(submit));
        }
        let mut next = [0; 3];
        for _ in 0..30_000 {
            let assignment = scheduler.take(ms(60_000)).unwrap();
            let (who, number) = *assignment.job().payload();
            assert_eq!(std::mem::replace(&mut next[who], number + 1), number);
            assignment.finish();
        }
    });
}

#[test]
fn every_job_ends_once_among_takers_cancels_and_losses() {
    let spec = || DeviceSpec::new().max_jobs(1);
    let (_, fleet, _) = fleet_of(Fleet::builder(), [spec(), spec()]);
    let scheduler = Scheduler::builder(&fleet).capacity(5_000).build().unwrap();
    let tickets = thread::scope(|scope| {
        for seed in 0..3 {
            let (scheduler, mut random) = (scheduler.clone(), fastrand::Rng::with_seed(seed));
            scope.spawn(move || {
                while let Ok(assignment) = scheduler.take(ms(60_000)) {
                    let finishes: &std::sync::Arc<AtomicU64> = assignment.job().payload();
                    let finishes = finishes.clone();
                    if random.u8(..4) > 0 && assignment.finish() {
                        finishes.fetch_add(1, Relaxed);
                    }
                }
            });
        }
        let submit = |number| {
            let ticket = scheduler.submit(Job::new(Default::default())).unwrap();
            match number % 10 {
                0 => drop(fleet.register("0", spec()).unwrap()),
                1 => _ = ticket.cancel(),
                2 => _ = ticket.wait(ms(60_000)).unwrap(),
                _ => {}
            }
            ticket
        };
        let tickets: Vec<_> = (0..5_000).map(submit).collect();
        tickets.iter().for_each(|ticket| _ = ticket.wait(ms(60_000)).unwrap());
        scheduler.close();
        tickets
    });
    for ticket in tickets {
        let finished = ticket.status() == JobStatus::Finished;
        assert_eq!(ticket.job().payload().load(Relaxed), u64::from(finished));
    }
    let stats = scheduler.stats();
    assert_eq!(stats.finished + stats.failed + stats.cancelled, 5_000);
    assert_eq!(fleet.stats().counts.finished, stats.finished);
    assert!(fleet.devices().iter().all(|device| device.jobs() == 0));
}

#[test]
fn threads_that_each_place_one_job_spread_them_over_equal_devices() {
    for (devices, least_used) in [(8, 6), (100, 12)] {
        let time = paceline::clock::ManualClock::new();
        let fleet = Fleet::builder().clock(time.clock()).build().unwrap();
        (0..devices).for_each(|it| _ = fleet.register(&it.to_string(), DeviceSpec::new()).unwrap());
        for _ in 0..32 {
            let place = || fleet.place(&Job::new(())).unwrap().finish();
            std::thread::scope(|scope| _ = scope.spawn(place));
        }
        let placed = Vec::from_iter(fleet.devices().iter().map(|it| it.counts().placed));
        assert_eq!(fleet.stats().counts.placed, 32);
        assert!(placed.iter().filter(|jobs| **jobs > 0).count() >= least_used, "{placed:?}");
    }
}
