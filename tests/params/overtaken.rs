//! A push to one large tensor, which computes before it takes the root, and other writes meanwhile.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};

use paceline::optim::{Schedule, Sgd};
use paceline::params::{Outcome, Store};
use paceline::{Error, Result};

const LARGE: usize = 200 * 200;
static ONES: [f32; LARGE] = [1.0; LARGE];

/// Pushes ones to "a" under the key (0, 0), and does `meanwhile` while that stands in its pass.
/// Gives its outcome, and the weight of "a", which was 10.
fn overtaken(meanwhile: impl FnOnce(&Store)) -> (Result<Outcome>, f32) {
    let (gate, first) = (Arc::new(Barrier::new(2)), AtomicBool::new(true));
    let theirs = gate.clone();
    let schedule = Schedule::custom(move |_| {
        if first.swap(false, Ordering::Relaxed) {
            (0..2).for_each(|_| _ = theirs.wait());
        }
        1.0
    });
    let builder = Store::builder().optimizer(Sgd::new(1.0)).schedule(schedule);
    let builder = builder.tensor("a", [LARGE], vec![10.0; LARGE]).tensor("b", [LARGE], ONES);
    let (store, gate) = (&builder.build().unwrap(), &gate);
    let push = store.prepare().gradients([("a", &ONES)]).keys([(0, 0)]);
    let push = push.computed_on(&store.snapshot());
    let outcome = std::thread::scope(|scope| {
        let pusher = scope.spawn(|| push.commit());
        gate.wait();
        let done = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| meanwhile(store)));
        gate.wait();
        done.unwrap();
        pusher.join().unwrap()
    });
    let snapshot = store.snapshot();
    let weights = snapshot.get("a").unwrap();
    assert!(weights.iter().all(|weight| *weight == weights[0]));
    (outcome, weights[0])
}

/// The same for a push that must apply, with the right norm.
fn applied(meanwhile: impl FnOnce(&Store)) -> f32 {
    let (outcome, weight) = overtaken(meanwhile);
    assert_eq!(outcome.unwrap().receipt().unwrap().grad_norm(), 200.0);
    weight
}

#[test]
fn it_pins_no_other_tensor_while_it_computes() {
    let meanwhile = |store: &Store| {
        store.push([("b", &ONES)]).unwrap();
        assert_eq!(store.stats().memory.pinned_bytes, 0);
    };
    assert_eq!(applied(meanwhile), 9.0);
}

#[test]
fn it_follows_a_push_an_assignment_or_a_new_rate() {
    assert_eq!(applied(|store| _ = store.push([("a", &ONES)]).unwrap()), 8.0);
    assert_eq!(applied(|store| _ = store.prepare().assign([("a", &ONES)]).commit().unwrap()), 0.0);
    let bytes = [("a", bytemuck::cast_slice::<_, u8>(&ONES))];
    assert_eq!(applied(|store| _ = store.prepare().assign_bytes(bytes).commit().unwrap()), 0.0);
    assert_eq!(applied(|store| store.set_learning_rate(4.0).unwrap()), 6.0);
}

#[test]
fn its_key_or_a_restore_leaves_it_without_a_trace() {
    let (outcome, weight) = overtaken(|store| _ = store.prepare().keys([(0, 0)]).commit().unwrap());
    assert_eq!((outcome.unwrap(), weight), (Outcome::Duplicate, 10.0));
    let (outcome, weight) = overtaken(|store| store.restore(store.to_builder()).unwrap());
    assert!(matches!(outcome, Err(Error::Incarnation { .. })) && weight == 10.0, "{outcome:?}");
}
