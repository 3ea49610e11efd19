//! Trains a classifier from several processes, through a parameter server.
//!
//! With no `--connect`, this process hosts the server and is its first worker. With it, this is one
//! more worker, of such a process or of `paceline-server`.

#[path = "../../../examples/train/data.rs"]
mod data;
#[path = "../../../examples/train/flags.rs"]
mod flags;
#[path = "../../../examples/train/model.rs"]
#[allow(dead_code, reason = "the weights come from a client, not from a snapshot")]
mod model;
#[path = "../../../examples/train/summary.rs"]
mod summary;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use paceline::BoxError;
use paceline::checkpoint::{self, Folder};
use paceline::optim::{AdamW, Schedule};
use paceline::params::Store;
use paceline::pod::{Commit, Pod};
use paceline::shards::Shards;
use paceline_grpc::{Client, ClientBuilder, Plan, Server, Weights};

use data::{BATCH, Dataset, Samples};
use flags::Flags;
use model::{Mlp, TENSORS};
use summary::Summary;

type Result<T> = std::result::Result<T, BoxError>;

/// Trains an MLP with one hidden layer of 256, as one worker of a parameter server.
///
/// With no --data it learns the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
#[derive(Debug, Parser)]
#[command(name = "train_grpc")]
struct Options {
    #[command(flatten)]
    flags: Flags,

    /// The server to work for, which sets the learning rate and saves the checkpoints
    #[arg(long, value_name = "HOST:PORT")]
    #[arg(conflicts_with_all = ["learning_rate", "checkpoint", "listen"])]
    connect: Option<String>,

    /// The loopback address of the server that this process hosts
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:0")]
    listen: SocketAddr,

    /// A file that holds the server's token
    #[arg(long, value_name = "FILE", requires = "connect")]
    token_file: Option<PathBuf>,

    /// Speak TLS, and trust the certificates of this PEM file
    #[arg(long, value_name = "FILE", requires = "connect")]
    tls_authority: Option<PathBuf>,

    /// How often a call is tried again. With 10, the server may be away for about 20 s
    #[arg(long, default_value_t = 3)]
    retries: u32,
}

/// A worker takes a batch, computes its gradient on the weights that came with it, and commits.
fn work(options: &Options, data: &Dataset, client: ClientBuilder) -> Result<Summary> {
    let flags = &options.flags;
    let plan = Plan::new(data.train.len())
        .fingerprint(data.fingerprint())
        .batch_size(BATCH)
        .seed(flags.seed)
        .epochs(flags.epochs.into());
    let mut client = client.retries(options.retries).plan(plan).connect()?;
    let untrained = model::new(data, flags.seed).build()?;
    client.initialize(&untrained.snapshot())?;

    let mut gradients = untrained.new_gradients()?;
    let (mut mlp, mut batch, mut samples) = (Mlp::default(), Samples::default(), 0);
    let start = Instant::now();
    while let Some(lease) = client.take()? {
        data.gather(lease.batch().samples(), &mut batch);
        let mut out = gradients.get_disjoint_mut(TENSORS)?;
        mlp.gradient(weights(client.pulled())?, &batch, out.each_mut().map(|it| &mut **it));
        let commit = client.commit(lease, TENSORS.into_iter().zip(&out))?;
        samples += if matches!(commit, Commit::Applied | Commit::Held) { batch.len() } else { 0 };
    }
    let (seconds, stats) = (start.elapsed().as_secs_f64(), client.stats()?);

    let last = client.pull()?;
    if let Some(file) = &flags.export {
        let add = |builder: paceline::params::StoreBuilder, name| -> Result<_> {
            Ok(builder.tensor(name, last.shape(name)?, last.get(name)?))
        };
        checkpoint::export(
            &last.names().try_fold(Store::builder(), add)?.build()?.snapshot(),
            file,
        )?;
    }
    Ok(Summary {
        accuracy: mlp.accuracy(weights(last)?, &data.test),
        seconds,
        samples: samples as u64,
        version: last.version(),
        checksum: model::checksum(weights(last)?),
        failures: stats.failures as usize,
        finished: stats.batches_done == stats.batches,
    })
}

fn weights(pulled: &Weights) -> Result<model::Weights<'_>> {
    let [w1, b1, w2, b2] = TENSORS.map(|name| pulled.get(name));
    Ok([w1?, b1?, w2?, b2?])
}

/// Embeds a server for a pod of its own, and works for it.
fn host(options: &Options, data: &Dataset) -> Result<Summary> {
    let (flags, epochs) = (&options.flags, options.flags.epochs.into());
    let store = model::new(data, flags.seed)
        .optimizer(AdamW::new(flags.learning_rate))
        .schedule(Schedule::cosine(data.batches_an_epoch() * epochs, 0.01))
        .build()?;
    let shards = Shards::builder(data.train.len()).fingerprint(data.fingerprint());
    let pod = Pod::builder(&store, shards.batch_size(BATCH).seed(flags.seed).epochs(epochs))
        .checkpoints(flags.checkpoint.as_ref().map(Folder::new))
        .build()?;
    let server = Server::builder().pod(&pod).listen(options.listen).start()?;
    if !flags.json {
        eprintln!("more workers can join with --connect {}", server.address());
    }
    let mut running = Some(pod.clone());
    ctrlc::set_handler(move || running.take().unwrap_or_else(|| std::process::exit(130)).stop())?;

    let summary = work(options, data, Client::builder(server.address()));
    // The other workers still want the final weights.
    let end = Instant::now() + Duration::from_secs(30);
    while server.stats().clients > 0 && Instant::now() < end {
        std::thread::sleep(Duration::from_millis(10));
    }
    server.shutdown();
    pod.shutdown()?;
    summary
}

fn train(options: &Options) -> Result<Summary> {
    let data = Dataset::load(options.flags.data.as_deref())?;
    let Some(address) = &options.connect else { return host(options, &data) };
    let read = |file: &PathBuf| {
        std::fs::read_to_string(file).map_err(|error| format!("{}: {error}", file.display()))
    };
    let mut client = Client::builder(address);
    if let Some(file) = &options.token_file {
        client = client.token(read(file)?.trim());
    }
    if let Some(file) = &options.tls_authority {
        client = client.tls(read(file)?);
    }
    work(options, &data, client)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let summary = train(&options).inspect_err(|error| eprintln!("error: {error}"));
    let Ok(summary) = summary else { return ExitCode::FAILURE };
    println!("{}", if options.flags.json { summary.json() } else { summary.to_string() });
    ExitCode::SUCCESS
}
