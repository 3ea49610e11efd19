//! Trains a candle model from several threads, each with a replica of one store.
//!
//! `cargo run --release -p paceline-candle --example train_candle -- --help` lists the options.

#[path = "../../../examples/train/data.rs"]
mod data;
#[path = "../../../examples/train/flags.rs"]
mod flags;
#[path = "../../../examples/train/operation.rs"]
mod operation;
#[path = "../../../examples/train/summary.rs"]
mod summary;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Linear, VarBuilder, VarMap, linear, loss};
use clap::{Parser, value_parser};
use paceline::BoxError;
use paceline::optim::{AdamW, Schedule};
use paceline::pod::{Mode, Pod, Worker};
use paceline::shards::Shards;
use paceline_candle::{Replica, store_builder};

use data::{BATCH, Dataset, Samples};
use summary::Summary;

type Result<T> = std::result::Result<T, BoxError>;

const HIDDEN: usize = 256;

/// Trains a candle MLP with one hidden layer of 256, from several threads, in a paceline pod.
///
/// With no --data it learns the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0).
#[derive(Debug, Parser)]
#[command(name = "train_candle")]
struct Options {
    #[command(flatten)]
    flags: flags::Flags,

    /// Threads that compute gradients
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u16).range(1..=1024))]
    workers: u16,
}

/// An ordinary candle model, with the variables that it was built on.
struct Model {
    vars: VarMap,
    fc1: Linear,
    fc2: Linear,
}

impl Model {
    fn new(data: &Dataset) -> Result<Self> {
        let vars = VarMap::new();
        let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
        let fc1 = linear(data.features, HIDDEN, builder.pp("fc1"))?;
        let fc2 = linear(HIDDEN, data.classes, builder.pp("fc2"))?;
        Ok(Self { vars, fc1, fc2 })
    }

    /// Draws the weights again, as candle's generator for the CPU takes no seed.
    fn seeded(mut self, seed: u64) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(seed);
        for (name, layer) in [("fc1", &self.fc1), ("fc2", &self.fc2)] {
            let (outputs, inputs) = layer.weight().dims2()?;
            let draws =
                (0..outputs * inputs).map(|_| (2.0 * rng.f32() - 1.0) / (inputs as f32).sqrt());
            let weight = Tensor::from_iter(draws, &Device::Cpu)?.reshape((outputs, inputs))?;
            self.vars.set_one(format!("{name}.weight"), weight)?;
            let bias = Tensor::zeros(outputs, DType::F32, &Device::Cpu)?;
            self.vars.set_one(format!("{name}.bias"), bias)?;
        }
        Ok(self)
    }

    /// The logits of `samples`, and their labels.
    fn forward(&self, samples: &Samples) -> Result<(Tensor, Tensor)> {
        let pixels =
            Tensor::new(&samples.pixels[..], &Device::Cpu)?.reshape((samples.len(), ()))?;
        let labels = Tensor::new(&samples.labels[..], &Device::Cpu)?.to_dtype(DType::U32)?;
        Ok((self.fc2.forward(&self.fc1.forward(&pixels)?.relu()?)?, labels))
    }

    fn accuracy(&self, samples: &Samples) -> Result<f64> {
        let (logits, labels) = self.forward(samples)?;
        Ok(logits.argmax(1)?.eq(&labels)?.to_dtype(DType::F64)?.mean_all()?.to_scalar()?)
    }
}

/// One thread's part: a model of its own, refreshed for each batch.
fn work(worker: &mut Worker, data: &Dataset) -> Result<()> {
    let (model, mut samples) = (Model::new(data)?, Samples::default());
    let mut replica = Replica::new(&model.vars, worker.pod().store())?;
    while let Some(mut lease) = worker.take()? {
        let (batch, snapshot, mut update) = lease.split();
        replica.refresh(snapshot)?;
        data.gather(batch.samples(), &mut samples);
        let (logits, labels) = model.forward(&samples)?;
        let loss = loss::cross_entropy(&logits, &labels)?;
        replica.fill_update(&mut update, &loss.backward()?)?;
        update.figure("loss", loss.to_scalar::<f32>()?.into())?;
        worker.commit(lease)?;
    }
    Ok(())
}

fn train(options: &Options, on_start: impl FnOnce(&Pod) -> Result<()>) -> Result<Summary> {
    let Options { flags, workers } = options;
    let export = flags.export()?;
    let data = Arc::new(Dataset::load(flags.data.as_deref())?);
    let (model, epochs) = (Model::new(&data)?.seeded(flags.seed)?, u64::from(flags.epochs));
    let store = store_builder(&model.vars)?
        .optimizer(AdamW::new(flags.learning_rate))
        .schedule(Schedule::cosine(data.batches_an_epoch() * epochs, 0.01))
        .build()?;

    let shards = Shards::builder(data.train.len()).batch_size(BATCH).workers((*workers).into());
    let shards = shards.epochs(epochs).seed(flags.seed).fingerprint(data.fingerprint());
    let pod = Pod::builder(&store, shards).mode(Mode::asynchronous());
    let pod = operation::checkpoints(pod, flags, &data).build()?;
    pod.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    on_start(&pod)?;

    let counted = || pod.workers().iter().map(|worker| worker.shard.samples).sum::<u64>();
    let (before, start, shared) = (counted(), Instant::now(), data.clone());
    let ended = pod.run(move |worker| work(worker, &shared));
    let seconds = start.elapsed().as_secs_f64();
    operation::finish(&pod, ended, export.as_ref())?;

    // A new replica starts at the current version, so this brings the result into `model`.
    Replica::new(&model.vars, &store)?;
    let (snapshot, mut checksum) = (store.snapshot(), crc32fast::Hasher::new());
    for tensor in snapshot.tensors() {
        checksum.update(snapshot.tensor_bytes(tensor.id())?);
    }
    Ok(Summary {
        accuracy: model.accuracy(&data.test)?,
        seconds,
        samples: counted() - before,
        version: snapshot.version(),
        checksum: checksum.finalize(),
        failures: pod.failure_count(),
        finished: pod.batches_done() == pod.batches(),
    })
}

fn main() -> ExitCode {
    let options = Options::parse();
    let result = train(&options, operation::stop_on_signals);
    match &result {
        Ok(summary) if options.flags.json => println!("{}", summary.json()),
        Ok(summary) => println!("{summary}"),
        Err(error) => eprintln!("error: {error}"),
    }
    ExitCode::from(u8::from(result.is_err()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(arguments: &[&str]) -> Summary {
        let options = Options::parse_from(["train_candle"].iter().chain(arguments));
        train(&options, |_| Ok(())).unwrap()
    }

    #[test]
    fn three_threads_learn_the_digits_and_candle_loads_the_export() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("model.safetensors");
        let export = file.to_str().unwrap();
        let summary =
            run(&["--workers=3", "--epochs=3", "--learning-rate=0.01", "--export", export]);
        assert!(summary.finished && summary.accuracy > 0.85, "{summary}");
        assert_eq!((summary.samples, summary.version, summary.failures), (3 * 1438, 3 * 23, 0));

        let data = Dataset::load(None).unwrap();
        let mut model = Model::new(&data).unwrap();
        model.vars.load(&file).unwrap();
        assert_eq!(model.accuracy(&data.test).unwrap(), summary.accuracy);
    }

    #[test]
    fn the_seed_fixes_one_workers_run_and_a_checkpoint_keeps_it() {
        let folder = tempfile::tempdir().unwrap();
        let saving = ["--workers=1", "--epochs=1", "--checkpoint", folder.path().to_str().unwrap()];
        let (first, resumed) = (run(&saving), run(&saving));
        assert_eq!((resumed.checksum, resumed.samples), (first.checksum, 0));
        assert_eq!(run(&saving[..2]).checksum, first.checksum);
        assert_ne!(run(&["--workers=1", "--epochs=1", "--seed=1"]).checksum, first.checksum);
    }
}
