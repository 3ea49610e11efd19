//! Offers to a step's slots against its closing.

use std::task::Poll;
use std::time::Duration;

use loom::thread::spawn;
use paceline_loom::clock::ManualClock;
use paceline_loom::optim::Sgd;
use paceline_loom::params::Store;
use paceline_loom::pod::{Commit, Lease, Mode, Pod, Worker};
use paceline_loom::shards::Shards;

use crate::model;

fn pod(mode: Mode, batches: usize, time: &ManualClock) -> (Pod, [Worker; 2]) {
    let store = Store::builder().tensor("w", [], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap();
    let shards = Shards::builder(batches).batch_size(1).clock(time.clock());
    let pod = Pod::builder(&store, shards).mode(mode).sweep_interval(None).build().unwrap();
    let workers = [0, 1].map(|rank| pod.join(rank).unwrap());
    (pod, workers)
}

/// The gradient tells its batch, and the version that it was computed on.
fn lease(worker: &mut Worker) -> Option<Lease> {
    let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() else { return None };
    let gradient = (2 << lease.batch().number()) * (1 + 100 * lease.snapshot().version());
    lease.gradients_mut().as_mut_slice()[0] = gradient as f32;
    Some(lease)
}

fn finish(worker: &mut Worker) {
    while let Some(lease) = lease(worker) {
        worker.commit(lease).unwrap();
    }
}

fn state(pod: &Pod) -> (f32, u64) {
    (pod.store().snapshot().get("w").unwrap()[0], pod.store().version())
}

#[test]
fn of_the_last_two_offers_one_closes_the_step() {
    model(2, || {
        let (pod, [mut first, mut second]) = pod(Mode::sync(2), 2, &ManualClock::new());
        let (ours, theirs) = (lease(&mut first).unwrap(), lease(&mut second).unwrap());
        let other = spawn(move || (second.commit(theirs).unwrap(), second));
        let (ours, (theirs, _second)) = (first.commit(ours).unwrap(), other.join().unwrap());
        assert!(matches!(
            (ours, theirs),
            (Commit::Held, Commit::Applied) | (Commit::Applied, Commit::Held)
        ));
        assert_eq!(state(&pod), (-3.0, 1));
    });
}

#[test]
fn an_offer_against_the_closing_of_a_quorum_never_lands_in_the_next_step() {
    model(2, || {
        let (pod, [mut first, mut second]) = pod(Mode::quorum(1), 2, &ManualClock::new());
        let (ours, theirs) = (lease(&mut first).unwrap(), lease(&mut second).unwrap());
        let other = spawn(move || (second.commit(theirs).unwrap(), second));
        let (ours, (theirs, _second)) = (first.commit(ours).unwrap(), other.join().unwrap());
        finish(&mut first);
        let expected = match (ours, theirs) {
            (Commit::Applied, Commit::Redo) => -2.0 - 404.0,
            (Commit::Redo, Commit::Applied) => -4.0 - 202.0,
            other => panic!("{other:?}"),
        };
        assert_eq!(state(&pod), (expected, 2));
    });
}

#[test]
fn a_stalled_closer_against_the_worker_that_takes_over_applies_the_step_once() {
    model(2, || {
        let time = ManualClock::new();
        let (pod, [mut first, mut second]) = pod(Mode::sync(1), 2, &time);
        let ours = lease(&mut first).unwrap();
        let other = spawn(move || {
            time.advance(Duration::from_secs(31));
            lease(&mut second).map(|lease| second.commit(lease).unwrap());
            second
        });
        first.commit(ours).unwrap();
        let _second = other.join().unwrap();
        finish(&mut first);
        assert_eq!(state(&pod), (-2.0 - 404.0, 2));
        assert_eq!(pod.workers().iter().map(|worker| worker.shard.batches).sum::<u64>(), 2);
    });
}

#[test]
fn a_waiter_is_woken_by_the_next_step() {
    model(2, || {
        let (_pod, [mut first, mut second]) = pod(Mode::sync(1), 2, &ManualClock::new());
        let theirs = lease(&mut second).unwrap();
        let other = spawn(move || (second.commit(theirs).unwrap(), second));
        let next = first.take().unwrap().unwrap();
        assert_eq!((next.batch().number(), next.snapshot().version()), (1, 1));
        drop(other.join().unwrap());
    });
}
