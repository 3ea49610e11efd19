//! Flat combining: the pusher in front also takes the steps of those that wait for it.
//!
//! Pushes that take turns move the whole model between cores each time. So a waiter behind a tight
//! loop, which is idle anyway, copies its gradients and *posts* them as a request. The copy lets it
//! return while a frozen thread still reads them. A *combiner* takes the requests, judges each
//! against the version that it would follow, takes all steps in one pass, and swaps in one root for
//! them all.
//!
//! A combiner refuses nothing. It drops a request that it cannot apply, or all of them if its pass
//! or its swap fails. Their owners are still waiting for the claim, and then push for themselves.
//!
//! Two rules make each request apply exactly once:
//!
//! - A root lists the requests that it applied, and every writer [replies](Root::reply) to those
//!   before it replaces that root. So whoever has loaded a root and replied knows of all that were
//!   ever applied, even if their combiner froze just after its swap.
//! - A combiner takes a request only after loading its root, and for that one swap. An owner that
//!   wants its request back and finds it taken replaces the root with an equal one. After that the
//!   combiner's swap can only fail.

use super::buffer::MeteredBuffer;
use super::claim::WriterToken;
use super::pool::COPIES;
use super::push::Push;
use super::requests::{Request, Requests};
use super::root::Reply;
use super::stage::{WritePoint, reach};
use super::store::StoreInner;
use crate::optim::{ChainedStep, Gradient, total};
use crate::sync::Ordering::Relaxed;
use crate::sync::{Arc, LOOM};

/// The sizes at which combining pays. A smaller model stays in a core's own cache anyway. A larger
/// one is bound by memory, and a copy of its gradient costs about as much as its pass.
const MIN_VALUES: usize = if LOOM { 4 } else { 32 << 10 };
const MAX_VALUES: usize = 3 << 19;

/// Whether to combine pushes of this many `values`.
pub(super) fn is_worthwhile(store: &StoreInner, values: usize) -> bool {
    // Helper threads keep the other cores busy already.
    (MIN_VALUES..=MAX_VALUES).contains(&values) && store.threads.count() == 1
}

/// Why a push has not been posted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NotPosted {
    /// There may be room later.
    Busy,
    /// Memory is short, or a gradient is not finite. The push must wait for its turn.
    Unfit,
}

/// A request, as its owner holds it.
pub(super) struct Posting<'a> {
    store: &'a StoreInner,
    cell: usize,
    values: Option<Arc<MeteredBuffer>>,
    reply: Reply,
}

impl<'a> Posting<'a> {
    /// Posts the `gradients` of `push`, and leaves their sums of squares in `squares`.
    pub(super) fn new<'g>(
        push: &Push<'a>,
        gradients: impl Iterator<Item = Gradient<'g>> + Clone,
        squares: &mut [f64],
        token: &WriterToken<'_>,
    ) -> Result<Self, NotPosted> {
        let (store, Requests { owned, copiers, .. }) = (&*push.store.0, &*push.store.0.requests);
        let own =
            |owned: u64| (owned.trailing_ones() < COPIES as u32).then_some(owned | (owned + 1));
        // Relaxed: the count of copiers is advice.
        copiers
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1))
            .or(Err(NotPosted::Busy))?;
        let posting =
            owned.fetch_update(Relaxed, Relaxed, own).or(Err(NotPosted::Busy)).and_then(|owned| {
                let cell = owned.trailing_ones() as usize;
                let mut posting = Self { store, cell, values: None, reply: Reply::default() };
                posting
                    .post(push, gradients, squares, token)
                    .map(|()| posting)
                    .ok_or(NotPosted::Unfit)
            });
        copiers.fetch_add(1, Relaxed);
        posting.inspect(|_| reach(WritePoint::Posted))
    }

    fn post<'g>(
        &mut self,
        push: &Push<'_>,
        gradients: impl Iterator<Item = Gradient<'g>> + Clone,
        squares: &mut [f64],
        token: &WriterToken<'_>,
    ) -> Option<()> {
        let Self { store, cell, .. } = *self;
        let len = gradients.clone().map(|it| ChainedStep::room(it.len())).sum();
        let values = store.pool.access(&[]).take(&store.pool.copies[cell], len).ok()?;
        let values = self.values.insert(values);
        let mut rest: &mut [f32] = Arc::get_mut(values)?;
        for (gradient, squares) in gradients.zip(&mut *squares) {
            let room = rest.split_off_mut(..ChainedStep::room(gradient.len()))?;
            *squares = ChainedStep::copy(gradient, room, || token.beat());
        }
        total(squares).is_finite().then_some(())?;
        store.requests.cells[cell].swap(Some(Box::new(Request {
            generation: push.model.generation,
            conditions: push.conditions.clone(),
            worker: push.worker.map(|worker| worker.name.clone()),
            scale: push.scale,
            values: values.clone(),
            squares: squares.to_vec(),
            reply: self.reply.clone(),
        })));
        Some(())
    }

    pub(super) fn is_applied(&self) -> bool {
        self.reply.version().is_some()
    }

    /// The version that a combiner has made of the request. With `None`, no combiner ever will.
    pub(super) fn withdraw(self) -> Option<u64> {
        let store = self.store;
        if !self.is_applied() && store.requests.cells[self.cell].swap(None).is_none() {
            let root = store.root.load_full();
            root.reply();
            // The serial stays, since nothing changes.
            let equal = || Arc::new(root.next(|weights| weights.serial = root.weights.serial));
            if !self.is_applied() && store.root.compare_and_swap(&root, equal()) {
                store.pool.access(&root.model.clone().slots).retire(root);
            } else {
                store.root.load().reply();
            }
        }
        // The combiner may have frozen before it woke those that wait for a new version.
        self.reply.version().inspect(|_| store.published.notify())
    }
}

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        let StoreInner { pool, requests, .. } = self.store;
        if let Some(values) = self.values.take() {
            pool.access(&[]).give(&pool.copies[self.cell], values);
        }
        requests.owned.fetch_and(!(1 << self.cell), Relaxed);
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests;
