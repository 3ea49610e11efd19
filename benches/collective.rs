//! Barrier rounds, all-reduces by each algorithm, and messages.

// `criterion_group!` makes a public function with no docs.
#![allow(missing_docs)]

use std::thread;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use paceline::collective::{Algorithm, Barriers, Group, Message, MessageKind, Reduce, Topology};

/// The time that `count` steps take on two threads, after one that lines them up.
fn in_pair<P: Send>(pair: &mut [P], count: u64, step: impl Fn(&mut P) + Sync) -> Duration {
    let run = |party: &mut P| {
        step(party);
        let start = Instant::now();
        (0..count).for_each(|_| step(party));
        start.elapsed()
    };
    let [ours, theirs] = pair else { panic!("not a pair") };
    thread::scope(|scope| {
        scope.spawn(|| run(theirs));
        run(ours)
    })
}

fn barrier(c: &mut Criterion) {
    let barriers = Barriers::new();
    let mut seats = [0, 1].map(|rank| barriers.join(rank).unwrap());
    c.bench_function("barrier/2 threads", |b| {
        b.iter_custom(|count| {
            in_pair(&mut seats, count, |seat| {
                assert!(seat.wait("step", std::time::Duration::from_secs(30)).is_ok())
            })
        });
    });
}

fn all_reduce(c: &mut Criterion) {
    let mut group = c.benchmark_group("all-reduce");
    for len in [1 << 8, 1 << 10, 1 << 12, 1 << 15, 4 << 20] {
        group.throughput(Throughput::Elements(len as u64));
        for algorithm in [Algorithm::Auto, Algorithm::Central, Algorithm::ReduceScatter] {
            let builder = Group::builder(Topology::mesh(2).unwrap()).algorithm(algorithm);
            let members = builder.build().unwrap().1;
            let mut pair = Vec::from_iter(members.into_iter().map(|it| (it, vec![1.0; len])));
            group.bench_function(format!("{algorithm:?}/{len}"), |b| {
                b.iter_custom(|count| {
                    in_pair(&mut pair, count, |(member, values)| {
                        member.all_reduce(values, Reduce::Mean).unwrap();
                    })
                });
            });
        }
    }
}

fn mailbox(c: &mut Criterion) {
    let (_, members) = Group::builder(Topology::mesh(2).unwrap()).payload().build().unwrap();
    c.bench_function("mailbox/send and receive", |b| {
        b.iter(|| {
            members[0].try_send(1, Message::new(MessageKind::Data, 7_u64)).unwrap();
            members[1].try_receive().unwrap()
        });
    });
}

criterion_group!(benches, barrier, all_reduce, mailbox);
criterion_main!(benches);
