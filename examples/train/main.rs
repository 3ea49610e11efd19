//! Trains a classifier from several threads through one store, while another thread evaluates it.
//!
//! This file is the tutorial. `cargo run --release --example train -- --help` lists the
//! options.

mod data;
mod model;
mod options;
mod report;
mod resume;
#[cfg(test)]
mod tests;

use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use paceline::checkpoint::{self, Checkpoint, Folder, Saver};
use paceline::optim::{AdamW, Schedule};

use data::{Batches, Dataset};
use model::{Mlp, TENSORS};
use options::Options;
use report::{Progress, Summary};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn train(options: &Options) -> Result<Summary> {
    let data = Dataset::load(options.data.as_deref())?;
    let batches = u64::from(options.epochs) * data.batches_an_epoch();

    let folder = options.checkpoint.as_ref().map(Folder::new);
    let run = resume::describe(options, &data);
    let store = resume::saved_or_new(folder.as_ref(), &run, || model::new(&data, options.seed))?
        .optimizer(AdamW::new(options.learning_rate))
        .schedule(Schedule::cosine(batches, 0.01))
        .build()?;
    let describe = move |checkpoint: Checkpoint<'static>| checkpoint.metadata(resume::KEY, &run);
    let saver = folder.map(|folder| folder.watch_with(&store, describe)).transpose()?;

    // Each push carries its batch's number as a key, so the ledger says what a resumed run has left.
    // Relaxed: the counter only deals out batch numbers.
    let (next, done) = (AtomicU64::new(0), store.snapshot().ledger().clone());
    let take_batch = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers.take_while(|&n| n < batches).find(|&n| !done.contains((0, n)))
    };

    // A worker reads the newest weights, computes a gradient on them, and pushes it.
    let work = |rank: u16| -> Result<usize> {
        let mut worker = store.worker(format!("worker-{rank}"))?;
        let mut gradients = store.gradients()?;
        let (mut mlp, mut order) = (Mlp::default(), Batches::new(&data, options.seed));
        let mut samples = 0;
        while let Some(number) = take_batch() {
            let batch = order.batch(number);
            let weights = model::weights(worker.pull())?;
            mlp.gradient(weights, batch, gradients.get_disjoint_mut(TENSORS)?);
            worker.prepare().gradients(&gradients).keys([(0, number)]).commit()?;
            saver.as_ref().map_or(Ok(()), Saver::check)?;
            samples += batch.len();
        }
        Ok(samples)
    };

    // The evaluator reads whole versions while the workers go on, and slows none of them.
    let evaluate = || -> Result<(u64, f64)> {
        let snapshot = store.snapshot();
        Ok((snapshot.version(), Mlp::default().accuracy(model::weights(&snapshot)?, &data.test)))
    };

    let progress = Progress::new(batches, !options.json);
    let start = Instant::now();
    let (samples, seconds) = thread::scope(|scope| -> Result<(usize, Duration)> {
        let _evaluator = progress.follow(scope, || store.version(), evaluate);
        let workers: Vec<_> = (0..options.workers).map(|i| scope.spawn(move || work(i))).collect();
        let samples = workers.into_iter().map(|worker| worker.join().expect("a worker panicked"));
        Ok((samples.sum::<Result<usize>>()?, start.elapsed()))
    })?;

    saver.map(Saver::finish).transpose()?;
    if let Some(file) = &options.export {
        checkpoint::export(&store.snapshot(), file)?;
    }
    let (version, accuracy) = evaluate()?;
    let checksum = model::checksum(model::weights(&store.snapshot())?);
    Ok(Summary { accuracy, seconds: seconds.as_secs_f64(), samples, version, checksum })
}

fn main() -> ExitCode {
    let options = Options::parse();
    match train(&options) {
        Ok(summary) if options.json => println!("{}", summary.json()),
        Ok(summary) => println!("{summary}"),
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
