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
#[path = "../../../examples/train/operation.rs"]
mod operation;
#[path = "../../../examples/train/summary.rs"]
mod summary;
#[path = "../src/cli/text.rs"]
mod text;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use paceline::BoxError;
use paceline::checkpoint::Export;
use paceline::optim::{AdamW, Schedule, Sgd};
use paceline::params::Store;
use paceline::pod::{Commit, Pod};
use paceline::shards::Shards;
use paceline_grpc::{Client, ClientBuilder, Plan, Server, Weights};

use data::{BATCH, Dataset, Samples};
use flags::Flags;
use model::{Mlp, TENSORS};
use summary::Summary;
use text::read_text;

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
fn work(options: &Options, data: &Dataset, client: ClientBuilder) -> Result<(Summary, Client)> {
    let flags = &options.flags;
    let plan = Plan::new(data.train.len())
        .fingerprint(data.fingerprint())
        .data_hash(u64::from_str_radix(&data.checksum(), 16)?)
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
        let loss =
            mlp.gradient(weights(client.pulled())?, &batch, out.each_mut().map(|it| &mut **it));
        let update = client.update(lease).gradients(TENSORS.into_iter().zip(&out));
        let commit = update.figure("loss", loss.into()).commit()?;
        samples += if matches!(commit, Commit::Applied | Commit::Held) { batch.len() } else { 0 };
    }
    let (seconds, stats) = (start.elapsed().as_secs_f64(), client.stats()?);

    let last = client.pull()?;
    let summary = Summary {
        accuracy: mlp.accuracy(weights(last)?, &data.test),
        seconds,
        samples: samples as u64,
        version: last.version(),
        checksum: model::checksum(weights(last)?),
        failures: stats.failures as usize,
        finished: stats.batches_done == stats.batches,
    };
    Ok((summary, client))
}

fn export_pulled(pulled: &Weights, export: &Export) -> Result<()> {
    let mut store = Store::builder();
    for name in pulled.names() {
        store = store.tensor_bytes(
            name,
            pulled.shape(name)?,
            pulled.data_type(name)?,
            pulled.tensor_bytes(name)?,
        );
    }
    Ok(export.write(&store.optimizer(Sgd::new(0.0)).build()?.snapshot())?)
}

fn weights(pulled: &Weights) -> Result<model::Weights<'_>> {
    let [w1, b1, w2, b2] = TENSORS.map(|name| pulled.get(name));
    Ok([w1?, b1?, w2?, b2?])
}

/// Embeds a server for a pod of its own, and works for it.
fn host(options: &Options, data: &Dataset, export: Option<&Export>) -> Result<Summary> {
    let (flags, epochs) = (&options.flags, options.flags.epochs.into());
    let store = model::new(data, flags.seed)
        .optimizer(AdamW::new(flags.learning_rate))
        .schedule(Schedule::cosine(data.batches_an_epoch() * epochs, 0.01))
        .build()?;
    let shards = Shards::builder(data.train.len()).fingerprint(data.fingerprint());
    let pod = Pod::builder(&store, shards.batch_size(BATCH).seed(flags.seed).epochs(epochs));
    let pod = operation::checkpoints(pod, flags, data).build()?;
    pod.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    operation::stop_on_signals(&pod)?;
    let server = Server::builder().pod(&pod).listen(options.listen).start()?;
    if !flags.json {
        eprintln!("more workers can join with --connect {}", server.address());
    }

    let summary =
        work(options, data, Client::builder(server.address())).map(|(summary, _)| summary);
    // The other workers still want the final weights.
    let end = Instant::now() + Duration::from_secs(30);
    while server.stats().clients > 0 && Instant::now() < end {
        std::thread::sleep(Duration::from_millis(10));
    }
    server.shutdown();
    let written = operation::finish(&pod, pod.shutdown(), export);
    // What ended the work comes before any failure to save it.
    match (summary, written) {
        (Err(first), Err(second)) => Err(format!("{first}; and then {second}").into()),
        (summary, written) => written.and(summary),
    }
}

fn train(options: &Options) -> Result<Summary> {
    let export = options.flags.export()?;
    let data = Dataset::load(options.flags.data.as_deref())?;
    let Some(address) = &options.connect else { return host(options, &data, export.as_ref()) };
    let mut client = Client::builder(address);
    if let Some(file) = &options.token_file {
        client = client.token(read_text(file)?.trim());
    }
    if let Some(file) = &options.tls_authority {
        client = client.tls(read_text(file)?);
    }
    let (summary, client) = work(options, &data, client)?;
    if summary.finished && summary.samples == 0 {
        eprintln!(
            "warning: the server's run had no batch left; it needs more epochs or a new stage"
        );
    }
    export.iter().try_for_each(|export| export_pulled(client.pulled(), export))?;
    Ok(summary)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let summary = train(&options).inspect_err(|error| eprintln!("error: {error}"));
    let Ok(summary) = summary else { return ExitCode::FAILURE };
    println!("{}", if options.flags.json { summary.json() } else { summary.to_string() });
    ExitCode::SUCCESS
}
