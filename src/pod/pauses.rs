//! The pauses in which the hook runs.
//!
//! No batch beyond the next boundary is handed out. So once the ledger reaches the boundary, every
//! commit still in flight is a duplicate, and the weights stand still with no barrier. One worker
//! wins the swap that begins the pause, runs the hook, and moves the boundary on. A rollback waits
//! for that, and keeps a new pause from beginning until it has set the boundary anew.
//!
//! A worker reads the `Pause` before the store. If it finds the boundary moved, its snapshot
//! therefore has all that the hook did.

use std::sync::Arc;
use std::time::Duration;

use super::cadence::Cadence;
use super::member::Member;
use super::record::Capture;
use crate::clock::Time;
use crate::error::pod::PodError;
use crate::error::{Error, Result};
use crate::params::Snapshot;
use crate::shards::{BatchPlan, Dealer, Limit};
use crate::sync::{self, Deadline, Swap, thread};

pub(super) struct Pauses {
    pub(super) cadence: Cadence,
    dealer: Arc<Dealer>,
    current: Swap<Pause>,
}

/// The next pause, or the one in progress.
#[derive(Clone)]
pub(super) struct Pause {
    /// That of the ledger which `boundary` is for.
    incarnation: u64,
    boundary: u64,
    /// It stays set if the hook fails.
    pub(super) call: Option<Arc<Call>>,
    /// The rollbacks in progress.
    rollbacks: usize,
}

/// A call of the hook that has not returned well.
pub(super) struct Call {
    pub(super) member: Arc<Member>,
    pub(super) since: Time,
    pub(super) thread: thread::ThreadId,
    /// What saves write meanwhile, since a resumed run calls the hook again and must not find half
    /// its changes. `None` if the pod has no folder.
    pub(super) before: Option<Arc<Capture>>,
}

/// Keeps pauses from beginning, and batches from being handed out, until it is dropped.
pub(super) struct Suspension<'a>(&'a Pauses);

impl Pause {
    fn is_free(&self) -> bool {
        self.call.is_none() && self.rollbacks == 0
    }

    /// Whether a run at `position` has reached it.
    pub(super) fn is_reached(&self, position: u64) -> bool {
        position >= self.boundary
    }
}

impl Pauses {
    pub(super) fn new(cadence: Cadence, dealer: Arc<Dealer>, now: &Snapshot) -> Self {
        let boundary = next_boundary(cadence, &dealer.plan, now);
        let pause = Pause { incarnation: now.incarnation(), boundary, call: None, rollbacks: 0 };
        Self { cadence, dealer, current: Swap::new(pause) }
    }

    pub(super) fn current(&self) -> sync::Arc<Pause> {
        self.current.load_full()
    }

    /// The first boundary that `snapshot` has not reached.
    pub(super) fn next_boundary(&self, snapshot: &Snapshot) -> u64 {
        next_boundary(self.cadence, &self.dealer.plan, snapshot)
    }

    /// How far the run may go from `snapshot`, which was read after `pause`.
    pub(super) fn limit(&self, pause: &Pause, snapshot: &Snapshot) -> Limit {
        let same_life = pause.incarnation == snapshot.incarnation();
        if pause.is_free() && same_life && !pause.is_reached(self.position(snapshot)) {
            self.cadence.limit(self.next_boundary(snapshot))
        } else {
            Limit::Closed
        }
    }

    /// Whether the hook should be called on `snapshot`, which was read after `pause`.
    pub(super) fn is_due(&self, pause: &Pause, snapshot: &Snapshot) -> bool {
        let same_life = pause.incarnation == snapshot.incarnation();
        pause.is_free() && same_life && pause.is_reached(self.position(snapshot))
    }

    /// Sets the boundary anew if the store has been restored from outside the pod, and says so.
    pub(super) fn follow(&self, pause: &sync::Arc<Pause>, snapshot: &Snapshot) -> bool {
        let (incarnation, boundary) = (snapshot.incarnation(), self.next_boundary(snapshot));
        let restored = pause.is_free() && pause.incarnation != incarnation;
        restored && self.replace(pause, Pause { incarnation, boundary, ..Pause::clone(pause) })
    }

    /// Of several callers, one gets `true`.
    pub(super) fn begin(&self, pause: &sync::Arc<Pause>, call: Call) -> bool {
        self.replace(pause, Pause { call: Some(Arc::new(call)), ..Pause::clone(pause) })
    }

    /// Ends the pause that was begun on `snapshot`.
    pub(super) fn end(&self, snapshot: &Snapshot) {
        let boundary = self.next_boundary(snapshot);
        self.amend(|pause| (pause.boundary, pause.call) = (boundary, None));
    }

    /// Waits up to `timeout` for a call of the hook to end, unless `abandoned` gives an error.
    pub(super) fn suspend(
        &self,
        timeout: Duration,
        abandoned: impl Fn() -> Result<()>,
    ) -> Result<Suspension<'_>> {
        let attempt = || loop {
            let pause = self.current();
            let next = Pause { rollbacks: pause.rollbacks + 1, ..Pause::clone(&pause) };
            match &pause.call {
                Some(call) if call.thread == thread::current().id() => {
                    return Some(abandoned().and(Err(PodError::RollbackInHook.into())));
                }
                Some(_) => return abandoned().err().map(Err),
                None if self.replace(&pause, next) => return Some(Ok(Suspension(self))),
                None => {}
            }
        };
        let result = self.dealer.signal.wait(Deadline::after(timeout), attempt);
        result.unwrap_or_else(|| Err(Error::timeout("the hook to return", timeout)))
    }

    /// Follows a store that has just been restored, and on which the hook is `due` or is not.
    pub(super) fn restore(&self, now: &Snapshot, due: bool) {
        let position = self.position(now).saturating_sub(due.into());
        let boundary = self.cadence.after(&self.dealer.plan, position);
        self.amend(|pause| (pause.incarnation, pause.boundary) = (now.incarnation(), boundary));
    }

    fn position(&self, snapshot: &Snapshot) -> u64 {
        self.cadence.position(&self.dealer.plan, snapshot.ledger())
    }

    fn replace(&self, pause: &sync::Arc<Pause>, next: Pause) -> bool {
        self.current.compare_and_swap(pause, sync::Arc::new(next))
    }

    fn amend(&self, change: impl Fn(&mut Pause)) {
        self.current.update(|pause| {
            let mut pause = pause.clone();
            change(&mut pause);
            pause
        });
        self.dealer.signal.notify();
    }
}

fn next_boundary(cadence: Cadence, plan: &BatchPlan, snapshot: &Snapshot) -> u64 {
    cadence.after(plan, cadence.position(plan, snapshot.ledger()))
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.amend(|pause| pause.rollbacks -= 1);
    }
}
