//! Trains a classifier from several threads in one pod, while another thread evaluates it.
//!
//! This file is the tutorial. `cargo run --release --example train -- --help` lists the
//! options.

mod data;
mod flags;
mod model;
mod options;
mod report;
mod summary;
#[cfg(test)]
mod tests;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use clap::Parser;
use paceline::BoxError;
use paceline::checkpoint::{self, Folder};
use paceline::monitor::{Monitor, Report};
use paceline::optim::{AdamW, Schedule};
use paceline::pod::{Pod, Worker};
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
    let data = Arc::new(Dataset::load(flags.data.as_deref())?);
    let (mode, epochs) = (options.mode(), flags.epochs.into());

    let store = model::new(&data, flags.seed)
        .optimizer(AdamW::new(flags.learning_rate))
        .schedule(Schedule::cosine(mode.steps(data.batches_an_epoch(), epochs), 0.01))
        .build()?;
    let shards = Shards::builder(data.train.len())
        .fingerprint(data.fingerprint())
        .batch_size(BATCH)
        .seed(flags.seed)
        .epochs(epochs)
        .workers(options.workers.into());
    let pod = Pod::builder(&store, shards)
        .mode(mode)
        .checkpoints(flags.checkpoint.as_ref().map(Folder::new))
        .build()?;
    on_start(&pod)?;

    // The monitor samples the pod once a second, from a thread of its own.
    let monitor = Monitor::builder().pod(&pod).build()?;
    let _server = options.metrics.as_ref().map(|at| report::serve(&monitor, at)).transpose()?;

    // A worker takes a batch, reads its snapshot, fills in the gradient, and commits.
    let (dataset, fault) = (data.clone(), options.fail_worker.clone());
    let work = move |worker: &mut Worker| {
        let (mut mlp, mut samples) = (Mlp::default(), Samples::default());
        while let Some(mut lease) = worker.take()? {
            let (batch, snapshot, gradients) = lease.parts();
            fault.iter().for_each(|fault| fault.strike(worker, snapshot.version()));
            dataset.gather(batch.samples(), &mut samples);
            mlp.gradient(model::weights(snapshot)?, &samples, gradients.get_disjoint_mut(TENSORS)?);
            worker.commit(lease)?;
        }
        Ok(())
    };

    // The evaluator reads whole versions while the workers go on, and slows none of them.
    let evaluate = || -> Result<(u64, f64)> {
        let snapshot = store.snapshot();
        Ok((snapshot.version(), Mlp::default().accuracy(model::weights(&snapshot)?, &data.test)))
    };

    let (before, start) = (report::samples(&pod), Instant::now());
    let timed = || pod.run(work).map(|()| start.elapsed().as_secs_f64());
    let seconds = report::follow(&pod, !flags.json, evaluate, timed);
    monitor.sample();

    let finish = |seconds| {
        if let Some(file) = &flags.export {
            checkpoint::export(&store.snapshot(), file)?;
        }
        report::summary(&pod, evaluate()?.1, seconds, before)
    };
    Ok((seconds.map_err(BoxError::from).and_then(finish), monitor.report()))
}

/// The batches in flight are finished and the pod saves. A second Ctrl-C ends the process at once.
fn stop_on_ctrl_c(pod: &Pod) -> Result<()> {
    let mut pod = Some(pod.clone());
    Ok(ctrlc::set_handler(move || pod.take().unwrap_or_else(|| std::process::exit(130)).stop())?)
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
    if let Err(error) = train(&options, stop_on_ctrl_c).and_then(show) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
