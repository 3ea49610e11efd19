//! The handle through which a thread trains.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::buffer::{Buffer, Own};
use super::direct::{Accumulated, Direct};
use super::failure::FailureKind;
use super::handle::Pod;
use super::lease::{Claim, Holder, Lease, Taken, Token};
use super::mechanism::Mechanism;
use super::member::{Excuse, Exit, Member, Phase};
use super::refusal::Commit;
use super::shared::PodInner;
use super::turn::Turn;
use super::warning::WarningKind;
use super::{hook, recovery};
use crate::clock::Time;
use crate::cluster::{NodeSpec, Sample};
use crate::collective::{Round, Seat};
use crate::error::pod::PodError;
use crate::error::{Error, Result, require};
use crate::params;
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
    pod: Pod,
    pub(super) holder: Arc<Holder>,
}

impl Pod {
    /// Adds a worker for a thread of your own, at any time, under a free rank below 1,024.
    pub fn join(&self, rank: usize) -> Result<Worker> {
        Worker::join(self, rank, 0)
    }
}

impl Worker {
    pub(super) fn join(pod: &Pod, rank: usize, run: u64) -> Result<Self> {
        let shared = &*pod.shared;
        require(rank < MAX_WORKERS, "rank", rank, "below 1024")?;
        shared.require_process()?;
        if !shared.control.is_running() {
            return Err(shared.control.check().err().unwrap_or(PodError::ShutDown.into()));
        }
        // The seat is the lock on the rank: it is taken first, and freed last.
        let seat = shared.barriers.join(rank).map_err(|_| ShardsError::RankTaken { rank })?;
        let name = format!("worker-{rank}");
        let node = shared.cluster.register(&name, NodeSpec::new())?;
        // A hung worker of this rank may still have the plain name.
        let unique = |_| pod.store().worker(format!("{name}.{}", node.id()));
        let reader = pod.store().worker(&name).or_else(unique)?;
        let place = shared.dealer.join(rank)?;
        let crew = shared.control.crew.load_full();
        let last = crew.ranks.get(&rank).map(|last| &*last.member);
        let member = Arc::new(Member::new(place, node, run, last, shared.dealer.clock.now()));
        shared.devices.set_status(rank, DeviceStatus::Idle);
        shared.control.amend(|crew| crew.join(&member));
        let holder =
            Arc::new(Holder { shared: pod.shared.clone(), member, _sweeper: pod.sweeper.clone() });
        Ok(Self {
            accumulated: None,
            spare: Own::default(),
            seat,
            reader,
            pod: pod.clone(),
            holder,
        })
    }

    /// The rank that it joined under.
    pub fn rank(&self) -> usize {
        self.holder.member.place.rank
    }

    /// Its pod.
    pub fn pod(&self) -> &Pod {
        &self.pod
    }

    /// Leases its next batch, waiting for the others if the mode requires it. It gives `None` once
    /// every batch is done or the pod is stopping, and the run's error if that has stopped it.
    ///
    /// It first runs any [jobs](Pod::scheduler) that wait for its device, and the pod's
    /// [hook](super::PodBuilder::hook) if that is due. A worker that was failed for its silence
    /// rejoins here, unless its rank has been taken.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        if let Poll::Ready(lease) = self.try_take()? {
            return Ok(lease);
        }
        let pod = self.pod().clone();
        // The start of a hook is progress too: the hook has the whole take timeout to itself.
        let in_hook = || pod.shared.state.pause().is_some_and(|pause| pause.call.is_some());
        pod.shared.dealer.wait(|| (pod.batches_done(), in_hook()), || self.try_take())
    }

    /// As [`take`](Self::take), but gives `Pending` where that would wait for a batch.
    pub fn try_take(&mut self) -> Result<Poll<Option<Lease>>> {
        self.shared().require_process()?;
        if self.holder.member.exit().is_some() && !self.rejoin()? {
            return Ok(Poll::Ready(None));
        }
        let Holder { shared, member, .. } = &*self.holder;
        shared.devices.run_jobs(member, &shared.dealer, &shared.control);
        let mut now = shared.dealer.clock.now();
        self.beat(now);

        // SeqCst: pairs with `Control::advance` and `PodInner::drain`. Either this take sees the new
        // stage, or the drain sees this count.
        member.held.fetch_add(1, SeqCst);
        let mut taken = self.claim(now);
        if !matches!(taken, Ok(Poll::Ready(Some(_)))) {
            taken = taken.and_then(|taken| self.claim_again(taken, &mut now));
        }

        let Holder { shared, member, .. } = &*self.holder;
        let Ok(Poll::Ready(Some((number, token, snapshot)))) = taken else {
            // SeqCst: as above.
            member.held.fetch_sub(1, SeqCst);
            let (waits, over) =
                (matches!(taken, Ok(Poll::Pending)), matches!(taken, Ok(Poll::Ready(_))));
            member.enter(if waits { Phase::Waiting } else { Phase::Idle }, now);
            member.set_excuse(if over { Excuse::Pod } else { Excuse::None });
            if over {
                shared.save_at_end();
            }
            return taken.map(|taken| taken.map(|_| None));
        };
        let claim = Claim { holder: self.holder.clone(), number, token: Some(token) };
        member.begin(now);
        let used = self.spare.take().or_else(|| shared.mechanism.steps()?.spares.take());
        let buffer = Buffer::fresh(used, &snapshot)?;
        Ok(Poll::Ready(Some(Lease { claim, snapshot, buffer, taken: now })))
    }

    /// Hands in a lease with its gradient. Whatever comes of it, the batch ends up counting once,
    /// so a training loop can ignore the result.
    pub fn commit(&mut self, lease: Lease) -> Result<Commit> {
        let Self { holder, reader, spare, accumulated, .. } = self;
        let (shared, member) = (&*holder.shared, &*holder.member);
        shared.require_process()?;
        let owner = &lease.claim.holder;
        if !Arc::ptr_eq(&owner.shared, &holder.shared) {
            return Err(PodError::ForeignLease.into());
        }
        shared.control.admit(&owner.member)?;
        shared.control.admit(member)?;
        let (now, size, taken) = (shared.dealer.clock.now(), lease.batch().size(), lease.taken);
        member.count_commit();
        if let Some(warning) = shared.unused.watch(&lease.buffer) {
            shared.control.warn(WarningKind::UnusedTensor, warning);
        }
        let commit = match (&shared.mechanism, lease.claim.token) {
            (Mechanism::Steps(steps), Some(Token::Slot { step, .. })) => {
                member.enter(Phase::AllReduce, now);
                Turn { shared, steps, member, reader }.offer(lease, step, now)
            }
            (&Mechanism::Accumulate(most), _) => {
                member.enter(Phase::AllReduce, now);
                let most = if shared.control.is_running() { most } else { 1 };
                Direct { shared, member, reader, spare, accumulated }.accumulate(lease, most)
            }
            _ => {
                member.enter(Phase::Update, now);
                Direct { shared, member, reader, spare, accumulated }.push(lease)
            }
        };
        let end = shared.dealer.clock.now();
        member.place.row.time(size, taken, end);
        member.enter(Phase::Idle, end);
        commit
    }

    /// Shows it as being in `phase`, from now until the pod next knows better.
    pub fn enter(&self, phase: Phase) {
        self.holder.member.enter(phase, self.shared().dealer.clock.now());
    }

    /// Shows that it is alive and renews its leases, during work that outlasts the lease timeout.
    /// Taking a batch does so too.
    pub fn heartbeat(&self) -> Result<()> {
        let (shared, member) = (self.shared(), &self.holder.member);
        shared.require_process()?;
        if member.exit().is_some() {
            return Err(self.dismissed());
        }
        let now = shared.dealer.clock.now();
        self.beat(now);
        match shared.mechanism.steps() {
            Some(steps) => steps.renew(member.place.id, now),
            None => shared.dealer.renew(&member.place, now).map_err(|_| self.dismissed())?,
        }
        Ok(())
    }

    /// Pushes what it has accumulated, and waits until every live worker is at the barrier `name`.
    /// A worker that fails or leaves is not waited for, and a timeout names those that are missing.
    pub fn barrier(&mut self, name: &str, timeout: Duration) -> Result<Round<'_>> {
        self.flush()?;
        let (Holder { shared, member, .. }, seat) = (&*self.holder, &mut self.seat);
        member
            .aside((Phase::Waiting, Excuse::Pod), &shared.dealer.clock, || seat.wait(name, timeout))
    }

    /// Pushes what it has accumulated, and [saves a checkpoint](Pod::save). The others go on.
    pub fn save(&mut self) -> Result<PathBuf> {
        self.flush()?;
        let Holder { shared, member, .. } = &*self.holder;
        member.aside((Phase::Checkpoint, Excuse::Pod), &shared.dealer.clock, || self.pod.save())
    }

    /// The state last set under its rank, also before a resume. Empty if there is none.
    pub fn state(&self) -> Vec<u8> {
        self.holder.member.place.row.state()
    }

    /// Keeps up to 4,096 bytes of its own, such as a reader's position, in checkpoints.
    pub fn set_state(&self, state: impl AsRef<[u8]>) -> Result<()> {
        self.holder.member.place.row.set_state(state.as_ref())
    }

    fn shared(&self) -> &PodInner {
        &self.pod.shared
    }

    #[inline]
    fn beat(&self, now: Time) {
        // It is refused only if the node has been removed, which the next sweep deals with.
        let _ = self.holder.member.node.record(Sample::heartbeat().at(now));
    }

    #[inline]
    fn claim(&mut self, now: Time) -> Result<Taken> {
        let Self { holder, reader, spare, accumulated, .. } = self;
        let (shared, member) = (&*holder.shared, &*holder.member);
        if !shared.control.is_running() {
            return shared.control.check().map(|()| Poll::Ready(None));
        }
        match shared.mechanism.steps() {
            Some(steps) => Turn { shared, steps, member, reader }.take(now),
            None => Ok(Direct { shared, member, reader, spare, accumulated }.take(now)),
        }
    }

    /// After a claim that gave no batch, does what the run may be waiting for: the push of this
    /// worker's accumulated batches, and then the hook.
    fn claim_again(&mut self, mut taken: Taken, now: &mut Time) -> Result<Taken> {
        if self.accumulated.is_some() {
            self.flush()?;
            *now = self.shared().dealer.clock.now();
            taken = self.claim(*now)?;
        }
        if taken.is_pending()
            && let Some(hook) = &self.pod.hook
            && hook::run_if_due(self.shared(), &self.holder.member, &**hook)?
        {
            *now = self.shared().dealer.clock.now();
            // If it was failed meanwhile, its next take deals with that.
            if self.holder.member.exit().is_none() {
                taken = self.claim(*now)?;
            }
        }
        Ok(taken)
    }

    /// Pushes what it has accumulated, and goes back to the phase that it was in.
    fn flush(&mut self) -> Result<()> {
        let Self { holder, reader, spare, accumulated, .. } = self;
        let (shared, member) = (&*holder.shared, &*holder.member);
        shared.require_process()?;
        if shared.control.admit(member).is_err() {
            *accumulated = None;
        }
        if accumulated.is_none() {
            return Ok(());
        }
        let before = member.phase().0;
        let pushed = Direct { shared, member, reader, spare, accumulated }.flush();
        member.enter(before, shared.dealer.clock.now());
        pushed.map(drop)
    }

    /// Comes back after a silence. Gives `false` if there is nothing to come back to.
    #[cold]
    fn rejoin(&mut self) -> Result<bool> {
        self.flush()?;
        let (shared, member) = (self.shared(), &self.holder.member);
        if member.exit() != Some(Exit::Silent) {
            return Err(self.dismissed());
        } else if !shared.goes_on() {
            return shared.control.check().map(|()| false);
        }
        // Its rank is free only once the sweep that failed it has finished doing so.
        recovery::await_record_of(shared, member);
        *self = Self::join(self.pod(), self.rank(), member.run).map_err(|_| self.dismissed())?;
        Ok(true)
    }

    fn dismissed(&self) -> Error {
        PodError::Dismissed { rank: self.rank() }.into()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let Holder { shared, member, .. } = &*self.holder.clone();
        if !shared.process.is_current() {
            return;
        } else if std::thread::panicking() {
            let message = "its thread panicked".into();
            recovery::fail(shared, member, Exit::Failed, FailureKind::Software, message);
        } else {
            // If the push fails, its batches are issued again.
            let _ = self.flush();
            recovery::leave(shared, member);
        }
        // The seat frees the rank, which another thread may still be vacating.
        recovery::await_record_of(shared, member);
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
