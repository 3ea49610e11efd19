//! The parameter store, through its public API.

#[path = "../support/allocations.rs"]
mod allocations;
mod amend;
mod applier;
mod assign;
mod builder;
mod concurrency;
mod keys;
mod ledger;
mod memory;
mod overtaken;
mod push;
mod settings;
mod worker;

use std::time::Duration;

use paceline::optim::Sgd;
use paceline::params::{Store, StoreBuilder};

/// Long enough for any machine. It only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(60);

/// Tensors "a" and "b" of two zeros each, under plain SGD at rate 1: a push subtracts.
fn pair() -> StoreBuilder {
    Store::builder().tensor("a", [2], [0.0; 2]).tensor("b", [2], [0.0; 2]).optimizer(Sgd::new(1.0))
}

fn values(store: &Store, tensor: &str) -> Vec<f32> {
    store.snapshot().get(tensor).unwrap().to_vec()
}

/// How far a gradient of 1 moves "a" and "b".
fn strides(store: &Store) -> [f32; 2] {
    let before = store.snapshot();
    store.push([("a", &[1.0; 2]), ("b", &[1.0; 2])]).unwrap();
    ["a", "b"].map(|name| before.get(name).unwrap()[0] - values(store, name)[0])
}

/// The version and all weights, now and after one more push to a copy, which shows the moments and
/// the step counts too.
fn fingerprint(store: &Store) -> (u64, Vec<u8>) {
    let copy = store.to_builder().build().unwrap();
    let mut gradients = copy.new_gradients().unwrap();
    gradients.as_mut_slice().fill(0.25);
    copy.push(&gradients).unwrap();
    let bytes = [store.snapshot(), copy.snapshot()].into_iter().flat_map(|snapshot| {
        snapshot
            .tensors()
            .iter()
            .map(|it| snapshot.tensor_bytes(it.id()).unwrap())
            .collect::<Vec<_>>()
            .concat()
    });
    (store.version(), bytes.collect())
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32]) {
    let close = got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < 1e-6);
    assert!(close && got.len() == expected.len(), "{got:?}, expected {expected:?}");
}
