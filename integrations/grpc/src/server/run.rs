//! The pod's workers and leases, held for remote clients.
//!
//! A client names itself with a random id, and joins with its first take. All that is kept for it
//! can be lost at any time, by its silence or by a restart: the ledger alone says what is done.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use paceline::params::{Snapshot, Store};
use paceline::pod::{Commit, Lease, Mode, Pod, PodBuilder, PodError, Worker};
use paceline::shards::{Batch, Shards, ShardsBuilder, ShardsError};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::budget::busy;
use super::{compute, download, is_live, lock};
use crate::Plan;
use crate::error::{ErrorKind, Result};
use crate::wire::{proto, random};

/// The longest that a take waits for a batch, before the client has to ask again.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How often a waiting take looks for what no call announces: expiries, and local workers' commits.
const NAP: Duration = Duration::from_millis(5);
/// The ranks that a pod has.
const RANKS: usize = 1024;

/// The settings of a run that a worker starts.
pub(super) struct Rules {
    mode: Mode,
    lease_timeout: Option<Duration>,
}

pub(super) struct Run {
    pod: OnceLock<Pod>,
    /// Whether the host gave the pod, which may then have a hook or save inside any take or commit.
    is_hosts: bool,
    rules: Rules,
    data_hash: OnceLock<u64>,
    /// By the client's id. Never locked by the holder of a remote's lock.
    remotes: Mutex<HashMap<u64, Entry>>,
    most: usize,
    /// Wakes the takes that wait.
    changed: Notify,
}

struct Entry {
    rank: usize,
    /// When it was first seen to have failed, unless it has called since.
    failed: Option<Instant>,
    remote: Arc<Mutex<Remote>>,
}

struct Remote {
    /// Before the worker, so that it is dropped first.
    lease: Option<(u64, Lease)>,
    worker: Worker,
    /// The last commit's lease and outcome, for a client that did not get the reply.
    last: Option<(u64, Commit)>,
}

/// A batch with its weights, or none if the run is finished.
pub(super) type Taken = Poll<Option<(proto::Lease, Snapshot)>>;

impl Rules {
    pub(super) fn new(mode: Option<Mode>, lease_timeout: Option<Duration>) -> Result<Self> {
        let rules = Self { mode: mode.unwrap_or_default(), lease_timeout };
        // A trial, so that a bad setting is refused now and not when the first worker comes.
        let trial = rules.pod(&Store::builder().build()?, Shards::builder(1)).sweep_interval(None);
        trial.build().map(|_| rules).map_err(|error| ErrorKind::Setting.because(error))
    }

    /// Workers come and go as they like, so no number of failures and no absence stops the run.
    fn pod(&self, store: &Store, shards: ShardsBuilder) -> PodBuilder {
        let shards = self.lease_timeout.into_iter().fold(shards, ShardsBuilder::lease_timeout);
        let builder = Pod::builder(store, shards).mode(self.mode);
        builder.failure_limit(usize::MAX).recovery_timeout(Duration::MAX)
    }
}

impl Run {
    pub(super) fn new(pod: Option<Pod>, rules: Rules, most: usize, data_hash: Option<u64>) -> Self {
        let is_hosts = pod.is_some();
        let (pod, most) = (pod.map_or_else(OnceLock::new, OnceLock::from), most.min(RANKS));
        let data_hash = data_hash.map_or_else(OnceLock::new, OnceLock::from);
        Self {
            pod,
            is_hosts,
            rules,
            data_hash,
            remotes: Mutex::default(),
            most,
            changed: Notify::new(),
        }
    }

    pub(super) fn pod(&self) -> Option<&Pod> {
        self.pod.get()
    }

    pub(super) fn data_hash(&self) -> Option<u64> {
        self.data_hash.get().copied()
    }

    /// Does `work` on a model of so many `bytes`, without holding up other calls.
    pub(super) fn compute<T>(&self, bytes: usize, work: impl FnOnce() -> T) -> T {
        compute(if self.is_hosts { usize::MAX } else { bytes }, work)
    }

    pub(super) async fn take(&self, store: &Store, request: &proto::TakeRequest) -> Result<Taken> {
        let wait = Duration::from_millis(request.wait_millis.into()).min(LONGEST_WAIT);
        let (end, bytes) = (Instant::now() + wait, download::size(&store.snapshot()));
        loop {
            let changed = self.changed.notified();
            let taken = self.compute(bytes, || self.try_take(store, request))?;
            if taken.is_ready() || Instant::now() >= end {
                return Ok(taken);
            }
            let _ = tokio::time::timeout(NAP, changed).await;
        }
    }

    fn try_take(&self, store: &Store, request: &proto::TakeRequest) -> Result<Taken> {
        let Some(remote) = self.find_or_join(store, request)? else { return Ok(Poll::Ready(None)) };
        let taken = lock(&remote).take();
        if !matches!(taken, Ok(Poll::Pending | Poll::Ready(Some(_)))) {
            self.leave(request.worker);
        }
        match taken {
            // It joins afresh at the next look.
            Err(paceline::Error::Pod(PodError::Dismissed { .. })) => Ok(Poll::Pending),
            taken => Ok(taken?),
        }
    }

    /// Commits a lease, once `fill` has written what it hands in.
    pub(super) fn commit(
        &self,
        header: &proto::CommitHeader,
        fill: impl FnOnce(&mut Lease) -> paceline::Result<()>,
    ) -> Result<Commit> {
        let Some(remote) = self.find(header.worker) else { return Ok(Commit::Redo) };
        let commit = lock(&remote).commit(header.lease, fill);
        self.changed.notify_waiters();
        match commit {
            Err(paceline::Error::Pod(PodError::Dismissed { .. } | PodError::ShutDown)) => {
                Ok(Commit::Redo)
            }
            commit => Ok(commit?),
        }
    }

    /// Says whether the worker is live.
    pub(super) fn heartbeat(&self, id: u64) -> bool {
        self.find(id).is_some_and(|remote| lock(&remote).worker.heartbeat().is_ok())
    }

    pub(super) fn leave(&self, id: u64) {
        let gone = lock(&self.remotes).remove(&id);
        drop(gone);
        self.changed.notify_waiters();
    }

    pub(super) fn close(&self) {
        drop(std::mem::take(&mut *lock(&self.remotes)));
    }

    /// Frees what failed workers hold, for ever. Each is kept for `grace`, since the commit of one
    /// that was only slow still counts.
    pub(super) async fn reap(&self, grace: Duration) {
        loop {
            tokio::time::sleep((grace / 4).min(LONGEST_WAIT)).await;
            let workers = self.pod().map_or(Vec::new(), Pod::workers).into_iter();
            let live: Vec<_> =
                workers.filter(|it| is_live(it.shard.status)).map(|it| it.shard.rank).collect();
            let overdue = |_: &u64, entry: &mut Entry| {
                let failed = live.binary_search(&entry.rank).is_err();
                entry.failed = failed.then(|| entry.failed.unwrap_or_else(Instant::now));
                entry.failed.is_some_and(|since| since.elapsed() >= grace)
            };
            let gone: Vec<_> = lock(&self.remotes).extract_if(overdue).collect();
            drop(gone);
        }
    }

    fn find(&self, id: u64) -> Option<Arc<Mutex<Remote>>> {
        let mut remotes = lock(&self.remotes);
        let entry = remotes.get_mut(&id)?;
        entry.failed = None;
        Some(entry.remote.clone())
    }

    /// `None` if the host has stopped the run.
    fn find_or_join(
        &self,
        store: &Store,
        request: &proto::TakeRequest,
    ) -> Result<Option<Arc<Mutex<Remote>>>> {
        if let Some(remote) = self.find(request.worker) {
            return Ok(Some(remote));
        } else if request.worker == 0 {
            return Err(ErrorKind::Invalid.because("the worker's id is 0, expected a random one"));
        }
        let mut remotes = lock(&self.remotes);
        let hash = request.plan.and_then(|plan| plan.data_hash);
        if let Some((own, given)) = self.data_hash().zip(hash).filter(|(own, given)| own != given) {
            let message =
                format!("the server's run has other data, of hash {own:x} and not {given:x}");
            return Err(ErrorKind::Mismatch.because(message));
        }
        let pod = self.start_or_match(store, request.plan.map(Plan))?;
        hash.into_iter().for_each(|hash| _ = self.data_hash.set(hash));
        if let Some(entry) = remotes.get(&request.worker) {
            return Ok(Some(entry.remote.clone()));
        }
        let free = |rank: &usize| remotes.values().all(|entry| entry.rank != *rank);
        let mut joins = (0..RANKS).filter(free).map(|rank| pod.join(rank));
        let taken =
            |it: &_| matches!(it, Err(paceline::Error::Shards(ShardsError::RankTaken { .. })));
        let worker =
            match (remotes.len() < self.most).then(|| joins.find(|it| !taken(it))).flatten() {
                None => return Err(busy(self.most as u64, "workers")),
                Some(Err(paceline::Error::Pod(PodError::ShutDown))) => return Ok(None),
                Some(worker) => worker?,
            };
        let rank = worker.rank();
        let remote = Arc::new(Mutex::new(Remote { lease: None, worker, last: None }));
        remotes.insert(request.worker, Entry { rank, failed: None, remote: remote.clone() });
        Ok(Some(remote))
    }

    /// The caller holds the lock on the remotes, so only one run is ever started.
    fn start_or_match(&self, store: &Store, plan: Option<Plan>) -> Result<&Pod> {
        let (pod, plan) = match (self.pod(), plan) {
            (Some(pod), Some(plan)) => (pod, plan),
            (Some(pod), None) => return Ok(pod),
            (None, Some(plan)) => {
                let pod = self.rules.pod(store, plan.shards()?).build()?;
                return Ok(self.pod.get_or_init(|| pod));
            }
            (None, None) => {
                let message = "the server has no run, so a take needs a plan";
                return Err(ErrorKind::Invalid.because(message));
            }
        };
        // A batch's key is a hash of all that the plan says but the epochs.
        let given = plan.shards()?.build()?;
        if given.batch(0).map(Batch::key) != pod.batch(0).map(Batch::key) {
            let message = "the server's run has other samples, batch size, order or fingerprint";
            Err(ErrorKind::Mismatch.because(message))
        } else if given.batches() != pod.batches() {
            let (own, given) = (pod.batches(), given.batches());
            let message = format!("the server's run has {own} batches, and these epochs {given}");
            Err(ErrorKind::Mismatch.because(message))
        } else {
            Ok(pod)
        }
    }
}

impl Remote {
    fn take(&mut self) -> paceline::Result<Taken> {
        self.lease = None;
        let lease = match self.worker.try_take()? {
            Poll::Ready(Some(lease)) => lease,
            none => return Ok(none.map(|_| None)),
        };
        let batch = lease.batch();
        let described = proto::Lease {
            id: random(),
            batch: batch.number(),
            epoch: batch.epoch(),
            seed: batch.seed(),
            samples: batch.samples().map(|index| index as u64).collect(),
        };
        let snapshot = lease.snapshot().clone();
        self.lease = Some((described.id, lease));
        Ok(Poll::Ready(Some((described, snapshot))))
    }

    fn commit(
        &mut self,
        id: u64,
        fill: impl FnOnce(&mut Lease) -> paceline::Result<()>,
    ) -> paceline::Result<Commit> {
        let Some((_, mut lease)) = self.lease.take_if(|(held, _)| *held == id) else {
            return Ok(self.last.filter(|last| last.0 == id).map_or(Commit::Redo, |last| last.1));
        };
        fill(&mut lease)?;
        let commit = self.worker.commit(lease)?;
        self.last = Some((id, commit));
        Ok(commit)
    }
}
