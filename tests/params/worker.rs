//! Workers, waiting and statistics.

use std::time::Duration;

use paceline::Error;
use paceline::optim::{AdamW, Sgd};
use paceline::params::Store;

use crate::{HANG, pair};

#[test]
fn a_worker_remembers_its_pull_and_frees_its_name() {
    let store = pair().build().unwrap();
    let mut worker = store.worker("w").unwrap();
    assert!(matches!(store.worker("w"), Err(Error::DuplicateName { what: "worker", .. })));
    store.push([("a", &[1.0; 2])]).unwrap();
    assert_eq!((worker.name(), worker.pulled().version()), ("w", 0));
    assert_eq!(worker.push([("a", &[1.0; 2])]).unwrap().staleness(), Some(1));
    assert!(matches!(worker.prepare().max_staleness(1).commit(), Err(Error::Stale { .. })));
    assert_eq!(worker.pull().get("a").unwrap(), [-2.0; 2]);
    drop(worker);
    assert_eq!(store.worker("w").unwrap().pulled().version(), 2);
}

#[test]
fn waiting_ends_with_a_new_version_a_restore_or_the_timeout() {
    let store = pair().build().unwrap();
    let mut worker = store.worker("w").unwrap();
    store.set_learning_rate(0.5).unwrap();
    let error = worker.wait_newer(Duration::from_millis(1)).unwrap_err();
    assert_eq!(error.to_string(), "timed out after 1ms waiting for a version after 0");
    store.restore(store.to_builder()).unwrap();
    assert_eq!(worker.wait_newer(Duration::MAX).unwrap().version(), 0);

    // Two threads take turns, each woken by the other's push.
    std::thread::scope(|scope| {
        for turn in 0..2 {
            let mut worker = store.worker(turn.to_string()).unwrap();
            scope.spawn(move || {
                for version in (turn..2000).step_by(2) {
                    while worker.pull().version() < version {
                        worker.wait_newer(HANG).unwrap();
                    }
                    assert_eq!(worker.push([("a", &[1.0; 2])]).unwrap().version(), version + 1);
                }
            });
        }
    });
}

#[test]
fn statistics_count_pushes_pulls_staleness_and_refusals_by_cause() {
    let store = pair().optimizer(Sgd::new(2.0)).build().unwrap();
    let [mut stays, mut leaves] = ["stays", "leaves"].map(|name| store.worker(name).unwrap());
    (0..3).for_each(|_| _ = leaves.pull());
    drop(leaves);
    store.prepare().keys([(0, 0)]).commit().unwrap();
    stays.pull();
    (0..4).for_each(|_| _ = stays.push([("a", &[1.0; 2])]).unwrap());

    let foreign = pair().build().unwrap().snapshot();
    let refused: [&dyn Fn() -> bool; 6] = [
        &|| store.push([("a", &[f32::NAN; 2])]).is_err(),
        &|| store.push([("a", &[f32::MAX; 2])]).is_err(),
        &|| stays.prepare().max_staleness(0).commit().is_err(),
        &|| store.prepare().computed_on(&foreign).commit().is_err(),
        &|| store.prepare().keys([(0, 0), (0, 1)]).commit().is_err(),
        &|| store.push([("c", &[1.0])]).is_err(),
    ];
    (1..).zip(refused).for_each(|(times, refused)| assert!((0..times).all(|_| refused())));
    store.prepare().keys([(0, 0)]).commit().unwrap();

    let stats = store.stats();
    assert_eq!((stats.version, stats.tensors, stats.parameters), (5, 2, 4));
    assert_eq!((stats.pushes, stats.duplicates, stats.pulls), (5, 1, 4));
    assert_eq!((stats.mean_staleness, stats.max_staleness), (1.5, 3));
    let r = stats.refusals;
    assert_eq!(
        [r.non_finite, r.overflow, r.stale, r.incarnation, r.keys, r.invalid],
        [1, 2, 3, 4, 5, 6]
    );
    assert_eq!(r.total(), 21);
    let workers: Vec<_> =
        stats.workers.iter().map(|w| (&*w.name, w.pulls, w.pushes, w.version)).collect();
    assert_eq!(workers, [("stays", 1, 4, 1)]);
}

#[test]
fn the_last_thousand_norms_name_their_worker_and_tensor() {
    let store = pair().build().unwrap();
    let worker = store.worker("w").unwrap();
    for version in 1..=2600 {
        let gradient = [0.0, 2.0 * version as f32];
        worker.prepare().gradients([("b", &gradient)]).scale(0.5).commit().unwrap();
    }
    store.push([("b", &[0.0, 1.0]), ("a", &[3.0, 4.0])]).unwrap();

    let norms = store.grad_norms();
    let got = norms.iter().map(|it| (it.version, it.worker.as_deref(), &*it.tensor_name, it.norm));
    let expected = (1603..=2600).map(|version| (version, Some("w"), "b", version as f64));
    assert!(got.eq(expected.chain([(2601, None, "a", 5.0), (2601, None, "b", 1.0)])));
    assert_eq!(norms[0].tensor, store.id("b").unwrap());
}

#[test]
fn memory_is_counted_as_live_pooled_or_pinned() {
    let ones = vec![1.0; 10_000];
    let store = Store::builder().tensor("w", [ones.len()], &ones).optimizer(AdamW::new(0.1));
    let store = store.build().unwrap();
    let push = || _ = store.push([("w", &ones)]).unwrap();
    // In copies of the weights. The moments are two.
    let copies = || {
        let memory = store.stats().memory;
        [memory.live_bytes, memory.pooled_bytes, memory.pinned_bytes].map(|bytes| bytes / 40_000)
    };
    assert_eq!(copies(), [3, 0, 0]);
    (0..5).for_each(|_| push());
    assert_eq!(copies(), [3, 3, 0]);

    let pinned: Vec<_> = (0..50).map(|_| (store.snapshot(), push())).collect();
    assert_eq!(copies(), [3, 2, 50], "a snapshot pins weights, and no moments");
    drop(pinned);
    assert_eq!(copies(), [3, 5, 0], "the pool is bounded");

    let saved = store.to_builder();
    push();
    assert_eq!(copies()[2], 3);
    drop(saved);
    store.trim();
    assert_eq!(copies(), [3, 0, 0]);
}
