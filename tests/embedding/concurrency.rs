//! Many threads on few rows.

use std::sync::Barrier;
use std::thread;

use paceline::optim::{Adagrad, Sgd};

use crate::{weights, zeros};

const THREADS: usize = 4;
const PUSHES: usize = 20_000;
const WIDTH: usize = 16;

/// Calls `work` `PUSHES` times on each thread, with the thread's number.
fn hammer(work: impl Fn(usize) + Sync) {
    let start = Barrier::new(THREADS);
    thread::scope(|scope| {
        for thread in 0..THREADS {
            let (start, work) = (&start, &work);
            scope.spawn(move || {
                start.wait();
                (0..PUSHES).for_each(|_| work(thread));
            });
        }
    });
}

#[test]
fn no_addition_to_a_weight_is_lost() {
    let table = zeros(Sgd::new(1.0), 2, WIDTH);
    hammer(|_| table.push(&[0, 1, 0], &[-1.0; 3 * WIDTH]).unwrap());
    let total = (THREADS * PUSHES) as f32;
    assert_eq!(weights(&table), [[2.0 * total; WIDTH], [total; WIDTH]].concat());
}

#[test]
fn no_addition_to_an_accumulator_is_lost() {
    let table = zeros(Adagrad::new(1.0), 1, 1);
    hammer(|_| table.push(&[0], &[-1.0]).unwrap());
    assert_eq!(table.accumulator(0), Some((THREADS * PUSHES) as f32));
}

#[test]
fn lossy_pushes_to_different_rows_lose_nothing() {
    // Narrow rows, which share a cache line.
    let table = zeros(Sgd::new(1.0), THREADS, 3);
    hammer(|thread| table.push_lossy(&[thread], &[-1.0; 3]).unwrap());
    assert_eq!(weights(&table), [PUSHES as f32; 3 * THREADS]);
}

#[test]
fn a_gather_sees_its_own_push_and_no_value_goes_back() {
    let table = zeros(Sgd::new(1.0), 1, WIDTH);
    hammer(|_| {
        let before = weights(&table);
        table.push(&[0], &[-1.0; WIDTH]).unwrap();
        assert!(weights(&table).iter().zip(before).all(|(&now, before)| now >= before + 1.0));
    });
}
