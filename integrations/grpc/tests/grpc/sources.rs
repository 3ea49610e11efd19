//! The sources that the server issues, and takes back.

use paceline::params::Store;
use paceline_grpc::ErrorKind::Expired;
use paceline_grpc::{Client, Server};

use crate::proxy::{Fate, Proxy};
use crate::raw::{HeartbeatRequest, Key, Raw, assert_status, floats, header};
use crate::{assert_refused, eventually, pair, serve, values};

/// It keeps 4 issued sources for each of these.
const CLIENTS: usize = 3;

fn start() -> (Store, Server) {
    serve(pair(), Server::builder().max_clients(CLIENTS))
}

/// So many clients each push 1 to "b", and go.
fn pass_through(address: std::net::SocketAddr, clients: usize) {
    for _ in 0..clients {
        let mut client = Client::builder(address).retries(8).connect().unwrap();
        assert!(client.push([("b", &[1.0; 2])]).unwrap().receipt().is_some());
    }
}

#[test]
fn clients_that_come_and_go_fill_no_ledger_and_lose_no_push() {
    let (store, server) = start();
    let own = [(1 << 63, 0), (7, 0)];
    store.prepare().keys(own).commit().unwrap();
    let mut idle = crate::connect(&server);
    idle.push([("a", &[1.0; 2])]).unwrap();
    pass_through(server.address(), 40);

    assert!(idle.push([("a", &[1.0; 2])]).unwrap().receipt().is_some(), "it gets new keys");
    assert_eq!([values(&store, "a")[0], values(&store, "b")[0]], [-2.0, -40.0]);
    let snapshot = store.snapshot();
    assert_eq!(snapshot.ledger().sources().count(), 4 * CLIENTS + own.len());
    assert!(own.iter().all(|key| snapshot.ledger().runs(key.0).eq([0..=0])), "not the server's");
}

#[test]
fn a_late_push_is_refused_as_expired_also_after_a_restart() {
    let (store, server) = start();
    let mut raw = Raw::connect(server.address());
    let request = HeartbeatRequest { worker: 1, revision: 2, wants_keys: true };
    let keys = raw.runtime.block_on(raw.stub.heartbeat(request)).unwrap().into_inner().keys;
    let push = |later| {
        let first = keys.unwrap().first.unwrap();
        let (key, mut push) =
            (Key { number: first.number + later, ..first }, header([floats("a", 2)], 8));
        let header = push.header.as_mut().unwrap();
        (header.keys, header.floors) = (vec![key], vec![key]);
        vec![push]
    };
    assert!(raw.push(push(0)).unwrap().receipt.is_some());
    pass_through(server.address(), 4 * CLIENTS - 1);
    assert!(raw.push(push(0)).unwrap().receipt.is_none(), "it is a duplicate while it is its own");
    pass_through(server.address(), 1);

    let (_, restarted) = serve(store.to_builder(), Server::builder());
    for mut raw in [raw, Raw::connect(restarted.address())] {
        [0, 1]
            .into_iter()
            .for_each(|it| assert_status(raw.push(push(it)), "expired", "issued again"));
    }
    assert_eq!(store.snapshot().changed_at("a").unwrap(), 1);
}

#[test]
fn a_push_in_doubt_is_not_sent_again_under_new_keys() {
    let (store, server) = start();
    let (proxy, address) = (Proxy::to(server.address()), server.address());
    let mut client = Client::builder(proxy.address).retries(8).connect().unwrap();
    proxy.plan(std::iter::once_with(move || {
        pass_through(address, 4 * CLIENTS);
        Fate::Cut
    }));
    assert_refused(client.push([("a", &[1.0; 2])]), Expired, "expired");
    assert_eq!(values(&store, "a"), [-1.0; 2]);
    eventually(|| client.push([("a", &[1.0; 2])]).is_ok());
    assert_eq!(values(&store, "a"), [-2.0; 2]);
}

#[test]
fn a_ledger_that_is_full_of_drawn_sources_still_takes_new_clients() {
    let (store, server) = start();
    store.prepare().keys((0..65_536).map(|source| (source, 0))).commit().unwrap();
    pass_through(server.address(), 1);
}
