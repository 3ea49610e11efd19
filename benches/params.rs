//! Reading and pushing, for models of several shapes.

use std::hint::black_box;

use criterion::Criterion;
use paceline::optim::{AdamW, Clip};
use paceline::params::Store;

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for (count, len) in [(1, 1 << 12), (1, 1 << 20), (1, 1 << 24), (300, 256), (10_000, 256)] {
        let values: Vec<f32> = (0..len).map(|_| fastrand::f32() - 0.5).collect();
        let builder = Store::builder().optimizer(AdamW::new(1e-3)).clip(Clip::GlobalNorm(1.0));
        let builder = (0..count).fold(builder, |it, i| it.tensor(i.to_string(), [len], &values));
        let store = builder.build().unwrap();
        let mut gradients = store.new_gradients().unwrap();
        gradients.as_mut_slice().fill_with(|| fastrand::f32() - 0.5);
        let (first, mut numbers) = (store.id("0").unwrap(), 0..);

        let mut group = criterion.benchmark_group(format!("{count} tensors of {len}"));
        group.bench_function("snapshot", |b| b.iter(|| store.snapshot()));
        group.bench_function("pull", |b| {
            let mut worker = store.worker("reader").unwrap();
            b.iter(|| black_box(&mut worker).pull().version());
        });
        group.bench_function("push all", |b| b.iter(|| store.push(&gradients).unwrap()));
        group.bench_function("push one", |b| b.iter(|| store.push([(first, &values)]).unwrap()));
        group.bench_function("push one, keyed", |b| {
            b.iter(|| {
                let key = numbers.next().map(|number| (0, number));
                store.prepare().gradients([(first, &values)]).keys(key).commit().unwrap()
            });
        });
    }
    criterion.final_summary();
}
