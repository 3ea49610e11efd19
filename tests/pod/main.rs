//! The pod, through the public API.

mod checkpoints;
mod edges;
mod failures;
mod figures;
mod hooks;
mod model;
mod modes;
mod operation;
mod refusals;
mod schedules;
mod services;
mod settings;
mod tables;
mod threads;
mod updates;

use std::task::Poll;
use std::time::Duration;

use paceline::checkpoint::Folder;
use paceline::clock::ManualClock;
use paceline::optim::{Adagrad, AdamW};
use paceline::params::Store;
use paceline::pod::*;
use paceline::shards::{self, Shards, ShardsBuilder};
use paceline::{BoxError, Error};

const SECOND: Duration = Duration::from_secs(1);
/// Just past the default lease timeout.
const SILENCE: Duration = Duration::from_secs(31);

fn all_modes() -> [Mode; 5] {
    [Mode::sync(3), Mode::quorum(2), Mode::bulk(3), Mode::asynchronous(), Mode::stale(2)]
}

/// A run whose weights show what was counted, with no help from the ledger.
///
/// `seen` has a value for each sample of each epoch, trained by Adagrad at rate 1: the first
/// gradient of any size moves it to -1, and any further one moves it on. The gradient of `w`
/// depends on the snapshot and the batch, so `w` depends on the whole history.
#[derive(Clone, Copy, Debug)]
struct Run {
    samples: usize,
    batch_size: usize,
    epochs: usize,
}

impl Run {
    /// One epoch of batches of one sample.
    fn singles(samples: usize) -> Self {
        Self { samples, batch_size: 1, epochs: 1 }
    }

    fn store(self) -> Store {
        let len = self.samples * self.epochs;
        let builder = Store::builder().tensor("w", [3], [0.5, -1.0, 2.0]);
        let builder = builder.tensor("seen", [len], vec![0.0; len]);
        builder.optimizer(AdamW::new(0.05)).group(["seen"], Adagrad::new(1.0)).build().unwrap()
    }

    fn shards(self, workers: usize) -> ShardsBuilder {
        let shards = Shards::builder(self.samples).batch_size(self.batch_size);
        shards.epochs(self.epochs as u64).workers(workers)
    }

    /// A pod with no thread of its own, on `time`.
    fn pod(self, mode: Mode, workers: usize, time: &ManualClock) -> PodBuilder {
        let shards = self.shards(workers).clock(time.clock());
        Pod::builder(&self.store(), shards).mode(mode).sweep_interval(None)
    }

    fn fill(self, lease: &mut Lease) {
        let (batch, snapshot, gradients) = lease.parts();
        let [w, seen] = gradients.get_disjoint_mut(["w", "seen"]).unwrap();
        let mut noise = fastrand::Rng::with_seed(batch.seed());
        for sample in batch.samples() {
            seen[batch.epoch() as usize * self.samples + sample] += 1.0;
            for (gradient, weight) in w.iter_mut().zip(snapshot.get("w").unwrap()) {
                *gradient += weight * noise.f32() - sample as f32 / self.samples as f32;
            }
        }
    }

    /// The next batch, with its gradient, unless there would be a wait.
    fn take(self, worker: &mut Worker) -> Option<Lease> {
        let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap() else { return None };
        self.fill(&mut lease);
        Some(lease)
    }

    /// Commits up to `most` batches, as long as there is no wait, and gives their numbers.
    fn work(self, worker: &mut Worker, most: usize) -> Vec<u64> {
        let once = || {
            let lease = self.take(worker)?;
            let number = lease.batch().number();
            worker.commit(lease).unwrap();
            Some(number)
        };
        std::iter::from_fn(once).take(most).collect()
    }

    /// The loop of a worker's thread.
    fn train(self, worker: &mut Worker) -> Result<(), BoxError> {
        while let Some(mut lease) = worker.take()? {
            self.fill(&mut lease);
            worker.commit(lease)?;
        }
        Ok(())
    }

    /// The bits that one undisturbed worker ends with.
    fn reference(self, mode: Mode) -> Vec<u32> {
        let pod = self.pod(mode, 1, &ManualClock::new()).build().unwrap();
        self.train(&mut pod.join(0).unwrap()).unwrap();
        bits(&pod)
    }
}

fn bits(pod: &Pod) -> Vec<u32> {
    let snapshot = pod.store().snapshot();
    let values = ["w", "seen"].into_iter().flat_map(|name| snapshot.get(name).unwrap());
    values.map(|value| value.to_bits()).collect()
}

/// The samples that have not counted exactly once.
fn miscounted(pod: &Pod) -> Vec<usize> {
    let snapshot = pod.store().snapshot();
    let seen = snapshot.get("seen").unwrap();
    (0..seen.len()).filter(|&sample| (seen[sample] + 1.0).abs() > 1e-4).collect()
}

fn join<const N: usize>(pod: &Pod) -> [Worker; N] {
    std::array::from_fn(|rank| pod.join(rank).unwrap())
}

/// Drops `held` in a panic, which prints nothing.
fn panic_with<T>(held: T) {
    let panic = std::panic::AssertUnwindSafe(move || {
        let _held = held;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(std::panic::catch_unwind(panic).is_err());
}

#[track_caller]
fn cause<T: std::fmt::Debug>(result: paceline::Result<T>) -> PodError {
    match result {
        Err(Error::Pod(cause)) => cause,
        other => panic!("{other:?}"),
    }
}
