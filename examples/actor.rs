//! An actor acts on the newest weights every 200 µs, while a learner trains them without a pause.
//!
//! The policy is a table: a row of action values for each of 8,192 states. The learner pulls the
//! table towards the true values, a million weights a push. The actor never waits for it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use paceline::optim::Adam;
use paceline::params::Store;

const STATES: usize = 8192;
const ACTIONS: usize = 128;
const PERIOD: Duration = Duration::from_micros(200);
const DEADLINE: Duration = Duration::from_micros(50);
const ROUNDS: usize = 10_000;

fn best(values: &[f32], state: usize) -> Option<usize> {
    let row = &values[state * ACTIONS..][..ACTIONS];
    (0..ACTIONS).max_by(|&a, &b| row[a].total_cmp(&row[b]))
}

fn main() -> paceline::Result<()> {
    let truth: Vec<f32> = (0..STATES * ACTIONS).map(|_| fastrand::f32()).collect();
    let store = Store::builder()
        .tensor("values", [STATES, ACTIONS], vec![0.0; truth.len()])
        .optimizer(Adam::new(0.005))
        .build()?;
    // Relaxed: the flag publishes nothing.
    let done = AtomicBool::new(false);

    let learn = || -> paceline::Result<()> {
        let (mut learner, mut gradients) = (store.worker("learner")?, store.new_gradients()?);
        while !done.load(Ordering::Relaxed) {
            let errors = learner.pull().get("values")?.iter().zip(&truth).map(|(v, t)| v - t);
            gradients.as_mut_slice().iter_mut().zip(errors).for_each(|(g, error)| *g = error);
            learner.push(&gradients)?;
        }
        Ok(())
    };

    // Each round gives the time that the decision took, and whether it was the best one.
    let act = || -> paceline::Result<Vec<(Duration, bool)>> {
        let (mut actor, values) = (store.worker("actor")?, store.id("values")?);
        let round = |_| {
            thread::sleep(PERIOD);
            let (state, start) = (fastrand::usize(..STATES), Instant::now());
            let action = best(actor.pull().get(values)?, state);
            Ok((start.elapsed(), action == best(&truth, state)))
        };
        (0..ROUNDS).map(round).collect()
    };

    let mut rounds = thread::scope(|scope| {
        let learner = scope.spawn(learn);
        let rounds = act();
        done.store(true, Ordering::Relaxed);
        learner.join().expect("the learner panicked").and(rounds)
    })?;

    let right = |rounds: &[(Duration, bool)]| rounds.iter().filter(|round| round.1).count() / 10;
    let (first, last) = (right(&rounds[..1000]), right(&rounds[ROUNDS - 1000..]));
    println!(
        "{} versions; best action in {first}% of the first rounds, {last}% of the last",
        store.version()
    );
    rounds.sort_unstable();
    for (name, share) in [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)] {
        println!("{name:>6}: {:?}", rounds[(share * ROUNDS as f64) as usize - 1].0);
    }
    let late = rounds.iter().filter(|round| round.0 > DEADLINE).count();
    println!("{late} of {ROUNDS} decisions missed the deadline of {DEADLINE:?}");
    Ok(())
}
