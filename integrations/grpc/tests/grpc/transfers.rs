//! Fewer bytes and copies: bf16, takes into the caller's memory, and commits that write in place.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use paceline::ValuesMut;
use paceline::pod::Commit;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Plan, Server};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::proxy::{Fate, Proxy};
use crate::raw::{CommitHeader, CommitOutcome, CommitRequest, Raw, TakeRequest, floats};
use crate::{
    HANG, MEBI, assert_refused, connect, eventually, pair, serve, values, with_big, worker,
};

/// It rounds to 1 in bf16.
const FINE: f32 = 1.0 + 1.0 / 1024.0;

fn singles(batches: usize) -> Plan {
    Plan::new(batches).batch_size(1)
}

#[test]
fn bf16_halves_the_bytes_of_trained_tensors_and_keeps_the_rest_exact() {
    let tensors = pair().tensor("big", [MEBI], vec![FINE; MEBI]).tensor("mean", [], [FINE]);
    let (store, server) = serve(tensors.freeze(["mean"]), Server::builder());
    let builder = Client::builder(server.address()).plan(singles(1));
    let mut client = builder.bf16(true).connect().unwrap();
    let gradient = vec![FINE; MEBI];

    let lease = client.take().unwrap().unwrap();
    let weights = client.pulled();
    assert!(
        weights.get("big").unwrap() == vec![1.0; MEBI] && weights.get("mean").unwrap() == [FINE]
    );
    let update = client.update(lease).gradients([("big", &gradient)]);
    update.assign([("mean", &[-FINE])]).commit().unwrap();
    assert!(values(&store, "big") == vec![FINE - 1.0; MEBI] && values(&store, "mean") == [-FINE]);

    client.push([("big", &gradient)]).unwrap();
    assert!(values(&store, "big") == vec![FINE - 2.0; MEBI]);
    assert!(client.pull().unwrap().get("big").unwrap() == vec![-1.0; MEBI]);
    let (stats, two_halves) = (server.stats(), 4 * MEBI as u64);
    assert_eq!((stats.sent_bytes, stats.received_bytes), (two_halves + 16, two_halves + 4));
}

#[test]
fn a_pull_waits_for_a_newer_version() {
    let (store, server) = serve(pair(), Server::builder());
    let mut client = connect(&server);
    assert_eq!(client.pull_newer(Duration::ZERO).unwrap().version(), 0, "any is newer than none");
    assert_refused(client.pull_newer(Duration::from_millis(300)), Timeout, "after 0");
    assert!(server.stats().pulls <= 4, "the server waits, so the client need not keep asking");

    let waiting = std::thread::spawn(move || client.pull_newer(HANG).unwrap().get("a").unwrap()[0]);
    store.push([("a", &[3.0; 2])]).unwrap();
    assert_eq!(waiting.join().unwrap(), -3.0);
}

#[test]
fn a_take_into_memory_sends_only_what_that_memory_lacks() {
    let (store, server) = serve(with_big(MEBI).tensor("c", [], [1.5]), Server::builder());
    let (mut client, mut sent) = (worker(&server, singles(9)), 0);
    let (mut big, mut other, mut c) = (vec![9.0; MEBI], vec![9.0; MEBI], [0]);
    let mut take = |client: &mut Client, big: &mut [f32], c: &mut [u16]| {
        let tensors = [("big", ValuesMut::F32(big)), ("c", ValuesMut::Bf16(c))];
        let lease = client.take_into(tensors).unwrap().unwrap();
        client.update(lease).gradients([("a", &[1.0; 2])]).commit().unwrap();
        server.stats().sent_bytes - std::mem::replace(&mut sent, server.stats().sent_bytes)
    };
    let all = 4 * MEBI as u64 + 20;
    assert_eq!([0; 2].map(|_| take(&mut client, &mut big, &mut c)), [all, 8]);
    assert!(big == values(&store, "big") && c == [0x3FC0]);
    assert_refused(client.pulled().get("big"), Invalid, "caller's memory");
    assert_eq!(client.pulled().names().collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(["a", "big"].map(|it| client.pulled().received_at(it).unwrap()), [1, 0]);

    assert!(take(&mut client, &mut other, &mut c) == all && other == big);
    other.fill(9.0);
    client.forget();
    assert!(take(&mut client, &mut other, &mut c) == all && other == big);
    assert!(client.pull().unwrap().get("big").unwrap() == big);

    assert_refused(client.take_into([("a", &mut [0.0; 3])]), Invalid, "holds 3 floats");
    assert_refused(client.take_into([("d", &mut [0.0])]), Invalid, "no tensor \"d\"");
    let twice = [("a", &mut [0.0; 2]), ("a", &mut [0.0; 2])];
    assert_refused(client.take_into(twice), Invalid, "twice");
    assert!(client.take().unwrap().is_some() && client.pulled().get("c").unwrap() == [1.5]);
}

#[test]
fn a_take_tells_which_tensors_are_frozen_although_they_are_not_sent() {
    let (store, server) = serve(pair(), Server::builder());
    let mut client = worker(&server, singles(9));
    let mut frozen = || {
        let _lease = client.take().unwrap();
        ["a", "b"].map(|name| client.pulled().is_frozen(name).unwrap())
    };
    assert_eq!(frozen(), [false, false]);
    store.freeze(["b"]).unwrap();
    assert_eq!(frozen(), [false, true]);
    store.unfreeze(["b"]).unwrap();
    assert_eq!(frozen(), [false, false]);
}

#[test]
fn of_two_attempts_at_a_commit_that_overlap_only_the_later_writes() {
    let (store, server) = serve(pair(), Server::builder());
    let mut raw = Raw::connect(server.address());
    let plan = Some(crate::raw::Plan { samples: 2, batch_size: 1, epochs: 1, ..<_>::default() });
    let take = raw.stub.take(TakeRequest { worker: 1, plan, ..<_>::default() });
    let taken = raw.runtime.block_on(async { take.await?.into_inner().message().await });
    let lease = taken.unwrap().unwrap().header.unwrap().lease.unwrap().id;
    let part = |header, values: &[f32]| CommitRequest {
        header,
        data: bytemuck::cast_slice(values).to_vec().into(),
    };
    let begin = |names: &[&str], values: &[f32]| {
        let gradients = names.iter().map(|name| floats(name, 2)).collect();
        let header = CommitHeader { worker: 1, lease, gradients, ..<_>::default() };
        let ((sender, receiver), mut stub) = (mpsc::channel(1), raw.stub.clone());
        let arrived = server.stats().received_bytes + size_of_val(values) as u64;
        sender.try_send(part(Some(header), values)).unwrap();
        let call =
            raw.runtime.spawn(async move { stub.commit(ReceiverStream::new(receiver)).await });
        eventually(|| server.stats().received_bytes == arrived);
        let runtime = &raw.runtime;
        move |rest: &[f32]| {
            sender.blocking_send(part(None, rest)).unwrap();
            drop(sender);
            runtime.block_on(call).unwrap().unwrap().into_inner().outcome()
        }
    };
    let (first, second) = (begin(&["b", "a"], &[7.0; 2]), begin(&["a"], &[1.0]));
    assert_eq!((first(&[7.0; 2]), store.version()), (CommitOutcome::Redo, 0));
    assert_eq!(second(&[2.0]), CommitOutcome::Applied);
    assert_eq!([values(&store, "a"), values(&store, "b")], [[-1.0, -2.0], [0.0; 2]]);
}

#[test]
fn an_interrupt_ends_a_call_and_the_client_goes_on() {
    let (_store, server) = serve(pair(), Server::builder());
    let (proxy, is_due) = (Proxy::to(server.address()), Arc::new(AtomicBool::new(false)));
    let (ours, theirs) = (is_due.clone(), is_due);
    let builder = Client::builder(proxy.address).plan(singles(1)).timeout(2 * HANG);
    let mut client = builder.interrupt(move || theirs.swap(false, SeqCst)).connect().unwrap();
    proxy.plan(std::iter::once_with(move || {
        ours.store(true, SeqCst);
        Fate::Swallow
    }));
    assert_refused(client.take(), Interrupted, "interrupted");
    let lease = client.take().unwrap().unwrap();
    assert_eq!(client.commit(lease, [("a", &[1.0; 2])]).unwrap(), Commit::Applied);
}
