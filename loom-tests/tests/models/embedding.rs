//! The update of an embedding's row in place.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use loom::thread;
use paceline_loom::optim::{Adagrad, Optimizer, Sgd};
use paceline_loom::params::Embedding;

use crate::model;

/// One row of two zeros.
fn table(optimizer: impl Into<Optimizer>) -> Embedding {
    Embedding::builder(1, 2).optimizer(optimizer).build().unwrap()
}

fn row(table: &Embedding) -> [f32; 2] {
    let mut row = [f32::NAN; 2];
    table.gather(&[0], &mut row).unwrap();
    row
}

fn spawn(table: &Embedding, work: fn(&Embedding)) -> thread::JoinHandle<()> {
    let table = table.clone();
    thread::spawn(move || work(&table))
}

/// Every result that `scenario` has, over all its interleavings.
fn outcomes(scenario: fn() -> [f32; 2]) -> BTreeSet<[i32; 2]> {
    let seen = Arc::new(Mutex::new(BTreeSet::new()));
    let shared = Arc::clone(&seen);
    model(3, move || {
        let outcome = scenario();
        assert!(outcome.iter().all(|value| value.fract() == 0.0), "{outcome:?}");
        shared.lock().unwrap().insert(outcome.map(|value| value as i32));
    });
    std::mem::take(&mut seen.lock().unwrap())
}

#[test]
fn three_pushes_to_one_row_lose_nothing() {
    model(3, || {
        let table = table(Sgd::new(1.0));
        let others = [
            spawn(&table, |table| table.push(&[0], &[-1.0, -10.0]).unwrap()),
            spawn(&table, |table| table.push(&[0], &[-2.0, -20.0]).unwrap()),
        ];
        table.push(&[0], &[-4.0, -40.0]).unwrap();
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(row(&table), [7.0, 70.0]);
    });
}

#[test]
fn two_adagrad_pushes_to_one_row_end_as_in_one_order_or_the_other() {
    let outcomes = outcomes(|| {
        let table = table(Adagrad::new(60.0).eps(0.0));
        let other = spawn(&table, |table| table.push(&[0], &[-3.0, -3.0]).unwrap());
        table.push(&[0], &[-4.0, -4.0]).unwrap();
        other.join().unwrap();
        assert_eq!(table.accumulator(0), Some(25.0));
        row(&table)
    });
    // The first moves by the rate, and the second by its share of a root of 5.
    assert_eq!(outcomes, [[60 + 36; 2], [60 + 48; 2]].into());
}

#[test]
fn a_gather_during_a_push_sees_each_value_before_or_after_the_summed_duplicates() {
    let outcomes = outcomes(|| {
        let table = table(Sgd::new(1.0));
        let seen = thread::spawn({
            let table = table.clone();
            move || row(&table)
        });
        table.push(&[0, 0], &[-1.0, -10.0, -2.0, -20.0]).unwrap();
        seen.join().unwrap()
    });
    assert_eq!(outcomes, [[0, 0], [3, 0], [0, 30], [3, 30]].into());
}

#[test]
fn two_lossy_pushes_to_one_row_may_lose_either_addition_but_not_both() {
    let outcomes = outcomes(|| {
        let table = table(Sgd::new(1.0));
        let other = spawn(&table, |table| table.push_lossy(&[0], &[-1.0, -1.0]).unwrap());
        table.push_lossy(&[0], &[-2.0, -2.0]).unwrap();
        other.join().unwrap();
        row(&table)
    });
    assert_eq!(BTreeSet::from_iter(outcomes.into_iter().flatten()), [1, 2, 3].into());
}
