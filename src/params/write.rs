//! The one way that a root is replaced.
//!
//! A writer claims its tensors, loads the root, builds the next from it, and swaps that in if the
//! root is still the one that it loaded. Otherwise another writer has got through, and it builds
//! again. That loop alone makes writes atomic and lock-free; claims only make it rare to go round.

use std::sync::Arc as StdArc;

use super::claim::{WriteClaim, WriterToken};
use super::root::{Model, Root};
use super::stage::{WritePoint, reach};
use super::store::Store;
use crate::error::Result;
use crate::sync::{Arc, Ordering, Swap};

/// A writer that has lost this many swaps to writers of other tensors asks them to hold back. One
/// whose root takes long to build would otherwise never get in between quick ones.
const LOSSES: u32 = 2;

/// What comes of building on a root.
pub(super) enum NextRoot {
    Ready(Arc<Root>),
    /// Nothing is to change.
    Nothing,
    /// The writer has [given way](WriterToken::must_give_way), and is to claim again.
    Interrupted,
}

/// How a write is done.
pub(super) trait RootWrite {
    /// The indices of the tensors to claim, ascending.
    fn tensors(&self) -> impl Iterator<Item = usize>;

    /// Waits for its first `claim`, which another writer has. Gives the new version instead, if
    /// that writer has made it.
    fn wait_for(&mut self, claim: &WriteClaim, token: &WriterToken<'_>) -> Option<u64> {
        token.take(claim, true);
        None
    }

    /// Whether writers of other tensors should hold back for it, since a lost swap would cost much.
    fn wants_root(&mut self) -> bool {
        false
    }

    /// Does ahead what it can of `build`, without holding the whole root meanwhile. Says
    /// whether that was anything.
    fn work_ahead(&mut self, _current: &Swap<Root>, _token: &WriterToken<'_>) -> Result<bool> {
        Ok(false)
    }

    /// Builds the root that should follow `root`.
    fn build(&mut self, root: &Root, token: &WriterToken<'_>) -> Result<NextRoot>;

    /// Takes back what it can use again from `next`, a root of its making that lost the swap.
    fn lost(&mut self, _next: &Root) {}
}

impl Store {
    /// Gives the new version, or `None` if `write` had nothing to change. `model` is one of this
    /// store's that has all the tensors to claim.
    pub(super) fn write(
        &self,
        model: &StdArc<Model>,
        write: &mut impl RootWrite,
    ) -> Result<Option<u64>> {
        let shared = &*self.0;
        let mut token: Option<WriterToken<'_>> = None;
        let (mut losses, mut tokens, mut requeued) = (0, 0..u32::MAX, false);
        loop {
            // No root is held while waiting, so a queue of writers pins no memory.
            if !token.as_ref().is_some_and(WriterToken::is_live) {
                let token = token.insert(shared.seats.token(tokens.next().unwrap_or(u32::MAX)));
                let claim = |index: usize| &model.slots[index].claim;
                let first = write.tensors().next().map(claim);
                if let Some(first) = first.filter(|first| !token.try_take(first, true))
                    && let Some(version) = write.wait_for(first, token)
                {
                    return Ok(Some(version));
                }
                write.tensors().skip(1).for_each(|index| token.take(claim(index), false));
            }
            let token = token.as_ref().expect("it has just been given one");
            if write.wants_root() || losses >= LOSSES {
                token.take(&shared.root_claim, true);
            } else {
                token.defer_to(&shared.root_claim);
            }
            reach(WritePoint::Claimed);

            shared.pool.access(&model.slots).sweep();
            // If this writer's claims were revoked during `work_ahead`, it retakes them before
            // building. It does so only once between two swaps, since a writer with no seat is
            // never live.
            requeued = write.work_ahead(&shared.root, token)? && !requeued && !token.is_live();
            if requeued {
                continue;
            }
            let root = shared.root.load_full();
            // Reply before this root can be replaced, so that no push that it applied is forgotten.
            root.reply();
            reach(WritePoint::Loaded);
            let next = match write.build(&root, token)? {
                NextRoot::Ready(next) => next,
                NextRoot::Nothing => return Ok(None),
                NextRoot::Interrupted => continue,
            };
            // The pushes that it has combined come after its own.
            let (serial, version) =
                (next.weights.serial, next.weights.version - next.combined.len() as u64);
            reach(WritePoint::Built);

            // Announce before the swap, so that a cached snapshot with the announced serial is
            // certainly current. If the swap fails, this serial is published, or the next to be.
            // Relaxed: the swap releases it to whoever sees the new root.
            shared.announced.fetch_max(serial, Ordering::Relaxed);
            reach(WritePoint::Announced);
            if shared.root.compare_and_swap(&root, next.clone()) {
                reach(WritePoint::Swapped);
                next.reply();
                drop(next);
                shared.published.notify();
                // Retire the old root while the claims are still held, so that the next writer
                // finds its buffers.
                shared.pool.access(&model.slots).retire(root);
                reach(WritePoint::Retired);
                return Ok(Some(version));
            }
            write.lost(&next);
            losses = losses.saturating_add(1);
        }
    }
}
