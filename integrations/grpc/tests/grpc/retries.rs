//! Lost replies, broken streams and servers that are away.

use std::time::{Duration, Instant};

use paceline::pod::Commit;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Outcome, Plan, Server};

use crate::proxy::{Fate, Proxy};
use crate::raw::{Raw, chunk, floats, header};
use crate::{MEBI, assert_refused, eventually, pair, serve, values, with_big};

#[test]
fn a_push_whose_reply_is_lost_applies_once() {
    let (store, server) = serve(pair(), Server::builder());
    let proxy = Proxy::to(server.address());
    let builder = Client::builder(proxy.address).timeout(Duration::from_secs(2));
    let mut client = builder.connect().unwrap();
    proxy.plan([Fate::Cut, Fate::Swallow, Fate::Cut]);
    assert_eq!(client.push([("a", &[1.0; 2])]).unwrap(), Outcome::Duplicate);
    assert_eq!((values(&store, "a"), store.stats().duplicates), (vec![-1.0; 2], 3));

    proxy.plan([Fate::Cut; 4]);
    assert_refused(client.push([("a", &[1.0; 2])]), Unreachable, "after 3 retries");
    assert_eq!(client.push([("a", &[1.0; 2])]).unwrap().receipt().unwrap().version(), 3);
}

#[test]
fn a_call_gives_up_after_its_timeout_and_retries_with_pauses_between() {
    let server = Server::builder().start().unwrap();
    let proxy = Proxy::to(server.address());
    proxy.plan([Fate::Swallow]);
    let builder = Client::builder(proxy.address);
    let hasty = builder.clone().retries(0).timeout(Duration::from_secs(2));
    assert_refused(hasty.connect(), Timeout, "no answer in 2s");
    eventually(|| proxy.lost() == 1);

    proxy.plan([Fate::Cut; 9]);
    let start = Instant::now();
    assert_refused(builder.clone().retries(2).connect(), Unreachable, "after 2 retries");
    assert!(proxy.lost() == 4 && start.elapsed() >= Duration::from_millis(300));
    assert_refused(builder.timeout(Duration::ZERO).connect(), Setting, "timeout");
}

#[test]
fn a_take_or_commit_whose_reply_is_lost_counts_once() {
    let (store, server) = serve(pair(), Server::builder());
    let proxy = Proxy::to(server.address());
    let plan = Plan::new(3).batch_size(1);
    let mut client = Client::builder(proxy.address).plan(plan).connect().unwrap();
    loop {
        proxy.plan([Fate::Cut]);
        let Some(lease) = client.take().unwrap() else { break };
        proxy.plan([Fate::Cut]);
        let gradient = [10f32.powi(lease.batch().samples().sum::<usize>() as i32), 0.0];
        assert_eq!(client.commit(lease, [("a", &gradient)]).unwrap(), Commit::Applied);
    }
    assert_eq!((values(&store, "a"), proxy.lost()), (vec![-111.0, 0.0], 7));
}

#[test]
fn a_pull_that_breaks_shows_no_torn_tensor() {
    let (store, server) = serve(with_big(4 * MEBI), Server::builder());
    let proxy = Proxy::to(server.address());
    let mut client = Client::builder(proxy.address).retries(0).connect().unwrap();
    client.pull().unwrap();
    store.push([("big", &vec![1.0; 4 * MEBI])]).unwrap();

    proxy.plan([Fate::Pass; 12].into_iter().chain([Fate::Cut]));
    assert_refused(client.pull(), Unreachable, "");
    let torn = client.pulled().get("big").is_ok_and(|big| big[0] != 0.0);
    assert!(!torn && client.pulled().version() == 0);
    assert!(client.pull().unwrap().get("big").unwrap() == values(&store, "big"));
}

#[test]
fn a_push_whose_connection_breaks_applies_nothing() {
    let (store, server) = serve(with_big(MEBI), Server::builder());
    let raw = Raw::connect(server.address());
    let (sender, _call) = raw.begin_push(header([floats("a", 2), floats("big", MEBI)], 8));
    sender.blocking_send(chunk((1 << 20) - 1)).unwrap();
    eventually(|| server.stats().received_bytes == (1 << 20) + 7);
    drop(raw);
    eventually(|| server.stats().bytes_in_flight == 0);
    assert_eq!(store.version(), 0);
}

#[test]
fn a_retry_after_a_restart_is_a_duplicate_only_if_the_push_was_saved() {
    let (store, server) = serve(pair(), Server::builder());
    let proxy = Proxy::to(server.address());
    let mut client = Client::builder(proxy.address).connect().unwrap();
    let mut push = |saved: bool| {
        client.pull().unwrap();
        let (store, before) = (store.clone(), store.to_builder());
        proxy.plan(std::iter::once_with(move || {
            store.restore(if saved { store.to_builder() } else { before }).unwrap();
            Fate::Cut
        }));
        client.push([("a", &[1.0; 2])])
    };
    assert_eq!(push(true).unwrap(), Outcome::Duplicate);
    assert_refused(push(false), Incarnation, "");
    assert_refused(push(false), Incarnation, "");
    assert_eq!((values(&store, "a"), server.stats().duplicates), (vec![-1.0; 2], 1));
}

#[test]
fn a_busy_server_does_not_hide_an_attempt_that_may_have_applied() {
    let (store, server) = serve(pair(), Server::builder());
    let full = Server::builder().max_clients(1).start().unwrap();
    let (proxy, _seated) = (Proxy::to(server.address()), crate::connect(&full));
    let mut client = Client::builder(proxy.address).retries(1).connect().unwrap();
    proxy.redirect(full.address());
    proxy.plan([Fate::Cut]);
    assert_refused(client.push([("a", &[1.0; 2])]), Unreachable, "after 1 retries");
    assert_eq!((store.version(), full.stats().refusals), (1, 1));
    assert_refused(client.push([("a", &[1.0; 2])]), Busy, "limit of 1 clients");
}
