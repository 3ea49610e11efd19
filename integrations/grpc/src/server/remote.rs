//! One remote worker, and the stream that writes its gradient.
//!
//! A commit's gradients go straight into the lease as they arrive, and count only once the stream is
//! whole. A retry may overlap the attempt that it replaces, so each attempt has a number, and only
//! the latest writes and commits.

use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use paceline::params::Snapshot;
use paceline::pod::{Commit, Lease, Worker};

use super::blocking::lock;
use crate::error::Result;
use crate::wire::chunks::{Decoder, Target};
use crate::wire::{proto, random};

/// A batch with its weights, or none if the run is finished.
pub(super) type Taken = Poll<Option<(proto::Lease, Snapshot)>>;

pub(super) struct Remote {
    /// Before the worker, so that it is dropped first.
    leased: Option<Leased>,
    pub(super) worker: Worker,
    /// The last commit's lease and outcome, for a client that did not get the reply.
    last: Option<(u64, Commit)>,
}

struct Leased {
    id: u64,
    lease: Lease,
    attempts: u64,
}

/// One attempt at a commit.
pub(super) struct Attempt<'a> {
    header: &'a proto::CommitHeader,
    /// It does not keep a worker that has been dropped.
    remote: Weak<Mutex<Remote>>,
    /// 0 if the worker does not hold the lease.
    number: u64,
    decoder: Decoder,
}

impl Remote {
    pub(super) fn new(worker: Worker) -> Self {
        Self { leased: None, worker, last: None }
    }

    pub(super) fn take(&mut self) -> paceline::Result<Taken> {
        self.leased = None;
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
        self.leased = Some(Leased { id: described.id, lease, attempts: 0 });
        Ok(Poll::Ready(Some((described, snapshot))))
    }

    /// Readies the lease of `header` for its gradients, and gives the attempt's number.
    fn begin(&mut self, header: &proto::CommitHeader) -> paceline::Result<u64> {
        let held = self.leased.as_mut().filter(|it| it.id == header.lease);
        let Some(Leased { lease, attempts, .. }) = held else { return Ok(0) };
        if *attempts > 0 {
            lease.clear();
        }
        *attempts += 1;
        if !header.partial {
            lease.gradients_mut();
        }
        // A tensor of no elements counts as named too, although no piece of it will come.
        let (.., mut update) = lease.split();
        header.gradients.iter().try_for_each(|it| update.gradient_mut(&it.name).map(drop))?;
        Ok(*attempts)
    }
}

impl<'a> Attempt<'a> {
    pub(super) fn begin(
        remote: Option<Arc<Mutex<Remote>>>,
        header: &'a proto::CommitHeader,
    ) -> Result<Self> {
        let number = remote.as_ref().map_or(Ok(0), |remote| lock(remote).begin(header))?;
        let remote = remote.as_ref().map_or_else(Weak::new, Arc::downgrade);
        Ok(Self { header, remote, number, decoder: Decoder::default() })
    }

    /// Writes a piece of the gradient at `at`, unless this attempt no longer counts.
    pub(super) fn write(&mut self, at: usize, offset: usize, piece: &[u8]) -> Result<()> {
        let Some(remote) = self.remote.upgrade() else { return Ok(()) };
        let Remote { leased, worker, .. } = &mut *lock(&remote);
        let Some(leased) = leased.as_mut().filter(|it| self.owns(it)) else { return Ok(()) };
        // On a slow link the stream may outlast the lease. The commit tells if the worker has failed.
        let _ = worker.heartbeat();
        let (tensor, (.., mut update)) = (&self.header.gradients[at], leased.lease.split());
        let target = Target::Floats(tensor.data_type(), update.gradient_mut(&tensor.name)?.into());
        self.decoder.write(target, offset, piece)
    }

    /// Commits the lease, once `fill` has written the rest of what it hands in.
    pub(super) fn commit(
        self,
        fill: impl FnOnce(&mut Lease) -> paceline::Result<()>,
    ) -> paceline::Result<Commit> {
        let Some(remote) = self.remote.upgrade() else { return Ok(Commit::Redo) };
        let Remote { leased, worker, last } = &mut *lock(&remote);
        let Some(Leased { id, mut lease, .. }) = leased.take_if(|it| self.owns(it)) else {
            let repeated = last.filter(|&(id, _)| id == self.header.lease);
            return Ok(repeated.map_or(Commit::Redo, |(_, commit)| commit));
        };
        fill(&mut lease)?;
        let commit = worker.commit(lease)?;
        *last = Some((id, commit));
        Ok(commit)
    }

    fn owns(&self, leased: &Leased) -> bool {
        self.number > 0 && (leased.id, leased.attempts) == (self.header.lease, self.number)
    }
}
