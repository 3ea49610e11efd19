//! Placement and queueing against mutexes, and the presets against each other.

mod locked;
#[path = "../../../../examples/schedule/simulation.rs"]
mod simulation;

use std::hint::spin_loop;

use paceline::Priority;
use paceline::scheduler::{Assignment, DeviceSpec, Fleet, Job, Scheduler};

use crate::Result;
use crate::measure::{race, repeat, seconds};
use crate::report::{Report, Target};
use crate::team::{team, thread_counts};

const MEMORY: u64 = 80 << 30;
const JOB_BYTES: u64 = 1 << 20;
const CAPACITY: usize = 1_000;

fn fleet(devices: usize) -> Result<Fleet> {
    let fleet = Fleet::new();
    for name in 0..devices {
        fleet
            .register(&name.to_string(), DeviceSpec::new().memory_bytes(MEMORY).max_jobs(1_000))?;
    }
    Ok(fleet)
}

pub fn place(report: &mut Report) -> Result {
    race_placement(report, "8", locked::Scanned::new, 8, "`Mutex<HashMap>`")?;
    let sampling = "`Mutex<Vec>` that also samples four";
    race_placement(report, "1,024", locked::Sampled::new, 1_024, sampling)
}

fn race_placement<D: locked::Devices + Send>(
    report: &mut Report,
    size: &str,
    their_devices: fn(usize) -> D,
    devices: usize,
    peer: &str,
) -> Result {
    let job = Job::new(()).memory_bytes(JOB_BYTES);
    for threads in thread_counts() {
        let (ours, theirs) = (fleet(devices)?, locked::Fleet::new(their_devices(devices)));
        // Two jobs a device stay throughout.
        let _held: Vec<_> = (0..2 * devices).map(|_| ours.place(&job)).collect();
        (0..2 * devices).for_each(|_| _ = theirs.place(theirs.now()));
        let place_ours = || drop(ours.place(&job).unwrap());
        let place_theirs = || theirs.release(theirs.place(theirs.now()).unwrap(), None);
        let [ours, theirs] =
            race([&mut team(vec![place_ours; threads]), &mut team(vec![place_theirs; threads])]);
        let work = format!("place and release, least loaded, {size} devices, threads: {threads}");
        let target = if devices > 8 && threads == 1 { Target::None } else { Target::Ahead(1.0) };
        report.time(&work, ours, peer, theirs, target);
    }
    Ok(())
}

/// Passes jobs of four priorities from one thread to another. Each side retries until it can.
fn handoff(submit: impl Fn(u8) -> bool + Sync, take: impl Fn() -> bool) -> impl FnMut(u64) -> f64 {
    let until = |done: &dyn Fn() -> bool| {
        while !done() {
            (0..16).for_each(|_| spin_loop());
        }
    };
    move |count| {
        seconds(|| {
            std::thread::scope(|scope| {
                scope.spawn(|| (0..count).for_each(|number| until(&|| submit(number as u8 % 4))));
                (0..count).for_each(|_| until(&take));
            })
        })
    }
}

pub fn queue(report: &mut Report) -> Result {
    use Priority::*;
    let ours = Scheduler::new(&fleet(8)?);
    let theirs = locked::Scheduler::new(8);
    let submit = |priority: u8| {
        let priority = [Low, Normal, High, Critical][usize::from(priority)];
        ours.submit(Job::new(0_u64).memory_bytes(JOB_BYTES).priority(priority)).is_ok()
    };
    let run_one = || ours.try_take().is_some_and(Assignment::finish);
    let [one, theirs_one, two, theirs_two] = race([
        &mut repeat(|| submit(1) && run_one()),
        &mut repeat(|| theirs.submit(1) && theirs.run_one()),
        &mut handoff(submit, run_one),
        &mut handoff(|priority| theirs.submit(priority), || theirs.run_one()),
    ]);
    let (work, locked) =
        ("submit, take and finish", "`Mutex<BinaryHeap>` with tickets and placement");
    report.time(&format!("{work}, one thread"), one, locked, theirs_one, Target::Within(1.3));
    report.time(&format!("{work}, two threads"), two, locked, theirs_two, Target::Ahead(2.0));
    Ok(())
}

pub fn presets(report: &mut Report) -> Result {
    let [others @ .., predictive] = simulation::presets();
    let ours = simulation::mean_outcome(&predictive)?;
    let work = "predictive, simulated makespan";
    report.time(work, ours.makespan, "the lower bound", ours.lower_bound, Target::Within(1.1));
    for (index, policy) in others.iter().enumerate() {
        let (theirs, ahead) =
            (simulation::mean_outcome(policy)?, if index == 0 { 2.0 } else { 1.0 });
        let name = format!("{policy:?}");
        report.time("predictive, simulated p99", ours.p99, &name, theirs.p99, Target::Ahead(ahead));
    }
    Ok(())
}
