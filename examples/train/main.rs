//! Trains a classifier from several threads in one pod, and validates it after each epoch.
//!
//! This file is the tutorial. `cargo run --release --example train -- --help` lists the
//! options.

mod data;
mod flags;
mod model;
mod operation;
mod options;
mod report;
mod summary;
#[cfg(test)]
mod tests;
mod validation;

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use paceline::BoxError;
use paceline::checkpoint;
use paceline::monitor::{Monitor, Report};
use paceline::optim::{AdamW, Schedule};
use paceline::params::StoreBuilder;
use paceline::pod::{Every, Phase, Pod, Worker};
use paceline::shards::Shards;

use data::{BATCH, Dataset, Samples};
use model::{Mlp, TENSORS};
use options::Options;
use summary::Summary;

type Result<T> = std::result::Result<T, BoxError>;

/// Once the run has begun there is a report, whether or not it ends well.
fn train(
    options: &Options,
    on_start: impl FnOnce(&Pod) -> Result<()>,
) -> Result<(Result<Summary>, Report)> {
    options.check()?;
    let flags = &options.flags;
    let export = flags.export()?;
    let data = Arc::new(Dataset::load(flags.data.as_deref())?);
    let (mode, epochs) = (options.mode(), flags.epochs.into());

    let weights = match &options.start_from {
        Some(file) => new_stage(file, &data)?,
        None => model::new(&data, flags.seed),
    };
    let store = weights
        .optimizer(AdamW::new(flags.learning_rate))
        .schedule(Schedule::cosine(mode.steps(data.batches_an_epoch(), epochs), 0.01))
        .build()?;
    let shards = Shards::builder(data.train.len())
        .fingerprint(data.fingerprint())
        .batch_size(BATCH)
        .seed(flags.seed)
        .epochs(epochs)
        .workers(options.workers.into());
    let mut pod = operation::checkpoints(Pod::builder(&store, shards).mode(mode), flags, &data);

    // The hook sees exactly the weights at the end of each epoch, in every mode.
    if let Some(validation) = options.validation() {
        let data = data.clone();
        pod = pod.hook(Every::Epoch, move |at| validation.run(at, &data.test));
    }
    let pod = pod.build()?;
    on_start(&pod)?;

    // The monitor samples the pod once a second, from a thread of its own.
    let monitor = Monitor::builder().pod(&pod).build()?;
    let _server = options.metrics.as_ref().map(|at| report::serve(&monitor, at)).transpose()?;

    // A worker takes a batch, reads its snapshot, fills in the gradient, and commits.
    let (dataset, fault) = (data.clone(), options.fail_worker.clone());
    let work = move |worker: &mut Worker| {
        let (mut mlp, mut samples) = (Mlp::default(), Samples::default());
        while let Some(mut lease) = worker.take()? {
            let (batch, snapshot, mut update) = lease.split();
            fault.iter().for_each(|fault| fault.strike(worker, snapshot.version()));
            dataset.gather(batch.samples(), &mut samples);
            let weights = model::weights(snapshot)?;
            update.figure("loss", mlp.loss(weights, &samples).into())?;
            worker.enter(Phase::Backward);
            mlp.backward(weights, &samples, update.gradients_mut(TENSORS)?);
            worker.commit(lease)?;
        }
        Ok(())
    };

    let (before, start) = (report::samples(&pod), Instant::now());
    let timed = || (pod.run(work), start.elapsed().as_secs_f64());
    let (ended, seconds) = report::follow(&pod, !flags.json, timed);
    monitor.sample();

    let finished = operation::finish(&pod, ended, export.as_ref());
    let summary = finished.and_then(|()| report::summary(&pod, &data.test, seconds, before));
    Ok((summary, monitor.report()))
}

/// The weights in `file`, with no optimizer state, settings or progress, if they fit `data`.
fn new_stage(file: &Path, data: &Dataset) -> Result<StoreBuilder> {
    let weights = checkpoint::load(file)?.new_stage();
    let store = model::new(data, 0).build()?;
    store.restore(weights.clone()).map_err(|error| format!("{}: {error}", file.display()))?;
    Ok(weights)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let show = |(summary, report): (Result<Summary>, Report)| {
        match &summary {
            Ok(summary) if options.flags.json => {
                println!("{}", summary.json());
                eprintln!("{report}");
            }
            Ok(summary) => println!("{summary}\n{report}"),
            Err(_) => eprintln!("{report}"),
        }
        summary
    };
    if let Err(error) = train(&options, operation::stop_on_signals).and_then(show) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
