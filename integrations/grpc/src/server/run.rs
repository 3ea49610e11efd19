//! The pod's workers and leases, held for remote clients.
//!
//! A client names itself with a random id, and joins with its first take. All that is kept for it
//! can be lost at any time, by its silence or by a restart: the ledger alone says what is done.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Duration;

use paceline::params::Store;
use paceline::pod::{Commit, FailureKind, Lease, Mode, Pod, PodBuilder, PodError};
use paceline::shards::{Batch, Shards, ShardsBuilder, ShardsError, WorkerStatus};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::blocking::{compute, lock};
use super::budget::busy;
use super::connection::{Departure, Presence};
use super::model::size;
use super::remote::{Attempt, Remote, Taken};
use crate::Plan;
use crate::error::{ErrorKind, Result};
use crate::wire::proto;

/// The longest that a take or a pull waits, before the client has to ask again.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How often a waiting call looks for what no call announces: expiries, and local workers' commits.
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
    /// Wakes the calls that wait.
    changed: Notify,
    /// Set under the lock on the remotes, which orders it with every join.
    is_stopping: AtomicBool,
}

struct Entry {
    rank: usize,
    /// When it was first seen to have failed, unless it has called since.
    failed: Option<Instant>,
    /// Of the connection that it last called on.
    presence: Presence,
    remote: Arc<Mutex<Remote>>,
}

pub(super) fn is_live(status: WorkerStatus) -> bool {
    matches!(status, WorkerStatus::Active | WorkerStatus::Slow)
}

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
            is_stopping: AtomicBool::new(false),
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

    /// Looks until `look` is ready, or `millis` have passed.
    pub(super) async fn wait<T>(
        &self,
        millis: u32,
        mut look: impl FnMut() -> Result<Poll<T>>,
    ) -> Result<Poll<T>> {
        let end = Instant::now() + Duration::from_millis(millis.into()).min(LONGEST_WAIT);
        loop {
            let changed = self.changed.notified();
            let found = look()?;
            if found.is_ready() || Instant::now() >= end {
                return Ok(found);
            }
            let _ = tokio::time::timeout(NAP, changed).await;
        }
    }

    pub(super) fn wake(&self) {
        self.changed.notify_waiters();
    }

    pub(super) async fn take(
        &self,
        store: &Store,
        request: &proto::TakeRequest,
        presence: &Presence,
    ) -> Result<Taken> {
        let bytes = size(&store.snapshot());
        let look = || self.compute(bytes, || self.try_take(store, request, presence));
        self.wait(request.wait_millis, look).await
    }

    fn try_take(
        &self,
        store: &Store,
        request: &proto::TakeRequest,
        presence: &Presence,
    ) -> Result<Taken> {
        let Some(remote) = self.find_or_join(store, request, presence)? else {
            return Ok(Poll::Ready(None));
        };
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

    /// Commits the lease of `attempt`, once `fill` has written the rest of what it hands in.
    pub(super) fn commit(
        &self,
        attempt: Attempt<'_>,
        fill: impl FnOnce(&mut Lease) -> paceline::Result<()>,
    ) -> Result<Commit> {
        let commit = attempt.commit(fill);
        self.wake();
        match commit {
            Err(paceline::Error::Pod(PodError::Dismissed { .. } | PodError::ShutDown)) => {
                Ok(Commit::Redo)
            }
            commit => Ok(commit?),
        }
    }

    /// Says whether the worker is live.
    pub(super) fn heartbeat(&self, id: u64, presence: &Presence) -> bool {
        self.find(id, presence).is_some_and(|remote| lock(&remote).worker.heartbeat().is_ok())
    }

    pub(super) fn leave(&self, id: u64) {
        let gone = lock(&self.remotes).remove(&id);
        drop(gone);
        self.wake();
    }

    /// Hands out no more batches. Those in flight still count.
    pub(super) fn stop(&self) {
        let remotes = lock(&self.remotes);
        self.is_stopping.store(true, Relaxed);
        self.pod().into_iter().for_each(Pod::stop);
        drop(remotes);
        self.wake();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn has_live_workers(&self) -> bool {
        let live = self.live_ranks();
        lock(&self.remotes).values().any(|entry| live.binary_search(&entry.rank).is_ok())
    }

    pub(super) fn close(&self) {
        drop(std::mem::take(&mut *lock(&self.remotes)));
    }

    /// Frees what lost workers hold, for ever. One whose host has vanished goes at once. One that
    /// has failed and is still connected is kept for `grace`, since the commit of one that was only
    /// slow still counts.
    pub(super) async fn reap(&self, grace: Duration) {
        loop {
            tokio::time::sleep((grace / 4).min(LONGEST_WAIT)).await;
            let live = self.live_ranks();
            let is_lost = |_: &u64, entry: &mut Entry| {
                let failed = live.binary_search(&entry.rank).is_err();
                entry.failed = failed.then(|| entry.failed.unwrap_or_else(Instant::now));
                match entry.presence.get() {
                    Some(Departure::Vanished) => true,
                    Some(Departure::Closed) => failed,
                    None => entry.failed.is_some_and(|since| since.elapsed() >= grace),
                }
            };
            let lost: Vec<_> = lock(&self.remotes).extract_if(is_lost).collect();
            lost.into_iter().for_each(|(_, entry)| self.dismiss(entry));
        }
    }

    fn live_ranks(&self) -> Vec<usize> {
        let workers = self.pod().map_or(Vec::new(), Pod::workers).into_iter();
        workers.filter(|it| is_live(it.shard.status)).map(|it| it.shard.rank).collect()
    }

    /// Drops a worker that did not say goodbye. It counts as failed, if it does not yet.
    fn dismiss(&self, entry: Entry) {
        // The rank of one that has failed may be another's by now.
        let is_live = lock(&entry.remote).worker.heartbeat().is_ok();
        if let Some(pod) = self.pod().filter(|_| is_live) {
            let _ = pod.fail(entry.rank, FailureKind::Communication, "its connection was lost");
        }
    }

    pub(super) fn find(&self, id: u64, presence: &Presence) -> Option<Arc<Mutex<Remote>>> {
        let mut remotes = lock(&self.remotes);
        let entry = remotes.get_mut(&id)?;
        entry.failed = None;
        // A call that was slow to get here may be from a connection that has since been replaced.
        if presence.get().is_none() {
            entry.presence.clone_from(presence);
        }
        Some(entry.remote.clone())
    }

    /// `None` if the run has been stopped.
    fn find_or_join(
        &self,
        store: &Store,
        request: &proto::TakeRequest,
        presence: &Presence,
    ) -> Result<Option<Arc<Mutex<Remote>>>> {
        if let Some(remote) = self.find(request.worker, presence) {
            return Ok(Some(remote));
        } else if request.worker == 0 {
            return Err(ErrorKind::Invalid.because("the worker's id is 0, expected a random one"));
        }
        let mut remotes = lock(&self.remotes);
        if self.is_stopping() {
            return Ok(None);
        }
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
        if remotes.len() >= self.most {
            let absent = remotes.extract_if(|_, entry| entry.presence.get().is_some()).next();
            absent.into_iter().for_each(|(_, entry)| self.dismiss(entry));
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
        let remote = Arc::new(Mutex::new(Remote::new(worker)));
        remotes.insert(
            request.worker,
            Entry { rank, failed: None, presence: presence.clone(), remote: remote.clone() },
        );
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
