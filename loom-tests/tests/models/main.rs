//! Model checks of the real source: one module a protocol, each test named for its race.

mod barrier;
mod collective;
mod embedding;
mod health;
mod leases;
mod scheduler;
mod signal;
mod steps;
mod store;
mod table;
mod threads;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Runs `scenario` in every interleaving with at most `preemptions` forced thread switches.
/// `LOOM_MAX_PREEMPTIONS` overrides the bound.
///
/// A model with a single interleaving checks nothing, so it fails.
fn model(preemptions: usize, scenario: impl Fn() + Send + Sync + 'static) {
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
    assert!(runs > 1, "the model explored a single interleaving");
}
