//! Changes of settings against pushes: each push has the settings of the version that it follows.

use paceline_loom::optim::{Clip, Schedule, Sgd};
use paceline_loom::params::{DataType, Store, StoreBuilder};

use crate::race;

fn pair() -> StoreBuilder {
    Store::builder().tensor("a", [], [0.0]).tensor("b", [], [0.0]).optimizer(Sgd::new(1.0))
}

fn weights(store: &Store) -> [f32; 2] {
    let snapshot = store.snapshot();
    ["a", "b"].map(|name| snapshot.get(name).unwrap()[0])
}

fn push_both(store: &Store) -> (u64, f64) {
    let receipt = store.push([("a", &[3.0]), ("b", &[4.0])]).unwrap();
    (receipt.version(), receipt.grad_norm())
}

/// The snapshot taken after the change tells whether the push came before it.
#[test]
fn a_groups_rate_against_a_push() {
    race(
        2,
        || pair().group(["b"], Sgd::new(1.0)).build().unwrap(),
        push_both,
        |store| store.groups()[1].set_learning_rate(0.5).map(|()| store.version()).unwrap(),
        |store, _, seen| {
            let end = weights(store);
            assert!(end == [-3.0, -2.0] || (seen == 1 && end == [-3.0, -4.0]), "{end:?}");
            assert_eq!(store.effective_learning_rate("b").unwrap(), 0.5);
        },
    );
}

#[test]
fn a_clip_against_a_push_that_has_not_measured_its_norm() {
    race(
        2,
        || pair().build().unwrap(),
        push_both,
        |store| store.set_clip(Clip::GlobalNorm(2.5)).map(|()| store.version()).unwrap(),
        |store, (_, norm), seen| {
            let end = weights(store).map(|weight| (weight * 2.0).round() / 2.0);
            assert!(end == [-1.5, -2.0] || (seen == 1 && end == [-3.0, -4.0]), "{end:?}");
            assert_eq!(norm, 5.0);
        },
    );
}

#[test]
fn a_freeze_against_a_push() {
    race(
        2,
        || pair().build().unwrap(),
        push_both,
        |store| store.freeze(["b"]).unwrap(),
        |store, (version, norm), ()| {
            let expected = if version == 1 { ([-3.0, -4.0], 5.0) } else { ([-3.0, 0.0], 3.0) };
            assert_eq!((weights(store), norm), expected);
            assert!(store.snapshot().tensors()[1].is_frozen());
        },
    );
}

/// The restored tensor must get moments whichever comes first.
#[test]
fn an_unfreeze_against_a_restore() {
    race(
        2,
        || pair().optimizer(Sgd::new(1.0).momentum(0.5)).freeze(["b"]).build().unwrap(),
        |store| store.unfreeze(["b"]).unwrap(),
        |store| store.restore(Store::builder().tensor("a", [], [1.0]).tensor("b", [], [1.0])),
        |store, (), restored| {
            restored.unwrap();
            (0..2).for_each(|_| _ = push_both(store));
            assert_eq!(weights(store), [-6.5, -9.0]);
        },
    );
}

/// Neither claims the other's tensor, yet the second must take the second step's rate.
#[test]
fn pushes_to_different_tensors_under_a_schedule_on_the_global_step() {
    race(
        2,
        || pair().schedule(Schedule::linear(2, 0.0)).build().unwrap(),
        |store| store.push([("a", &[1.0])]).unwrap().version(),
        |store| store.push([("b", &[1.0])]).unwrap().version(),
        |store, a, b| assert_eq!(weights(store), [a, b].map(|version| -1.0 / version as f32)),
    );
}

#[test]
fn an_increment_against_an_increment() {
    let add = |store: &Store| store.prepare().increment([("n", 1)]).commit().unwrap();
    race(
        2,
        || Store::builder().tensor_bytes("n", [], DataType::U8, &[0]).build().unwrap(),
        add,
        add,
        |store, _, _| assert_eq!(store.snapshot().tensor_bytes("n").unwrap(), [2]),
    );
}
