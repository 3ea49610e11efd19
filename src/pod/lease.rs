//! A batch on its way through a worker.

use std::fmt;
use std::sync::Arc;
use std::task::Poll;

use super::buffer::{Buffer, Coverage};
use super::member::Member;
use super::shared::PodInner;
use super::update::Update;
use crate::clock::Time;
use crate::params::{Gradients, Snapshot};
use crate::shards::{Batch, Grant};
use crate::sync::Background;
use crate::sync::Ordering::SeqCst;

/// A batch, the snapshot to compute its gradient on, and a buffer for that gradient.
///
/// If it is dropped or expires, the batch is issued again.
#[must_use = "a batch counts only once its lease is committed"]
pub struct Lease {
    pub(super) claim: Claim,
    pub(super) snapshot: Snapshot,
    pub(super) buffer: Box<Buffer>,
    pub(super) taken: Time,
}

impl Lease {
    /// The batch.
    pub fn batch(&self) -> Batch<'_> {
        self.claim.batch()
    }

    /// The weights to compute on.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The batch, the weights, and the [`Update`] to fill. Only the tensors that the update names
    /// get a gradient, unless [`gradients_mut`](Self::gradients_mut) or [`parts`](Self::parts) is
    /// called as well.
    pub fn split(&mut self) -> (Batch<'_>, &Snapshot, Update<'_>) {
        let Self { claim, snapshot, buffer, .. } = self;
        buffer.coverage = buffer.coverage.max(Coverage::Named);
        (claim.batch(), snapshot, Update { buffer, snapshot, state: &claim.holder.shared.state })
    }

    /// The buffer to fill with the gradient of the batch's mean loss. It starts all zero, and every
    /// tensor takes a step, also one whose gradient is left at zero.
    pub fn gradients_mut(&mut self) -> &mut Gradients {
        self.parts().2
    }

    /// The batch, the weights and that buffer at once.
    pub fn parts(&mut self) -> (Batch<'_>, &Snapshot, &mut Gradients) {
        self.buffer.coverage = Coverage::All;
        (self.claim.batch(), &self.snapshot, &mut self.buffer.gradients)
    }

    /// Forgets all that has been written to it, to begin the batch again: after running out of
    /// memory halfway, say.
    pub fn clear(&mut self) {
        self.buffer.clear();
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.batch()).field(&self.snapshot).finish()
    }
}

/// Where a batch was taken from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Token {
    Shard(Grant),
    Slot { step: u64, serial: u64 },
}

/// A batch's number, where it is from and the weights to compute it on, or none if the run is over.
pub(super) type Taken = Poll<Option<(u64, Token, Snapshot)>>;

/// What a worker shares with its leases.
#[repr(align(128))]
pub(super) struct Holder {
    pub(super) shared: Arc<PodInner>,
    pub(super) member: Arc<Member>,
    pub(super) _sweeper: Option<Arc<Background>>,
}

/// A worker's hold on a batch. It owns one count of the member's `held`.
pub(super) struct Claim {
    pub(super) holder: Arc<Holder>,
    pub(super) number: u64,
    /// `None` once there is nothing to give back.
    pub(super) token: Option<Token>,
}

impl Claim {
    #[inline]
    pub(super) fn batch(&self) -> Batch<'_> {
        self.holder.shared.dealer.plan.batch(self.number)
    }

    /// The batch is done, or in a step, so it is not to be issued again.
    #[inline]
    pub(super) fn settle(&mut self) {
        self.token = None;
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let shared = &self.holder.shared;
        if !shared.process.is_current() {
            return;
        }
        // SeqCst: pairs with the load in `PodInner::drain`, which then sees the push before it.
        self.holder.member.held.fetch_sub(1, SeqCst);
        match (self.token, shared.mechanism.steps()) {
            (Some(Token::Shard(grant)), _) => shared.dealer.release(grant),
            (Some(Token::Slot { serial, .. }), Some(steps)) => {
                steps.release(|hold| hold.serial == serial);
            }
            (_, None) => shared.dealer.signal.notify(),
            // A filled slot is of no use to those who wait, and the next step wakes them.
            (None, Some(_)) => {}
        }
    }
}
