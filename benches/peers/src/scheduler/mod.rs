//! Placement and queueing against mutexes, and the presets against each other.

mod locked;
#[path = "../../../../examples/schedule/simulation.rs"]
mod simulation;

use std::hint::spin_loop;

use paceline::Priority;
use paceline::scheduler::{Assignment, DeviceSpec, Fleet, Job, Scheduler};

use crate::measure::{beside, race, repeat, seconds};
use crate::report::{Report, Target};
use crate::{Result, limits};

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

/// Repeats `work`, on a second thread too if `company` is set.
fn contender(company: bool, work: impl Fn() + Sync) -> impl FnMut(u64) -> f64 {
    move |count| match company {
        true => beside(&work, || repeat(&work)(count)),
        false => repeat(&work)(count),
    }
}

pub fn place(report: &mut Report) -> Result {
    let job = Job::new(()).memory_bytes(JOB_BYTES);
    for (devices, size, ahead) in [(8, "8", 1.0), (1_024, "1,024", 20.0)] {
        for (company, how) in [(false, ""), (true, ", two threads")] {
            let (ours, theirs) = (fleet(devices)?, locked::Fleet::new(devices));
            // Two jobs a device stay throughout.
            let _held: Vec<_> = (0..2 * devices).map(|_| ours.place(&job)).collect();
            (0..2 * devices).for_each(|_| _ = theirs.place(theirs.now()));
            let [ours, theirs, least] = race([
                &mut contender(company, || drop(ours.place(&job).unwrap())),
                &mut contender(company, || {
                    theirs.release(theirs.place(theirs.now()).unwrap(), None)
                }),
                &mut repeat(limits::placement(8)),
            ]);
            let work = format!("place and release, least loaded, {size} devices{how}");
            report.time(&work, ours, "`Mutex<HashMap>`", theirs, Target::Ahead(ahead));
            if devices == 8 && !company {
                report.limit(&work, ours, "its lock-free steps", least);
            }
        }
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
    let theirs = locked::Scheduler(locked::Heap::new(), locked::Fleet::new(8));
    let bare = locked::Heap::new();
    let submit = |priority: u8| {
        let priority = [Low, Normal, High, Critical][usize::from(priority)];
        ours.submit(Job::new(0_u64).memory_bytes(JOB_BYTES).priority(priority)).is_ok()
    };
    let least = limits::queue(CAPACITY, 8);
    let run_one = || ours.try_take().is_some_and(Assignment::finish);
    let [two, theirs_two, bare_two, least_two, one, theirs_one, least_one] = race([
        &mut handoff(submit, run_one),
        &mut handoff(|priority| theirs.submit(priority), || theirs.run_one()),
        &mut handoff(|priority| bare.push(priority, 0_u64), || bare.pop().is_some()),
        &mut handoff(|_| least.submit(), || least.run_one()),
        &mut repeat(|| submit(1) && run_one()),
        &mut repeat(|| theirs.submit(1) && theirs.run_one()),
        &mut repeat(|| least.submit() && least.run_one()),
    ]);
    let (work, locked) =
        ("submit, take and finish", "`Mutex<BinaryHeap>` with tickets and placement");
    report.time(&format!("{work}, two threads"), two, locked, theirs_two, Target::Ahead(3.0));
    let against = "`Mutex<BinaryHeap>`, push and pop alone";
    report.time(&format!("{work}, two threads"), two, against, bare_two, Target::Ahead(3.0));
    report.limit(&format!("{work}, two threads"), two, "its lock-free steps", least_two);
    report.time(&format!("{work}, one thread"), one, locked, theirs_one, Target::None);
    report.limit(&format!("{work}, one thread"), one, "its lock-free steps", least_one);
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
