//! Barriers, topologies, mailboxes and collectives, through the public API.

mod barriers;
mod failures;
mod links;
mod mailboxes;
mod sums;
mod topologies;

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

use paceline::Error;
use paceline::collective::{Algorithm, CollectiveError, Departure, Exit, Topology};

/// For waits that are meant to run out.
const BRIEF: Duration = Duration::from_millis(20);

const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::Auto,
    Algorithm::Central,
    Algorithm::ReduceScatter,
    Algorithm::Hierarchical(2),
    Algorithm::Hierarchical(3),
];

/// Every shape of `size` ranks, and a random connected graph.
fn topologies(size: usize, rng: &mut fastrand::Rng) -> [Topology; 6] {
    let side = (1..=size.isqrt()).rfind(|side| size.is_multiple_of(*side)).unwrap();
    let mut order = Vec::from_iter(0..size);
    rng.shuffle(&mut order);
    let edges = (1..size).chain((1..size).step_by(3)).map(|at| (order[at], order[rng.usize(..at)]));
    [
        Topology::mesh(size),
        Topology::ring(size),
        Topology::torus([side, size / side]),
        Topology::tree(size, 2),
        Topology::tree(size, 1),
        Topology::custom(size, edges),
    ]
    .map(Result::unwrap)
}

/// Runs `work` on each item, on a thread of its own.
fn each<M: Send, R: Send>(items: &mut [M], work: impl Fn(&mut M) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter_mut().map(|item| scope.spawn(|| work(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Drops `handle` in a panic.
fn panic_holding(handle: impl Send) {
    let die = move || {
        let _handle = handle;
        std::panic::resume_unwind(Box::new("the device is lost"))
    };
    assert!(thread::scope(|scope| scope.spawn(die).join().is_err()));
}

/// Yields until another thread has made `condition` true.
fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(20), "the condition never held");
        thread::yield_now();
    }
}

#[track_caller]
fn cause<T: Debug>(result: Result<T, impl Into<Error>>) -> CollectiveError {
    match result.map_err(Into::into) {
        Err(Error::Collective(cause)) => cause,
        other => panic!("expected a collective error, got {other:?}"),
    }
}

#[track_caller]
fn missing<T: Debug>(result: paceline::Result<T>) -> Vec<usize> {
    match cause(result) {
        CollectiveError::Missing { ranks, .. } => ranks,
        other => panic!("expected a timeout, got {other}"),
    }
}

#[track_caller]
fn refused_setting<T: Debug>(result: paceline::Result<T>) -> &'static str {
    match result {
        Err(Error::Setting { name, .. }) => name,
        other => panic!("expected a refused setting, got {other:?}"),
    }
}

fn exits(departures: &[Departure]) -> Vec<(usize, Exit)> {
    departures.iter().map(|it| (it.rank, it.exit)).collect()
}
