//! What a reader pays.

use std::hint::black_box;
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use paceline::optim::{AdamW, State};
use parking_lot::RwLock;

use crate::Result;
use crate::measure::{beside, race, repeat, seconds};
use crate::optim::random;
use crate::plot::Panel;
use crate::push::{model, pusher};
use crate::report::{Report, Target};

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
    let bare = ArcSwap::from_pointee(0u64);
    let [few, many] = [model(2, 4).build()?, model(10_000, 4).build()?];
    let mut worker = few.worker("reader")?;
    let [bare, few, many, pull] = race([
        &mut repeat(|| bare.load_full()),
        &mut repeat(|| few.snapshot()),
        &mut repeat(|| many.snapshot()),
        &mut repeat(|| black_box(&mut worker).pull().version()),
    ]);
    let peer = "`ArcSwap::load_full`";
    report.time("take and drop a snapshot, 2 tensors", few, peer, bare, Target::Within(1.5));
    report.time("take and drop a snapshot, 10,000 tensors", many, peer, bare, Target::Within(1.5));
    report.time("a worker's pull, nothing changed", pull, peer, bare, Target::Ahead(3.0));

    let (len, time) = (1 << 20, Duration::from_secs(2));
    let store = model(1, len).build()?;
    let ours = beside(pusher(&store)?, || timings(time, || store.snapshot()));
    // The standard library's lock lets a nonstop writer starve the reader for seconds.
    let (locked, gradient, mut copy) = (RwLock::new(random(len)), random(len), random(len));
    let mut state = State::new(AdamW::new(1e-3), len)?;
    let theirs = beside(
        || state.step_unguarded(&mut locked.write(), &gradient).unwrap(),
        || timings(time, || copy.copy_from_slice(&locked.read())),
    );
    let work = "snapshot beside a nonstop pusher, 1M, p99.9";
    let curves = [("snapshot", ours), ("RwLock and a copy", theirs)];
    let panel = Panel { title: "Reading 1M weights beside a nonstop pusher", curves };
    report.tail(work, 0.999, panel, Target::Ahead(100.0));
    Ok(())
}
