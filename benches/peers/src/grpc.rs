//! The parameter server, against the socket and the gRPC call beneath it. Both ends are threads of
//! this process, on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use paceline::optim::{AdamW, Optimizer, Sgd};
use paceline::params::Store;
use paceline::pod::Pod;
use paceline::shards::Shards;
use paceline_grpc::{Client, Plan, Server};
use tonic::transport::Endpoint;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::Result;
use crate::measure::{race, repeat, seconds};
use crate::optim::random;
use crate::report::{Report, Target};

fn store(len: usize, rule: impl Into<Optimizer>) -> Result<Store> {
    Ok(Store::builder().tensor("w", [len], random(len)).optimizer(rule).build()?)
}

/// The push includes its step of plain SGD.
pub fn large(report: &mut Report) -> Result {
    const LEN: usize = 16_000_000;
    let (store, gradient) = (store(LEN, Sgd::new(1e-3))?, random(LEN));
    let server = Server::builder().store(&store).start()?;
    let mut pusher = Client::builder(server.address()).connect()?;
    let mut puller = Client::builder(server.address()).connect()?;

    // The socket moves as many bytes from one buffer into another, and the receiver says when.
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (mut near, mut far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    std::thread::spawn(move || {
        let mut bytes = vec![0; 4 * LEN];
        while far.read_exact(&mut bytes).and_then(|()| far.write_all(&[0])).is_ok() {}
    });
    let bytes = vec![1; 4 * LEN];

    let mut pull = || {
        store.push([("w", &gradient)]).unwrap();
        seconds(|| _ = puller.pull().unwrap())
    };
    let [pushed, pulled, raw] = race([
        &mut repeat(|| pusher.push([("w", &gradient)]).unwrap()),
        &mut |count| (0..count).map(|_| pull()).sum(),
        &mut repeat(|| near.write_all(&bytes).and_then(|()| near.read_exact(&mut [0])).unwrap()),
    ]);
    report.time("gRPC push, 64 MB", pushed, "a raw socket", raw, Target::Within(3.0));
    report.time("gRPC pull, 64 MB", pulled, "a raw socket", raw, Target::Within(3.0));
    Ok(())
}

/// The empty call is a health check, from a bare tonic client to the same server.
pub fn small(report: &mut Report) -> Result {
    let (store, gradient) = (store(256, AdamW::new(1e-3))?, random(256));
    let server = Server::builder().store(&store).start()?;
    let mut client = Client::builder(server.address()).connect()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let endpoint = Endpoint::from_shared(format!("http://{}", server.address()))?;
    let mut bare = HealthClient::new(runtime.block_on(endpoint.connect())?);

    let [pushed, empty] = race([
        &mut repeat(|| client.push([("w", &gradient)]).unwrap()),
        &mut repeat(|| runtime.block_on(bare.check(HealthCheckRequest::default())).unwrap()),
    ]);
    report.time("gRPC push, 256 values", pushed, "an empty call", empty, Target::Within(1.5));
    Ok(())
}

/// What a batch costs under AdamW when four workers compute nothing: the server's top rate.
pub fn batches(report: &mut Report) -> Result {
    const WORKERS: u64 = 4;
    for (len, size) in [(200_000, "200k"), (16_000_000, "16M")] {
        let (served, gradient) = (store(len, AdamW::new(1e-3))?, random(len));
        let server = Server::builder().store(&served).start()?;
        let connect = |_| Client::builder(server.address()).plan(Plan::new(1 << 40)).connect();
        let mut clients = (0..WORKERS).map(connect).collect::<paceline_grpc::Result<Vec<_>>>()?;
        let work = |client: &mut Client, count| {
            for _ in 0..count {
                let lease = client.take().unwrap().unwrap();
                client.commit(lease, [("w", &gradient)]).unwrap();
            }
        };
        let mut together = |count| {
            std::thread::scope(|scope| {
                clients.iter_mut().for_each(|client| _ = scope.spawn(move || work(client, count)));
            });
        };

        let pod = Pod::builder(&store(len, AdamW::new(1e-3))?, Shards::builder(1 << 40)).build()?;
        let mut worker = pod.join(0)?;
        let [remote, local] = race([
            &mut |count| seconds(|| together(count)) / WORKERS as f64,
            &mut repeat(|| {
                let mut lease = worker.take().unwrap().unwrap();
                lease.gradients_mut().as_mut_slice().copy_from_slice(&gradient);
                worker.commit(lease).unwrap()
            }),
        ]);
        let work = format!("gRPC take and commit, {size} parameters");
        report.time(&work, remote, "a local worker", local, Target::None);
    }
    Ok(())
}
