//! Commits and pushes that carry more than gradients.

use paceline::optim::AdamW;
use paceline::params::{DataType, Store, StoreBuilder};
use paceline::pod::{Commit, Mode, Pod, WarningKind};
use paceline::shards::Shards;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Plan, Server};

use crate::proxy::{Fate, Proxy};
use crate::{assert_refused, connect, pair, serve, values, worker};

const BATCHES: usize = 24;
const MASK: [f32; 2] = [0.0, f32::NEG_INFINITY];

/// "rare" has a gradient in every fifth batch, and "unused" in none.
fn model() -> StoreBuilder {
    let floats = ["w", "rare", "unused", "mean"].into_iter();
    floats
        .fold(Store::builder(), |it, name| it.tensor(name, [], [1.0]))
        .tensor("mask", [2], [0.0; 2])
        .tensor_bytes("count", [], DataType::I64, &[0; 8])
        .tensor_bytes("last", [], DataType::U8, &[0])
        .optimizer(AdamW::new(0.1).weight_decay(0.5))
        .freeze(["mask"])
}

fn plan() -> Plan {
    Plan::new(BATCHES).batch_size(1)
}

fn count(store: &Store) -> i64 {
    i64::from_le_bytes(store.snapshot().tensor_bytes("count").unwrap().try_into().unwrap())
}

fn bytes(store: &Store) -> Vec<u8> {
    let snapshot = store.snapshot();
    snapshot
        .tensors()
        .iter()
        .flat_map(|it| snapshot.tensor_bytes(it.id()).unwrap())
        .copied()
        .collect()
}

/// A batch's gradient, and the value that it assigns.
fn compute(w: &[f32], number: u64) -> ([f32; 1], [f32; 1]) {
    ([w[0] - (number as f32).sin()], [(number as f32).sqrt()])
}

fn work(mut client: Client) {
    while let Some(lease) = client.take().unwrap() {
        let number = lease.batch().number();
        let (gradient, mean) = compute(client.pulled().get("w").unwrap(), number);
        client
            .update(lease)
            .gradients([("w", &gradient)])
            .gradients((number % 5 == 0).then_some(("rare", &gradient)))
            .assign([("mean", &mean[..]), ("mask", &MASK)])
            .assign_bytes([("last", &[number as u8])])
            .increment([("count", 1)])
            .figure("loss", number as f64)
            .commit()
            .unwrap();
    }
}

/// A whole run, whose workers lose one reply in eight.
fn train(mode: Mode, workers: usize) -> (Store, Server) {
    let (store, server) = serve(model(), Server::builder().mode(mode));
    let (proxy, mut rng) = (Proxy::to(server.address()), fastrand::Rng::with_seed(1));
    proxy.plan((0..).map(move |_| if rng.u8(..8) == 0 { Fate::Cut } else { Fate::Pass }));
    let builder = Client::builder(proxy.address).plan(plan()).retries(12);
    let work = || work(builder.clone().connect().unwrap());
    std::thread::scope(|scope| (0..workers).for_each(|_| _ = scope.spawn(work)));
    assert!(proxy.lost() > 0);
    (store, server)
}

#[test]
fn all_of_an_update_counts_once_in_every_mode_although_replies_are_lost() {
    for mode in [Mode::sync(3), Mode::quorum(2), Mode::bulk(2), Mode::stale(1), Mode::default()] {
        let (store, server) = train(mode, 3);
        assert_eq!(
            (count(&store), values(&store, "unused")),
            (BATCHES as i64, vec![1.0]),
            "{mode:?}"
        );
        assert_eq!(values(&store, "mask"), MASK);
        let figures = connect(&server).stats().unwrap().figures;
        assert_eq!((&*figures[0].name, figures[0].samples), ("loss", BATCHES as u64), "{mode:?}");
        assert!((figures[0].mean - 11.5).abs() < 1e-9 && figures[0].recent > 0.0, "{figures:?}");
    }
}

#[test]
fn in_sync_any_workers_give_the_bits_of_a_local_pod() {
    let local = model().build().unwrap();
    let pod = Pod::builder(&local, Shards::builder(BATCHES).batch_size(1)).mode(Mode::sync(3));
    let mut worker = pod.build().unwrap().join(0).unwrap();
    while let Some(mut lease) = worker.take().unwrap() {
        let (batch, snapshot, mut update) = lease.split();
        let (gradient, mean) = compute(snapshot.get("w").unwrap(), batch.number());
        for name in if batch.number() % 5 == 0 { &["w", "rare"][..] } else { &["w"] } {
            update.gradient_mut(*name).unwrap().copy_from_slice(&gradient);
        }
        update.assign("mean", &mean).unwrap();
        update.assign("mask", &MASK).unwrap();
        update.assign_bytes("last", &[batch.number() as u8]).unwrap();
        update.increment("count", 1).unwrap();
        worker.commit(lease).unwrap();
    }
    assert_eq!(local.snapshot().tensor_bytes("last").unwrap(), [23]);
    for workers in [1, 2, 4] {
        assert_eq!(bytes(&train(Mode::sync(3), workers).0), bytes(&local), "{workers}");
    }
}

#[test]
fn a_plain_commit_keeps_its_zeros_with_a_warning() {
    let (store, server) = serve(model().freeze(["rare", "mean"]), Server::builder());
    let mut client = worker(&server, plan());
    while let Some(lease) = client.take().unwrap() {
        client.commit(lease, [("w", &[1.0])]).unwrap();
    }
    assert!(values(&store, "unused")[0] < 0.3);
    let warnings = server.pod().unwrap().warnings();
    assert!(
        matches!(&warnings[..], [it] if it.kind == WarningKind::UnusedTensor && it.message.contains("unused"))
    );
}

#[test]
fn a_bad_update_leaves_no_trace_and_its_batch_comes_again() {
    type Fill = for<'a> fn(paceline_grpc::Update<'a>) -> paceline_grpc::Update<'a>;
    let (store, server) = serve(model(), Server::builder());
    let (mut client, before) = (worker(&server, plan()), bytes(&store));
    let mut commit = |fill: Fill| {
        let lease = client.take().unwrap().unwrap();
        assert_eq!(lease.batch().number(), 0);
        fill(client.update(lease).gradients([("w", &[1.0])]).increment([("count", 1)])).commit()
    };
    let cases: [(Fill, &str); 7] = [
        (|it| it.assign([("w", &[1.0])]), "twice"),
        (|it| it.assign([("mean", &[1.0; 2])]), "2 values"),
        (|it| it.assign_bytes([("last", &[1; 2])]), "2 bytes"),
        (|it| it.assign_bytes([("count", &[1; 8])]), "twice"),
        (|it| it.increment([("mean", 1)]), "no integers"),
        (|it| it.increment([("absent", 1)]), "absent"),
        (|it| it.figure("x".repeat(200), 1.0), "128"),
    ];
    cases.into_iter().for_each(|(fill, words)| assert_refused(commit(fill), Invalid, words));
    assert_eq!(commit(|it| it.assign([("mean", &[f32::NAN])])).unwrap(), Commit::Refused);
    assert_eq!(bytes(&store), before);
    assert_eq!((commit(|it| it).unwrap(), count(&store)), (Commit::Applied, 1));
}

#[test]
fn a_push_sets_bytes_and_counts_once() {
    let (store, server) = serve(model(), Server::builder());
    let mut client = connect(&server);
    for _ in 0..2 {
        let push = client.prepare().keys([(1, 0)]).increment([("count", 3)]);
        push.assign_bytes([("mask", bytemuck::cast_slice::<_, u8>(&MASK))]).commit().unwrap();
    }
    assert_eq!((count(&store), values(&store, "mask"), store.version()), (3, MASK.into(), 1));
}

#[test]
fn a_gradient_for_a_tensor_that_was_frozen_meanwhile_is_dropped() {
    let (store, server) = serve(pair(), Server::builder());
    let (mut client, both) = (worker(&server, plan()), [("a", &[1.0; 2]), ("b", &[1.0; 2])]);
    let lease = client.take().unwrap().unwrap();
    store.freeze(["b"]).unwrap();
    assert_eq!(client.commit(lease, both).unwrap(), Commit::Applied);
    client.push(both).unwrap();
    assert_eq!([values(&store, "a"), values(&store, "b")], [[-2.0; 2], [0.0; 2]]);
}

#[test]
fn a_reserved_source_is_refused_as_such() {
    let (_store, server) = serve(pair(), Server::builder());
    let key = (*paceline::ledger::RESERVED_SOURCES.start(), 0);
    let mut client = connect(&server);
    assert_refused(
        client.prepare().keys([key]).gradients([("a", &[1.0; 2])]).commit(),
        Invalid,
        "reserved",
    );
}
