//! A training run: a store, shards, workers, their health, and checkpoints.
//!
//! A worker's loop is: take a batch, read its snapshot, fill in the gradient, commit. Each sample
//! counts exactly once an epoch, whoever fails and however often the run is resumed. In
//! [`Mode::sync`] the weights are the same, bit for bit, for any number of workers.
//!
//! ```
//! use paceline::optim::Sgd;
//! use paceline::params::Store;
//! use paceline::pod::{Mode, Pod};
//! use paceline::shards::Shards;
//!
//! // Learns the mean of the numbers below 100.
//! let train = |workers| -> paceline::Result<f32> {
//!     let store = Store::builder().tensor("mean", [], [0.0]).optimizer(Sgd::new(0.1)).build()?;
//!     let shards = Shards::builder(100).batch_size(5).epochs(20).workers(workers);
//!     Pod::builder(&store, shards).mode(Mode::sync(4)).build()?.run(|worker| {
//!         while let Some(mut lease) = worker.take()? {
//!             let (batch, snapshot, gradients) = lease.parts();
//!             let target = batch.samples().sum::<usize>() as f32 / batch.size() as f32;
//!             gradients.get_mut("mean")?[0] = snapshot.get("mean")?[0] - target;
//!             worker.commit(lease)?;
//!         }
//!         Ok(())
//!     })?;
//!     Ok(store.snapshot().get("mean")?[0])
//! };
//! assert!((train(1)? - 49.5).abs() < 2.0);
//! assert_eq!(train(1)?, train(4)?);
//! # Ok::<(), paceline::Error>(())
//! ```

mod buffer;
mod builder;
mod crew;
mod direct;
mod failure;
mod jobs;
mod lease;
mod member;
mod mode;
mod recovery;
mod refusal;
mod run;
mod saves;
mod stage;
mod step;
mod steps;
mod warning;
mod worker;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::Arc;

pub use crate::error::pod::PodError;
pub use builder::PodBuilder;
pub use failure::{Failure, FailureKind, Recovery};
pub use jobs::{Attempt, Task};
pub use lease::Lease;
pub use member::{Phase, WorkerStats};
pub use mode::Mode;
pub use refusal::{Commit, OnRefusal};
pub use stage::PodStatus;
pub use warning::{Warning, WarningKind};
pub use worker::Worker;

use crate::cluster::Cluster;
use crate::collective::Barriers;
use crate::error::Result;
use crate::params::Store;
use crate::scheduler::Scheduler;
use crate::shards::{self, Batch, Dealer, ShardsBuilder};
use crate::sync::{AtomicU64, Background, Signal, Swap};
use builder::Settings;
use crew::Crew;
use jobs::Devices;
use member::Exit;
use saves::Saves;
use stage::Stage;
use steps::Steps;

/// A training run. Clones share it, and its threads stop with the last clone, worker and lease.
#[derive(Clone)]
pub struct Pod {
    shared: Arc<Shared>,
    _sweeper: Option<Arc<Background>>,
}

struct Shared {
    settings: Settings,
    store: Store,
    dealer: Arc<Dealer>,
    /// `None` in the modes of direct pushes.
    steps: Option<Steps>,
    /// A `Stage`. It only rises.
    stage: AtomicU64,
    crew: Swap<Crew>,
    crew_changed: Signal,
    /// How often each batch that is not done has been refused.
    refusals: Swap<BTreeMap<u64, u64>>,
    cluster: Cluster,
    barriers: Barriers,
    devices: Devices,
    saves: Option<Saves>,
}

impl Pod {
    /// Begins a run that trains `store` on `shards`. Batches that the store's ledger has are done.
    pub fn builder(store: &Store, shards: ShardsBuilder) -> PodBuilder {
        PodBuilder::new(store.clone(), shards)
    }

    /// Adds a worker for a thread of your own, at any time, under a free rank below 1,024.
    pub fn join(&self, rank: usize) -> Result<Worker> {
        Worker::join(self, rank, 0)
    }

    /// The store that it trains.
    pub fn store(&self) -> &Store {
        &self.shared.store
    }

    /// The workers' health. Each is the node `worker-{rank}`.
    pub fn cluster(&self) -> &Cluster {
        &self.shared.cluster
    }

    /// Takes one-off jobs for the [devices](PodBuilder::devices). A worker runs those for its own
    /// device when it next takes a batch, or while it waits for one.
    pub fn scheduler(&self) -> &Scheduler<Task> {
        &self.shared.devices.scheduler
    }

    /// The first epoch that is not complete, or the number of epochs once all are.
    pub fn epoch(&self) -> u64 {
        let plan = &self.shared.dealer.plan;
        plan.floor(self.store().snapshot().ledger()) / plan.per_epoch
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

    /// The numbers of the batches that were [skipped](OnRefusal::Skip), also before a resume, as
    /// ascending runs: at most as many as the ledger allows a source.
    pub fn skipped(&self) -> Vec<RangeInclusive<u64>> {
        self.store().snapshot().ledger().runs(self.shared.dealer.plan.skipped_source()).collect()
    }

    /// The figures of every rank that has had a worker, in order. Reading them slows no worker.
    pub fn workers(&self) -> Vec<WorkerStats> {
        let (crew, dealer) = (self.shared.crew.load_full(), &self.shared.dealer);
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
        let member = self.shared.crew.load().ranks.get(&rank).map(|rank| rank.member.clone());
        let fail = |member| self.shared.fail(&member, Exit::Failed, kind, message.into());
        if member.is_some_and(fail) { Ok(()) } else { Err(PodError::UnknownWorker { rank }.into()) }
    }

    /// The last 1,024 failures, oldest first.
    pub fn failures(&self) -> Vec<Failure> {
        self.shared.crew.load().failures.clone().into()
    }

    /// The number of failures since the pod was built.
    pub fn failure_count(&self) -> usize {
        self.shared.crew.load().failure_count()
    }

    /// The ranks that a restart or a spare should [`join`](Self::join) under. [`run`](Self::run)
    /// fills them by itself.
    pub fn vacancies(&self) -> Vec<usize> {
        self.shared.crew.load().vacancies.keys().copied().collect()
    }

    /// The first 64 troubles that failed no worker.
    pub fn warnings(&self) -> Vec<Warning> {
        self.shared.collect_save_failure();
        self.shared.crew.load().warnings.clone()
    }

    /// Fails the workers that have fallen silent, and gives up on recoveries that are overdue. A
    /// thread of the pod's does this, unless [told not to](PodBuilder::sweep_interval).
    pub fn sweep(&self) {
        self.shared.sweep();
    }

    /// Saves a checkpoint now, and gives its file. The workers go on.
    pub fn save(&self) -> Result<PathBuf> {
        self.shared.save()
    }

    /// Goes back to the newest intact checkpoint. Gradients in flight are refused, and every batch
    /// since that checkpoint is issued again.
    pub fn rollback(&self) -> Result<()> {
        if self.shared.stage() != Stage::Running {
            return Err(PodError::ShutDown.into());
        }
        self.shared.rollback()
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
