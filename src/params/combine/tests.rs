//! Combined pushes, with their owners and their combiner frozen at chosen stages.

use std::thread::{Scope, scope};

use super::*;
use crate::error::{Error, Result};
use crate::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Schedule, Sgd};
use crate::params::tests::freeze;
use crate::params::{Outcome, Push, Store, StoreBuilder};

/// One that is cut into chunks with a ragged end, and two that fill no vector.
const TENSORS: [(&str, usize); 3] = [("a", 5), ("b", MIN_VALUES + 1_300), ("c", 0)];

fn builder(optimizer: impl Into<Optimizer>) -> StoreBuilder {
    let builder =
        Store::builder().optimizer(optimizer).tensor("frozen", [], [0.0]).freeze(["frozen"]);
    TENSORS.iter().fold(builder, |it, &(name, len)| it.tensor(name, [len], vec![0.5; len]))
}

fn random(seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..TENSORS[1].1).map(|_| rng.f32() - 0.5).collect()
}

/// A push with the start of `values` as the gradient of each tensor.
fn whole<'a>(store: &'a Store, values: &'a [f32]) -> Push<'a> {
    store.prepare().gradients(TENSORS.map(|(name, len)| (name, &values[..len])))
}

/// Commits `push` on a thread that finds the store busy, and is frozen once it has posted.
fn post<'scope>(
    scope: &'scope Scope<'scope, '_>,
    push: Push<'scope>,
) -> impl FnOnce() -> Result<Outcome> {
    const NO_CELL: u64 = 1 << 63;
    let store = &*push.store.0;
    let holder = store.seats.token(0);
    push.model.slots[1].claim.holder.store(holder.id, Relaxed);
    store.requests.owned.fetch_or(NO_CELL, Relaxed);
    let thaw = freeze(scope, WritePoint::Posted, || push.commit());
    store.requests.owned.fetch_and(!NO_CELL, Relaxed);
    thaw
}

fn version(outcome: Result<Outcome>) -> u64 {
    outcome.unwrap().receipt().unwrap().version()
}

/// All that a user can see of a store.
fn contents(store: &Store) -> impl PartialEq + use<> {
    let (snapshot, stats) = (store.snapshot(), store.stats());
    let bytes = TENSORS.map(|(name, _)| snapshot.tensor_bytes(name).unwrap().to_vec());
    let norms = Vec::from_iter(store.grad_norms().iter().map(|it| (it.version, it.norm)));
    (bytes, norms, snapshot.ledger().clone(), stats.version, stats.pushes, stats.mean_staleness)
}

#[test]
fn one_swap_applies_the_waiting_pushes_with_the_bits_of_one_after_another() {
    let rules: [Optimizer; 7] = [
        Sgd::new(0.1).into(),
        Sgd::new(0.1).momentum(0.9).dampening(0.5).into(),
        AdamW::new(0.1).into(),
        Adam::new(0.1).weight_decay(0.1).maximize(true).into(),
        Adagrad::new(0.1).into(),
        AdamW::new(0.1).into(),
        Sgd::new(0.1).momentum(0.9).nesterov(true).into(),
    ];
    let clips = [None, Some(Clip::GlobalNorm(1.0)), Some(Clip::TensorNorm(1.0)), None];
    let gradients = [0, 1, 2, 3, 4].map(random);
    for (case, rule) in rules.into_iter().enumerate() {
        let builder = builder(rule).clip(clips[case % 4]).schedule(Schedule::cosine(20, 0.1));
        let [store, replay] = [builder.clone(), builder].map(|it| it.build().unwrap());
        // Each has a scale and a key of its own, and the odd ones are the mean of two sets.
        let push = |store, at: usize| {
            let second = TENSORS.map(|(name, len)| (name, &gradients[4][..len]));
            let push = whole(store, &gradients[at]).scale(1.0 + at as f64).keys([(0, at as u64)]);
            let push = push.computed_on(&Store::snapshot(store));
            if at % 2 == 1 { push.weighted(3.0, second) } else { push }
        };
        let (count, serial) = (2 + case % 3, store.snapshot().0.serial);
        let outcomes = scope(|scope| {
            let thaws = Vec::from_iter((1..count).map(|at| post(scope, push(&store, at))));
            let own = push(&store, 0).commit();
            assert_eq!((store.version(), store.snapshot().0.serial), (count as u64, serial + 1));
            Vec::from_iter([own].into_iter().chain(thaws.into_iter().map(|thaw| thaw())))
        });
        let pushes = Vec::from_iter((0..count).map(|at| push(&replay, at)));
        for (push, outcome) in pushes.into_iter().zip(outcomes) {
            assert_eq!(push.commit().unwrap(), outcome.unwrap(), "{rule:?}");
        }
        // One more step shows the moments, the step counts and the place in the schedule.
        assert_eq!(push(&store, 4).commit().unwrap(), push(&replay, 4).commit().unwrap());
        assert!(contents(&store) == contents(&replay), "{rule:?}");
    }
}

#[test]
fn each_is_judged_at_its_own_version_and_a_refusal_sinks_no_other() {
    let (store, ones) = (&builder(Sgd::new(1.0)).build().unwrap(), &vec![1.0; TENSORS[1].1]);
    let push = || whole(store, ones).computed_on(&store.snapshot());
    scope(|scope| {
        let posted = [
            push().keys([(0, 0)]),
            push().keys([(0, 1)]).max_staleness(1),
            push().keys([(0, 1), (0, 2)]),
            push().max_staleness(1),
            push().max_staleness(2),
        ];
        let thaws = posted.map(|push| post(scope, push));
        assert_eq!((version(push().keys([(0, 0)]).commit()), store.version()), (1, 3));
        let before = (contents(store), store.snapshot().0.serial);
        let [duplicate, second, conflict, stale, third] = thaws.map(|thaw| thaw());
        assert_eq!(
            (duplicate.unwrap(), version(second), version(third)),
            (Outcome::Duplicate, 2, 3)
        );
        assert!(matches!(conflict, Err(Error::KeyConflict { .. })), "{conflict:?}");
        assert!(matches!(stale, Err(Error::Stale { .. })), "{stale:?}");
        assert!(before == (contents(store), store.snapshot().0.serial));
    });
    assert_eq!(store.snapshot().get("a").unwrap(), [-2.5; 5]);
}

#[test]
fn an_overflow_that_a_later_step_would_undo_is_refused_and_leaves_no_trace() {
    let store = &builder(Sgd::new(1.0)).build().unwrap();
    let [down, up] = [3e38, -3e38].map(|value| vec![value; TENSORS[1].1]);
    scope(|scope| {
        let [overflowing, undoing] = [&down, &up].map(|values| post(scope, whole(store, values)));
        assert_eq!((version(whole(store, &down).commit()), store.version()), (1, 1));
        assert!(matches!(overflowing(), Err(Error::Overflow { .. })));
        assert_eq!(version(undoing()), 2);
    });
    assert_eq!((store.snapshot().get("a").unwrap(), store.stats().pushes), (&[0.0; 5][..], 2));
}

#[test]
fn a_moment_that_overflows_in_a_chain_is_refused_although_the_weights_stay_finite() {
    let forgetful = Adam::new(0.1).betas(0.0, 0.0);
    for rule in [Optimizer::from(Adam::new(0.1)), forgetful.into(), Adagrad::new(0.1).into()] {
        let store = &builder(rule).build().unwrap();
        let [ones, large] = [1.0, 1e30].map(|value| vec![value; TENSORS[1].1]);
        scope(|scope| {
            let [overflowing, next] = [&large, &ones].map(|it| post(scope, whole(store, it)));
            assert_eq!(
                (version(whole(store, &ones).commit()), store.version()),
                (1, 1),
                "{rule:?}"
            );
            assert!(matches!(overflowing(), Err(Error::Overflow { .. })), "{rule:?}");
            assert_eq!(version(next()), 2);
        });
    }
}

#[test]
fn a_combiner_with_a_gradient_that_is_not_finite_is_refused_alone() {
    let store = &builder(Sgd::new(1.0)).build().unwrap();
    let [ones, nans] = [1.0, f32::NAN].map(|value| vec![value; TENSORS[1].1]);
    scope(|scope| {
        let waiter = post(scope, whole(store, &ones));
        assert!(matches!(whole(store, &nans).commit(), Err(Error::NonFinite { .. })));
        assert_eq!((store.version(), version(waiter())), (0, 1));
    });
}

#[test]
fn a_request_follows_a_new_clip_and_is_refused_after_a_restore() {
    let (store, ones) = (&builder(Sgd::new(1.0)).build().unwrap(), &vec![1.0; TENSORS[1].1]);
    scope(|scope| {
        let waiter = post(scope, whole(store, ones));
        store.set_clip(Clip::Value(0.25)).unwrap();
        assert_eq!((version(whole(store, ones).commit()), version(waiter())), (1, 2));
        assert_eq!(store.snapshot().get("a").unwrap(), [0.0; 5]);

        let waiter = post(scope, whole(store, ones).computed_on(&store.snapshot()));
        store.restore(store.to_builder()).unwrap();
        assert_eq!((version(whole(store, ones).commit()), store.version()), (3, 3));
        assert!(matches!(waiter(), Err(Error::Incarnation)));
    });
}

#[test]
fn a_combiner_frozen_at_any_stage_stops_no_owner_and_nothing_applies_twice() {
    use WritePoint::*;
    let large = [3e38, -3e38].map(|value| vec![value; TENSORS[1].1]);
    let [down, up] = large.each_ref().map(Vec::as_slice);
    for stage in [Claimed, Loaded, Gathered, Computing, Built, Announced, Swapped, Retired] {
        for (overtaken, refused) in [(false, false), (true, false), (false, true)] {
            let (store, ones) =
                (&builder(Sgd::new(1.0)).build().unwrap(), &vec![1.0; TENSORS[1].1]);
            let applied = scope(|scope| {
                // To be refused, the owner's push overflows unless the combiner's comes first.
                let [combined, own] = if refused { [down, up] } else { [&ones[..]; 2] };
                let before = u64::from(refused);
                (0..before).for_each(|_| _ = whole(store, down).commit().unwrap());
                let owner = post(scope, whole(store, combined));
                let combiner = freeze(scope, stage, move || whole(store, own).commit());
                // Two more roots, so that the one that lists the request is gone.
                (0..2 * u8::from(overtaken)).for_each(|_| store.set_learning_rate(1.0).unwrap());
                let (owner, combiner) = (owner(), combiner());
                assert_eq!(
                    owner.is_err(),
                    refused && !matches!(stage, Swapped | Retired),
                    "{stage:?}"
                );
                let mut versions = Vec::from_iter(
                    [owner, combiner].into_iter().filter(Result::is_ok).map(version),
                );
                versions.sort_unstable();
                assert_eq!(versions, Vec::from_iter(before + 1..=store.version()), "{stage:?}");
                versions.len()
            });
            let expected = if refused { [0.0, -3e38][applied - 1] } else { -1.5 };
            assert!(
                store.snapshot().get("b").unwrap().iter().all(|it| *it == expected),
                "{stage:?}"
            );
        }
    }
}

#[test]
fn a_push_that_a_frozen_combiner_has_applied_wakes_those_that_wait() {
    let (store, ones) = (&builder(Sgd::new(1.0)).build().unwrap(), &vec![1.0; TENSORS[1].1]);
    let (first, (woken, wakes)) = (store.snapshot(), std::sync::mpsc::channel());
    let patience = std::time::Duration::from_secs(60);
    scope(|scope| {
        scope.spawn(move || woken.send(store.wait_newer(&first, 2 * patience).unwrap().version()));
        let owner = post(scope, whole(store, ones));
        let combiner = freeze(scope, WritePoint::Swapped, || whole(store, ones).commit());
        let (applied, seen) = (version(owner()), wakes.recv_timeout(patience));
        assert_eq!((version(combiner()), applied, seen), (1, 2, Ok(2)));
    });
}

#[test]
fn copies_are_reused_and_trimmed() {
    let (store, ones) = (&builder(Sgd::new(1.0)).build().unwrap(), &vec![1.0; TENSORS[1].1]);
    let pooled = [(); 3].map(|()| {
        scope(|scope| {
            let waiter = post(scope, whole(store, ones));
            assert_eq!(version(whole(store, ones).commit()) + 1, version(waiter()));
        });
        let memory = store.stats().memory;
        assert_eq!(memory.pinned_bytes, 0);
        memory.pooled_bytes / (4 * ones.len() as u64)
    });
    assert_eq!(pooled, [2; 3], "the second set of weights, and one copy");
    store.trim();
    assert_eq!(store.stats().memory.pooled_bytes, 0);
}
