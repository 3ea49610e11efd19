//! Leases against theft, expiry and commits.

use std::task::Poll;
use std::time::Duration;

use loom::thread::spawn;
use paceline_loom::clock::ManualClock;
use paceline_loom::shards::{Lease, Shards, Worker};

use crate::model;

fn shards(batches: usize, time: &ManualClock) -> (Shards, [Worker; 3]) {
    let shards = Shards::builder(batches).batch_size(1).clock(time.clock()).build().unwrap();
    let workers = [0, 1, 2].map(|rank| shards.join(rank).unwrap());
    (shards, workers)
}

fn lease(worker: &Worker) -> Option<Lease> {
    match worker.try_take().unwrap() {
        Poll::Ready(lease) => lease,
        Poll::Pending => None,
    }
}

/// Commits all that it can get, and counts the commits that counted.
fn finish(worker: &Worker) -> usize {
    std::iter::from_fn(|| lease(worker)).map(|it| usize::from(it.commit().unwrap())).sum()
}

#[test]
fn lease_against_steal_never_issues_a_batch_twice() {
    model(3, || {
        let (_shards, [owner, thief, idle]) = shards(2, &ManualClock::new());
        drop(idle);
        drop(lease(&owner));
        let other = spawn(move || (lease(&thief), thief));
        let (ours, (theirs, _thief)) = (lease(&owner), other.join().unwrap());
        let mut numbers = [&ours, &theirs].map(|it| it.as_ref().unwrap().batch().number());
        numbers.sort_unstable();
        assert_eq!(numbers, [0, 1]);
    });
}

#[test]
fn lease_against_steal_against_expiry_counts_every_batch_once() {
    model(2, || {
        let time = ManualClock::new();
        let (shards, [owner, thief, heir]) = shards(2, &time);
        let held = lease(&owner).unwrap();
        let once = |worker: Worker| (lease(&worker).is_some_and(|it| it.commit().unwrap()), worker);
        let stealing = spawn(move || once(thief));
        let expiring = spawn(move || {
            time.advance(Duration::from_secs(31));
            once(heir)
        });
        let own = held.commit().unwrap();
        let [(stolen, _thief), (inherited, heir)] =
            [stealing, expiring].map(|it| it.join().unwrap());
        let counted = [own, stolen, inherited].into_iter().filter(|&it| it).count();
        assert_eq!((counted + finish(&heir), shards.batches_done()), (2, 2));
    });
}

#[test]
fn dropping_an_expired_lease_leaves_the_new_one_alone() {
    model(3, || {
        let time = ManualClock::new();
        let (_shards, [owner, heir, third]) = shards(1, &time);
        let held = lease(&owner).unwrap();
        time.advance(Duration::from_secs(31));
        let other = spawn(move || drop(held));
        let redone = lease(&heir);
        other.join().unwrap();
        assert!(redone.is_some() && lease(&third).is_none());
    });
}

#[test]
fn a_waiter_is_woken_by_the_last_commit_or_by_a_dropped_lease() {
    for commit in [true, false] {
        model(2, move || {
            let (_shards, [owner, waiter, _idle]) = shards(1, &ManualClock::new());
            let held = lease(&owner).unwrap();
            let other = spawn(move || commit && held.commit().unwrap());
            assert_eq!(waiter.take().unwrap().is_none(), commit);
            assert_eq!(other.join().unwrap(), commit);
        });
    }
}
