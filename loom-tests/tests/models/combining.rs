//! A push that another thread applies, against that thread being frozen or its owner giving up.
//!
//! Under loom, pushes of four values are combined. A waiter posts its request, revokes the claim, and
//! withdraws the request again, and the combiner can come in between any two of those steps.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use loom::thread::{ThreadId, current, spawn};
use paceline_loom::optim::{Schedule, Sgd};
use paceline_loom::params::{Outcome, Push, Store};
use paceline_loom::{Error, Result};

use crate::model;

/// Commits what `prepare` makes of each gradient on a thread of its own, and gives `check` the
/// outcomes and the first weight. Says whether in some interleaving one thread took both steps.
fn combined(
    start: f32,
    momentum: f64,
    gradients: [f32; 2],
    prepare: for<'a> fn(Push<'a>) -> Push<'a>,
    check: fn([Result<Outcome>; 2], f32),
) -> bool {
    let seen = std::sync::Arc::new(AtomicBool::new(false));
    let saw = seen.clone();
    model(3, move || {
        // A schedule is asked by whoever computes a step.
        let askers = std::sync::Arc::new(Mutex::new(Vec::<ThreadId>::new()));
        let asked = askers.clone();
        let schedule =
            Schedule::custom(move |_| (asked.lock().unwrap().push(current().id()), 1.0).1);
        let builder = Store::builder().optimizer(Sgd::new(1.0).momentum(momentum));
        let store = builder.schedule(schedule).tensor("w", [4], [start; 4]).build().unwrap();
        askers.lock().unwrap().clear();
        let commit = move |store: &Store, gradient: f32| {
            let outcome = prepare(store.prepare().gradients([("w", &[gradient; 4])])).commit();
            let made = outcome.as_ref().ok().and_then(|it| it.receipt()).map(|it| it.version());
            assert!(Some(store.version()) >= made);
            outcome
        };
        let theirs = store.clone();
        let other = spawn(move || commit(&theirs, gradients[1]));
        let outcomes = [commit(&store, gradients[0]), other.join().unwrap()];
        let applied = outcomes.iter().filter(|it| matches!(it, Ok(Outcome::Applied(_)))).count();
        assert_eq!(store.version(), applied as u64);
        let askers = askers.lock().unwrap().clone();
        saw.fetch_or(applied == 2 && askers.iter().all(|it| *it == askers[0]), Relaxed);
        check(outcomes, store.snapshot().get("w").unwrap()[0]);
    });
    seen.load(Relaxed)
}

fn version(outcome: Result<Outcome>) -> u64 {
    outcome.unwrap().receipt().unwrap().version()
}

#[test]
fn a_combiner_against_an_owner_that_withdraws() {
    assert!(combined(
        0.0,
        0.5,
        [2.0, 8.0],
        |push| push,
        |outcomes, weight| {
            let versions = outcomes.map(version);
            // The first gradient counts one and a half times.
            assert_eq!(
                (versions, weight),
                if versions[0] == 1 { ([1, 2], -11.0) } else { ([2, 1], -14.0) }
            );
        }
    ));
}

#[test]
fn a_request_with_the_key_of_its_combiner() {
    combined(
        0.0,
        0.0,
        [2.0, 8.0],
        |push| push.keys([(0, 0)]),
        |outcomes, weight| {
            let duplicates = outcomes.map(|it| it.unwrap() == Outcome::Duplicate);
            assert_eq!(
                (duplicates, weight),
                if duplicates[0] { ([true, false], -8.0) } else { ([false, true], -2.0) }
            );
        },
    );
}

/// The second push overflows unless the first has come before it.
#[test]
fn a_combiner_against_an_owner_that_is_refused() {
    assert!(combined(
        -3e38,
        0.0,
        [-3e38, 3e38],
        |push| push,
        |[first, second], weight| {
            assert_eq!(version(first), 1);
            match second {
                Err(Error::Overflow { .. }) => assert_eq!(weight, 0.0),
                second => assert_eq!((version(second), weight), (2, -3e38)),
            }
        }
    ));
}
