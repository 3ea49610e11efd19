//! Direct pushes: the mechanism of `async`, `stale` and `bulk`.
//!
//! The shards lease the batch, and the push is keyed by it. A push that does not go through drops
//! its leases, so those batches are issued again.

use super::Shared;
use super::buffer::{Buffer, Own};
use super::lease::{Claim, Lease};
use super::member::{Member, Phase};
use super::refusal::{Commit, attempt};
use crate::error::{Error, Result};
use crate::params::{self, Snapshot};

/// The batches that a worker has computed since its last push.
pub(super) struct Accumulated {
    claims: Vec<Claim>,
    pub(super) snapshot: Snapshot,
    /// Their mean gradient, weighted by sample count.
    mean: Box<Buffer>,
    samples: usize,
    /// The largest peak among their gradients, and whose it is.
    largest: (u32, u64),
}

/// One worker's means to push, for one call.
pub(super) struct Pusher<'a> {
    pub(super) shared: &'a Shared,
    pub(super) member: &'a Member,
    pub(super) reader: &'a params::Worker,
    pub(super) spare: &'a mut Own,
    pub(super) accumulated: &'a mut Option<Accumulated>,
}

impl Pusher<'_> {
    /// Pushes one batch.
    #[inline]
    pub(super) fn push(&mut self, lease: Lease) -> Result<Commit> {
        let Lease { claim, snapshot, buffer, .. } = lease;
        let commit = self.push_all(&mut [claim], &snapshot, &buffer, None);
        self.spare.give(buffer);
        commit
    }

    /// Adds a batch to those accumulated, and pushes them if there are `most`.
    pub(super) fn accumulate(&mut self, lease: Lease, most: usize) -> Result<Commit> {
        let Lease { mut claim, snapshot, buffer, .. } = lease;
        let largest = match buffer.peak(&snapshot) {
            Ok(peak) => (peak, claim.number),
            Err(cause) => return self.refuse(&mut claim, &snapshot, &cause),
        };
        let samples = claim.batch().size();
        self.accumulated.take_if(|it| it.snapshot.incarnation() != snapshot.incarnation());
        let Some(accumulated) = self.accumulated else {
            // A lease taken before the last push must not tie this round to its old weights.
            let newest = self.reader.pulled();
            let same_life = newest.incarnation() == snapshot.incarnation();
            let (claims, snapshot) =
                (vec![claim], if same_life { newest.clone() } else { snapshot });
            *self.accumulated =
                Some(Accumulated { claims, snapshot, mean: buffer, samples, largest });
            return if most == 1 { self.flush() } else { Ok(Commit::Held) };
        };
        // Its own lease can expire and come back to it.
        if let Some(expired) = accumulated.claims.iter_mut().find(|it| it.number == claim.number) {
            *expired = claim;
            return Ok(Commit::Duplicate);
        }
        accumulated.samples += samples;
        accumulated.mean.blend(&buffer, (samples as f64 / accumulated.samples as f64) as f32);
        accumulated.largest = accumulated.largest.max(largest);
        accumulated.claims.push(claim);
        self.spare.give(buffer);
        if accumulated.claims.len() >= most { self.flush() } else { Ok(Commit::Held) }
    }

    /// Pushes what is accumulated, and gives what came of the last batch.
    pub(super) fn flush(&mut self) -> Result<Commit> {
        let Some(Accumulated { mut claims, snapshot, mean, largest, .. }) = self.accumulated.take()
        else {
            return Ok(Commit::Applied);
        };
        self.member.enter(Phase::Update, self.shared.dealer.clock.now());
        let blamed = claims.iter().position(|claim| claim.number == largest.1);
        let commit = self.push_all(&mut claims, &snapshot, &mean, blamed);
        self.spare.give(mean);
        commit
    }

    /// A refusal is held against the claim at `blamed`, or else against the last.
    #[inline]
    fn push_all(
        &self,
        claims: &mut [Claim],
        snapshot: &Snapshot,
        mean: &Buffer,
        blamed: Option<usize>,
    ) -> Result<Commit> {
        let keys = claims.iter().map(|claim| claim.batch().key());
        let push = self.reader.prepare().computed_on(snapshot).gradients(&mean.gradients);
        match attempt(push.keys(keys))? {
            Ok(Commit::Redo) => Ok(Commit::Redo),
            Ok(commit) => {
                for claim in claims {
                    if commit == Commit::Applied {
                        claim.handle.member.place.row.count(claim.batch().size());
                    }
                    claim.settle();
                }
                Ok(commit)
            }
            Err(cause) => {
                let last = claims.len() - 1;
                let commit = self.refuse(&mut claims[blamed.unwrap_or(last)], snapshot, &cause)?;
                Ok(if blamed.is_none_or(|at| at == last) { commit } else { Commit::Redo })
            }
        }
    }

    #[cold]
    fn refuse(&self, claim: &mut Claim, snapshot: &Snapshot, cause: &Error) -> Result<Commit> {
        let commit = self.shared.refuse(claim.number, snapshot, cause)?;
        if commit != Commit::Skipped {
            return Ok(commit);
        }
        let push = || self.reader.prepare().computed_on(snapshot).keys([claim.batch().key()]);
        let pushed = self.shared.attempt_skipping([claim.number].into_iter(), push)??;
        if pushed != Commit::Applied {
            return Ok(pushed);
        }
        claim.settle();
        Ok(Commit::Skipped)
    }
}
