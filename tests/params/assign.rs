//! Assignments of bytes, and counters.

use paceline::Error;
use paceline::params::{DataType, Outcome, Push, Store};

use crate::{fingerprint, pair, values};

fn store() -> Store {
    let builder = pair().tensor("mask", [1], [0.0]).freeze(["mask"]);
    let builder = builder.tensor_bytes("count", [], DataType::I64, &[0; 8]);
    let builder = builder.tensor_bytes("small", [3], DataType::U8, &[1, 2, 250]);
    builder.tensor_bytes("flag", [], DataType::Bool, &[0]).build().unwrap()
}

fn count(store: &Store) -> i64 {
    i64::from_ne_bytes(store.snapshot().tensor_bytes("count").unwrap().try_into().unwrap())
}

#[test]
fn bytes_and_increments_apply_once_with_the_gradients() {
    let (store, mask) = (store(), f32::NEG_INFINITY.to_ne_bytes());
    let before = store.snapshot();
    let push = || {
        let push = store.prepare().gradients([("a", &[1.0; 2])]).keys([(0, 0)]);
        let push = push.assign_bytes([("mask", &mask[..]), ("flag", &[1])]);
        push.increment([("count", 3), ("small", 5), ("count", -1)]).commit().unwrap()
    };
    assert!(push() != Outcome::Duplicate && push() == Outcome::Duplicate);
    let after = store.snapshot();
    assert_eq!(["a", "mask"].map(|it| values(&store, it)[0]), [-1.0, f32::NEG_INFINITY]);
    assert_eq!((count(&store), after.changed_at("count").unwrap()), (2, 1));
    assert_eq!(after.tensor_bytes("small").unwrap(), [6, 7, 255]);
    assert_eq!([&before, &after].map(|it| it.tensor_bytes("flag").unwrap()), [[0], [1]]);
}

#[test]
fn a_bad_assignment_or_increment_leaves_no_trace() {
    let (store, infinity) = (store(), f32::INFINITY.to_ne_bytes());
    let (before, infinities) = (fingerprint(&store), infinity.repeat(2));
    let push = || store.prepare().gradients([("a", &[1.0; 2])]).increment([("count", 1)]);
    let error = |push: Push<'_>| push.commit().unwrap_err();
    assert!(matches!(error(push().assign_bytes([("b", &infinities)])), Error::NonFinite { .. }));
    assert!(matches!(error(push().assign([("mask", &[f32::INFINITY])])), Error::NonFinite { .. }));
    assert!(matches!(error(push().assign_bytes([("small", &[0; 4])])), Error::Length { .. }));
    for name in ["a", "count"] {
        assert!(matches!(
            error(push().assign_bytes([(name, &[0; 8])])),
            Error::DuplicateName { .. }
        ));
    }
    for name in ["mask", "flag"] {
        assert!(matches!(error(push().increment([(name, 1)])), Error::NotInteger { .. }));
    }
    for amount in [("small", 6), ("small", -2), ("count", i64::MAX)] {
        assert!(matches!(error(push().increment([amount])), Error::CounterOverflow { .. }));
    }
    assert_eq!(fingerprint(&store), before);
}

#[test]
fn increments_that_overlap_lose_no_count() {
    let store = store();
    let add =
        || (0..500).for_each(|_| _ = store.prepare().increment([("count", 1)]).commit().unwrap());
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
    assert_eq!(count(&store), 2000);
}
