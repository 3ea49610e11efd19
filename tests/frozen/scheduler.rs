//! Placement and the queue.

use paceline::clock::ManualClock;
use paceline::scheduler::{DeviceSpec, Fleet, Job, Policy, Scheduler};

use crate::harness::never_held_up;

fn fleet(policy: Policy) -> Fleet {
    let fleet = Fleet::builder().policy(policy).clock(ManualClock::new().clock()).build().unwrap();
    ["a", "b"].into_iter().for_each(|it| _ = fleet.register(it, DeviceSpec::new()).unwrap());
    fleet
}

#[test]
fn placements_and_their_ends() {
    let fleets = [Policy::least_loaded(), Policy::round_robin(), Policy::predictive()].map(fleet);
    let round = || {
        for fleet in &fleets {
            drop(fleet.place(&Job::new(())).unwrap());
            fleet.place(&Job::new(()).size(1000)).unwrap().finish();
        }
    };
    never_held_up(|_| &round);
}

#[test]
fn submissions_takes_and_finishes() {
    let scheduler = Scheduler::builder(&fleet(Policy::least_loaded())).retries(100);
    let scheduler = scheduler.build().unwrap();
    // More than a page of the queue, so that each round also replaces one.
    let round = || {
        for job in 0..50 {
            let tickets = [(); 3].map(|()| scheduler.submit(Job::new(job)).unwrap());
            tickets[2].cancel();
            drop(scheduler.try_take());
            std::iter::from_fn(|| scheduler.try_take()).for_each(|taken| _ = taken.finish());
            std::hint::black_box(tickets.map(|ticket| ticket.status()));
        }
    };
    never_held_up(|_| &round);
    assert!(scheduler.stats().finished > 0 && scheduler.try_take().is_none());
    assert!(scheduler.stats().cancelled > 0);
}
