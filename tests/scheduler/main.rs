//! The scheduler, through the public API.

#[path = "../support/allocations.rs"]
mod allocations;
mod devices;
mod failures;
mod model;
mod policies;
mod prediction;
mod queue;
#[path = "../../examples/schedule/simulation.rs"]
mod simulation;
mod threads;

use std::time::Duration;

use paceline::Error;
use paceline::clock::ManualClock;
use paceline::scheduler::{
    Device, DeviceSpec, Fleet, FleetBuilder, Job, Policy, Reservation, SchedulerError,
};

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A fleet on a manual clock, whose devices are named by their positions.
fn fleet_of<const N: usize>(
    builder: FleetBuilder,
    specs: [DeviceSpec; N],
) -> (ManualClock, Fleet, [Device; N]) {
    let time = ManualClock::new();
    let fleet = builder.clock(time.clock()).build().unwrap();
    let mut names = 0..;
    let devices =
        specs.map(|spec| fleet.register(&names.next().unwrap().to_string(), spec).unwrap());
    (time, fleet, devices)
}

/// `N` equal devices under `policy`.
fn equal<const N: usize>(policy: Policy) -> (ManualClock, Fleet, [Device; N]) {
    fleet_of(Fleet::builder().policy(policy), [(); N].map(|()| DeviceSpec::new()))
}

fn place(fleet: &Fleet, count: usize) -> Vec<Reservation> {
    (0..count).map(|_| fleet.place(&Job::new(())).unwrap()).collect()
}

fn cause(error: &Error) -> SchedulerError {
    match error {
        Error::Scheduler(cause) => cause.clone(),
        other => panic!("{other}"),
    }
}
