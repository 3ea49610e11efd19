//! The store against its obvious rival: a mutex around the step in place.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, RwLock};
use std::thread;
use std::time::Duration;

use paceline::checkpoint;
use paceline::optim::{AdamW, State};
use paceline::params::Gradients;

use crate::Result;
use crate::measure::{beside, quantile, race, repeat, seconds};
use crate::model::floats;
use crate::optim::random;
use crate::push::{model, pusher};
use crate::report::{Report, Target};
use crate::team::{team, thread_counts};

const SIZES: [(&str, usize); 5] =
    [("256", 256), ("4K", 1 << 12), ("64K", 1 << 16), ("1M", 1 << 20), ("16M", 1 << 24)];
const RIVAL: &str = "a `Mutex` around `step_and_copy`";

/// Steps under a mutex, and publishes a recycled copy. Its buffers are laid out as a store's are.
struct Locked {
    /// The state, the weights, and the copy that was published before the present one.
    writer: Mutex<(State, Gradients, Arc<Gradients>)>,
    published: RwLock<Arc<Gradients>>,
}

impl Locked {
    fn new(len: usize) -> Result<Self> {
        let (state, mut weights) = (State::new(AdamW::new(1e-3), len)?, floats(len));
        weights.as_mut_slice().copy_from_slice(&random(len));
        let [spare, published] = [len; 2].map(floats).map(Arc::new);
        Ok(Self { writer: Mutex::new((state, weights, spare)), published: published.into() })
    }

    fn push(&self, gradient: &[f32]) {
        let (state, weights, spare) = &mut *self.writer.lock().unwrap();
        let copy = Arc::get_mut(spare).expect("nobody reads").as_mut_slice();
        state.step_and_copy(weights.as_mut_slice(), gradient, copy).unwrap();
        std::mem::swap(spare, &mut self.published.write().unwrap());
    }
}

type Pusher = Box<dyn FnMut() + Send>;

/// Pushers for a store, and for the lock. Each has a gradient of its own, and does `rounds` of
/// [`compute`] before every push.
fn pushers(len: usize, count: usize, rounds: u64) -> Result<[Vec<Pusher>; 2]> {
    let (store, locked) = (model(1, len).build()?, Arc::new(Locked::new(len)?));
    let [mut ours, mut theirs]: [Vec<Pusher>; 2] = Default::default();
    for _ in 0..count {
        let (mut push, locked, gradient) = (pusher(&store)?, locked.clone(), random(len));
        ours.push(Box::new(move || (compute(rounds), push()).1));
        theirs.push(Box::new(move || (compute(rounds), locked.push(&gradient)).1));
    }
    Ok([ours, theirs])
}

/// Keeps a core busy, and touches no memory.
fn compute(rounds: u64) {
    black_box((0..rounds).fold(black_box(1_u64), |x, _| (x ^ x >> 7).wrapping_mul(x | 1)));
}

/// One for each power of two of the cores, and 8, which may be more than there are.
fn pusher_counts() -> Vec<usize> {
    let mut counts = [thread_counts(), vec![8]].concat();
    counts.sort_unstable();
    counts.dedup();
    counts
}

fn rates(len: usize, count: usize, rounds: u64) -> Result<[f64; 2]> {
    let [ours, theirs] = pushers(len, count, rounds)?;
    Ok(race([&mut team(ours), &mut team(theirs)]))
}

pub fn tight(report: &mut Report) -> Result {
    for (size, len) in SIZES {
        for count in pusher_counts() {
            let ahead = match (size, count) {
                ("256" | "4K", _) => 0.6,
                ("1M", 8) => 1.3,
                _ => 1.0,
            };
            let [ours, theirs] = rates(len, count, 0)?;
            let work = format!("push in a tight loop, {size}, pushers: {count}");
            report.time(&work, ours, RIVAL, theirs, Target::Ahead(ahead));
        }
    }
    Ok(())
}

pub fn computing(report: &mut Report) -> Result {
    for (size, len) in SIZES.into_iter().skip(2) {
        let store = model(1, len).build()?;
        let [push, round] =
            race([&mut repeat(pusher(&store)?), &mut |rounds| seconds(|| compute(rounds))]);
        drop(store);
        for count in pusher_counts() {
            let [ours, theirs] = rates(len, count, (2.0 * push / round) as u64)?;
            let work =
                format!("two pushes' time of computing and a push, {size}, pushers: {count}");
            report.time(&work, ours, RIVAL, theirs, Target::Ahead(1.0));
        }
    }
    Ok(())
}

pub fn waits(report: &mut Report) -> Result {
    for (size, len) in SIZES {
        let mut sides = pushers(len, 8, 0)?;
        let length = Duration::from_millis(if len > 1 << 20 { 1_000 } else { 250 });
        // The first turn pays for page faults.
        let [_, turns @ ..] =
            [(); 6].map(|()| sides.each_mut().map(|side| longest_wait(side, length)));
        let [ours, theirs] = [0, 1].map(|side| quantile(&mut turns.map(|turn| turn[side]), 0.5));
        let work = format!("the longest push of 8 pushers, {size}");
        report.time(&work, ours, RIVAL, theirs, Target::Ahead(1.0));
    }
    Ok(())
}

/// The longest that one push takes while all `pushers` go on for `length`.
fn longest_wait(pushers: &mut [Pusher], length: Duration) -> f64 {
    // Relaxed: the flag publishes nothing.
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        let threads = Vec::from_iter(pushers.iter_mut().map(|push| {
            let times =
                std::iter::from_fn(move || (!stop.load(Relaxed)).then(|| seconds(&mut *push)));
            scope.spawn(|| times.fold(0.0, f64::max))
        }));
        thread::sleep(length);
        stop.store(true, Relaxed);
        threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
    })
}

/// Each turn has a new store, since only its first save finds no spare buffers.
pub fn during_a_save(report: &mut Report) -> Result {
    let (folder, mut times) = (tempfile::tempdir()?, Vec::new());
    let path = folder.path().join("model.safetensors");
    while times.len() < 2_000 {
        let store = model(1, 1 << 22).build()?;
        let (mut push, saving) = (pusher(&store)?, AtomicBool::new(false));
        (0..3).for_each(|_| push());
        let timed = || {
            let time = seconds(&mut push);
            // Relaxed: the flag publishes nothing.
            times.extend(saving.load(Relaxed).then_some(time));
        };
        beside(timed, || {
            thread::sleep(Duration::from_millis(20));
            saving.store(true, Relaxed);
            (0..5).try_for_each(|_| checkpoint::save(&store, &path))
        })?;
    }
    let [tail, median] = [0.999, 0.5].map(|q| quantile(&mut times, q));
    report.time(
        "a push during a save, 4M, p99.9",
        tail,
        "their median",
        median,
        Target::Within(3.0),
    );
    Ok(())
}
