//! Placement under each preset, and the queue. `benches/peers` compares them with mutexes.

#![allow(missing_docs)]

use criterion::{Criterion, criterion_group, criterion_main};
use paceline::scheduler::{DeviceSpec, Fleet, Job, Order, Policy, Scheduler};

fn fleet(policy: Policy, devices: u32) -> Fleet {
    let fleet = Fleet::builder().policy(policy).build().unwrap();
    for name in 0..devices {
        fleet.register(&name.to_string(), DeviceSpec::new()).unwrap();
    }
    fleet
}

fn scheduler(criterion: &mut Criterion) {
    let job = Job::new(()).size(1 << 20);
    for policy in [
        Policy::weighted_round_robin(),
        Policy::least_loaded(),
        Policy::weighted_score(),
        Policy::fastest_lately(),
        Policy::predictive(),
    ] {
        for devices in [8, 1_024] {
            let (name, fleet) =
                (format!("place/{policy:?}/{devices}"), fleet(policy.clone(), devices));
            criterion.bench_function(&name, |it| it.iter(|| fleet.place(&job).unwrap().finish()));
        }
    }
    for order in [Order::FirstCome, Order::Priority, Order::ShortestFirst] {
        let scheduler =
            Scheduler::builder(&fleet(Policy::default(), 8)).order(order).build().unwrap();
        criterion.bench_function(&format!("queue/{order:?}"), |bencher| {
            bencher.iter(|| {
                scheduler.submit(job.clone()).unwrap();
                scheduler.try_take().unwrap().finish()
            })
        });
    }
}

criterion_group!(benches, scheduler);
criterion_main!(benches);
