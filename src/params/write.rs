//! The one way that a root is replaced.
//!
//! A writer claims its tensors, loads the root, builds the next from it, and swaps that in if the
//! root is still the one that it loaded. Otherwise another writer has got through, and it builds
//! again. That loop alone makes writes atomic and lock-free; claims only make it rare to go round.

use std::sync::Arc as Shared;

use super::claim::Token;
use super::root::{Model, Root};
use super::store::Store;
use crate::error::Result;
use crate::sync::{Arc, Ordering, Swap};

/// A writer that has lost this many swaps to writers of other tensors asks them to hold back. One
/// whose root takes long to build would otherwise never get in between quick ones.
const LOSSES: u32 = 2;

/// The points between the steps of a write, at which tests freeze it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Claimed,
    Loaded,
    Computing,
    Built,
    Announced,
    Swapped,
    Retired,
}

#[cfg(all(test, not(paceline_loom)))]
pub(super) use super::tests::reach;

#[cfg(not(all(test, not(paceline_loom))))]
#[inline(always)]
pub(super) fn reach(_: Stage) {}

/// How a write is done.
pub(super) trait Write {
    /// The indices of the tensors to claim, ascending.
    fn tensors(&self) -> impl Iterator<Item = usize>;

    /// Does ahead what it can of `build`, without holding the whole root meanwhile. Says
    /// whether that was anything.
    fn work_ahead(&mut self, _current: &Swap<Root>, _token: &Token<'_>) -> Result<bool> {
        Ok(false)
    }

    /// The root that should follow `root`, or none if nothing is to change.
    fn build(&mut self, root: &Root, token: &Token<'_>) -> Result<Option<Root>>;

    /// Takes back what it can use again from `next`, a root of its making that lost the swap.
    fn lost(&mut self, _next: &Root) {}
}

impl Store {
    /// Gives the new version, or `None` if `write` had nothing to change. `model` is one of this
    /// store's that has all the tensors to claim.
    pub(super) fn write(
        &self,
        model: &Shared<Model>,
        write: &mut impl Write,
    ) -> Result<Option<u64>> {
        let shared = &*self.0;
        let mut token: Option<Token<'_>> = None;
        let (mut losses, mut tokens, mut requeued) = (0, 0..u32::MAX, false);
        loop {
            // No root is held while waiting, so a queue of writers pins no memory.
            let held = token.take().filter(Token::is_live).unwrap_or_else(|| {
                let token = shared.seats.token(tokens.next().unwrap_or(u32::MAX));
                token.take(write.tensors().map(|index| &model.slots[index].claim));
                token
            });
            let token = token.insert(held);
            if losses < LOSSES {
                token.defer_to(&shared.root_claim);
            } else {
                token.take([&shared.root_claim]);
            }
            reach(Stage::Claimed);

            shared.pool.visit(&model.slots).sweep();
            // Revoked meanwhile, it queues again before any second pass. But only once between two
            // swaps, since a writer with no seat is never live.
            requeued = write.work_ahead(&shared.root, token)? && !requeued && !token.is_live();
            if requeued {
                continue;
            }
            let root = shared.root.load_full();
            reach(Stage::Loaded);
            let Some(next) = write.build(&root, token)? else { return Ok(None) };
            let (serial, version) = (next.weights.serial, next.weights.version);
            reach(Stage::Built);

            // Before the swap, so that a cached snapshot whose serial is the one announced is
            // certainly current. If the swap fails, another writer has published this serial.
            // Relaxed: the swap releases it to whoever sees the new root.
            shared.announced.fetch_max(serial, Ordering::Relaxed);
            reach(Stage::Announced);
            let next = Arc::new(next);
            if shared.root.compare_and_swap(&root, next.clone()) {
                drop(next);
                reach(Stage::Swapped);
                shared.published.notify();
                // While the claims are still held, so that the next writer finds the buffers.
                shared.pool.visit(&model.slots).retire(root);
                reach(Stage::Retired);
                return Ok(Some(version));
            }
            write.lost(&next);
            losses = losses.saturating_add(1);
        }
    }
}
