//! The metrics of a pod and of its workers.

use crate::monitor::frame::FrameSection;
use crate::monitor::window::Window;
use crate::monitor::{Bottleneck, Metric};
use crate::pod::{Phase, Pod, WorkerStats};
use crate::shards::WorkerStatus;

/// `window` has already been given `workers`.
pub(super) fn read(pod: &Pod, workers: &[WorkerStats], window: &Window) -> [FrameSection; 4] {
    let progress = FrameSection::whole([
        (Metric::Batches, pod.batches() as f64),
        (Metric::BatchesDone, pod.batches_done() as f64),
        (Metric::WorkerFailures, pod.failure_count() as f64),
    ]);

    let figures = pod.figures();
    let figures =
        FrameSection::of("name", figures.iter().map(|it| it.name.as_str().into()).collect())
            .with(Metric::FigureMean, figures.iter().map(|it| it.mean))
            .with(Metric::FigureRecent, figures.iter().map(|it| it.recent));

    let recent = window.recent();
    let shares = FrameSection::of(
        "bottleneck",
        Bottleneck::TIMED.map(|kind| kind.to_string().into()).into(),
    )
    .with(Metric::TimeShare, recent.shares());

    let (shards, slowdowns) = (|| workers.iter().map(|worker| &worker.shard), recent.slowdowns());
    let up =
        shards().map(|it| matches!(it.status, WorkerStatus::Active | WorkerStatus::Slow).into());
    let slowdowns = shards().map(|it| slowdowns.get(&it.rank).copied().unwrap_or(f64::NAN));
    let ranks = FrameSection::of("rank", shards().map(|it| it.rank.to_string().into()).collect())
        .with(Metric::WorkerUp, up)
        .with(Metric::WorkerThroughput, shards().map(|it| it.throughput.unwrap_or(f64::NAN)))
        .with(Metric::WorkerSlowdown, slowdowns);
    let ranks = Phase::ALL.into_iter().fold(ranks, |ranks, phase| {
        let seconds = shards().map(|it| window.time(it.rank, phase).as_secs_f64());
        ranks.with(Metric::WorkerPhaseSeconds(phase), seconds)
    });
    [progress, figures, shares, ranks]
}
