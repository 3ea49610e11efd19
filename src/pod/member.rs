//! What the pod knows of one worker, and what it shows of it.

use std::time::Duration;

use crate::clock::{Clock, Time, nanos};
use crate::cluster::Node;
use crate::shards::{self, RankPlace};
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, Statistic};
use crate::table::Value;

/// What a worker is doing. The pod sets every phase but `Backward`, which it cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// It is between batches, or has gone.
    Idle,
    /// It has taken a batch.
    Forward,
    /// It has [said](super::Worker::enter) that it is in the backward pass.
    Backward,
    /// It is pushing to the store.
    Update,
    /// It is adding its gradient to others: those of a step, or its own earlier ones.
    AllReduce,
    /// It is saving a checkpoint.
    Checkpoint,
    /// It is waiting for other workers: for a batch, or at a barrier.
    Waiting,
    /// It is running a one-off job, or the pod's hook.
    Job,
}

impl Phase {
    pub(crate) const ALL: [Self; PHASES] = [
        Self::Idle,
        Self::Forward,
        Self::Backward,
        Self::Update,
        Self::AllReduce,
        Self::Checkpoint,
        Self::Waiting,
        Self::Job,
    ];
}

const PHASES: usize = 8;

/// One rank's figures.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct WorkerStats {
    /// Its rank, status, samples and throughput.
    pub shard: shards::WorkerStats,
    /// What it is doing.
    pub phase: Phase,
    times: [Duration; PHASES],
    /// The batches that workers of this rank have handed in, whatever came of them.
    pub(crate) commits: u64,
}

impl WorkerStats {
    pub(super) fn new(shard: shards::WorkerStats, member: Option<&Member>, now: Time) -> Self {
        let (phase, times) = member.map_or((Phase::Idle, [0; PHASES]), |it| it.times(now));
        let commits = member.map_or(0, Member::commits);
        Self { shard, phase, times: times.map(Duration::from_nanos), commits }
    }

    /// The time that workers of this rank have spent in `phase`, up to now.
    pub fn time(&self, phase: Phase) -> Duration {
        self.times[phase as usize]
    }

    /// Every phase, with its [`time`](Self::time).
    pub fn times(&self) -> impl Iterator<Item = (Phase, Duration)> + use<> {
        Phase::ALL.into_iter().zip(self.times)
    }
}

/// How a worker's time in the pod ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Exit {
    Left = 1,
    /// It may only be slow, so what it commits still counts and it can come back.
    Silent,
    Failed,
}

/// Why a worker cannot be expected to send heartbeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Excuse {
    None,
    /// It is within a call of the pod's, or has finished. It keeps its batches.
    Pod,
    /// It is running a job, which counts as hung after this time. The others may take its batches.
    JobUntil(Time),
}

#[derive(Debug)]
#[repr(align(128))]
pub(super) struct Member {
    pub(super) place: RankPlace,
    pub(super) node: Node,
    /// The call of `run` whose thread it is, or 0.
    pub(super) run: u64,
    /// Its leases that are not settled, and one more while it looks for one.
    pub(super) held: AtomicU64,
    /// An `Exit`, or 0. Relaxed: it only elects who records the departure, and the crew publishes
    /// that record.
    exit: AtomicU64,
    // The rest are statistics, written by the worker alone and relaxed.
    /// An `Excuse`: 0, 1, or 2 more than a job's end.
    excuse: Statistic,
    begun: Statistic,
    commits: Statistic,
    /// `since << 3 | phase`.
    phase: Statistic,
    times: [Statistic; PHASES],
    /// When it went, which is when its times stop.
    went: Statistic,
}

impl Member {
    /// It carries on the times and commits of the `last` worker of its rank.
    pub(super) fn new(
        place: RankPlace,
        node: Node,
        run: u64,
        last: Option<&Self>,
        now: Time,
    ) -> Self {
        Self {
            place,
            node,
            run,
            held: AtomicU64::new(0),
            exit: AtomicU64::new(0),
            excuse: 0.into(),
            begun: u64::from(last.is_some_and(Self::has_begun)).into(),
            commits: last.map_or(0, Self::commits).into(),
            phase: (now.pack() << 3).into(),
            times: last.map_or([0; PHASES], |last| last.times(now).1).map(Statistic::new),
            went: u64::MAX.into(),
        }
    }

    #[inline]
    pub(super) fn enter(&self, phase: Phase, now: Time) {
        let (before, since) = self.phase();
        self.phase.store(now.max(since).pack() << 3 | phase as u64, Relaxed);
        if self.went.load(Relaxed) == u64::MAX {
            let time = &self.times[before as usize];
            time.store(time.load(Relaxed) + nanos(now.since(since)), Relaxed);
        }
    }

    #[inline]
    pub(super) fn phase(&self) -> (Phase, Time) {
        let word = self.phase.load(Relaxed);
        (Phase::ALL[word as usize % PHASES], Time::unpack(word >> 3))
    }

    fn times(&self, now: Time) -> (Phase, [u64; PHASES]) {
        let mut times = self.times.each_ref().map(|time| time.load(Relaxed));
        let ((phase, since), went) = (self.phase(), self.went.load(Relaxed));
        times[phase as usize] += nanos(now.min(Time::unpack(went)).since(since));
        (if went == u64::MAX { phase } else { Phase::Idle }, times)
    }

    #[inline]
    fn commits(&self) -> u64 {
        self.commits.load(Relaxed)
    }

    #[inline]
    pub(super) fn count_commit(&self) {
        self.commits.store(self.commits() + 1, Relaxed);
    }

    /// Whether it has ever held a batch.
    pub(super) fn has_begun(&self) -> bool {
        self.begun.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn begin(&self, now: Time) {
        self.begun.store(1, Relaxed);
        self.set_excuse(Excuse::None);
        self.enter(Phase::Forward, now);
    }

    #[inline]
    pub(super) fn set_excuse(&self, excuse: Excuse) {
        let word = match excuse {
            Excuse::None => 0,
            Excuse::Pod => 1,
            Excuse::JobUntil(end) => end.pack().saturating_add(2),
        };
        self.excuse.store(word, Relaxed);
    }

    pub(super) fn excuse(&self) -> Excuse {
        match self.excuse.load(Relaxed) {
            0 => Excuse::None,
            1 => Excuse::Pod,
            word => Excuse::JobUntil(Time::unpack(word - 2)),
        }
    }

    /// Does `work` in `phase`, excused from heartbeats.
    pub(super) fn aside<T>(
        &self,
        (phase, excuse): (Phase, Excuse),
        clock: &Clock,
        work: impl FnOnce() -> T,
    ) -> T {
        let before = (self.phase().0, self.excuse());
        self.set_excuse(excuse);
        self.enter(phase, clock.now());
        let result = work();
        self.enter(before.0, clock.now());
        // The heartbeat is refused only if the node has been removed, which the next sweep deals
        // with.
        let _ = self.node.heartbeat();
        self.set_excuse(before.1);
        result
    }

    #[inline]
    pub(super) fn exit(&self) -> Option<Exit> {
        [None, Some(Exit::Left), Some(Exit::Silent), Some(Exit::Failed)]
            [self.exit.load(Relaxed) as usize % 4]
    }

    /// Shuts out a worker that was only silent. Of several callers, one gets `true`.
    pub(super) fn dismiss(&self) -> bool {
        self.exit
            .compare_exchange(Exit::Silent as u64, Exit::Failed as u64, Relaxed, Relaxed)
            .is_ok()
    }

    /// Of several callers, one gets `true`.
    pub(super) fn end(&self, exit: Exit, now: Time) -> bool {
        let first = self.exit.compare_exchange(0, exit as u64, Relaxed, Relaxed).is_ok();
        if first {
            self.went.store(now.pack(), Relaxed);
        }
        first
    }
}
