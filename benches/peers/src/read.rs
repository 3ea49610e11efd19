//! What a reader pays.

use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use parking_lot::RwLock;

use crate::Result;
use crate::measure::{beside, race, repeat, seconds};
use crate::optim::{adamw, random};
use crate::plot::Panel;
use crate::push::{model, pusher};
use crate::report::{Report, Target};

const PEER: &str = "`RwLock<Arc<_>>`";

/// The single timings of `read`, called every few microseconds for `time`.
pub fn timings<T>(time: Duration, mut read: impl FnMut() -> T) -> Vec<f64> {
    let (start, mut samples) = (Instant::now(), Vec::with_capacity(1 << 20));
    while start.elapsed() < time {
        samples.push(seconds(|| drop(black_box(read()))));
        let pause = Instant::now();
        while pause.elapsed() < Duration::from_micros(5) {}
    }
    samples
}

pub fn snapshot(report: &mut Report) -> Result {
    let (bare, locked) = (ArcSwap::from_pointee(0u64), RwLock::new(Arc::new(0u64)));
    let store = model(10_000, 4).build()?;
    let mut worker = store.worker("reader")?;
    let [bare, locked, ours, pull] = race([
        &mut repeat(|| bare.load_full()),
        &mut repeat(|| locked.read().clone()),
        &mut repeat(|| store.snapshot()),
        &mut repeat(|| black_box(&mut worker).pull().version()),
    ]);
    let work = "take and drop a snapshot, 10,000 tensors";
    report.time(work, ours, "`ArcSwap::load_full`", bare, Target::Within(1.5));
    report.time(work, ours, PEER, locked, Target::None);
    report.time("a worker's pull, nothing changed", pull, PEER, locked, Target::Ahead(3.0));

    let (len, time) = (1 << 20, Duration::from_secs(2));
    let store = model(1, len).build()?;
    let ours = beside(pusher(&store)?, || timings(time, || store.snapshot()));
    // The writer steps outside the lock, into a copy that it recycles, and locks only to swap.
    let (locked, mut spare) = (RwLock::new(Arc::new(random(len))), Arc::new(random(len)));
    let (mut state, mut weights, gradient) = adamw(len, 1)?;
    let publish = || {
        state.step_and_copy(&mut weights, &gradient, Arc::make_mut(&mut spare)).unwrap();
        std::mem::swap(&mut spare, &mut locked.write());
    };
    let theirs = beside(publish, || timings(time, || locked.read().clone()));
    let work = "snapshot beside a nonstop pusher, 1M, p99.9";
    let curves = [("snapshot", ours), ("RwLock<Arc<_>>", theirs)];
    let panel = Panel { title: "Reading 1M weights beside a nonstop pusher", curves };
    report.tail(work, 0.999, panel, Target::None);
    Ok(())
}
