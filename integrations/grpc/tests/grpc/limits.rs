//! The limits that keep one client from harming the others.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Plan, Server};

use crate::raw::{Key, PullRequest, Raw, assert_status, chunk, floats, header};
use crate::{HANG, MEBI, assert_refused, connect, eventually, pair, serve, with_big};

fn hasty(server: &Server) -> paceline_grpc::Result<Client> {
    Client::builder(server.address()).retries(0).plan(Plan::new(9).batch_size(1)).connect()
}

#[test]
fn the_eleventh_push_waits_and_is_refused_until_there_is_room() {
    let (store, server) = serve(pair(), Server::builder().idle_timeout(Duration::from_secs(6)));
    let (raws, mut client) =
        ([0; 2].map(|_| Raw::connect(server.address())), hasty(&server).unwrap());
    let begin = |at: usize| raws[at % 2].begin_push(header([floats("a", 2)], 1));
    let mut open: Vec<_> = (0..10).map(begin).collect();
    eventually(|| server.stats().received_bytes == 10);
    assert_refused(client.push([("a", &[1.0; 2])]), Busy, "limit of 10 concurrent pushes");
    client.pull().unwrap();

    open.pop();
    client.push([("a", &[1.0; 2])]).unwrap();
    assert_eq!(store.version(), 1);
}

#[test]
fn streams_share_the_bytes_in_flight() {
    let tensors = with_big(2 * MEBI).tensor("huge", [4 * MEBI], vec![0.0; 4 * MEBI]);
    let builder = Server::builder().max_bytes_in_flight(3 << 20);
    let (_store, server) = serve(tensors, builder.idle_timeout(Duration::from_secs(6)));
    let (mut client, ones) = (hasty(&server).unwrap(), vec![1.0; 4 * MEBI]);
    assert_refused(client.push([("huge", &ones)]), TooLarge, "limit is 3145728 bytes in flight");

    let raw = Raw::connect(server.address());
    let open = raw.begin_push(header([floats("big", 2 * MEBI)], 0));
    eventually(|| server.stats().bytes_in_flight == 2 << 20);
    client.push([("a", &ones[..2])]).unwrap();
    assert_refused(client.push([("big", &ones[..2 * MEBI])]), Busy, "3145728 bytes in flight");

    drop(open);
    client.push([("big", &ones[..2 * MEBI])]).unwrap();
    assert_eq!(client.pull().unwrap().version(), 2, "a pull beyond the limit runs alone");
}

#[test]
fn a_push_that_trickles_is_ended() {
    let builder = Server::builder().idle_timeout(Duration::from_secs(1));
    let (store, server) = serve(with_big(MEBI), builder);
    let raw = Raw::connect(server.address());
    let (sender, call) = raw.begin_push(header([floats("big", MEBI)], 0));
    eventually(|| sender.blocking_send(chunk(1)).is_err() || call.is_finished());
    assert_status(raw.runtime.block_on(call).unwrap(), "timeout", "idle for 1s");
    assert_eq!((store.version(), server.stats().bytes_in_flight), (0, 0));
}

#[test]
fn a_request_that_never_arrives_is_ended() {
    let (_store, server) = serve(pair(), Server::builder().idle_timeout(Duration::from_secs(1)));
    let raw = Raw::connect(server.address());
    let mut bare = tonic::client::Grpc::new(raw.channel.clone());
    let call = async {
        bare.ready().await.unwrap();
        let request = tonic::Request::new(tokio_stream::pending::<PullRequest>());
        let path = "/paceline.v1.ParameterServer/Pull".parse().unwrap();
        bare.streaming::<_, _, (), _>(request, path, tonic_prost::ProstCodec::default()).await
    };
    assert_status(raw.runtime.block_on(call), "timeout", "did not arrive");
}

#[test]
fn a_pull_that_is_not_read_lets_go_of_its_version() {
    let builder = Server::builder().idle_timeout(Duration::from_secs(1));
    let (store, server) = serve(with_big(16 * MEBI), builder);
    let (mut raw, gradient) = (Raw::connect(server.address()), vec![1.0; 16 * MEBI]);
    let mut stream = raw.runtime.block_on(raw.stub.pull(PullRequest::default())).unwrap();
    assert!(server.stats().bytes_in_flight >= 16 << 20);
    store.push([("big", &gradient)]).unwrap();
    eventually(|| server.stats().bytes_in_flight == 0 && store.stats().memory.pinned_bytes == 0);

    let rest = async {
        while stream.get_mut().message().await?.is_some() {}
        Ok(())
    };
    assert_status(raw.runtime.block_on(rest), "timeout", "not read for 1s");
}

#[test]
fn a_client_too_many_is_refused_until_one_has_gone() {
    let (_store, server) = serve(pair(), Server::builder().max_clients(2));
    let (first, _second) = (connect(&server), connect(&server));
    assert_refused(hasty(&server), Busy, "limit of 2 clients");
    drop(first);
    eventually(|| hasty(&server).is_ok());
}

#[test]
fn one_connection_cannot_hold_more_leases_than_there_may_be_clients() {
    let (_store, server) = serve(pair(), Server::builder().max_clients(2));
    let mut raw = Raw::connect(server.address());
    let plan = Some(crate::raw::Plan { samples: 9, batch_size: 1, epochs: 1, ..<_>::default() });
    let mut take = |worker| {
        let request = crate::raw::TakeRequest { worker, plan, ..<_>::default() };
        raw.runtime.block_on(raw.stub.take(request)).map(drop)
    };
    assert_status(take(0), "invalid", "id is 0");
    [1, 2, 1].into_iter().try_for_each(&mut take).unwrap();
    assert_status(take(3), "busy", "limit of 2 workers");
}

#[test]
fn a_connection_that_makes_no_call_is_closed_and_a_client_is_not() {
    let server = Server::builder().idle_timeout(Duration::from_secs(1)).start().unwrap();
    let mut client = hasty(&server).unwrap();
    let mut mute = TcpStream::connect(server.address()).unwrap();
    mute.set_read_timeout(Some(HANG)).unwrap();
    mute.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(client.stats().unwrap().clients, 1);
}

#[test]
fn a_limit_out_of_range_is_refused_by_name() {
    let builder = Server::builder;
    for (builder, name) in [
        (builder().max_message_bytes(1000), "max_message_bytes"),
        (builder().max_bytes_in_flight(u64::MAX), "max_bytes_in_flight"),
        (builder().max_pushes(0), "max_pushes"),
        (builder().max_clients(usize::MAX), "max_clients"),
        (builder().idle_timeout(Duration::MAX), "idle_timeout"),
        (builder().lease_timeout(Duration::ZERO), "lease_timeout"),
        (builder().mode(paceline::pod::Mode::sync(0)), "sync"),
    ] {
        assert_refused(builder.start(), Setting, name);
    }
}

#[test]
fn silent_connections_are_capped_and_the_oldest_makes_room_for_a_client() {
    let server = Server::builder().max_clients(2).idle_timeout(2 * HANG).start().unwrap();
    let mut first = hasty(&server).unwrap();
    let mutes: Vec<_> = (0..257).map(|_| TcpStream::connect(server.address()).unwrap()).collect();
    let _second = hasty(&server).unwrap();
    let is_closed = |mut mute: &TcpStream, patience| {
        mute.set_read_timeout(Some(patience)).unwrap();
        mute.read_to_end(&mut Vec::new()).is_ok()
    };
    assert!(is_closed(&mutes[0], HANG) && !is_closed(&mutes[1], Duration::from_millis(50)));
    assert_eq!(first.stats().unwrap().clients, 2);
}

#[test]
fn keys_floors_and_sources_are_limited() {
    let (store, server) = serve(pair(), Server::builder());
    let mut raw = Raw::connect(server.address());
    let mut push = |keys: &[(u64, u64)], floors: &[(u64, u64)]| {
        let wire = |&(source, number): &(u64, u64)| Key { source, number };
        let mut request = header([floats("a", 2)], 8);
        let header = request.header.as_mut().unwrap();
        header.keys = keys.iter().map(wire).collect();
        header.floors = floors.iter().map(wire).collect();
        raw.push(vec![request])
    };
    let keys: Vec<_> = (0..4097).map(|number| (0, number)).collect();
    assert_status(push(&keys, &[]), "too-large", "4097 keys");
    assert_status(push(&[], &keys[..17]), "too-large", "17 floors");
    push(&keys[..4096], &keys[..16]).unwrap();

    store.prepare().keys((1..65_535).map(|source| (source, 0))).commit().unwrap();
    push(&[(65_535, 0)], &[(65_535, 0)]).unwrap();
    assert_status(push(&[(65_536, 0)], &[]), "too-large", "65537 sources");
    assert_status(push(&[], &[(65_536, 1)]), "too-large", "65537 sources");
    assert_eq!(push(&[(7, 1)], &[]).unwrap().receipt.unwrap().version, 4);
}

#[test]
fn a_worker_whose_connection_has_closed_makes_room_for_its_replacement() {
    let (_store, server) = serve(pair(), Server::builder().max_clients(1).lease_timeout(2 * HANG));
    let mut raw = Raw::connect(server.address());
    let plan = Some(crate::raw::Plan { samples: 9, batch_size: 1, epochs: 1, ..<_>::default() });
    let request = crate::raw::TakeRequest { worker: 1, plan, ..<_>::default() };
    raw.runtime.block_on(raw.stub.take(request)).unwrap();
    drop(raw);
    eventually(|| server.stats().clients == 0);
    let lease = hasty(&server).unwrap().take().unwrap().unwrap();
    assert_eq!((lease.batch().number(), server.stats().failures), (0, 1));
}
