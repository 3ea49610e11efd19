//! Building a store: tensors, groups and the learning rate.

use paceline::Error;
use paceline::optim::{AdamW, Schedule, Sgd};
use paceline::params::{DataType, Snapshot, Store};

use crate::{assert_close, pair, strides, values};

#[test]
fn handles_can_be_shared_between_threads() {
    fn shareable<T: Clone + Send + Sync + 'static>(value: T) -> T {
        value.clone()
    }
    let store = pair().build().unwrap();
    shareable(store.clone()).push([("a", &[1.0; 2])]).unwrap();
    let snapshot: Snapshot = shareable(store.snapshot());
    drop(store);
    assert_eq!(snapshot.get("a").unwrap(), [-1.0; 2]);
}

#[test]
fn the_default_rule_is_sgd_at_a_hundredth_with_momentum() {
    let store =
        Store::builder().tensor("a", [2], [0.0; 2]).tensor("b", [2], [0.0; 2]).build().unwrap();
    assert_close(&[strides(&store)[0], strides(&store)[0]], &[0.01, 0.019]);
}

#[test]
fn tensors_are_listed_in_order_and_found_by_name_or_id() {
    let builder =
        Store::builder().tensor("z", [2, 3], [1.0; 6]).tensor("", vec![], [2.0]).freeze([""]);
    assert_eq!(builder.tensors().collect::<Vec<_>>(), [("z", &[2, 3][..]), ("", &[])]);
    let snapshot = builder.build().unwrap().snapshot();
    let listed =
        snapshot.tensors().iter().map(|it| (it.name(), it.shape(), it.elements(), it.is_frozen()));
    assert_eq!(listed.collect::<Vec<_>>(), [("z", &[2, 3][..], 6, false), ("", &[], 1, true)]);
    let id = snapshot.id(String::from("z")).unwrap();
    assert_eq!((snapshot.get(id).unwrap(), snapshot.version()), (&[1.0; 6][..], 0));
    assert_eq!(snapshot.info(id).unwrap().data_type(), DataType::F32);
}

#[test]
fn mistakes_in_the_tensors_are_named() {
    let error = |builder: paceline::params::StoreBuilder| builder.build().unwrap_err().to_string();
    assert_eq!(error(pair().tensor("a", [1], [0.0])), r#"tensor "a" is named twice"#);
    assert_eq!(
        error(pair().tensor("c", [2, 2], [0.0])),
        r#"data for "c" has 1 values, the tensor has 4"#
    );
    assert!(error(pair().tensor("c", [1 << 31; 4], [])).contains(r#""c" has 0 values"#));
    assert_eq!(error(pair().freeze(["c"])), r#"no tensor is named "c""#);
    assert!(
        error(pair().freeze(["a"]).group(["a"], Sgd::new(1.0))).contains(r#""a" is named twice"#)
    );

    let mask = || pair().tensor("mask", [1], [f32::NEG_INFINITY]);
    assert!(error(mask()).starts_with(r#"tensor "mask", which is not frozen"#));
    assert_eq!(values(&mask().freeze(["mask"]).build().unwrap(), "mask"), [f32::NEG_INFINITY]);
}

#[test]
fn a_group_has_its_own_rule_and_decay() {
    let builder = Store::builder().tensor("a", [2], [1.0; 2]).tensor("b", [2], [1.0; 2]);
    let builder = builder.optimizer(AdamW::new(0.1).weight_decay(1.0)).group(["b"], Sgd::new(0.5));
    assert_close(&strides(&builder.build().unwrap()), &[0.2, 0.5]);
}

#[test]
fn a_rate_set_while_training_moves_the_groups_in_proportion() {
    let store = pair().group(["b"], Sgd::new(0.5)).build().unwrap();
    store.set_learning_rate(0.25).unwrap();
    assert_eq!((strides(&store), store.learning_rate(), store.version()), ([0.25, 0.125], 0.25, 1));
    assert!(matches!(store.set_learning_rate(f64::NAN), Err(Error::Setting { .. })));
    store.set_learning_rate(0.0).unwrap();
    assert_eq!(strides(&store), [0.0; 2]);
    store.set_learning_rate(2.0).unwrap();
    assert_eq!(strides(&store), [2.0, 1.0]);
}

#[test]
fn schedules_multiply_the_rate() {
    for (schedule, expected) in [
        (Schedule::constant().warmup(4), [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
        (Schedule::cosine(3, 0.0), [1.0, 0.75, 0.25, 0.0, 0.0, 0.0]),
        (Schedule::cosine(4, 0.5).warmup(2), [0.5, 1.0, 1.0, 0.75, 0.5, 0.5]),
        (Schedule::custom(|taken| taken as f64).warmup(2), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]),
    ] {
        let store = pair().schedule(schedule).build().unwrap();
        store.set_learning_rate(0.5).unwrap();
        assert_close(&expected.map(|_| 2.0 * strides(&store)[0]), &expected);
    }
    let store = pair().schedule(Schedule::custom(|_| -1.0)).build().unwrap();
    let error = store.push([("a", &[1.0; 2])]).unwrap_err();
    assert!(matches!(error, Error::Setting { name: "learning rate", .. }) && store.version() == 0);
}

#[test]
fn a_tensor_of_any_type_is_built_from_its_bytes() {
    use paceline::params::DataType::{F32, I16};
    let builder = Store::builder().tensor_bytes("w", [], F32, &1.5f32.to_ne_bytes());
    let snapshot = builder.tensor_bytes("n", [3], I16, b"abcdef").build().unwrap().snapshot();
    assert_eq!(snapshot.get("w").unwrap(), [1.5]);
    assert_eq!(snapshot.tensor_bytes("n").unwrap(), b"abcdef");
    assert!(snapshot.tensors().iter().map(|it| it.is_frozen()).eq([false, true]));

    for (data_type, shape) in [(I16, [1, 3]), (F32, [1, 2]), (I16, [usize::MAX, 2])] {
        let refused = Store::builder().tensor_bytes("n", shape, data_type, b"abcde").build();
        assert!(matches!(refused, Err(Error::Length { len: 5, .. })), "{refused:?}");
    }
}
