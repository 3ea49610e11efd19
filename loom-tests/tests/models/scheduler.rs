//! Reserving, and the life of a queued job. Under loom a page of the queue has two spare slots.

use std::rc::Rc;
use std::time::Duration;

use loom::thread::spawn;
use paceline_loom::clock::ManualClock;
use paceline_loom::scheduler::{
    Assignment, DeviceSpec, DeviceStatus, Fleet, Job, JobStatus, Order, Scheduler, Ticket,
};

use crate::{Note, model};

const FOREVER: Duration = Duration::from_secs(3_600);
const CAPACITY: u32 = 4;

struct World {
    fleet: Fleet,
    scheduler: Scheduler<u32>,
    tickets: Vec<Ticket<u32>>,
    note: Note,
}

/// What is there before the race: devices of 10 bytes named "0" and so on, and waiting jobs.
#[derive(Clone, Copy)]
struct Setup {
    devices: u32,
    jobs: u32,
}

impl World {
    fn new(Setup { devices, jobs }: Setup) -> Self {
        let fleet = Fleet::builder().clock(ManualClock::new().clock()).build().unwrap();
        for name in 0..devices {
            fleet.register(&name.to_string(), DeviceSpec::new().memory_bytes(10)).unwrap();
        }
        let builder =
            Scheduler::builder(&fleet).order(Order::FirstCome).capacity(CAPACITY as usize);
        let scheduler = builder.build().unwrap();
        // The first take sweeps, which only adds steps to a model.
        assert!(scheduler.try_take().is_none());
        let tickets = (0..jobs).map(|job| scheduler.submit(Job::new(job)).unwrap()).collect();
        Self { fleet, scheduler, tickets, note: Note::default() }
    }

    fn load(&self) -> usize {
        self.fleet.devices().iter().map(|device| device.jobs()).sum()
    }

    /// Takes every job that is left.
    fn rest(&self) -> Vec<Assignment<u32>> {
        std::iter::from_fn(|| self.scheduler.try_take()).collect()
    }
}

fn race<A: 'static, B: 'static>(
    setup: Setup,
    first: fn(&World) -> A,
    second: fn(&World) -> B,
    check: fn(&World, A, B),
) {
    crate::race(2, move || World::new(setup), first, second, check);
}

#[test]
fn two_reservations_of_60_percent() {
    let place = |world: &World| world.fleet.place(&Job::new(()).memory_bytes(6)).ok();
    race(Setup { devices: 1, jobs: 0 }, place, place, |world, a, b| {
        assert_ne!(a.is_some(), b.is_some());
        assert_eq!(world.fleet.devices()[0].reserved_bytes(), 6);
    });
}

#[test]
fn removal_against_placement() {
    race(
        Setup { devices: 2, jobs: 0 },
        |world| world.fleet.place(&Job::new(())).unwrap(),
        |world| {
            let device = world.fleet.find("0").unwrap();
            world.fleet.remove("0");
            (device.jobs(), device)
        },
        |world, _held, (jobs_when_removed, removed)| {
            assert_eq!((removed.jobs(), removed.jobs() + world.load()), (jobs_when_removed, 1));
        },
    );
}

#[test]
fn a_replacement_against_a_placer_that_has_kept_the_old_lineup() {
    race(
        Setup { devices: 1, jobs: 0 },
        |world| [(); 2].map(|()| world.fleet.place(&Job::new(())).is_ok()),
        |world| world.fleet.register("0", DeviceSpec::new()).unwrap(),
        |world, placed, new| {
            assert_eq!(placed, [true; 2]);
            assert_eq!(world.fleet.place(&Job::new(())).unwrap().device(), &new);
        },
    );
}

#[test]
fn cancel_against_take_and_finish() {
    race(
        Setup { devices: 1, jobs: 1 },
        |world| world.tickets[0].cancel(),
        |world| world.scheduler.try_take().is_some_and(Assignment::finish),
        |world, cancelled, finished| {
            assert_ne!(cancelled, finished);
            assert_eq!(world.tickets[0].status() == JobStatus::Cancelled, cancelled);
            let stats = world.scheduler.stats();
            assert_eq!((stats.cancelled + stats.finished, world.load()), (1, 0));
        },
    );
}

#[test]
fn two_takers_get_a_job_each() {
    let take = |world: &World| world.scheduler.try_take().unwrap();
    race(Setup { devices: 1, jobs: 2 }, take, take, |world, a, b| {
        assert_ne!(a.id(), b.id());
        assert_eq!((world.rest().len(), world.load()), (0, 2));
    });
}

#[test]
fn no_submission_is_lost_when_a_page_is_replaced() {
    let submit = |world: &World| world.scheduler.submit(Job::new(9)).unwrap();
    for jobs in [1, 2] {
        race(Setup { devices: 1, jobs }, submit, submit, |world, _, _| {
            let mut ids: Vec<_> = world.rest().iter().map(Assignment::id).collect();
            let earlier = world.tickets.len();
            ids[earlier..].sort_unstable();
            assert_eq!(ids, Vec::from_iter(0..earlier as u64 + 2));
        });
    }
}

#[test]
fn a_lost_device_against_the_finish_of_its_job() {
    race(
        Setup { devices: 2, jobs: 1 },
        |world| world.scheduler.try_take().unwrap().finish(),
        |world| {
            world.fleet.remove("0");
            world.scheduler.sweep();
        },
        |world, finished, ()| {
            let again = world.rest().into_iter().map(Assignment::finish).collect::<Vec<_>>();
            assert_eq!(again, if finished { vec![] } else { vec![true] });
        },
    );
}

#[test]
fn close_against_submit() {
    race(
        Setup { devices: 1, jobs: 0 },
        |world| world.scheduler.submit(Job::new(0)).ok(),
        |world| world.scheduler.close(),
        |_, ticket, ()| assert!(ticket.is_none_or(|it| it.status() == JobStatus::Cancelled)),
    );
}

#[test]
fn a_waiting_taker_and_a_waiting_owner_are_woken() {
    race(
        Setup { devices: 1, jobs: 0 },
        |world| world.scheduler.submit(Job::new(0)).unwrap().wait(FOREVER).unwrap(),
        |world| world.scheduler.take(FOREVER).unwrap().finish(),
        |_, status, finished| assert!(finished && status == JobStatus::Finished),
    );
}

#[test]
fn an_owner_who_sees_the_end_finds_the_place_free() {
    race(
        Setup { devices: 1, jobs: CAPACITY },
        |world| world.scheduler.try_take().unwrap().finish(),
        |world| {
            assert_eq!(world.tickets[0].wait(FOREVER).unwrap(), JobStatus::Finished);
            world.scheduler.submit(Job::new(9)).unwrap();
            assert_eq!(world.scheduler.stats().finished, 1);
        },
        |_, finished, ()| assert!(finished),
    );
}

#[test]
fn a_removal_before_the_claim_costs_no_retry() {
    race(
        Setup { devices: 2, jobs: 1 },
        |world| world.scheduler.try_take().unwrap(),
        |world| {
            let device = world.fleet.find("0").unwrap();
            world.fleet.remove("0");
            (world.scheduler.running_on(&device).is_empty(), device)
        },
        |world, taken, (unclaimed, removed)| {
            assert!(!unclaimed || taken.device() != &removed);
            assert_eq!((taken.retries(), removed.jobs() + world.load()), (0, 1));
            assert!(taken.finish() && world.rest().is_empty());
        },
    );
}

#[test]
fn an_owner_who_sees_the_end_sees_what_the_job_wrote() {
    race(
        Setup { devices: 1, jobs: 1 },
        |world| {
            let taken = world.scheduler.try_take().unwrap();
            world.note.write();
            taken.finish()
        },
        |world| {
            let ended = world.tickets[0].status().is_final();
            !ended || (world.note.is_seen() && world.scheduler.stats().finished == 1)
        },
        |_, finished, in_order| assert!(finished && in_order),
    );
}

#[test]
fn a_runner_who_sees_a_cancellation_sees_what_came_before() {
    race(
        Setup { devices: 1, jobs: 1 },
        |world| {
            world.note.write();
            world.tickets[0].cancel()
        },
        |world| {
            world.scheduler.try_take().is_none_or(|taken| taken.finish() || world.note.is_seen())
        },
        |_, _, in_order| assert!(in_order),
    );
}

#[test]
fn a_claim_against_a_loss_against_the_sweep_of_a_third_thread() {
    model(1, || {
        let world = Rc::new(World::new(Setup { devices: 2, jobs: 1 }));
        let lost = world.fleet.find("0").unwrap();
        let (device, theirs) = (lost.clone(), Rc::clone(&world));
        let loser = spawn(move || device.set_status(DeviceStatus::Error).unwrap());
        let third = spawn(move || theirs.scheduler.try_take());
        let taken = [world.scheduler.try_take(), third.join().unwrap()];
        loser.join().unwrap();
        let _again = world.rest();
        assert!(taken.iter().flatten().all(|it| *it.device() != lost || !it.is_wanted()));
    });
}

#[test]
fn a_taker_that_finds_a_lane_empty_hides_no_job_from_later_ones() {
    let drained = Setup { devices: 1, jobs: 1 };
    race(
        drained,
        |world| world.scheduler.submit(Job::new(9)).unwrap(),
        |world| (world.tickets[0].cancel(), world.scheduler.try_take()),
        |world, _, (_, taken)| assert_eq!(world.rest().len(), usize::from(taken.is_none())),
    );
}

#[test]
fn a_job_that_is_handed_out_again_against_a_taker_that_passes_its_old_place() {
    race(
        Setup { devices: 1, jobs: 1 },
        |world| (0..2).for_each(|_| drop(world.scheduler.try_take())),
        |world| world.scheduler.try_take(),
        |world, (), taken| assert_eq!(world.rest().len(), usize::from(taken.is_none())),
    );
}
