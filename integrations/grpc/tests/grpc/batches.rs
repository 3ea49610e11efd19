//! Taking and committing batches.

use std::time::Duration;

use paceline::Values;
use paceline::clock::ManualClock;
use paceline::pod::{Commit, Mode, Pod};
use paceline::shards::Shards;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Plan, Server};

use crate::{assert_refused, connect, eventually, pair, serve, values, with_big, worker};

#[test]
fn each_sample_counts_once_an_epoch_in_every_mode() {
    let modes = [Mode::sync(3), Mode::quorum(2), Mode::bulk(2), Mode::stale(1), Mode::default()];
    for mode in modes {
        let (store, server) = serve(with_big(20), Server::builder().mode(mode));
        let work = || {
            let mut client = worker(&server, Plan::new(20).batch_size(2).epochs(3));
            while let Some(lease) = client.take().unwrap() {
                let mut marks = [0.0; 20];
                lease.batch().samples().for_each(|sample| marks[sample] = 1.0);
                client.commit(lease, [("big", &marks)]).unwrap();
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(work)));
        let stats = server.stats();
        assert_eq!((stats.batches, stats.batches_done, stats.samples), (30, 30, 60), "{mode:?}");
        assert_eq!((stats.workers, stats.failures), (0, 0));
        if mode == Mode::default() {
            assert_eq!(values(&store, "big"), [-3.0; 20]);
        } else if mode == Mode::sync(3) {
            assert_eq!(store.version(), 12);
        }
    }
}

#[test]
fn a_plan_deals_what_local_shards_do_and_another_is_refused() {
    let plan = Plan::new(10).batch_size(4).epochs(2).seed(7).fingerprint(1);
    for shuffle in [true, false] {
        let (plan, (_store, server)) =
            (|| plan.clone().shuffle(shuffle), serve(pair(), Server::builder()));
        assert_refused(connect(&server).take(), Invalid, "needs a plan");
        assert_refused(worker(&server, plan().batch_size(0)).take(), Invalid, "batch_size");
        assert_refused(worker(&server, plan().batch_size(1 << 30)).take(), TooLarge, "batch_size");

        let shards = Shards::builder(10).batch_size(4).epochs(2).seed(7).shuffle(shuffle);
        let (shards, mut client) = (shards.build().unwrap(), worker(&server, plan()));
        while let Some(lease) = client.take().unwrap() {
            let batch = shards.batch(lease.batch().number()).unwrap();
            assert!(lease.batch().samples().eq(batch.samples()));
            assert_eq!(
                (lease.batch().epoch(), lease.batch().seed()),
                (batch.epoch(), batch.seed())
            );
            client.commit(lease, [("a", &[0.0; 2])]).unwrap();
        }
        for other in
            [plan().seed(8), plan().fingerprint(2), plan().epochs(3), plan().shuffle(!shuffle)]
        {
            assert_refused(worker(&server, other).take(), Mismatch, "the server's run has");
        }
    }
}

#[test]
fn a_commit_takes_half_precision_as_a_push_does() {
    let (store, server) = serve(with_big(1), Server::builder());
    let mut client = worker(&server, Plan::new(1));
    let lease = client.take().unwrap().unwrap();
    let gradients = [
        ("big", Values::Bf16(&[0x40C0])),
        ("a", Values::F16(&[0x4800, 0xB800])),
        ("b", Values::F32(&[1.0, 2.0])),
    ];
    assert_eq!(client.commit(lease, gradients).unwrap(), Commit::Applied);
    let all = ["big", "a", "b"].map(|name| values(&store, name));
    assert_eq!(all.concat(), [-6.0, -8.0, 0.5, -1.0, -2.0]);
}

#[test]
fn a_silent_workers_batch_passes_on_and_heartbeats_prevent_that() {
    let (time, store) = (ManualClock::new(), pair().build().unwrap());
    let shards = Shards::builder(1).lease_timeout(Duration::from_secs(10)).clock(time.clock());
    let pod = Pod::builder(&store, shards).sweep_interval(None).build().unwrap();
    let server = Server::builder().pod(&pod).start().unwrap();
    let impatient = Client::builder(server.address()).wait_timeout(Duration::from_millis(20));
    let (mut slow, mut other) = (connect(&server), impatient.connect().unwrap());

    assert!(!slow.heartbeat().unwrap());
    let late = slow.take().unwrap().unwrap();
    for _ in 0..3 {
        time.advance(Duration::from_secs(6));
        assert!(slow.heartbeat().unwrap());
        assert_refused(other.take(), Timeout, "no batch came");
    }
    time.advance(Duration::from_secs(11));
    let again = other.take().unwrap().unwrap();
    assert_eq!(other.commit(again, [("a", &[1.0; 2])]).unwrap(), Commit::Applied);
    assert_eq!(slow.commit(late, [("a", &[1.0; 2])]).unwrap(), Commit::Duplicate);
    assert_eq!(values(&store, "a"), [-1.0; 2]);
}

#[test]
fn a_worker_that_stays_silent_is_forgotten_and_can_come_back() {
    let brief = Duration::from_millis(500);
    let (store, server) = serve(pair(), Server::builder().lease_timeout(brief).idle_timeout(brief));
    let mut client = worker(&server, Plan::new(1));
    let lease = client.take().unwrap().unwrap();
    store.push([("a", &[1.0; 2])]).unwrap();
    assert!(store.stats().memory.pinned_bytes > 0);
    eventually(|| store.stats().memory.pinned_bytes == 0);
    assert_eq!((server.stats().failures, client.heartbeat().unwrap()), (1, false));

    assert_eq!(client.commit(lease, [("a", &[1.0; 2])]).unwrap(), Commit::Redo);
    assert_eq!(client.take().unwrap().unwrap().batch().number(), 0);
}

#[test]
fn a_dropped_client_passes_its_batch_on_at_once() {
    let (_store, server) = serve(pair(), Server::builder());
    let mut first = worker(&server, Plan::new(1));
    let _lease = first.take().unwrap().unwrap();
    assert_eq!(server.stats().workers, 1);
    drop(first);
    let second = Client::builder(server.address()).wait_timeout(Duration::ZERO);
    assert!(second.plan(Plan::new(1)).connect().unwrap().take().unwrap().is_some());
}

#[test]
fn a_lease_comes_with_its_steps_weights_whatever_was_pulled_since() {
    let (store, server) = serve(pair(), Server::builder().mode(Mode::sync(2)));
    let mut client = worker(&server, Plan::new(4).batch_size(1));
    let lease = client.take().unwrap().unwrap();
    assert_eq!(client.commit(lease, [("a", &[2.0; 2])]).unwrap(), Commit::Held);
    store.prepare().assign([("b", &[9.0; 2])]).commit().unwrap();
    assert_eq!(client.pull().unwrap().get("b").unwrap(), [9.0; 2]);

    let lease = client.take().unwrap().unwrap();
    let (version, b) = (client.pulled().version(), client.pulled().get("b").unwrap());
    assert_eq!(b, [9.0 * version as f32; 2]);
    client.commit(lease, [("a", &[4.0; 2])]).unwrap();
}

#[test]
fn bad_gradients_are_refused_and_in_the_end_stop_the_run() {
    let (store, server) = serve(pair().freeze(["b"]), Server::builder());
    let mut client = worker(&server, Plan::new(1));
    let mut commit = |gradients: &[(&str, &[f32])]| {
        let lease = client.take()?.unwrap();
        client.commit(lease, gradients.iter().copied())
    };
    assert_refused(commit(&[("a", &[0.0])]), Invalid, "1 values");
    assert_refused(commit(&[("b", &[0.0; 2])]), Invalid, "frozen");
    assert_refused(commit(&[("a", &[0.0; 2]), ("a", &[0.0; 2])]), Invalid, "twice");
    let nan = [("a", &[f32::NAN; 2][..])];
    assert_eq!([commit(&nan).unwrap(), commit(&nan).unwrap()], [Commit::Refused; 2]);
    assert_refused(commit(&nan), Stopped, "attempt 3 of batch 0");
    assert_refused(commit(&nan), Stopped, "attempt 3 of batch 0");
    assert_eq!(store.version(), 0);
}

#[test]
fn remote_workers_share_a_pod_with_local_ones_until_it_stops() {
    let store = pair().build().unwrap();
    let pod = Pod::builder(&store, Shards::builder(9).batch_size(1)).mode(Mode::sync(2));
    let pod = pod.build().unwrap();
    assert_refused(Server::builder().pod(&pod).mode(Mode::sync(1)).start(), Setting, "mode");
    let server = Server::builder().pod(&pod).start().unwrap();
    let (mut local, mut remote) = (pod.join(0).unwrap(), connect(&server));

    let (here, there) = (local.take().unwrap().unwrap(), remote.take().unwrap().unwrap());
    assert_eq!(local.commit(here).unwrap(), Commit::Held);
    assert_eq!(remote.commit(there, [("a", &[2.0; 2])]).unwrap(), Commit::Applied);
    assert_eq!(values(&store, "a"), [-1.0; 2]);
    pod.stop();
    assert!(remote.take().unwrap().is_none() && remote.take().unwrap().is_none());
}

#[test]
fn a_client_works_and_leaves_inside_a_runtime() {
    let (_store, server) = serve(pair(), Server::builder());
    let address = server.address();
    let take_and_drop = move || {
        let builder = Client::builder(address).plan(Plan::new(1)).wait_timeout(Duration::ZERO);
        assert!(builder.connect().unwrap().take().unwrap().is_some());
    };
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(runtime.spawn_blocking(take_and_drop)).unwrap();
    assert_eq!(server.stats().workers, 0);
    runtime.block_on(async { take_and_drop() });
    assert_eq!(server.stats().workers, 0);
}
