//! Model checks of the real source: one module a protocol, each test named for its race.

mod background;
mod barrier;
mod clock;
mod collective;
mod combining;
mod commits;
mod counters;
mod embedding;
mod fleet;
mod gate;
mod health;
mod leases;
mod members;
mod publish;
mod scheduler;
mod settings;
mod signal;
mod steps;
mod store;
mod table;
mod threads;

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Runs `scenario` in every interleaving with at most `preemptions` forced thread switches.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
///
/// A model with a single interleaving checks nothing, so it fails.
fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
    assert!(explore(preemptions, scenario) > 1, "the model explored a single interleaving");
}

/// Gives the number of interleavings.
fn explore(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) -> usize {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    let runs = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&runs);
    builder.check(move || {
        counted.fetch_add(1, Ordering::Relaxed);
        scenario();
    });
    let runs = runs.load(Ordering::Relaxed);
    println!("{runs} interleavings");
    runs
}

/// Runs `first` and `second` at once on what `setup` makes, and gives `check` their results.
///
/// Each takes a turn on the spawned thread: loom looks back only to the last access of an atomic,
/// and so misses some races for one order of the threads.
fn race<W: 'static, A: 'static, B: 'static>(
    preemptions: usize,
    setup: impl Fn() -> W + Copy + Send + Sync + 'static,
    first: impl Fn(&W) -> A + Copy + Send + Sync + 'static,
    second: impl Fn(&W) -> B + Copy + Send + Sync + 'static,
    check: impl Fn(&W, A, B) + Copy + Send + Sync + 'static,
) {
    // One function against itself has only one order.
    let same = size_of_val(&first) == 0 && first.type_id() == second.type_id();
    let runs = [false, true].into_iter().take(if same { 1 } else { 2 }).map(|swapped| {
        explore(preemptions, move || {
            let world = Rc::new(setup());
            let theirs = Rc::clone(&world);
            let (a, b) = if swapped {
                let other = loom::thread::spawn(move || first(&theirs));
                let b = second(&world);
                (other.join().unwrap(), b)
            } else {
                let other = loom::thread::spawn(move || second(&theirs));
                (first(&world), other.join().unwrap())
            };
            check(&world, a, b);
        })
    });
    assert!(runs.max() > Some(1), "the race explored a single interleaving in each order");
}

/// Stands for a user's data. It orders nothing, so it is sure to be seen only through the library.
#[derive(Default)]
struct Note(loom::sync::atomic::AtomicBool);

impl Note {
    fn write(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    fn is_seen(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
