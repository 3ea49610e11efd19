//! Taking and committing batches, and the order of the samples.

use criterion::Criterion;
use paceline::params::{DataType, Embedding, Store};
use paceline::pod::{Mode, Pod};
use paceline::shards::Shards;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let endless = Shards::builder(1_000_000_000).batch_size(64).epochs(u64::MAX);

    let shards = endless.clone().build().unwrap();
    let batch = shards.batch(12_345).unwrap();
    criterion.bench_function("64 shuffled indices", |b| b.iter(|| batch.samples().max()));
    for count in [1, 16, 256] {
        criterion.bench_function(&format!("shards: take and commit, {count} workers"), |b| {
            let shards = endless.clone().workers(count).build().unwrap();
            let workers: Vec<_> = (0..count).map(|rank| shards.join(rank).unwrap()).collect();
            let mut turns = workers.iter().cycle();
            b.iter(|| turns.next().unwrap().take().unwrap().unwrap().commit().unwrap());
        });
    }

    for mode in
        [Mode::asynchronous(), Mode::stale(4), Mode::bulk(4), Mode::sync(4), Mode::quorum(4)]
    {
        let store = Store::builder().tensor("w", [16], [0.0; 16]).build().unwrap();
        let pod = Pod::builder(&store, endless.clone()).mode(mode).build().unwrap();
        let mut worker = pod.join(0).unwrap();
        criterion.bench_function(&format!("pod: take and commit, {mode:?}"), |b| {
            b.iter(|| {
                let lease = worker.take().unwrap().unwrap();
                worker.commit(lease).unwrap()
            });
        });
    }

    criterion.bench_function("pod: take and commit with a counter, a row and a figure", |b| {
        let store = Store::builder().tensor("w", [16], [0.0; 16]);
        let store = store.tensor_bytes("count", [], DataType::I64, &[0; 8]).build().unwrap();
        let table = Embedding::builder(1000, 16).build().unwrap();
        let pod = Pod::builder(&store, endless.clone()).embedding("users", &table).build().unwrap();
        let mut worker = pod.join(0).unwrap();
        b.iter(|| {
            let mut lease = worker.take().unwrap().unwrap();
            let mut update = lease.split().2;
            update.gradient_mut("w").unwrap();
            update.increment("count", 1).unwrap();
            update.sparse_gradient("users", &[7], &[0.5; 16]).unwrap();
            update.figure("loss", 1.0).unwrap();
            worker.commit(lease).unwrap()
        });
    });
    criterion.final_summary();
}
