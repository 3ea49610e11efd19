//! The metrics of a store and of its workers.

use crate::monitor::Metric;
use crate::monitor::frame::FrameSection;
use crate::params::Store;

pub(super) struct Parameters {
    store: Store,
    budget_bytes: Option<u64>,
    /// At the sample before: the applied pushes, and those that ran out of memory.
    seen: Option<(u64, u64)>,
}

impl Parameters {
    pub(super) fn new(store: Store, budget_bytes: Option<u64>) -> Self {
        Self { store, budget_bytes, seen: None }
    }

    /// Adds its sections, and gives the store's memory pressure if that is known.
    pub(super) fn read(&mut self, sections: &mut Vec<FrameSection>) -> Option<f64> {
        let stats = self.store.stats();
        let now = (stats.pushes, stats.refusals.out_of_memory);
        let (pushes_seen, out_of_memory_seen) = self.seen.replace(now).unwrap_or(now);
        let memory = stats.memory;
        let bytes = (memory.live_bytes + memory.pooled_bytes + memory.pinned_bytes) as f64;
        sections.push(FrameSection::whole([
            (Metric::Version, stats.version as f64),
            (Metric::Pushes, stats.pushes as f64),
            (Metric::DuplicatePushes, stats.duplicates as f64),
            (Metric::RefusedPushes, stats.refusals.total() as f64),
            (Metric::Pulls, stats.pulls as f64),
            (Metric::MeanStaleness, stats.mean_staleness),
            (Metric::GradNorm, self.store.peak_norm(pushes_seen).unwrap_or(f64::NAN)),
            (Metric::LearningRate, self.store.learning_rate()),
            (Metric::StoreMemoryBytes, bytes),
        ]));

        let workers = || stats.workers.iter();
        let lags = workers().map(|worker| stats.version.saturating_sub(worker.version) as f64);
        sections.push(
            FrameSection::of(
                "worker",
                workers().map(|worker| worker.name.as_str().into()).collect(),
            )
            .with(Metric::StoreWorkerPushes, workers().map(|worker| worker.pushes as f64))
            .with(Metric::StoreWorkerLag, lags),
        );

        let ran_out = (stats.refusals.out_of_memory > out_of_memory_seen).then_some(1.0);
        let filled = self.budget_bytes.map(|budget| bytes / budget as f64);
        ran_out.into_iter().chain(filled).reduce(f64::max)
    }
}
