//! The server and the client, through their public API and as real processes, on loopback.

mod batches;
mod binary;
mod files;
mod limits;
#[path = "../../../../tests/support/listing.rs"]
mod listing;
mod malformed;
mod older;
mod process;
mod proxy;
mod python;
mod raw;
mod retries;
mod rules;
mod security;
mod settings;
mod sources;
mod steering;
mod store;
mod training;
mod transfers;
mod updates;

// The trainer's own data and model, for the run in one process that others are compared with.
#[path = "../../../../examples/train/data.rs"]
#[allow(dead_code, reason = "the tests need only part of it")]
mod data;
#[path = "../../../../examples/train/model.rs"]
mod model;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use paceline::optim::Sgd;
use paceline::params::{Store, StoreBuilder};
use paceline_grpc::{Client, ErrorKind, Plan, Server, ServerBuilder};

type Result<T> = std::result::Result<T, paceline::BoxError>;

/// Long enough for any machine. It only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(120);
/// Floats in a mebibyte.
const MEBI: usize = 1 << 18;

/// Tensors "a" and "b" of two zeros each, under plain SGD at rate 1: a push subtracts.
fn pair() -> StoreBuilder {
    Store::builder().tensor("a", [2], [0.0; 2]).tensor("b", [2], [0.0; 2]).optimizer(Sgd::new(1.0))
}

/// `pair`, with a tensor "big" of so many zeros.
fn with_big(len: usize) -> StoreBuilder {
    pair().tensor("big", [len], vec![0.0; len])
}

fn serve(tensors: StoreBuilder, builder: ServerBuilder) -> (Store, Server) {
    let store = tensors.build().unwrap();
    let server = builder.store(&store).start().unwrap();
    (store, server)
}

fn connect(server: &Server) -> Client {
    Client::builder(server.address()).connect().unwrap()
}

fn worker(server: &Server, plan: Plan) -> Client {
    Client::builder(server.address()).plan(plan).connect().unwrap()
}

fn values(store: &Store, tensor: &str) -> Vec<f32> {
    store.snapshot().get(tensor).unwrap().to_vec()
}

#[track_caller]
fn assert_refused<T: Debug>(result: paceline_grpc::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Waits for what another process or a timer of the server's brings about.
#[track_caller]
fn eventually(mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < HANG, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}
