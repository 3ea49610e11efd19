//! Direct pushes: a worker's takes and commits in `async`, `stale` and `bulk`.
//!
//! The shards lease the batch, and the push is keyed by it. A push that does not go through drops
//! its leases, so those batches are issued again.

use std::iter::{empty, once};
use std::task::Poll;

use super::buffer::{Buffer, Own};
use super::extras::{Extras, Share};
use super::lease::{Claim, Lease, Taken, Token};
use super::member::{Member, Phase};
use super::push::{PushVerdict, Pusher};
use super::refusal::Commit;
use super::shared::PodInner;
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::params::{self, Snapshot};

/// The batches that a worker has computed since its last push.
pub(super) struct Accumulated {
    claims: Vec<Claim>,
    snapshot: Snapshot,
    /// Their mean gradient, weighted by sample count.
    mean: Box<Buffer>,
    /// What those that carry more than gradients carry, by batch number.
    extras: Vec<(u64, Box<Extras>)>,
    samples: usize,
    /// The largest peak among their gradients, and whose it is.
    largest: (u32, u64),
}

/// One worker's means to take and to push, for one call.
pub(super) struct Direct<'a> {
    pub(super) shared: &'a PodInner,
    pub(super) member: &'a Member,
    pub(super) reader: &'a mut params::Worker,
    pub(super) spare: &'a mut Own,
    pub(super) accumulated: &'a mut Option<Accumulated>,
}

impl Direct<'_> {
    #[inline]
    pub(super) fn take(&mut self, now: Time) -> Taken {
        let Self { shared, member, reader, accumulated, .. } = self;
        let read = || {
            let pause = shared.state.pause();
            let snapshot = reader.pull();
            let limit = shared.state.limit(pause.as_deref(), snapshot);
            (snapshot.incarnation(), snapshot.ledger().clone(), limit)
        };
        // The shards refuse it only if it has been failed this instant. The next take finds out.
        let grant = shared.dealer.take(&member.place, now, read).unwrap_or(Poll::Pending);
        let newest = reader.pulled();
        accumulated.take_if(|it| it.snapshot.incarnation() != newest.incarnation());
        let snapshot = accumulated.as_ref().map_or(newest, |accumulated| &accumulated.snapshot);
        grant.map(|grant| grant.map(|it| (it.number, Token::Shard(it), snapshot.clone())))
    }

    /// Pushes one batch.
    #[inline]
    pub(super) fn push(&mut self, lease: Lease) -> Result<Commit> {
        let Lease { mut claim, snapshot, mut buffer, .. } = lease;
        let commit = match buffer.check_extras() {
            Ok(()) => {
                let share = buffer.extras.as_deref().map(|extras| self.share(claim.number, extras));
                self.push_all(&mut [claim], &snapshot, &buffer, share.as_slice(), None)
            }
            Err(cause) => self.refuse(&mut claim, &snapshot, &cause),
        };
        self.spare.give(buffer);
        commit
    }

    /// Adds a batch to those accumulated, and pushes them if there are `most`.
    pub(super) fn accumulate(&mut self, lease: Lease, most: usize) -> Result<Commit> {
        let Lease { mut claim, snapshot, mut buffer, .. } = lease;
        let largest = match buffer.peak(&snapshot) {
            Ok(peak) => (peak, claim.number),
            Err(cause) => return self.refuse(&mut claim, &snapshot, &cause),
        };
        let (samples, extras) =
            (claim.batch().size(), buffer.extras.take().map(|it| (claim.number, it)));
        self.accumulated.take_if(|it| it.snapshot.incarnation() != snapshot.incarnation());
        // Gradients blend only within one layout, which adding or unfreezing a tensor changes.
        if self.accumulated.as_ref().is_some_and(|it| !it.mean.gradients.fits(&snapshot)) {
            self.flush()?;
        }
        let Some(accumulated) = self.accumulated else {
            // A lease taken before the last push must not tie this round to its old weights.
            let newest = self.reader.pulled();
            let same_life = newest.incarnation() == snapshot.incarnation();
            let snapshot = if same_life { newest.clone() } else { snapshot };
            let (claims, extras) = (vec![claim], Vec::from_iter(extras));
            *self.accumulated =
                Some(Accumulated { claims, snapshot, mean: buffer, extras, samples, largest });
            return if most == 1 { self.flush() } else { Ok(Commit::Held) };
        };
        // A batch that this worker has accumulated can expire and be leased to it again.
        if let Some(expired) = accumulated.claims.iter_mut().find(|it| it.number == claim.number) {
            *expired = claim;
            return Ok(Commit::Duplicate);
        }
        accumulated.samples += samples;
        accumulated.mean.blend(&buffer, (samples as f64 / accumulated.samples as f64) as f32);
        accumulated.largest = accumulated.largest.max(largest);
        accumulated.claims.push(claim);
        accumulated.extras.extend(extras);
        self.spare.give(buffer);
        if accumulated.claims.len() >= most { self.flush() } else { Ok(Commit::Held) }
    }

    /// Pushes what is accumulated, and gives what came of the last batch.
    pub(super) fn flush(&mut self) -> Result<Commit> {
        let Some(Accumulated { mut claims, snapshot, mean, extras, largest, .. }) =
            self.accumulated.take()
        else {
            return Ok(Commit::Applied);
        };
        self.member.enter(Phase::Update, self.shared.dealer.clock.now());
        let blamed = claims.iter().position(|claim| claim.number == largest.1);
        let shares = Vec::from_iter(extras.iter().map(|(number, it)| self.share(*number, it)));
        let commit = self.push_all(&mut claims, &snapshot, &mean, &shares, blamed);
        self.spare.give(mean);
        commit
    }

    fn share<'e>(&self, number: u64, extras: &'e Extras) -> Share<'e> {
        Share { number, samples: self.shared.dealer.plan.batch(number).size(), extras }
    }

    #[inline]
    fn pusher(&self) -> Pusher<'_> {
        Pusher { shared: self.shared, member: self.member, reader: self.reader }
    }

    /// A refusal is held against the claim at `blamed`, or else against the last.
    #[inline]
    fn push_all(
        &self,
        claims: &mut [Claim],
        snapshot: &Snapshot,
        mean: &Buffer,
        shares: &[Share<'_>],
        blamed: Option<usize>,
    ) -> Result<Commit> {
        let numbers = || claims.iter().map(|claim| claim.number);
        match self.pusher().push(snapshot, numbers, || once((1.0, mean)), shares, &[])? {
            PushVerdict::Applied => {
                for claim in claims {
                    claim.holder.member.place.row.count(claim.batch().size());
                    claim.settle();
                }
                Ok(Commit::Applied)
            }
            PushVerdict::Duplicate => {
                claims.iter_mut().for_each(Claim::settle);
                Ok(Commit::Duplicate)
            }
            PushVerdict::Redo => Ok(Commit::Redo),
            PushVerdict::Refused(cause) => {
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
        match self.pusher().push(snapshot, empty, empty, &[], &[claim.number])? {
            PushVerdict::Applied => {
                claim.settle();
                Ok(Commit::Skipped)
            }
            PushVerdict::Duplicate => Ok(Commit::Duplicate),
            PushVerdict::Redo => Ok(Commit::Redo),
            PushVerdict::Refused(cause) => Err(cause),
        }
    }
}
