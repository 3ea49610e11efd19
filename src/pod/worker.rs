//! The handle through which a thread trains.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::buffer::{Buffer, Own};
use super::direct::{Accumulated, Pusher};
use super::failure::FailureKind;
use super::lease::{Claim, Lease, Token};
use super::member::{Exit, Member, Phase};
use super::mode::Preset;
use super::refusal::Commit;
use super::steps::Turn;
use super::{Pod, PodError, Shared, Stage};
use crate::clock::Time;
use crate::cluster::{NodeSpec, Sample};
use crate::collective::{Round, Seat};
use crate::error::{Error, Result, require};
use crate::params::{self, Snapshot};
use crate::scheduler::DeviceStatus;
use crate::shards::{MAX_WORKERS, ShardsError};
use crate::sync::Ordering::SeqCst;

/// One rank's handle on a [`Pod`]: take a batch, fill in its gradient, commit.
///
/// Dropping it passes its batches to the others. Dropping it in a panic also records a failure.
#[must_use = "the worker leaves when this is dropped"]
pub struct Worker {
    accumulated: Option<Accumulated>,
    spare: Own,
    seat: Seat,
    reader: params::Worker,
    pub(super) handle: Arc<Handle>,
}

/// What a worker shares with its leases.
#[repr(align(128))]
pub(super) struct Handle {
    pub(super) pod: Pod,
    pub(super) member: Arc<Member>,
}

type Taken = Poll<Option<(u64, Token, Snapshot)>>;

impl Worker {
    pub(super) fn join(pod: &Pod, rank: usize, run: u64) -> Result<Self> {
        let shared = &*pod.shared;
        require(rank < MAX_WORKERS, "rank", rank, "below 1024")?;
        if shared.stage() != Stage::Running {
            return Err(shared.check().err().unwrap_or(PodError::ShutDown.into()));
        }
        // The seat is the lock on the rank: it is taken first, and freed last.
        let seat = shared.barriers.join(rank).map_err(|_| ShardsError::RankTaken { rank })?;
        let name = format!("worker-{rank}");
        let node = shared.cluster.register(&name, NodeSpec::new())?;
        // A hung worker of this rank may still have the plain name.
        let unique = |_| shared.store.worker(format!("{name}.{}", node.id()));
        let reader = shared.store.worker(&name).or_else(unique)?;
        let place = shared.dealer.join(rank)?;
        let crew = shared.crew.load_full();
        let last = crew.ranks.get(&rank).map(|last| &*last.member);
        let member = Arc::new(Member::new(place, node, run, last, shared.dealer.clock.now()));
        shared.devices.set_status(rank, DeviceStatus::Idle);
        shared.amend_crew(|crew| crew.join(&member));
        let handle = Arc::new(Handle { pod: pod.clone(), member });
        Ok(Self { accumulated: None, spare: Own::default(), seat, reader, handle })
    }

    /// The rank that it joined under.
    pub fn rank(&self) -> usize {
        self.handle.member.place.rank
    }

    /// Its pod.
    pub fn pod(&self) -> &Pod {
        &self.handle.pod
    }

    /// Leases its next batch, waiting for the others if the mode requires it. It gives `None` once
    /// every batch is done or the pod is stopping, and the run's error if that has stopped it.
    ///
    /// It first runs any [jobs](Pod::scheduler) that wait for its device. A worker that was failed
    /// for its silence rejoins here, unless its rank has been taken.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        if let Poll::Ready(lease) = self.try_take()? {
            return Ok(lease);
        }
        let pod = self.pod().clone();
        pod.shared.dealer.wait(|| pod.batches_done(), || self.try_take())
    }

    /// As [`take`](Self::take), but gives `Pending` where that would wait for a batch.
    pub fn try_take(&mut self) -> Result<Poll<Option<Lease>>> {
        if self.handle.member.exit().is_some() && !self.rejoin()? {
            return Ok(Poll::Ready(None));
        }
        let Handle { pod, member } = &*self.handle;
        pod.shared.run_jobs(member);
        let mut now = pod.shared.dealer.clock.now();
        self.beat(now);

        // SeqCst: pairs with `Shared::advance` and `Shared::drain`. Either this take sees the new
        // stage, or the drain sees this count.
        member.held.fetch_add(1, SeqCst);
        let mut taken = self.claim(now);
        if self.accumulated.is_some() && !matches!(taken, Ok(Poll::Ready(Some(_)))) {
            taken = taken.and_then(|_| self.flush()).and_then(|()| {
                now = self.shared().dealer.clock.now();
                self.claim(now)
            });
        }

        let Handle { pod, member } = &*self.handle;
        let Ok(Poll::Ready(Some((number, token, snapshot)))) = taken else {
            // SeqCst: as above.
            member.held.fetch_sub(1, SeqCst);
            let waits = matches!(taken, Ok(Poll::Pending));
            member.enter(if waits { Phase::Waiting } else { Phase::Idle }, now);
            member.excuse(matches!(taken, Ok(Poll::Ready(None))));
            return taken.map(|taken| taken.map(|_| None));
        };
        let claim = Claim { handle: self.handle.clone(), number, token: Some(token) };
        member.begin(now);
        let used = self.spare.take().or_else(|| pod.shared.steps.as_ref()?.spares.take());
        let buffer = Buffer::fresh(used, &pod.shared.store, &snapshot)?;
        Ok(Poll::Ready(Some(Lease { claim, snapshot, buffer, taken: now })))
    }

    /// Hands in a lease with its gradient. Whatever comes of it, the batch ends up counting once,
    /// so a training loop can ignore the result.
    pub fn commit(&mut self, lease: Lease) -> Result<Commit> {
        let Self { handle, reader, spare, accumulated, .. } = self;
        let (shared, member) = (&*handle.pod.shared, &*handle.member);
        let owner = &lease.claim.handle;
        if !Arc::ptr_eq(&owner.pod.shared, &handle.pod.shared) {
            return Err(PodError::ForeignLease.into());
        }
        shared.admit(&owner.member)?;
        shared.admit(member)?;
        let (now, size, taken) = (shared.dealer.clock.now(), lease.batch().size(), lease.taken);
        member.count_commit();
        let commit = match (&shared.steps, lease.claim.token, shared.settings.mode.0) {
            (Some(steps), Some(Token::Slot { step, .. }), _) => {
                member.enter(Phase::AllReduce, now);
                Turn { shared, steps, member, reader }.offer(lease, step, now)
            }
            (.., Preset::Bulk(most)) => {
                member.enter(Phase::AllReduce, now);
                let most = if shared.stage() == Stage::Running { most } else { 1 };
                Pusher { shared, member, reader, spare, accumulated }.accumulate(lease, most)
            }
            _ => {
                member.enter(Phase::Update, now);
                Pusher { shared, member, reader, spare, accumulated }.push(lease)
            }
        };
        let end = shared.dealer.clock.now();
        member.place.row.time(size, taken, end);
        member.enter(Phase::Idle, end);
        commit
    }

    /// Shows it as being in `phase`, from now until the pod next knows better.
    pub fn enter(&self, phase: Phase) {
        self.handle.member.enter(phase, self.shared().dealer.clock.now());
    }

    /// Shows that it is alive and renews its leases, during work that outlasts the lease timeout.
    /// Taking a batch does so too.
    pub fn heartbeat(&self) -> Result<()> {
        let (shared, member) = (self.shared(), &self.handle.member);
        if member.exit().is_some() {
            return Err(self.dismissed());
        }
        let now = shared.dealer.clock.now();
        self.beat(now);
        match &shared.steps {
            Some(steps) => steps.renew(member.place.id, now),
            None => shared.dealer.renew(&member.place, now).map_err(|_| self.dismissed())?,
        }
        Ok(())
    }

    /// Pushes what it has accumulated, and waits until every live worker is at the barrier `name`.
    /// A worker that fails or leaves is not waited for, and a timeout names those that are missing.
    pub fn barrier(&mut self, name: &str, timeout: Duration) -> Result<Round<'_>> {
        self.flush()?;
        let Self { seat, handle, .. } = self;
        handle.aside(Phase::Waiting, || seat.wait(name, timeout))
    }

    /// Pushes what it has accumulated, and [saves a checkpoint](Pod::save). The others go on.
    pub fn save(&mut self) -> Result<PathBuf> {
        self.flush()?;
        self.handle.aside(Phase::Checkpoint, || self.pod().save())
    }

    /// The state last set under its rank, also before a resume. Empty if there is none.
    pub fn state(&self) -> Vec<u8> {
        self.handle.member.place.row.state()
    }

    /// Keeps up to 4,096 bytes of its own, such as a reader's position, in checkpoints.
    pub fn set_state(&self, state: impl AsRef<[u8]>) -> Result<()> {
        self.handle.member.place.row.set_state(state.as_ref())
    }

    fn shared(&self) -> &Shared {
        &self.handle.pod.shared
    }

    #[inline]
    fn beat(&self, now: Time) {
        // It is refused only if the node has been removed, which the next sweep deals with.
        let _ = self.handle.member.node.record(Sample::heartbeat().at(now));
    }

    #[inline]
    fn claim(&mut self, now: Time) -> Result<Taken> {
        let Self { handle, reader, accumulated, .. } = self;
        let (shared, member) = (&*handle.pod.shared, &*handle.member);
        if shared.stage() != Stage::Running {
            return shared.check().map(|()| Poll::Ready(None));
        } else if let Some(steps) = &shared.steps {
            return Turn { shared, steps, member, reader }.take(now);
        }
        let read = || {
            let snapshot = reader.pull();
            (snapshot.incarnation(), snapshot.ledger().clone())
        };
        // The shards refuse it only if it has been failed this instant. The next take finds out.
        let grant = shared.dealer.take(&member.place, now, read).unwrap_or(Poll::Pending);
        let newest = reader.pulled();
        accumulated.take_if(|it| it.snapshot.incarnation() != newest.incarnation());
        let snapshot = accumulated.as_ref().map_or(newest, |accumulated| &accumulated.snapshot);
        Ok(grant.map(|grant| grant.map(|it| (it.number, Token::Shard(it), snapshot.clone()))))
    }

    /// Pushes what it has accumulated, and goes back to the phase that it was in.
    fn flush(&mut self) -> Result<()> {
        let Self { handle, reader, spare, accumulated, .. } = self;
        let (shared, member) = (&*handle.pod.shared, &*handle.member);
        if shared.admit(member).is_err() {
            *accumulated = None;
        }
        if accumulated.is_none() {
            return Ok(());
        }
        let before = member.phase().0;
        let pushed = Pusher { shared, member, reader, spare, accumulated }.flush();
        member.enter(before, shared.dealer.clock.now());
        pushed.map(drop)
    }

    /// Comes back after a silence. Gives `false` if there is nothing to come back to.
    #[cold]
    fn rejoin(&mut self) -> Result<bool> {
        self.flush()?;
        let (shared, member) = (self.shared(), &self.handle.member);
        if member.exit() != Some(Exit::Silent) {
            return Err(self.dismissed());
        } else if shared.stage() != Stage::Running || shared.is_finished() {
            return shared.check().map(|()| false);
        }
        // Its rank is free only once the sweep that failed it has finished doing so.
        shared.await_record_of(member);
        *self = Self::join(self.pod(), self.rank(), member.run).map_err(|_| self.dismissed())?;
        Ok(true)
    }

    fn dismissed(&self) -> Error {
        PodError::Dismissed { rank: self.rank() }.into()
    }
}

impl Handle {
    /// Does `work` in `phase`, excused from heartbeats.
    fn aside<T>(&self, phase: Phase, work: impl FnOnce() -> T) -> T {
        let (member, clock) = (&self.member, &self.pod.shared.dealer.clock);
        let (before, excused) = (member.phase().0, member.is_excused());
        member.excuse(true);
        member.enter(phase, clock.now());
        let result = work();
        member.enter(before, clock.now());
        // As in `Worker::beat`.
        let _ = member.node.heartbeat();
        member.excuse(excused);
        result
    }
}

impl Shared {
    /// Whether the gradients of `member` may still count.
    #[inline]
    fn admit(&self, member: &Member) -> Result<()> {
        if member.exit() == Some(Exit::Failed) {
            Err(PodError::Dismissed { rank: member.place.rank }.into())
        } else if self.is_shut_down() {
            Err(PodError::ShutDown.into())
        } else {
            Ok(())
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let (member, message) = (&self.handle.member, "its thread panicked".into());
            self.shared().fail(member, Exit::Failed, FailureKind::Software, message);
        } else {
            // If the push fails, its batches are issued again.
            let _ = self.flush();
            self.shared().leave(&self.handle.member);
        }
        // The seat frees the rank, which another thread may still be vacating.
        self.shared().await_record_of(&self.handle.member);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
