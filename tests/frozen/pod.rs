//! Shards and the pod. Past the lease timeout the run must also get on without the frozen worker.

use std::task::Poll;
use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::params::Store;
use paceline::pod::{Mode, Pod, Worker};
use paceline::shards::{Shards, ShardsBuilder};

use crate::harness::{FROZEN, never_held_up};

/// Just past the default lease timeout.
const SILENCE: Duration = Duration::from_secs(31);

fn endless(time: &ManualClock) -> ShardsBuilder {
    Shards::builder(6).batch_size(1).epochs(1 << 40).workers(2).clock(time.clock())
}

fn pod(mode: Mode, time: &ManualClock) -> Pod {
    let store = Store::builder().tensor("w", [], [0.0]).build().unwrap();
    Pod::builder(&store, endless(time)).mode(mode).sweep_interval(None).build().unwrap()
}

/// Tries for eight batches. It drops the first lease, and commits the others.
fn train(worker: &mut Worker) {
    for attempt in 0..8 {
        if let Poll::Ready(Some(lease)) = worker.try_take().unwrap()
            && attempt > 0
        {
            worker.heartbeat().unwrap();
            worker.commit(lease).unwrap();
        }
    }
}

#[test]
fn leases_of_shards() {
    let time = &ManualClock::new();
    let shards = &endless(time).build().unwrap();
    never_held_up(|thread| {
        move || {
            let (worker, epoch) = (shards.join(thread).unwrap(), shards.epoch());
            if thread != FROZEN {
                time.advance(SILENCE);
            }
            for attempt in 0..8 {
                if let Poll::Ready(Some(lease)) = worker.try_take().unwrap()
                    && attempt > 0
                {
                    worker.heartbeat().unwrap();
                    lease.commit().unwrap();
                }
            }
            assert!(thread == FROZEN || shards.epoch() > epoch, "{:?}", shards.workers());
        }
    });
}

fn takes_and_commits(mode: Mode) {
    let time = &ManualClock::new();
    let pod = &pod(mode, time);
    never_held_up(|thread| {
        let mut worker = pod.join(thread).unwrap();
        move || {
            train(&mut worker);
            if thread != FROZEN {
                let done = pod.batches_done();
                time.advance(SILENCE);
                train(&mut worker);
                assert!(pod.batches_done() > done);
            }
        }
    });
}

#[test]
fn takes_and_commits_in_sync() {
    takes_and_commits(Mode::sync(2));
}

#[test]
fn takes_and_commits_in_quorum() {
    takes_and_commits(Mode::quorum(2));
}

#[test]
fn takes_and_commits_in_bulk() {
    takes_and_commits(Mode::bulk(2));
}

#[test]
fn takes_and_commits_in_asynchronous() {
    takes_and_commits(Mode::asynchronous());
}

#[test]
fn takes_and_commits_in_stale() {
    takes_and_commits(Mode::stale(1));
}

#[test]
fn commits_with_assignments_and_figures() {
    let time = &ManualClock::new();
    let pod = &pod(Mode::asynchronous(), time);
    never_held_up(|thread| {
        let mut worker = pod.join(thread).unwrap();
        move || {
            let done = pod.batches_done();
            if thread != FROZEN {
                time.advance(SILENCE);
            }
            for _ in 0..8 {
                if let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() {
                    lease.split().2.assign("w", &[1.0]).unwrap();
                    lease.split().2.figure("loss", 0.5).unwrap();
                    worker.commit(lease).unwrap();
                }
            }
            assert!(thread == FROZEN || pod.batches_done() > done);
            assert!(pod.figures().iter().all(|figure| figure.mean == 0.5));
        }
    });
}

#[test]
fn joins_figures_and_stops() {
    let [running, stopped] = &[(); 2].map(|()| pod(Mode::sync(2), &ManualClock::new()));
    never_held_up(|thread| {
        let mut last = stopped.join(thread).unwrap();
        move || {
            let mut worker = running.join(thread).unwrap();
            drop(worker.try_take().unwrap());
            assert!(running.workers().iter().any(|it| it.shard.rank == thread));
            std::hint::black_box(running.status());
            stopped.stop();
            assert!(matches!(last.try_take().unwrap(), Poll::Ready(None)));
        }
    });
}
