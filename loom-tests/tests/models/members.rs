//! The ways in which a pod's worker goes, against each other.

use std::cell::Cell;
use std::time::Duration;

use paceline_loom::clock::ManualClock;
use paceline_loom::params::Store;
use paceline_loom::pod::{FailureKind, Pod};
use paceline_loom::shards::Shards;

use crate::race;

fn pod(time: &ManualClock) -> Pod {
    let (store, shards) =
        (Store::builder().build().unwrap(), Shards::builder(1).clock(time.clock()));
    Pod::builder(&store, shards).sweep_interval(None).build().unwrap()
}

#[test]
fn of_two_reports_of_one_failure_one_counts() {
    for silent in [false, true] {
        let setup = move || {
            let time = ManualClock::new();
            let pod = pod(&time);
            let worker = pod.join(0).unwrap();
            if silent {
                time.advance(Duration::from_secs(31));
                pod.sweep();
            }
            (pod, worker)
        };
        let fail = |(pod, _): &(Pod, _)| pod.fail(0, FailureKind::Hardware, "").is_ok();
        race(1, setup, fail, fail, move |(pod, _), a, b| {
            assert_ne!(a, b);
            assert_eq!((pod.failures().len(), pod.warnings().len()), (1, silent.into()));
        });
    }
}

#[test]
fn a_late_vacating_of_a_rank_spares_its_next_worker() {
    let setup = || {
        let pod = pod(&ManualClock::new());
        (Cell::new(pod.join(0).ok()), pod)
    };
    race(
        1,
        setup,
        |(_, pod)| drop(pod.fail(0, FailureKind::Hardware, "")),
        |(worker, pod)| {
            drop(worker.take());
            pod.join(0).ok()
        },
        // The report may have come so late that it was about the next worker.
        |_, (), next| {
            if let Some(mut next) = next.filter(|next| next.heartbeat().is_ok()) {
                assert_eq!(next.barrier("x", Duration::ZERO).unwrap().ranks(), [0]);
            }
        },
    );
}
