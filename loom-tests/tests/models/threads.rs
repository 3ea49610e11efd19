//! Helper threads against their callers.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use paceline_loom::Threads;
use paceline_loom::sync::Pass;

use crate::{model, race};

/// A chunk a cell. loom fails the model if any two accesses to one are not ordered.
struct Cells<'a>(&'a [UnsafeCell<u32>]);

// SAFETY: chunks do not overlap, and loom checks every access.
#[allow(unsafe_code)]
unsafe impl Send for Cells<'_> {}

impl Pass for Cells<'_> {
    const CHUNK: usize = 1;

    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn take_front(&mut self, len: usize) -> Self {
        Self(self.0.split_off(..len.min(self.0.len())).unwrap())
    }
}

/// Adds one to a cell, and gives what it held.
#[allow(unsafe_code)]
fn bump(cell: &UnsafeCell<u32>) -> u32 {
    // SAFETY: loom has just checked that nobody else has access.
    cell.with_mut(|value| unsafe { value.replace(*value + 1) })
}

fn pass(threads: &Threads) {
    let cells = [10, 20].map(UnsafeCell::new);
    let seen = threads.run(Cells(&cells), |cells| bump(&cells.take_front(1).0[0]));
    assert_eq!((seen, cells.each_ref().map(bump)), (vec![10, 20], [11, 21]));
}

#[test]
fn helper_entering_against_the_close_and_the_next_job() {
    model(2, || {
        let threads = Threads::new(2).unwrap();
        pass(&threads);
        pass(&threads);
    });
}

#[test]
fn two_callers_want_the_helpers() {
    model(1, || {
        let threads = Arc::new(Threads::new(2).unwrap());
        let theirs = Arc::clone(&threads);
        let other = loom::thread::spawn(move || pass(&theirs));
        pass(&threads);
        other.join().unwrap();
    });
}

#[test]
fn a_caller_takes_the_word_against_one_that_is_in_its_job() {
    let slowly = |threads: &Threads| {
        let cells = [10, 20].map(UnsafeCell::new);
        threads.run(Cells(&cells), |cells| {
            // A switch that the bound does not count.
            loom::thread::yield_now();
            bump(&cells.take_front(1).0[0])
        })
    };
    race(
        1,
        || Threads::new(2).unwrap(),
        slowly,
        slowly,
        |_, a, b| assert_eq!([a, b], [[10, 20]; 2]),
    );
}
