//! What a pod costs: over a bare push, with a slow worker, and with one that panics.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::Poll;
use std::time::{Duration, Instant};

use paceline::clock::ManualClock;
use paceline::params::Store;
use paceline::pod::{Lease, Mode, Pod, Worker};
use paceline::shards::Shards;

use crate::Result;
use crate::measure::{quantile, race, repeat};
use crate::report::{Report, Target};

/// The batches of an epoch of Fashion-MNIST.
const BATCHES: usize = 938;
/// A simulation's unit of time. A batch takes ten of them.
const TICK: Duration = Duration::from_micros(100);

fn tiny() -> Result<Store> {
    Ok(Store::builder().tensor("w", [16], [0.0; 16]).build()?)
}

pub fn overhead(report: &mut Report) -> Result {
    let store = tiny()?;
    let (mut reader, mut gradients) = (store.worker("bare")?, store.new_gradients()?);
    let mut bare = repeat(|| {
        reader.pull();
        gradients.as_mut_slice().fill(0.5);
        reader.push(&gradients).unwrap()
    });
    let pod = Pod::builder(&tiny()?, Shards::builder(60_000).epochs(u64::MAX)).build()?;
    let mut worker = pod.join(0)?;
    let mut ours = repeat(|| {
        let mut lease = worker.take().unwrap().unwrap();
        lease.gradients_mut().as_mut_slice().fill(0.5);
        worker.commit(lease).unwrap()
    });
    let [ours, bare] = race([&mut ours, &mut bare]);
    report.time(
        "take and commit, async, 16 values",
        ours,
        "a bare push",
        bare,
        Target::Above(1e-6),
    );
    Ok(())
}

/// Drops `held` in a panic, which prints nothing.
fn panic_with<T>(held: T) {
    let _ = catch_unwind(AssertUnwindSafe(move || {
        let _held = held;
        resume_unwind(Box::new(()))
    }));
}

/// The seconds of an epoch in simulated time, with workers whose batches take these ticks. Worker
/// 0 may panic at a tick, and is then restarted.
fn simulate(mode: Mode, ticks: [u64; 4], panic_at: Option<u64>) -> Result<f64> {
    let time = ManualClock::new();
    let shards = Shards::builder(BATCHES).batch_size(1).workers(4).clock(time.clock());
    let pod = Pod::builder(&tiny()?, shards).mode(mode).sweep_interval(None).build()?;
    let mut workers: Vec<(Option<(u64, Lease)>, Worker)> = Vec::new();
    for rank in 0..4 {
        workers.push((None, pod.join(rank)?));
    }
    for now in 0.. {
        if panic_at == Some(now) {
            panic_with(workers.remove(0));
            workers.insert(0, (None, pod.join(0)?));
        }
        for (held, worker) in &mut workers {
            if let Some((_, lease)) = held.take_if(|(end, _)| *end == now) {
                worker.commit(lease)?;
            }
        }
        if pod.batches_done() == pod.batches() {
            return Ok(now as f64 * TICK.as_secs_f64());
        }
        for (held, worker) in workers.iter_mut().filter(|(held, _)| held.is_none()) {
            if let Poll::Ready(lease) = worker.try_take()? {
                *held = lease.map(|lease| (now + ticks[worker.rank()], lease));
            }
        }
        time.advance(TICK);
    }
    Err("the simulation did not end".into())
}

pub fn straggler(report: &mut Report) -> Result {
    let ours = simulate(Mode::asynchronous(), [10, 10, 10, 100], None)?;
    let ideal = BATCHES as f64 / 3.1 * 10.0 * TICK.as_secs_f64();
    let work = "an epoch in async, 1 of 4 workers 10× slower, simulated";
    report.time(work, ours, "no worker ever idle", ideal, Target::Within(1.05));
    Ok(())
}

pub fn panic(report: &mut Report) -> Result {
    let batch = 10.0 * TICK.as_secs_f64();
    for (name, mode) in [("async", Mode::asynchronous()), ("sync", Mode::sync(4))] {
        let (undisturbed, mut worst) = (simulate(mode, [10; 4], None)?, 0.0f64);
        for tick in 1001..=1010 {
            worst = worst.max(simulate(mode, [10; 4], Some(tick))? - undisturbed);
        }
        // Rounded, since the difference of two whole numbers of ticks is one too.
        let lost = (worst / TICK.as_secs_f64()).round() * TICK.as_secs_f64();
        let work = format!("time lost to a panic in {name}, worst moment, simulated");
        report.time(&work, lost, "one batch", batch, Target::Within(1.0));
    }

    // In real time: from the start of the panic until a sleeping worker holds the batch.
    let mut delays = Vec::new();
    for _ in 0..101 {
        let pod = Pod::builder(&tiny()?, Shards::builder(1)).mode(Mode::sync(1)).build()?;
        let (mut victim, mut heir) = (pod.join(0)?, pod.join(1)?);
        let lease = victim.take()?;
        let waiting = std::thread::spawn(move || heir.take().map(|_| Instant::now()));
        std::thread::sleep(Duration::from_millis(2));
        let start = Instant::now();
        panic_with((lease, victim));
        let taken = waiting.join().map_err(|_| "the heir panicked")??;
        delays.push((taken - start).as_secs_f64());
    }
    let work = "from a panic until a waiting worker has its batch";
    report.time(work, quantile(&mut delays, 0.5), "one batch", batch, Target::None);
    Ok(())
}
