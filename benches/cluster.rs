//! Heartbeats, scans and sweeps. `benches/peers` compares them with other crates.

#![allow(missing_docs)]

use std::time::Duration;

use criterion::{Criterion, criterion_group, criterion_main};
use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeMetric, NodeSpec, Sample};

fn cluster(criterion: &mut Criterion) {
    for size in [1_000, 100_000] {
        let mut group = criterion.benchmark_group(format!("cluster/{size}"));
        let cluster = Cluster::builder().clock(ManualClock::new().clock()).build().unwrap();
        let spec = NodeSpec::new().gpu_memory_bytes(24 << 30);
        let register = |name: u32| cluster.register(&name.to_string(), spec.clone()).unwrap();
        let nodes: Vec<_> = (0..size).map(register).collect();
        let own = cluster.add_column("own", 1_u64).unwrap();

        let (mut turns, mut time) = (nodes.iter().cycle(), cluster.clock().now());
        let latency = Duration::from_micros(250);
        group.bench_function("heartbeat", |bencher| {
            bencher.iter(|| {
                time = time + Duration::from_nanos(1);
                turns.next().unwrap().record(Sample::heartbeat().at(time).latency(latency)).unwrap()
            })
        });
        group.bench_function("census", |bencher| bencher.iter(|| cluster.census()));
        group.bench_function("memory", |bencher| bencher.iter(|| cluster.memory()));
        group.bench_function("own column", |bencher| {
            bencher.iter(|| own.scan(&cluster.roster()).unwrap().sum::<u64>())
        });
        group.bench_function("view", |bencher| bencher.iter(|| cluster.view()));
        group.bench_function("sweep", |bencher| bencher.iter(|| cluster.sweep()));

        let series = cluster.view().series(NodeMetric::LatencySeconds).clone();
        group.bench_function("sum", |bencher| bencher.iter(|| series.sum()));
        group.bench_function("max", |bencher| bencher.iter(|| series.max()));
        group.bench_function("filter", |bencher| bencher.iter(|| series.within(0.1..)));
    }
}

criterion_group!(benches, cluster);
criterion_main!(benches);
