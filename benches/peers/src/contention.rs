//! What pushers cost each other.

use std::cell::Cell;
use std::sync::{Arc, Barrier};
use std::thread;

use paceline::optim::Schedule;
use paceline::params::{Gradients, Store};

use crate::Result;
use crate::measure::{beside, quantile, race, repeat, seconds};
use crate::optim::random;
use crate::push::{model, pusher};
use crate::report::{Report, Target};
use crate::team::team;

fn whole_gradient(store: &Store) -> Result<Gradients> {
    let mut gradients = store.new_gradients()?;
    let values = gradients.as_mut_slice();
    values.copy_from_slice(&random(values.len()));
    Ok(gradients)
}

/// A team with a pusher for each of `tensors`, given by store and index. They share one gradient.
fn pushing(tensors: &[(&Store, usize)]) -> impl FnMut(u64) -> f64 + use<> {
    let gradient = Arc::new(random(tensors[0].0.snapshot().tensors()[0].elements()));
    team(Vec::from_iter(tensors.iter().map(|&(store, index)| {
        let (store, gradient) = (store.clone(), gradient.clone());
        let id = store.snapshot().tensors()[index].id();
        move || _ = store.push([(id, &*gradient)]).unwrap()
    })))
}

pub fn pushers(report: &mut Report) -> Result {
    let (store, other) = (&model(2, 1 << 19).build()?, &model(2, 1 << 19).build()?);
    let [two, one, apart] = race([
        &mut pushing(&[(store, 0), (store, 1)]),
        &mut pushing(&[(store, 0)]),
        &mut pushing(&[(store, 0), (other, 1)]),
    ]);
    let work = "2 pushers on separate halves, a push";
    report.time(work, two, "one pusher", one, Target::Ahead(1.4));
    report.limit(work, two, "two stores that share nothing", apart);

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
