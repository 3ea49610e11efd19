//! Exactly-once pushes.

use paceline::Error;
use paceline::ledger::Ledger;
use paceline::params::{Outcome, Store};

use crate::{pair, values};

fn push(store: &Store, keys: &[(u64, u64)]) -> paceline::Result<Outcome> {
    store.prepare().gradients([("a", &[1.0; 2])]).keys(keys.iter().copied()).commit()
}

#[test]
fn a_key_applies_once_and_a_partly_done_set_is_named() {
    let store = pair().build().unwrap();
    let before = store.snapshot();
    assert!(push(&store, &[(0, 2), (0, 1), (0, 2)]).unwrap().receipt().is_some());
    assert_eq!(push(&store, &[(0, 2)]).unwrap(), Outcome::Duplicate);
    let error = push(&store, &[(0, 3), (0, 2), (1, 2)]).unwrap_err();
    assert!(matches!(&error, Error::KeyConflict { done, .. } if *done == [(0, 2)]), "{error}");

    assert_eq!((store.version(), values(&store, "a")), (1, vec![-1.0; 2]));
    assert_eq!(store.snapshot().ledger().runs(0).collect::<Vec<_>>(), [1..=2]);
    assert_eq!(before.ledger().sources().count(), 0);
}

#[test]
fn a_refused_push_leaves_its_key_open_and_keys_alone_skip_work() {
    let store = pair().build().unwrap();
    assert!(store.prepare().gradients([("a", &[f32::NAN; 2])]).keys([(0, 0)]).commit().is_err());
    assert!(store.prepare().keys([(0, 0)]).commit().unwrap().receipt().is_some());
    assert_eq!(push(&store, &[(0, 0)]).unwrap(), Outcome::Duplicate);
    assert_eq!(values(&store, "a"), [0.0; 2]);
}

#[test]
fn a_late_retry_is_a_duplicate_rather_than_stale() {
    let store = pair().build().unwrap();
    let snapshot = store.snapshot();
    let attempt =
        || store.prepare().computed_on(&snapshot).max_staleness(0).keys([(0, 0)]).commit();
    assert!(attempt().unwrap().receipt().is_some());
    assert_eq!(attempt().unwrap(), Outcome::Duplicate);
}

#[test]
fn a_floor_closes_gaps_and_a_retired_source_takes_no_more() {
    let store = pair().ledger(Ledger::with_max_runs(2).unwrap()).build().unwrap();
    [2, 4].into_iter().for_each(|number| _ = push(&store, &[(7, number)]).unwrap());
    assert!(matches!(push(&store, &[(7, 6)]), Err(Error::LedgerFull { source: 7, limit: 2, .. })));
    let before_restore = store.snapshot();
    store.restore(store.to_builder()).unwrap();
    let late = store.prepare().computed_on(&before_restore).raise_floor(7, 99).commit();
    assert!(matches!(late, Err(Error::Incarnation { .. })));
    store.prepare().raise_floor(7, 4).commit().unwrap();
    assert_eq!(push(&store, &[(7, 0)]).unwrap(), Outcome::Duplicate);
    assert!(push(&store, &[(7, 6)]).unwrap().receipt().is_some());

    store.prepare().retire(7).commit().unwrap();
    assert_eq!(push(&store, &[(7, u64::MAX)]).unwrap(), Outcome::Duplicate);
    assert!(push(&store, &[(8, 0)]).unwrap().receipt().is_some());
    assert_eq!((store.version(), store.snapshot().ledger().floor(7)), (6, None));
}

#[test]
fn threads_that_push_the_same_keys_to_different_tensors_apply_each_once() {
    let store = &pair().build().unwrap();
    let applied = std::thread::scope(|scope| {
        let threads = ["a", "b", "a", "b"].map(|name| {
            let push =
                move |n| store.prepare().gradients([(name, &[1.0; 2])]).keys([(0, n)]).commit();
            scope.spawn(move || (0..5000).filter_map(|n| push(n).unwrap().receipt()).count())
        });
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(applied.iter().sum::<usize>(), 5000);
    assert_eq!(values(store, "a")[0], -((applied[0] + applied[2]) as f32));
    assert_eq!(values(store, "b")[0], -((applied[1] + applied[3]) as f32));
    assert_eq!((store.version(), store.stats().duplicates), (5000, 15_000));
}
