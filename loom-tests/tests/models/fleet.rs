//! Placements with no queue, against each other.

use std::cell::Cell;
use std::time::Duration;

use paceline_loom::clock::ManualClock;
use paceline_loom::scheduler::{DeviceSpec, Fleet, Job, Policy, Reservation};

use crate::{Note, race};

const SECOND: Duration = Duration::from_secs(1);

/// Devices that have been idle for a second, and rest for a second after a failure.
fn fleet(devices: u32, max_jobs: u32) -> (Fleet, ManualClock) {
    let time = ManualClock::new();
    let builder = Fleet::builder().policy(Policy::round_robin()).rest(1, SECOND);
    let fleet = builder.clock(time.clock()).build().unwrap();
    for name in 0..devices {
        fleet.register(&name.to_string(), DeviceSpec::new().max_jobs(max_jobs)).unwrap();
    }
    time.advance(SECOND);
    (fleet, time)
}

fn place(fleet: &Fleet) -> Option<Reservation> {
    fleet.place(&Job::new(())).ok()
}

#[test]
fn two_placements_take_a_turn_each() {
    race(
        2,
        || fleet(2, 2).0,
        place,
        place,
        |_, a, b| {
            assert_ne!(a.unwrap().device(), b.unwrap().device());
        },
    );
}

#[test]
fn a_job_sees_what_the_last_user_of_its_room_did() {
    let full = || {
        let (fleet, _) = fleet(1, 1);
        (Cell::new(place(&fleet)), fleet, Note::default())
    };
    race(
        2,
        full,
        |(held, _, note)| {
            note.write();
            drop(held.take());
        },
        |(_, fleet, note)| place(fleet).is_none_or(|_held| note.is_seen()),
        |_, (), in_order| assert!(in_order),
    );
}

#[test]
fn two_jobs_that_take_no_time_leave_the_device_unused() {
    let pass = |fleet: &Fleet| drop(place(fleet).unwrap());
    race(
        3,
        || fleet(1, 2).0,
        pass,
        pass,
        |fleet, (), ()| {
            let device = &fleet.devices()[0];
            assert_eq!((device.jobs(), device.utilization()), (0, 0.0));
        },
    );
}

#[test]
fn two_jobs_end_at_once() {
    let busy = || {
        let (fleet, _) = fleet(1, 2);
        ([(); 2].map(|()| Cell::new(place(&fleet))), fleet)
    };
    race(
        1,
        busy,
        |([held, _], _)| drop(held.take()),
        |([_, held], _)| drop(held.take()),
        |(_, fleet), (), ()| assert_eq!(fleet.devices()[0].jobs(), 0),
    );
}

#[test]
fn a_rested_device_gets_one_probe() {
    let rested = || {
        let (fleet, time) = fleet(1, 2);
        place(&fleet).unwrap().fail();
        time.advance(2 * SECOND);
        fleet
    };
    race(2, rested, place, place, |_, a, b| assert_ne!(a.is_some(), b.is_some()));
}
