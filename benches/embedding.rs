//! Gathers and pushes of 1,024 rows, on a table that fits the cache and on one that does not.

use criterion::{BenchmarkId, Criterion, Throughput};
use paceline::optim::Adagrad;
use paceline::params::Embedding;

const WIDTH: usize = 64;
const BATCH: usize = 1024;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group("embedding");
    group.throughput(Throughput::Elements(BATCH as u64));
    for rows in [1 << 12, 1 << 20] {
        let table = Embedding::builder(rows, WIDTH).optimizer(Adagrad::new(0.01)).build().unwrap();
        let all: Vec<usize> = (0..BATCH * 1024).map(|_| fastrand::usize(..rows)).collect();
        let mut batches = all.chunks(BATCH).cycle();
        let gradient: Vec<f32> = (0..BATCH * WIDTH).map(|_| fastrand::f32() - 0.5).collect();
        let mut out = gradient.clone();
        group.bench_function(BenchmarkId::new("gather", rows), |b| {
            b.iter(|| table.gather(batches.next().unwrap(), &mut out).unwrap());
        });
        group.bench_function(BenchmarkId::new("push", rows), |b| {
            b.iter(|| table.push(batches.next().unwrap(), &gradient).unwrap());
        });
        group.bench_function(BenchmarkId::new("push_lossy", rows), |b| {
            b.iter(|| table.push_lossy(batches.next().unwrap(), &gradient).unwrap());
        });
    }
    group.finish();
    criterion.final_summary();
}
