//! The in-place step, for each rule and size.

use criterion::{BenchmarkId, Criterion, Throughput};
use paceline::optim::{Adagrad, AdamW, Optimizer, Sgd, State};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let rules: [(&str, Optimizer); 3] = [
        ("sgd", Sgd::new(1e-3).momentum(0.9).into()),
        ("adamw", AdamW::new(1e-3).into()),
        ("adagrad", Adagrad::new(1e-3).into()),
    ];
    for (name, optimizer) in rules {
        let mut group = criterion.benchmark_group(name);
        for len in [1 << 16, 1 << 20, 1 << 24] {
            let gradient: Vec<f32> = (0..len).map(|_| fastrand::f32() - 0.5).collect();
            let (mut weights, mut state) = (gradient.clone(), State::new(optimizer, len).unwrap());
            group.throughput(Throughput::Elements(len as u64));
            group.bench_function(BenchmarkId::new("step_unguarded", len), |b| {
                b.iter(|| state.step_unguarded(&mut weights, &gradient).unwrap());
            });
            group.bench_function(BenchmarkId::new("step", len), |b| {
                b.iter(|| state.step(&mut weights, &gradient).unwrap());
            });
        }
    }
    criterion.final_summary();
}
