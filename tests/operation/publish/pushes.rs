//! Gradients from followers.

use std::sync::{Mutex, mpsc};

use paceline::optim::{Schedule, Sgd};
use paceline::params::{Outcome, Store};
use paceline::publish::{Follower, PublishError};
use paceline::{Error, Values};

use super::{NOW, Scratch, cause};
use crate::HANG;

fn push(follower: &mut Follower, gradient: f32, keys: &[u64]) -> paceline::Result<Outcome> {
    let keys = keys.iter().map(|&number| (0, number));
    follower.prepare(HANG)?.gradients([("w", &[gradient])]).keys(keys).commit()
}

#[test]
fn a_push_applies_once_and_its_outcome_comes_back() {
    let scratch = Scratch::new();
    let store = Store::builder().tensor("w", [1], [0.0]).tensor("b", [1], [0.0]);
    let store = store.optimizer(Sgd::new(1.0)).build().unwrap();
    let _publication = scratch.builder().start(&store).unwrap();
    let mut follower = scratch.follower();
    let receipt = push(&mut follower, 3.0, &[7]).unwrap().receipt().unwrap();
    assert_eq!((receipt.version(), receipt.grad_norm(), receipt.staleness()), (1, 3.0, Some(0)));
    assert_eq!(push(&mut follower, 3.0, &[7]).unwrap(), Outcome::Duplicate);
    assert_eq!((follower.wait_newer(HANG).unwrap(), follower.get("w").unwrap()), (1, &[-3.0][..]));

    // "w" sits this one out, though its last gradient still lies in the inbox.
    let mut direct = follower.prepare(HANG).unwrap().scale(0.5);
    direct.gradient_mut("b").unwrap()[0] = 4.0;
    direct.commit().unwrap();
    let half = follower.prepare(HANG).unwrap().gradients([("b", Values::Bf16(&[0x3F80]))]);
    half.commit().unwrap();
    assert_eq!(["w", "b"].map(|name| store.snapshot().get(name).unwrap()[0]), [-3.0, -3.0]);
}

#[test]
fn a_refusal_keeps_its_type_and_leaves_no_trace() {
    let scratch = Scratch::new();
    let store = Store::builder().tensor("w", [1], [0.0]).tensor("mask", [1], [0.0]);
    let store = store.freeze(["mask"]).optimizer(Sgd::new(10.0)).build().unwrap();
    let _publication = scratch.builder().start(&store).unwrap();
    let follower = &mut scratch.follower();
    push(follower, 0.0, &[0]).unwrap();
    assert!(matches!(push(follower, f32::NAN, &[1]), Err(Error::NonFinite { .. })));
    assert!(matches!(push(follower, f32::MAX, &[1]), Err(Error::Overflow { .. })));
    assert!(
        matches!(push(follower, 1.0, &[0, 1]), Err(Error::KeyConflict { done, .. }) if done == [(0, 0)])
    );
    assert!(matches!(push(follower, 1.0, &[1; 1025]), Err(Error::Setting { .. })));
    let mut one =
        |name, values: &[f32]| follower.prepare(HANG)?.gradients([(name, values)]).commit();
    assert!(matches!(one("mask", &[1.0]), Err(Error::Frozen { .. })));
    assert!(matches!(one("x", &[1.0]), Err(Error::UnknownTensor { .. })));
    assert!(matches!(one("w", &[]), Err(Error::Length { .. })));
    let stale = follower.prepare(HANG).unwrap().gradients([("w", &[1.0])]).max_staleness(0);
    assert!(matches!(stale.commit(), Err(Error::Stale { .. })));
    assert_eq!(store.version(), 1);

    let longest = (0..1024).map(|it| (u64::MAX, u64::MAX - 1 - it));
    assert!(follower.prepare(HANG).unwrap().keys(longest).commit().unwrap().receipt().is_some());
    store.restore(store.to_builder()).unwrap();
    assert!(matches!(push(follower, 1.0, &[1]), Err(Error::Incarnation { .. })));
}

#[test]
fn a_push_that_times_out_stays_in_flight_and_a_panic_is_an_answer() {
    let (scratch, (release, released)) = (Scratch::new(), mpsc::channel());
    let released = Mutex::new(released);
    let schedule = Schedule::custom(move |_| {
        let factor = released.lock().unwrap().recv();
        factor.expect("staged")
    });
    let store = Store::builder().tensor("w", [1], [0.0]).schedule(schedule).build().unwrap();
    let publication = scratch.builder().start(&store).unwrap();
    let mut follower = scratch.follower();
    assert_eq!(follower.wait_outcome(NOW).unwrap(), None);
    let late = follower.prepare(NOW).unwrap().gradients([("w", &[1.0])]).commit();
    assert!(matches!(late, Err(Error::Timeout { .. })));
    assert!(matches!(follower.prepare(NOW), Err(Error::Timeout { .. })));
    release.send(1.0).unwrap();
    assert_eq!(follower.wait_outcome(HANG).unwrap().unwrap().receipt().unwrap().version(), 1);

    drop(release);
    assert!(cause(push(&mut follower, 1.0, &[])).to_string().contains("panicked: staged"));
    drop(publication);
    assert_eq!((cause(push(&mut follower, 1.0, &[])), store.version()), (PublishError::Gone, 1));
}

#[test]
fn a_publisher_of_buffers_takes_no_push() {
    let scratch = Scratch::new();
    let _publisher = scratch.publisher(0.0);
    assert_eq!(cause(scratch.follower().prepare(NOW)), PublishError::NoStore);
}
