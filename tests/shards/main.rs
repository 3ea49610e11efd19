//! Shards on their own, through the public API.

mod balance;
mod leases;
mod order;
mod progress;

use std::task::Poll;
use std::time::Duration;

use paceline::shards::{Lease, Shards, ShardsBuilder, Worker};

const SECOND: Duration = Duration::from_secs(1);

/// Batches of one sample each, in order, so that a batch's number tells its sample.
fn singles(samples: usize) -> ShardsBuilder {
    Shards::builder(samples).batch_size(1).shuffle(false)
}

fn join<const N: usize>(shards: &Shards) -> [Worker; N] {
    std::array::from_fn(|rank| shards.join(rank).unwrap())
}

fn lease(worker: &Worker) -> Option<Lease> {
    match worker.try_take().unwrap() {
        Poll::Ready(lease) => lease,
        Poll::Pending => None,
    }
}

/// Commits up to `most` batches, as long as there is no wait, and gives their samples.
fn work(worker: &Worker, most: usize) -> Vec<usize> {
    let leases = std::iter::from_fn(|| lease(worker)).take(most);
    let samples = leases.flat_map(|lease| {
        let samples: Vec<_> = lease.batch().samples().collect();
        assert!(lease.commit().unwrap());
        samples
    });
    samples.collect()
}

fn sorted<T: Ord>(mut values: Vec<T>) -> Vec<T> {
    values.sort_unstable();
    values
}
