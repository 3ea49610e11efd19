//! Adding tensors to a live store, and restoring one.

use paceline::Error;
use paceline::optim::{AdamW, Clip, Sgd};
use paceline::params::{Outcome, Store};

use crate::{fingerprint, pair, values};

#[test]
fn added_tensors_train_and_old_ids_buffers_and_snapshots_stay_good() {
    let store = pair().build().unwrap();
    let (a, before, gradients) =
        (store.id("a").unwrap(), store.snapshot(), store.new_gradients().unwrap());
    let begun = store.prepare();
    let many =
        (0..300).fold(Store::builder(), |more, i| more.tensor(i.to_string(), [], [i as f32]));
    let ids = store.add_tensors(many.group(["1"], Sgd::new(0.5)).freeze(["2"])).unwrap();
    assert_eq!((ids.len(), ids[299], store.version()), (300, store.id("299").unwrap(), 1));

    begun.gradients([(a, &[1.0; 2][..]), (ids[0], &[1.0]), (ids[1], &[1.0])]).commit().unwrap();
    store.push(&gradients).unwrap();
    assert_eq!(["a", "0", "1", "299"].map(|it| values(&store, it)[0]), [-1.0, -1.0, 0.5, 299.0]);
    assert!(matches!(store.push([(ids[2], &[1.0])]), Err(Error::Frozen { .. })));
    assert!(matches!(before.get(ids[0]), Err(Error::ForeignId { .. })) && before.get(a).is_ok());

    let own_rule = Store::builder().tensor("c", [], [0.0]).optimizer(Sgd::new(3.0));
    store.push([(store.add_tensors(own_rule).unwrap()[0], &[1.0])]).unwrap();
    assert_eq!(values(&store, "c"), [-3.0]);
}

#[test]
fn a_bad_addition_adds_nothing() {
    let store = pair().build().unwrap();
    let before = fingerprint(&store);
    let add = |more| store.add_tensors(more).unwrap_err();
    let more = || Store::builder().tensor("c", [], [0.0]);
    assert!(matches!(add(more().tensor("a", [], [0.0])), Error::DuplicateName { .. }));
    assert!(matches!(add(more().tensor("d", [], [f32::NAN])), Error::NonFinite { .. }));
    assert!(matches!(add(more().clip(Clip::Value(1.0))), Error::Setting { name: "clip", .. }));
    assert_eq!(fingerprint(&store), before);
}

#[test]
fn after_a_restore_the_same_version_is_pulled_afresh_and_old_gradients_are_refused() {
    let store = pair().optimizer(AdamW::new(0.01)).build().unwrap();
    let push =
        |n, g: f32| store.prepare().gradients([("a", &[g; 2])]).keys([(0, n)]).commit().unwrap();
    (0..90).for_each(|n| _ = push(n, 1.0));
    let (saved, at_90) = (store.to_builder(), fingerprint(&store));
    (90..100).for_each(|n| _ = push(n, 1.0));
    let mut worker = store.worker("w").unwrap();
    let old = worker.pull().clone();

    // Twice, to show that training on leaves the saved state alone.
    for _ in 0..2 {
        store.restore(saved.clone()).unwrap();
        assert_eq!(fingerprint(&store), at_90);
        assert_eq!(push(89, -1.0), Outcome::Duplicate);
        (90..100).for_each(|n| assert_ne!(push(n, -1.0), Outcome::Duplicate));
    }
    assert!(matches!(worker.push([("a", &[1.0; 2])]), Err(Error::Incarnation { .. })));
    let new = worker.pull();
    assert_eq!((old.version(), new.version()), (100, 100));
    assert_ne!(old.get("a").unwrap(), new.get("a").unwrap());
    assert_eq!(worker.push([(old.id("a").unwrap(), &[1.0; 2])]).unwrap().version(), 101);
}

#[test]
fn a_restore_needs_exactly_the_stores_tensors() {
    let store = pair().build().unwrap();
    let saved = store.to_builder();
    store.add_tensors(Store::builder().tensor("c", [1], [5.0])).unwrap();
    store.push([("a", &[1.0; 2])]).unwrap();
    let before = (fingerprint(&store), store.snapshot().incarnation());

    let error = |saved| store.restore(saved).unwrap_err().to_string();
    assert_eq!(error(saved.clone()), r#"cannot restore "c": the saved state has no such tensor"#);
    assert!(
        error(saved.clone().tensor("c", [], [0.0]))
            .contains("saved as F32 [], and the store has F32 [1]")
    );
    let whole = saved.tensor("c", [1], [6.0]);
    assert!(error(whole.clone().tensor("d", [], [0.0])).contains(r#""d": the store has no"#));
    assert!(error(whole.clone().optimizer(Sgd::new(2.0))).starts_with("optimizer is set"));
    assert_eq!((fingerprint(&store), store.snapshot().incarnation()), before);

    store.restore(whole).unwrap();
    assert_eq!((store.version(), values(&store, "a")[0], values(&store, "c")[0]), (0, 0.0, 6.0));
}

#[test]
fn moments_pass_only_to_a_rule_of_their_family_unless_dropped_on_purpose() {
    let adam = pair().optimizer(AdamW::new(0.1)).build().unwrap();
    adam.push([("a", &[1.0; 2])]).unwrap();
    let sgd = pair().build().unwrap();
    for error in [
        sgd.restore(adam.to_builder()).unwrap_err(),
        adam.to_builder().optimizer(Sgd::new(1.0)).build().unwrap_err(),
    ] {
        assert!(matches!(error, Error::OptimizerChanged { .. }));
        assert!(error.to_string().contains("reset_optimizer()"));
    }
    sgd.restore(adam.to_builder().reset_optimizer()).unwrap();
    assert_eq!(values(&sgd, "a"), values(&adam, "a"));
}

#[test]
fn a_snapshot_tells_which_version_last_wrote_each_tensor() {
    let store = pair().build().unwrap();
    let stamps = |snapshot: &paceline::params::Snapshot| -> Vec<u64> {
        snapshot.tensors().iter().map(|it| snapshot.changed_at(it.id()).unwrap()).collect()
    };
    store.push([("a", &[1.0, 1.0])]).unwrap();
    let (first, saved) = (store.snapshot(), store.to_builder());
    store.prepare().assign([("b", &[2.0, 2.0])]).commit().unwrap();
    store.prepare().keys([(0, 0)]).commit().unwrap();
    store.set_learning_rate(0.5).unwrap();
    store.push([("a", &[f32::NAN, 1.0])]).unwrap_err();
    assert_eq!((stamps(&first), stamps(&store.snapshot())), (vec![1, 0], vec![1, 2]));

    store.restore(saved).unwrap();
    store.add_tensors(Store::builder().tensor("c", [], [0.0])).unwrap();
    assert_eq!(stamps(&store.snapshot()), [1, 1, 2]);
    assert!(first.changed_at("c").is_err());
}
