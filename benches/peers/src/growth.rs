//! Ten times the usual size, to catch time or memory that grows faster than the work.
//!
//! One large thing is compared with ten usual ones. A single usual one would fit a cache that the
//! large one does not, and the ratio would show that instead.

use std::hint::black_box;

use paceline::checkpoint;
use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec};
use paceline::optim::{AdamW, State};

use crate::measure::{quantile, seconds};
use crate::optim::random;
use crate::push::{model, pusher};
use crate::report::{Report, Target};
use crate::{Result, heap};

/// The time to do `work` on each of `things`: the median of five rounds.
fn time<T, R>(things: &mut [T], mut work: impl FnMut(&mut T) -> R) -> f64 {
    let mut round = || drop(black_box(Vec::from_iter(things.iter_mut().map(&mut work))));
    quantile(&mut [(); 5].map(|()| seconds(&mut round)), 0.5)
}

/// `copies` results of `make`, and the most bytes that were held meanwhile.
fn make<T>(copies: usize, make: impl Fn() -> Result<T>) -> Result<(Vec<T>, f64)> {
    let (things, usage) = heap::watch(|| (0..copies).map(|_| make()).collect::<Result<_>>());
    Ok((things?, usage.peak))
}

/// Rows for the times and the heap that `measure` finds, given a size and a number of copies.
fn compare<const N: usize>(
    report: &mut Report,
    works: [&str; N],
    (size, large, usual): (usize, &str, &str),
    measure: impl Fn(usize, usize) -> Result<([f64; N], f64)>,
) -> Result {
    let ((ten, ten_bytes), (one, one_bytes)) = (measure(size / 10, 10)?, measure(size, 1)?);
    for ((work, one), ten) in works.iter().zip(one).zip(ten) {
        report.time(&format!("{work}, {large}"), one, usual, ten, Target::Within(1.5));
    }
    report.bytes(&format!("peak heap, {large}"), one_bytes, usual, ten_bytes, Target::Within(1.1));
    Ok(())
}

pub fn parameters(report: &mut Report) -> Result {
    let size = (160 << 20, "160M parameters", "ten of 16M");
    compare(report, ["`step`", "push"], size, |len, copies| {
        let state = || Ok((State::new(AdamW::new(1e-3), len)?, random(len), random(len)));
        let step = time(&mut make(copies, state)?.0, |(state, weights, gradient)| {
            state.step(weights, &*gradient).unwrap()
        });
        let (mut pushers, bytes) = make(copies, || {
            let mut push = pusher(&model(1, len).build()?)?;
            (0..2).for_each(|_| push());
            Ok(push)
        })?;
        Ok(([step, time(&mut pushers, |push| push())], bytes))
    })
}

pub fn tensors(report: &mut Report) -> Result {
    let works = ["build", "whole-model push", "save and load"];
    compare(report, works, (10_000, "10,000 tensors of 1K", "ten of 1,000"), |count, copies| {
        let build = || model(count, 1 << 10).build();
        let (mut stores, bytes) = make(copies, || {
            let store = build()?;
            let mut gradients = store.new_gradients()?;
            gradients.as_mut_slice().fill(0.5);
            (0..2).try_for_each(|_| store.push(&gradients).map(drop))?;
            Ok((store, gradients))
        })?;
        let file = tempfile::NamedTempFile::new()?;
        let times = [
            time(&mut stores, |_| build().unwrap()),
            time(&mut stores, |(store, gradients)| store.push(&*gradients).unwrap()),
            time(&mut stores, |(store, _)| {
                checkpoint::save(store, &file).and(checkpoint::load(&file)).unwrap()
            }),
        ];
        Ok((times, bytes))
    })
}

pub fn nodes(report: &mut Report) -> Result {
    let works = ["register and drop", "scan", "sweep"];
    compare(report, works, (1_000_000, "a million nodes", "ten of 100,000"), |count, copies| {
        let fill = || {
            // A clock that stands still, so that no node times out meanwhile.
            let cluster = Cluster::builder().clock(ManualClock::new().clock()).build()?;
            for node in 0..count {
                cluster.register(&node.to_string(), NodeSpec::new())?;
            }
            Ok(cluster)
        };
        let (mut clusters, bytes) = make(copies, fill)?;
        let filled = seconds(|| drop(Vec::from_iter((0..copies).map(|_| fill().unwrap()))));
        let times =
            [filled, time(&mut clusters, |it| it.census()), time(&mut clusters, |it| it.sweep())];
        Ok((times, bytes))
    })
}
