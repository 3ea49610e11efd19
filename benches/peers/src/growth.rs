//! Ten times the usual size, to catch time or memory that grows faster than the work.

use paceline::checkpoint;
use paceline::cluster::{Cluster, NodeSpec};
use paceline::optim::{AdamW, State};

use crate::measure::{quantile, seconds};
use crate::optim::random;
use crate::push::{model, pusher};
use crate::report::{Report, Target};
use crate::{Result, heap};

/// Half again as much as linear, since the larger size falls out of a cache.
const TIME: Target = Target::Within(15.0);
/// A table's pages double, so its memory for each row varies with the count.
const MEMORY: Target = Target::Within(11.0);

/// The median of five runs.
fn time<T>(mut work: impl FnMut() -> T) -> f64 {
    quantile(&mut [(); 5].map(|()| seconds(|| drop(std::hint::black_box(work())))), 0.5)
}

/// Rows for the times and the peak heap that `measure` finds at two sizes.
fn compare<const N: usize>(
    report: &mut Report,
    works: [&str; N],
    [(small, usual), (large, tenfold)]: [(usize, &str); 2],
    measure: impl Fn(usize) -> Result<([f64; N], f64)>,
) -> Result {
    let ((small, small_bytes), (large, large_bytes)) = (measure(small)?, measure(large)?);
    for ((work, large), small) in works.iter().zip(large).zip(small) {
        report.time(&format!("{work}, {tenfold}"), large, usual, small, TIME);
    }
    report.bytes(&format!("peak heap, {tenfold}"), large_bytes, usual, small_bytes, MEMORY);
    Ok(())
}

pub fn parameters(report: &mut Report) -> Result {
    let sizes = [(16 << 20, "16M"), (160 << 20, "160M parameters")];
    compare(report, ["`step`", "push"], sizes, |len| {
        let step = {
            let (mut weights, gradient) = (random(len), random(len));
            let mut state = State::new(AdamW::new(1e-3), len)?;
            time(|| state.step(&mut weights, &gradient).unwrap())
        };
        let (push, usage) = heap::watch(|| -> Result<_> {
            let mut push = pusher(&model(1, len).build()?)?;
            (0..2).for_each(|_| push());
            Ok(push)
        });
        Ok(([step, time(push?)], usage.peak))
    })
}

pub fn tensors(report: &mut Report) -> Result {
    let works = ["build", "whole-model push", "save and load"];
    compare(report, works, [(1_000, "1,000"), (10_000, "10,000 tensors of 1K")], |count| {
        let build = || model(count, 1 << 10).build();
        let (built, usage) = heap::watch(|| -> Result<_> {
            let store = build()?;
            let mut gradients = store.gradients()?;
            gradients.as_mut_slice().fill(0.5);
            (0..2).try_for_each(|_| store.push(&gradients).map(drop))?;
            Ok((store, gradients))
        });
        let ((store, gradients), file) = (built?, tempfile::NamedTempFile::new()?);
        let times = [
            time(|| build().unwrap()),
            time(|| store.push(&gradients).unwrap()),
            time(|| checkpoint::save(&store, &file).and(checkpoint::load(&file)).unwrap()),
        ];
        Ok((times, usage.peak))
    })
}

pub fn nodes(report: &mut Report) -> Result {
    let works = ["register", "scan", "sweep", "view"];
    compare(report, works, [(100_000, "100,000"), (1_000_000, "a million nodes")], |count| {
        // A clock that stands still, so that no node times out meanwhile.
        let clock = paceline::clock::ManualClock::new().clock();
        let cluster = Cluster::builder().clock(clock).build()?;
        let register =
            |node: usize| drop(cluster.register(&node.to_string(), NodeSpec::new()).unwrap());
        let (filled, usage) = heap::watch(|| seconds(|| (0..count).for_each(register)));
        let times =
            [filled, time(|| cluster.census()), time(|| cluster.sweep()), time(|| cluster.view())];
        Ok((times, usage.peak))
    })
}
