//! Initializing, pulling and pushing.

use paceline::Values;
use paceline::optim::Sgd;
use paceline::params::{DataType, Store};
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Outcome, Server};

use crate::{MEBI, assert_refused, connect, pair, serve, values, with_big};

#[test]
fn the_first_client_initializes_and_the_others_must_agree() {
    let build = |tensors: paceline::params::StoreBuilder| tensors.optimizer(Sgd::new(2.0)).build();
    let server = Server::builder().on_initialize(build).start().unwrap();
    let mut client = connect(&server);
    assert_refused(client.pull(), NotInitialized, "no model");
    assert_refused(client.push([("a", &[0.0; 2])]), NotInitialized, "no model");
    assert_eq!(client.stats().unwrap().version, None);

    let model = |first| {
        let model = with_big(3 * MEBI).tensor("scalar", [], [first]).tensor("none", [0, 3], []);
        let model = model.tensor("mask", [1], [f32::NEG_INFINITY]).freeze(["mask"]);
        model.tensor_bytes("count", [3], DataType::U8, &[1, 2, 3]).build().unwrap().snapshot()
    };
    let created = std::thread::scope(|scope| {
        let (server, model) = (&server, &model);
        [1.0, 2.0, 3.0]
            .map(|it| scope.spawn(move || connect(server).initialize(&model(it)).unwrap()))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(created.iter().filter(|&&it| it).count(), 1);
    let winner = created.iter().position(|&it| it).unwrap() as f32 + 1.0;

    client.push([("scalar", &[1.0])]).unwrap();
    let weights = client.pull().unwrap();
    assert_eq!(weights.get("scalar").unwrap(), [winner - 2.0]);
    assert_eq!(
        (weights.shape("none").unwrap(), weights.get("none").unwrap()),
        (&[0, 3][..], &[][..])
    );
    assert_eq!(weights.tensor_bytes("count").unwrap(), [1, 2, 3]);
    let types = ["count", "scalar"].map(|name| weights.data_type(name).unwrap());
    assert_eq!(types, [DataType::U8, DataType::F32]);
    assert_refused(weights.get("count"), Invalid, "floats");
    assert_refused(client.push([("mask", &[1.0])]), Invalid, "frozen");

    let mut other = |model: paceline::params::StoreBuilder, words| {
        assert_refused(client.initialize(&model.build().unwrap().snapshot()), Mismatch, words);
    };
    other(pair(), "also has \"big\"");
    other(with_big(1), "its \"big\" is");
    other(pair().tensor("c", [], [0.0]), "no tensor \"c\"");
}

#[test]
fn a_model_that_the_host_refuses_leaves_room_for_the_next() {
    let build = |tensors: paceline::params::StoreBuilder| tensors.freeze(["big"]).build();
    let server = Server::builder().on_initialize(build).start().unwrap();
    let mut client = connect(&server);
    assert_refused(client.initialize(&pair().build().unwrap().snapshot()), Invalid, "big");
    let empty = Store::builder().build().unwrap().snapshot();
    assert_refused(client.initialize(&empty), Invalid, "no tensors");
    assert!(server.store().is_none());
    assert!(client.initialize(&with_big(1).build().unwrap().snapshot()).unwrap());
}

#[test]
fn a_model_beyond_the_message_limit_goes_both_ways_bit_for_bit() {
    let len = 5 * MEBI + 3;
    let (store, server) = serve(with_big(len), Server::builder().max_message_bytes(1 << 20));
    let mut client = connect(&server);
    for round in 1..=2 {
        let gradient: Vec<f32> = (0..len).map(|index| -(index as f32)).collect();
        client.push([("a", &[1.0, 2.0][..]), ("big", &gradient), ("b", &[3.0, 4.0])]).unwrap();
        let weights = client.pull().unwrap();
        assert_eq!(weights.get("big").unwrap()[len - 1], (round * (len - 1)) as f32);
        assert!(["a", "big", "b"].iter().all(|it| weights.get(it).unwrap() == values(&store, it)));
    }
}

#[test]
fn a_pull_brings_only_what_has_changed() {
    let (store, server) = serve(with_big(100), Server::builder());
    let mut client = connect(&server);
    let mut before = 0;
    let mut sent = || -std::mem::replace(&mut before, server.stats().sent_bytes as i64) + before;

    assert!(client.pull_only(["a", "a"]).unwrap().names().eq(["a"]));
    assert_eq!(sent(), 8);
    client.pull().unwrap();
    assert_eq!(sent(), 416);
    client.pull().unwrap();
    assert_eq!(sent(), 0);

    store.push([("a", &[1.0; 2]), ("b", &[2.0; 2])]).unwrap();
    let weights = client.pull_only(["b", "big"]).unwrap();
    assert_eq!((sent(), weights.version(), weights.get("b").unwrap()), (8, 1, &[-2.0; 2][..]));
    assert_refused(weights.get("a"), Invalid, "the last pull has no tensor");

    store.add_tensors(Store::builder().tensor("c", [], [7.0])).unwrap();
    let weights = client.pull().unwrap();
    assert_eq!(
        (weights.get("a").unwrap(), weights.get("c").unwrap()),
        (&[-1.0; 2][..], &[7.0][..])
    );
    assert!(sent() <= 20 && weights.get("big").is_ok());

    assert_refused(client.pull_only(["d"]), Invalid, "\"d\"");
    assert_refused(client.pull_only([""; 0]), Invalid, "no names");
    assert_eq!(client.pulled().names().count(), 4);
}

#[test]
fn every_pull_is_of_one_version_while_others_push() {
    let (_store, server) = serve(with_big(MEBI), Server::builder());
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let (mut client, ones) = (connect(&server), vec![1.0; MEBI]);
                for _ in 0..10 {
                    client.push([("a", &ones[..2]), ("big", &ones)]).unwrap();
                    let weights = client.pull().unwrap();
                    let (a, big) = (weights.get("a").unwrap(), weights.get("big").unwrap());
                    assert_eq!([a[0], big[0], big[MEBI - 1]], [-(weights.version() as f32); 3]);
                }
            });
        }
    });
    let stats = server.stats();
    assert_eq!((stats.version, stats.pushes, stats.pulls), (Some(30), 30, 30));
    assert_eq!((stats.tensors, stats.parameters), (3, MEBI as u64 + 4));
    assert_eq!(stats.received_bytes, 30 * (8 + (1 << 20)));
}

#[test]
fn a_push_carries_halves_a_scale_assignments_keys_and_a_bound() {
    let (store, server) = serve(with_big(1), Server::builder());
    let mut client = connect(&server);
    client.pull().unwrap();
    store.push([("big", &[0.0])]).unwrap();
    let mut push = |keys: &[(u64, u64)], bound| {
        let halves = [("big", Values::Bf16(&[0x40C0])), ("a", Values::F16(&[0x4800, 0]))];
        let push = client.prepare().assign([("b", &[5.0, 6.0])]).gradients(halves).scale(0.5);
        push.keys(keys.to_vec()).max_staleness(bound).commit()
    };
    assert_refused(push(&[(1, 1)], 0), Stale, "");
    let receipt = push(&[(1, 1)], 1).unwrap().receipt().unwrap();
    assert_eq!((receipt.version(), receipt.grad_norm(), receipt.staleness()), (2, 5.0, Some(1)));
    assert_eq!(push(&[(1, 1)], 1).unwrap(), Outcome::Duplicate);
    assert_refused(push(&[(1, 1), (1, 2)], 9), KeyConflict, "");
    assert_eq!(
        ["big", "a", "b"].map(|it| values(&store, it)).concat(),
        [-3.0, -4.0, 0.0, 5.0, 6.0]
    );
    let stats = client.stats().unwrap();
    assert_eq!((stats.duplicates, stats.refusals, stats.max_staleness), (1, 2, 1));
}

#[test]
fn a_refused_push_names_its_cause_and_leaves_no_gap_in_the_ledger() {
    let (store, server) = serve(pair(), Server::builder());
    let mut client = connect(&server);
    client.push([("a", &[0.0; 2])]).unwrap();
    assert_refused(client.push([("a", &[1.0; 2]), ("b", &[f32::NAN; 2])]), NonFinite, "\"b\"");
    assert_refused(client.push([("a", &[1.0; 3])]), Invalid, "3 values, the tensor has 2");
    assert_refused(client.push([("a", &vec![1.0; 8 * MEBI])]), Invalid, "the tensor has 2");
    assert_refused(client.push([("c", &[1.0; 2])]), Invalid, "\"c\"");
    assert_refused(client.push([("a", &[1.0; 2]), ("a", &[1.0; 2])]), Invalid, "\"a\"");
    assert_eq!((store.version(), values(&store, "a")), (1, vec![0.0; 2]));

    client.push([("a", &[0.0; 2])]).unwrap();
    let snapshot = store.snapshot();
    let runs = snapshot.ledger().sources().flat_map(|source| snapshot.ledger().runs(source));
    assert_eq!(runs.collect::<Vec<_>>(), [0..=6]);
}

#[test]
fn a_restore_that_reaches_the_same_version_again_is_noticed() {
    let (store, server) = serve(pair(), Server::builder());
    let (saved, mut client) = (store.to_builder(), connect(&server));
    client.push([("a", &[1.0; 2])]).unwrap();
    let first = client.pull().unwrap().incarnation();
    store.restore(saved).unwrap();
    store.push([("b", &[1.0; 2])]).unwrap();

    assert_refused(client.push([("a", &[1.0; 2])]), Incarnation, "");
    assert_eq!(client.pull_only(["b"]).unwrap().get("b").unwrap(), [-1.0; 2]);
    let weights = client.pull().unwrap();
    assert_eq!((weights.version(), weights.get("a").unwrap()), (1, &[0.0; 2][..]));
    assert_ne!(weights.incarnation(), first);
    client.push([("a", &[1.0; 2])]).unwrap();
}

#[test]
fn a_server_can_be_started_and_dropped_inside_another_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let server = runtime.block_on(async { Server::builder().start().unwrap() });
    let client = connect(&server);
    assert_eq!(server.stats().clients, 1);
    runtime.block_on(async { drop((client, server)) });
}
