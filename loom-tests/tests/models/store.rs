//! The store's writes against each other and against readers.
//!
//! Under loom a waiter revokes at once any claim whose holder is not running, so every model with
//! two writers of one tensor also explores takeover, at each point of the holder's write.

use std::rc::Rc;
use std::time::Duration;

use loom::thread::{JoinHandle, spawn};
use paceline_loom::Error;
use paceline_loom::optim::Sgd;
use paceline_loom::params::{Applier, Outcome, Store};

use crate::model;

/// loom never times a wait out.
const FOREVER: Duration = Duration::MAX;

/// Scalars at zero. A velocity that keeps half makes the weights depend on the order of pushes.
fn store(names: &[&str], momentum: f64) -> Store {
    let builder = Store::builder().optimizer(Sgd::new(1.0).momentum(momentum));
    names.iter().fold(builder, |builder, name| builder.tensor(name, [], [0.0])).build().unwrap()
}

fn on<T: 'static>(store: &Store, work: impl FnOnce(Store) -> T + 'static) -> JoinHandle<T> {
    let store = store.clone();
    spawn(move || work(store))
}

fn weight(store: &Store, name: &str) -> f32 {
    store.snapshot().get(name).unwrap()[0]
}

/// Tensors of two values count as large, so the push to one works ahead on that one alone.
#[test]
fn a_push_that_works_ahead_against_one_to_every_tensor() {
    model(3, || {
        let builder = Store::builder().optimizer(Sgd::new(1.0).momentum(0.5));
        let store = builder.tensor("a", [2], [0.0; 2]).tensor("b", [], [0.0]).build().unwrap();
        let other = on(&store, |store| store.push([("a", &[8.0; 2])]).unwrap().version());
        let own = store.push([("a", &[2.0; 2][..]), ("b", &[1.0])]).unwrap().version();
        // The first gradient counts one and a half times.
        let expected = if own < other.join().unwrap() { -11.0 } else { -14.0 };
        assert_eq!(
            (weight(&store, "a"), weight(&store, "b"), store.version()),
            (expected, -1.0, 2)
        );
    });
}

#[test]
fn push_against_push_with_claim_takeover() {
    model(3, || {
        let store = store(&["a"], 0.5);
        let other = on(&store, |store| store.push([("a", &[8.0])]).unwrap().version());
        let versions = (store.push([("a", &[2.0])]).unwrap().version(), other.join().unwrap());
        // The first gradient counts one and a half times.
        let expected = if versions == (1, 2) { -11.0 } else { -14.0 };
        assert_eq!((weight(&store, "a"), versions.0 + versions.1), (expected, 3));
    });
}

/// A push of two chunks stops between them if it has been revoked. With an average it is not
/// combined, and beside a second tensor it works ahead.
#[test]
fn a_revoked_push_drops_its_pass_and_is_applied_once() {
    const LEN: usize = 200;
    for beside in [None, Some("b")] {
        model(1, move || {
            let rule = Sgd::new(1.0).momentum(0.5).average_decay(0.5);
            let builder = Store::builder().optimizer(rule).tensor("a", [LEN], [0.0; LEN]);
            let builder = beside.into_iter().fold(builder, |it, name| it.tensor(name, [], [0.0]));
            let store = builder.build().unwrap();
            let other = on(&store, |store| store.push([("a", &[8.0; LEN])]).unwrap());
            let (own, other) = (store.push([("a", &[2.0; LEN])]).unwrap(), other.join().unwrap());
            let expected = if own.version() < other.version() { -11.0 } else { -14.0 };
            assert_eq!(store.snapshot().get("a").unwrap(), [expected; LEN]);
            assert_eq!((store.version(), own.grad_norm()), (2, 800_f64.sqrt()));
        });
    }
}

#[test]
fn whole_push_against_partial_push_keeps_only_results_that_still_hold() {
    model(2, || {
        let store = store(&["a", "b", "c"], 0.0);
        let other = on(&store, |store| store.push([("c", &[4.0]), ("b", &[4.0])]).unwrap());
        let receipt = store.push([("a", &[3.0]), ("b", &[4.0])]).unwrap();
        other.join().unwrap();
        assert_eq!(["a", "b", "c"].map(|name| weight(&store, name)), [-3.0, -8.0, -4.0]);
        assert_eq!(receipt.grad_norm(), 5.0);
    });
}

#[test]
fn three_pushers_with_two_seats() {
    model(1, || {
        let store = store(&["a"], 0.0);
        let others =
            [1.0, 2.0].map(|g| on(&store, move |store| store.push([("a", &[g])]).unwrap()));
        store.push([("a", &[4.0])]).unwrap();
        others.into_iter().for_each(|other| _ = other.join().unwrap());
        assert_eq!((weight(&store, "a"), store.version()), (-7.0, 3));
    });
}

#[test]
fn reader_against_buffer_reuse() {
    model(3, || {
        let store = store(&["a", "b"], 0.0);
        let reader = on(&store, |store| {
            let snapshot = store.snapshot();
            let read = || ["a", "b"].map(|name| snapshot.get(name).unwrap()[0]);
            let expected = [-(snapshot.version() as f32); 2];
            assert_eq!(read(), expected);
            // A point at which loom can let the pusher go on.
            assert!(store.version() >= snapshot.version());
            assert_eq!(read(), expected);
        });
        (0..3).for_each(|_| _ = store.push([("a", &[1.0]), ("b", &[1.0])]).unwrap());
        reader.join().unwrap();
        assert_eq!(store.stats().memory.pinned_bytes, 0);
    });
}

#[test]
fn one_key_pushed_twice_to_different_tensors() {
    model(3, || {
        let store = store(&["a", "b"], 0.0);
        let push = |store: &Store, name| {
            store.prepare().gradients([(name, &[1.0])]).keys([(0, 0)]).commit().unwrap()
        };
        let other = on(&store, move |store| push(&store, "b"));
        let applied = [push(&store, "a"), other.join().unwrap()].map(|it| it != Outcome::Duplicate);
        assert_ne!(applied[0], applied[1]);
        assert_eq!(["a", "b"].map(|name| weight(&store, name) == -1.0), applied);
    });
}

#[test]
fn restore_against_push() {
    for dated in [true, false] {
        model(2, move || {
            let store = store(&["a"], 0.0);
            let (saved, snapshot) = (Store::builder().tensor("a", [], [10.0]), store.snapshot());
            let restorer = on(&store, |store| store.restore(saved).unwrap());
            let push = store.prepare().gradients([("a", &[1.0])]).keys([(0, 0)]);
            let outcome = if dated { push.computed_on(&snapshot) } else { push }.commit();
            restorer.join().unwrap();

            let end =
                (store.version(), weight(&store, "a"), store.snapshot().ledger().contains((0, 0)));
            // Only a push that names no snapshot may land after the restore, and then on its weights.
            assert!(end == (0, 10.0, false) || (!dated && end == (1, 9.0, true)), "{end:?}");
            assert!(
                outcome.is_ok() || (dated && matches!(outcome, Err(Error::Incarnation { .. })))
            );
        });
    }
}

#[test]
fn adding_a_tensor_against_push() {
    model(2, || {
        // The third tensor also makes the trees a level deeper.
        let store = store(&["a", "b"], 0.0);
        let adder = on(&store, |store| {
            let id = store.add_tensors(Store::builder().tensor("c", [], [5.0])).unwrap()[0];
            store.push([(id, &[1.0])]).unwrap();
        });
        store.push([("b", &[1.0])]).unwrap();
        adder.join().unwrap();
        assert_eq!(
            (["a", "b", "c"].map(|it| weight(&store, it)), store.version()),
            ([0., -1., 4.], 3)
        );
    });
}

#[test]
fn setting_the_rate_against_push() {
    model(2, || {
        let store = store(&["a"], 0.0);
        let pusher = on(&store, |store| store.push([("a", &[1.0])]).unwrap());
        store.set_learning_rate(0.5).unwrap();
        let came_after = store.version() == 0;
        pusher.join().unwrap();
        assert!(weight(&store, "a") == -0.5 || (!came_after && weight(&store, "a") == -1.0));
        assert_eq!(store.learning_rate(), 0.5);
    });
}

#[test]
fn waiting_against_publishing() {
    model(3, || {
        let store = store(&["a"], 0.0);
        let mut worker = store.worker("w").unwrap();
        let pusher = on(&store, |store| store.push([("a", &[1.0])]).unwrap());
        assert_eq!(worker.wait_newer(FOREVER).unwrap().get("a").unwrap(), [-1.0]);
        pusher.join().unwrap();
    });
}

#[test]
fn cached_pull_against_publishing() {
    model(3, || {
        let store = store(&["a"], 0.0);
        let mut worker = store.worker("w").unwrap();
        let pusher = on(&store, |store| store.push([("a", &[1.0])]).unwrap());
        let seen = store.version();
        assert!(worker.pull().version() >= seen);
        pusher.join().unwrap();
        assert_eq!(worker.pull().version(), 1);
    });
}

#[test]
fn two_workers_take_one_name() {
    model(3, || {
        let store = store(&[], 0.0);
        let other = on(&store, |store| store.worker("w"));
        let (ours, theirs) = (store.worker("w"), other.join().unwrap());
        assert_ne!(ours.is_ok(), theirs.is_ok());
    });
}

#[test]
fn submit_against_flush_and_shutdown() {
    model(2, || {
        let store = store(&["a"], 0.0);
        let applier = Applier::with_capacity(&store, 1).unwrap();
        let mut first = applier.submit(store.new_gradients().unwrap()).unwrap();
        let buffer = first.wait(FOREVER).unwrap().gradients;
        drop(applier.submit(buffer).expect("an outcome comes with its room"));
        applier.flush(FOREVER).unwrap();
        assert_eq!(store.version(), 2);
        drop(applier.submit(store.new_gradients().unwrap()).unwrap());
        drop(applier);
        assert_eq!(store.version(), 3);
    });
}

#[test]
fn a_flush_shows_the_room_that_it_has_made() {
    model(2, || {
        let store = store(&["a"], 0.0);
        let applier = Applier::with_capacity(&store, 1).unwrap();
        let _ticket = applier.submit(store.new_gradients().unwrap()).unwrap();
        applier.flush(FOREVER).unwrap();
        assert_eq!(applier.in_flight(), 0);
    });
}

#[test]
fn two_submitters_want_the_last_place() {
    model(1, || {
        let store = store(&["a"], 0.0);
        let applier = Rc::new(Applier::with_capacity(&store, 1).unwrap());
        let (theirs, buffers) = (applier.clone(), [(); 2].map(|()| store.new_gradients().unwrap()));
        let [first, second] = buffers;
        let other = spawn(move || theirs.submit(second).is_ok());
        let accepted = u64::from(applier.submit(first).is_ok()) + u64::from(other.join().unwrap());
        applier.flush(FOREVER).unwrap();
        assert_eq!(store.version(), accepted);
    });
}
