//! Barriers against std and hurdles, and all-reduce against Open MPI.

mod mpi;

use std::os::unix::thread::JoinHandleExt;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use paceline::collective::{Barriers, Group, Member, Reduce, Seat, Topology};

use crate::Result;
use crate::measure::{race, seconds};
use crate::report::{Report, Target};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn barriers(report: &mut Report) -> Result {
    for threads in [2, 8] {
        let barriers = Barriers::new();
        let mut seats =
            (0..threads).map(|rank| barriers.join(rank)).collect::<paceline::Result<Vec<_>>>()?;
        let standard = Barrier::new(threads);
        let mut hurdles = vec![hurdles::Barrier::new(threads)];
        (1..threads).for_each(|_| hurdles.push(hurdles[0].clone()));
        let wait = |seat: &mut Seat| assert!(seat.wait("step", TIMEOUT).is_ok());
        let [ours, standard, hurdles] = race([
            &mut |count| together(&mut seats, count, wait),
            &mut |count| together(&mut vec![&standard; threads], count, |it| _ = it.wait()),
            &mut |count| together(&mut hurdles, count, |it| _ = it.wait()),
        ]);
        let (ahead, close) = match threads {
            2 => (Target::Ahead(10.0), Target::Within(1.5)),
            _ => (Target::Ahead(1.0), Target::None),
        };
        let work = format!("barrier round trip, {threads} threads");
        report.time(&work, ours, "`std::sync::Barrier`", standard, ahead);
        report.time(&work, ours, "hurdles", hurdles, close);
    }

    let barriers = Barriers::new();
    let (mut waiter, absent) = (barriers.join(0)?, barriers.join(1)?);
    let waiter = thread::spawn(move || waiter.wait("step", TIMEOUT).is_ok());
    while barriers.open().is_empty() {
        thread::yield_now();
    }
    let [early, late] = [1, 499].map(|millis| {
        thread::sleep(Duration::from_millis(millis));
        cpu_seconds(&waiter)
    });
    drop(absent);
    assert!(waiter.join().is_ok_and(|passed| passed));
    report.time("a waiter's CPU time after 500 ms", late, "after 1 ms", early, Target::Above(1e-6));
    Ok(())
}

pub fn leave(report: &mut Report) -> Result {
    for (name, topology) in [("mesh", Topology::mesh(256)?), ("ring", Topology::ring(256)?)] {
        let (_group, members) = Group::builder(topology).build()?;
        let (work, time) = (format!("256 members leave a {name}"), seconds(|| drop(members)));
        report.time(&work, time, "the most allowed", 0.5, Target::Within(1.0));
    }
    Ok(())
}

pub fn all_reduce(report: &mut Report) -> Result {
    let program = mpi::Program::build()?;
    for (name, len) in [("1K", 1 << 10), ("4M", 4 << 20)] {
        let (_, members) = Group::builder(Topology::mesh(2)?).build()?;
        let mut ranks = Vec::from_iter(members.into_iter().map(|it| (it, vec![1.0; len])));
        let sum = |(member, values): &mut (Member, Vec<f32>)| {
            member.all_reduce(values, Reduce::Sum).expect("both members are calling");
        };
        let (mut in_place, mut apart) = (program.start(len, true)?, program.start(len, false)?);
        let [ours, in_place, apart] = race([
            &mut |count| together(&mut ranks, count, sum),
            &mut |count| in_place.time(count).expect("Open MPI answers"),
            &mut |count| apart.time(count).expect("Open MPI answers"),
        ]);
        let work = format!("all-reduce, 2 members, {name} floats");
        report.time(&work, ours, "Open MPI, in place", in_place, Target::Ahead(1.0));
        report.time(&work, ours, "Open MPI, two buffers", apart, Target::Ahead(1.0));
    }
    Ok(())
}

/// The seconds that `count` steps take, with a thread for each party. A first step, which is not
/// timed, lines the threads up.
fn together<P: Send>(parties: &mut [P], count: u64, step: impl Fn(&mut P) + Sync) -> f64 {
    let run = |party: &mut P| {
        step(party);
        seconds(|| (0..count).for_each(|_| step(party)))
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(parties.iter_mut().map(|party| scope.spawn(|| run(party))));
        threads.into_iter().map(|it| it.join().expect("no step panics")).fold(0.0, f64::max)
    })
}

/// The CPU time that a running thread has used.
fn cpu_seconds<T>(thread: &thread::JoinHandle<T>) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the handle keeps the thread's id valid, and both pointers are to live values.
    unsafe {
        assert_eq!(libc::pthread_getcpuclockid(thread.as_pthread_t(), &mut clock), 0);
        assert_eq!(libc::clock_gettime(clock, &mut time), 0);
    }
    time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9
}
