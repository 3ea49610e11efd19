//! The handle through which a run is watched and steered.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

use super::control::{PodStatus, Stage};
use super::failure::{Failure, FailureKind};
use super::figures::Figure;
use super::hook::Hook;
use super::jobs::Task;
use super::member::{Exit, WorkerStats};
use super::recovery;
use super::shared::PodInner;
use super::warning::Warning;
use crate::checkpoint::Folder;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::error::pod::PodError;
use crate::params::Store;
use crate::scheduler::Scheduler;
use crate::shards::{self, Batch};
use crate::sync::Background;

/// A training run. Clones share it, and its threads stop with the last clone, worker and lease.
///
/// In a forked child, whatever would train, wait or save is an error, and dropping it is harmless.
#[derive(Clone)]
pub struct Pod {
    pub(super) shared: Arc<PodInner>,
    pub(super) hook: Option<Arc<Hook>>,
    pub(super) sweeper: Option<Arc<Background>>,
}

impl Pod {
    /// The store that it trains.
    pub fn store(&self) -> &Store {
        &self.shared.state.store
    }

    /// The workers' health. Each is the node `worker-{rank}`.
    pub fn cluster(&self) -> &Cluster {
        &self.shared.cluster
    }

    /// Takes one-off jobs for the [devices](super::PodBuilder::devices). A worker runs those for
    /// its own device when it next takes a batch, or while it waits for one.
    pub fn scheduler(&self) -> &Scheduler<Task> {
        &self.shared.devices.scheduler
    }

    /// The first epoch that is not complete, or the number of epochs once all are.
    pub fn epoch(&self) -> u64 {
        self.shared.state.epoch(&self.store().snapshot())
    }

    /// The batch with this number, if the run has so many.
    pub fn batch(&self, number: u64) -> Option<Batch<'_>> {
        (number < self.batches()).then(|| self.shared.dealer.plan.batch(number))
    }

    /// The batches of all epochs.
    pub fn batches(&self) -> u64 {
        self.shared.dealer.plan.total
    }

    /// How many of them are in the weights, or were skipped.
    pub fn batches_done(&self) -> u64 {
        self.shared.dealer.plan.done(self.store().snapshot().ledger())
    }

    /// The numbers of the batches that were [skipped](super::OnRefusal::Skip), also before a
    /// resume, as ascending runs: at most as many as the ledger allows a source.
    pub fn skipped(&self) -> Vec<RangeInclusive<u64>> {
        self.store().snapshot().ledger().runs(self.shared.dealer.plan.skipped_source()).collect()
    }

    /// The means of each [figure](super::Update::figure) that commits have reported, by name.
    /// Saves, resumes and rollbacks cover them.
    pub fn figures(&self) -> Vec<Figure> {
        self.shared.state.figures.read(self.store())
    }

    /// The text that its checkpoints hold under `key`: given, set, or found at the resume.
    pub fn metadata(&self, key: &str) -> Option<String> {
        self.shared.state.metadata.load().get(key).cloned()
    }

    /// Keeps `value` under `key` in every later checkpoint. A rollback leaves it as it is. Keys
    /// that start with `pod.` are refused.
    pub fn set_metadata(&self, key: impl Into<String>, value: impl Into<String>) -> Result<()> {
        self.shared.state.set_metadata(key.into(), value.into())
    }

    /// The statistics of every rank that has had a worker, in order. Reading them slows no worker.
    pub fn workers(&self) -> Vec<WorkerStats> {
        let (crew, dealer) = (self.shared.control.crew.load_full(), &self.shared.dealer);
        let member = |rank| crew.ranks.get(&rank).map(|rank| &*rank.member);
        let status = |rank, _| match member(rank).map(|member| member.exit()) {
            Some(None) => shards::WorkerStatus::Active,
            Some(Some(Exit::Silent | Exit::Failed)) => shards::WorkerStatus::Failed,
            Some(Some(Exit::Left)) | None => shards::WorkerStatus::Absent,
        };
        let stats = dealer.stats(status).into_iter().map(|shard| (member(shard.rank), shard));
        let now = dealer.clock.now();
        stats.map(|(member, shard)| WorkerStats::new(shard, member, now)).collect()
    }

    /// Records that the worker of `rank` has failed, and recovers. Nothing that it commits from
    /// now on counts.
    pub fn fail(&self, rank: usize, kind: FailureKind, message: impl Into<String>) -> Result<()> {
        self.shared.require_process()?;
        let member =
            self.shared.control.crew.load().ranks.get(&rank).map(|rank| rank.member.clone());
        let fail =
            |member| recovery::fail(&self.shared, &member, Exit::Failed, kind, message.into());
        if member.is_some_and(fail) { Ok(()) } else { Err(PodError::UnknownWorker { rank }.into()) }
    }

    /// The last 1,024 failures, oldest first.
    pub fn failures(&self) -> Vec<Failure> {
        self.shared.control.crew.load().failures.clone().into()
    }

    /// The number of failures since the pod was built.
    pub fn failure_count(&self) -> usize {
        self.shared.control.crew.load().failure_count()
    }

    /// The ranks that a restart or a spare should [`join`](Self::join) under. [`run`](Self::run)
    /// fills them by itself.
    pub fn vacancies(&self) -> Vec<usize> {
        self.shared.control.crew.load().vacancies.keys().copied().collect()
    }

    /// The first 64 troubles that failed no worker.
    pub fn warnings(&self) -> Vec<Warning> {
        self.shared.saves().iter().for_each(|saves| saves.collect_failure());
        self.shared.control.crew.load().warnings.clone()
    }

    /// Fails the workers that have fallen silent, and gives up on recoveries that are overdue. A
    /// thread of the pod's does this, unless [told not to](super::PodBuilder::sweep_interval).
    pub fn sweep(&self) {
        if self.shared.process.is_current() {
            recovery::sweep(&self.shared);
        }
    }

    /// Saves a checkpoint now, and gives its file. The workers go on.
    pub fn save(&self) -> Result<PathBuf> {
        self.shared.saves()?.save(Folder::save)
    }

    /// Goes back to the newest intact checkpoint. Gradients in flight are refused, and every batch
    /// since that checkpoint is issued again. Settings and metadata stay as they are.
    pub fn rollback(&self) -> Result<()> {
        if !self.shared.control.is_running() {
            return Err(PodError::ShutDown.into());
        }
        self.shared.roll_back()
    }

    /// What it is doing.
    pub fn status(&self) -> PodStatus {
        self.shared.control.status(self.shared.dealer.rules.workers)
    }

    /// Gives the error that stopped the run, if any has.
    pub fn check(&self) -> Result<()> {
        self.shared.require_process()?;
        self.shared.control.check()
    }

    /// Stops handing out batches, and returns at once. Those in flight still count, and each
    /// worker's next take gives `None`.
    pub fn stop(&self) {
        if self.shared.process.is_current() {
            self.shared.advance(Stage::Draining);
        }
    }

    /// [Stops](Self::stop), waits up to the lease timeout for the batches in flight, cancels the
    /// jobs that wait, saves a last checkpoint and unlocks the folder. Any threads may call it, any
    /// number of times.
    ///
    /// A step that is not full by then is not applied, and a resumed run does its batches again.
    pub fn shutdown(&self) -> Result<()> {
        self.shared.require_process()?;
        self.stop();
        self.shared.drain();
        self.shared.advance(Stage::ShutDown);
        self.scheduler().close();
        self.shared.save_if_changed()
    }
}

impl fmt::Debug for Pod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pod")
            .field("status", &self.status())
            .field("version", &self.store().version())
            .finish()
    }
}
