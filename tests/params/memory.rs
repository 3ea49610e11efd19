//! What readers and steady pushers ask of the allocator.

use std::sync::atomic::{AtomicBool, Ordering};

use paceline::optim::{AdamW, Clip, State};
use paceline::params::Store;

use crate::allocations::largest_block;

const LEN: usize = 5000;

fn store() -> Store {
    let builder = Store::builder().optimizer(AdamW::new(0.01)).clip(Clip::GlobalNorm(1.0));
    builder.tensor("a", [LEN], [1.0; LEN]).tensor("b", [LEN], [1.0; LEN]).build().unwrap()
}

#[test]
fn a_reader_neither_allocates_nor_frees_even_as_the_last_holder() {
    let store = store();
    let mut worker = store.worker("reader").unwrap();
    let held: Vec<_> =
        (0..100).map(|_| (store.snapshot(), store.push([("a", &[1.0; LEN])]))).collect();
    held.into_iter().for_each(|(snapshot, _)| assert_eq!(largest_block(|| drop(snapshot)), 0));

    let stop = AtomicBool::new(false);
    let largest = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                store.push([("a", &[1.0; LEN])]).unwrap();
            }
        });
        let largest = largest_block(|| {
            while worker.pull().version() < 3000 {
                std::hint::black_box(store.snapshot().clone().get("a").unwrap());
            }
        });
        stop.store(true, Ordering::Relaxed);
        largest
    });
    assert_eq!(largest, 0);
}

#[test]
fn a_steady_push_allocates_and_frees_no_tensor() {
    let store = store();
    let mut worker = store.worker("w").unwrap();
    let mut round = || {
        worker.pull();
        worker.push([("a", &[1.0; LEN]), ("b", &[1.0; LEN])]).unwrap();
        worker
            .prepare()
            .gradients([("b", &[1.0; LEN])])
            .assign([("a", &[1.0; LEN])])
            .commit()
            .unwrap();
        worker.push([("a", &[f32::NAN; LEN])]).unwrap_err();
    };
    assert!(largest_block(|| (0..3).for_each(|_| round())) >= 4 * LEN, "the first pushes allocate");
    let largest = largest_block(|| (0..1000).for_each(|_| round()));
    assert!(largest < 2000, "a block of {largest} bytes");
}

#[test]
fn a_step_in_place_allocates_nothing() {
    let (mut state, mut weights) = (State::new(AdamW::new(0.01), LEN).unwrap(), [1.0; LEN]);
    assert_eq!(largest_block(|| _ = state.step(&mut weights, &[1.0; LEN]).unwrap()), 0);
}
