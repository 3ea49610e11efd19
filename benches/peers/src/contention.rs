//! What pushers cost each other.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;

use paceline::optim::Schedule;
use paceline::params::{Gradients, Store};

use crate::Result;
use crate::measure::{beside, quantile, race, repeat, seconds};
use crate::optim::random;
use crate::push::{model, pusher};
use crate::report::{Report, Target};

fn whole_gradient(store: &Store) -> Result<Gradients> {
    let mut gradients = store.gradients()?;
    let values = gradients.as_mut_slice();
    values.copy_from_slice(&random(values.len()));
    Ok(gradients)
}

/// A contender in which `threads` threads share the pushes, each pushing to `tensor(rank)`.
fn team(store: &Store, threads: usize, tensor: fn(usize) -> usize) -> impl FnMut(u64) -> f64 {
    let gradient = random(store.snapshot().tensors()[0].elements());
    move |count| {
        // Enough for starting the threads not to show. Relaxed: the counter only deals out work.
        let (pushes, done, gradient) = (4 * count, &AtomicU64::new(0), &gradient);
        let work = |rank| {
            let id = store.snapshot().tensors()[tensor(rank)].id();
            while done.fetch_add(1, Ordering::Relaxed) < pushes {
                store.push([(id, gradient)]).unwrap();
            }
        };
        let all = || thread::scope(|s| (0..threads).for_each(|i| _ = s.spawn(move || work(i))));
        seconds(all) / 4.0
    }
}

pub fn pushers(report: &mut Report) -> Result {
    let store = model(1, 1 << 20).build()?;
    let [eight, one] = race([&mut team(&store, 8, |_| 0), &mut team(&store, 1, |_| 0)]);
    report.time("8 pushers on one 1M model, a push", eight, "one pusher", one, Target::Ahead(0.75));

    let store = model(2, 1 << 19).build()?;
    let [two, one] = race([&mut team(&store, 2, |rank| rank), &mut team(&store, 1, |_| 0)]);
    report.time("2 pushers on separate halves, a push", two, "one pusher", one, Target::Ahead(1.4));

    let store = model(64, 1 << 14).build()?;
    let (gradients, mut one_tensor) = (whole_gradient(&store)?, pusher(&store)?);
    let whole = || repeat(|| store.push(&gradients).unwrap());
    let [crowded, alone] =
        race([&mut |count| beside(&mut one_tensor, || whole()(count)), &mut whole()]);
    let work = "whole-model push beside a one-tensor loop, 1M";
    report.time(work, crowded, "alone", alone, Target::Ahead(0.3));
    frozen(report)
}

/// A schedule runs while its pusher holds every claim, so one that blocks freezes it there.
fn frozen(report: &mut Report) -> Result {
    thread_local!(static FREEZE: Cell<bool> = const { Cell::new(false) });
    let gate = Arc::new(Barrier::new(2));
    let theirs = gate.clone();
    let freezer = Schedule::custom(move |_| {
        if FREEZE.take() {
            (0..2).for_each(|_| _ = theirs.wait());
        }
        1.0
    });
    let store = model(300, 256).schedule(freezer).build()?;
    let gradients = whole_gradient(&store)?;
    let push = || seconds(|| _ = store.push(&gradients).unwrap());
    let [mut usual, mut first, mut second] = [(); 3].map(|()| Vec::new());
    for _ in 0..101 {
        usual.push([push(), push()][1]);
        thread::scope(|scope| {
            scope.spawn(|| (FREEZE.set(true), push()));
            gate.wait();
            first.push(push());
            second.push(push());
            gate.wait();
        });
    }
    let [usual, first, second] = [usual, first, second].map(|mut it| quantile(&mut it, 0.5));
    let work = "first push past a pusher frozen with 300 claims";
    report.time(work, first, "a usual push", usual, Target::Above(2e-3));
    report.time("the push after that", second, "a usual push", usual, Target::None);
    Ok(())
}
