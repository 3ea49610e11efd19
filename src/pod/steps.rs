//! Steps with slots: the mechanism of `sync` and `quorum`. It needs no barrier.
//!
//! The current step is an immutable value. A claim or an offer swaps in a changed copy, and an
//! offer does so only while the step is its own and not full. Whoever fills the last slot pushes
//! the mean, keyed by the step's batches. If that worker stalls, another pushes the very same, and
//! the ledger lets one of them count. Whoever finds that the store has moved past the step opens
//! the next from the ledger. The step is read before the store, so no step is ever replaced from
//! a snapshot older than its own.

use std::sync::Arc;
use std::task::Poll;

use super::Shared;
use super::buffer::{Buffer, Spares};
use super::lease::{Claim, Lease, Token};
use super::member::{Member, Phase};
use super::mode::{Mode, Preset};
use super::refusal::Commit;
use super::step::{Hold, Offer, Shape, Slot, Step};
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::params::{self, Snapshot, Store};
use crate::shards::Dealer;
use crate::sync::{self, Swap, unique};

pub(super) struct Steps {
    current: Swap<Step>,
    shape: Shape,
    dealer: Arc<Dealer>,
    pub(super) spares: Arc<Spares>,
}

/// One worker's view of the steps, for one call.
pub(super) struct Turn<'a> {
    pub(super) shared: &'a Shared,
    pub(super) steps: &'a Steps,
    pub(super) member: &'a Member,
    pub(super) reader: &'a mut params::Worker,
}

impl Steps {
    /// `None` for a mode of direct pushes.
    pub(super) fn new(mode: Mode, store: &Store, dealer: &Arc<Dealer>) -> Option<Self> {
        let shape = match mode.0 {
            Preset::Sync(size) => Shape { size, grows: false },
            Preset::Quorum(size) => Shape { size, grows: true },
            _ => return None,
        };
        let current = Swap::new(Step::open(store.snapshot(), &dealer.plan, shape));
        let spares = Arc::new(Spares::new(if sync::LOOM { 0 } else { 2 * shape.size }));
        Some(Self { current, shape, dealer: dealer.clone(), spares })
    }

    /// Gives up the claims that are `meant`.
    pub(super) fn release(&self, meant: impl Fn(&Hold) -> bool) {
        self.current.update(|step| step.with_holds(|hold| Some(hold).filter(|it| !meant(it))));
        self.dealer.signal.notify();
    }

    pub(super) fn renew(&self, holder: u64, since: Time) {
        let renew = |it: Hold| Some(if it.holder == holder { Hold { since, ..it } } else { it });
        self.current.update(|step| step.with_holds(renew));
    }

    /// Gives `next`, if it has replaced `step`.
    fn replace(&self, step: &sync::Arc<Step>, next: Step) -> Option<sync::Arc<Step>> {
        let next = sync::Arc::new(next);
        self.current.compare_and_swap(step, next.clone()).then_some(next)
    }
}

impl Turn<'_> {
    /// Claims a slot. On the way it closes a full step whose closer has stalled or gone.
    pub(super) fn take(&mut self, now: Time) -> Result<Poll<Option<(u64, Token, Snapshot)>>> {
        let (steps, Dealer { plan, rules, .. }) = (self.steps, &*self.shared.dealer);
        let late = |hold: &Hold| hold.is_overdue(now, rules.lease_timeout);
        loop {
            let step = self.current();
            if step.slots.is_empty() {
                return Ok(Poll::Ready(None));
            } else if !step.is_full() {
                let Some(number) = step.choose(plan, steps.shape, late) else { break };
                let hold = self.hold(now);
                if steps.replace(&step, step.with(number, Slot::Claimed(hold))).is_some() {
                    let token = Token::Slot { step: step.id, serial: hold.serial };
                    return Ok(Poll::Ready(Some((number, token, step.snapshot.clone()))));
                }
            } else if step.closer.as_ref().is_some_and(|closer| !late(closer)) {
                break;
            } else {
                let next = Step { closer: Some(self.hold(now)), ..Step::clone(&step) };
                steps.replace(&step, next).map(|step| self.close(step)).transpose()?;
            }
        }
        Ok(Poll::Pending)
    }

    /// Offers a lease's gradient to step `id`, and closes that step if this fills it.
    pub(super) fn offer(&mut self, lease: Lease, id: u64, now: Time) -> Result<Commit> {
        let Lease { mut claim, snapshot, buffer, .. } = lease;
        let slot = match buffer.peak(&snapshot) {
            Ok(peak) => self.slot_for(buffer, peak),
            Err(_) if self.steps.current.load().has_filled(claim.number) => {
                return Ok(Commit::Duplicate);
            }
            Err(cause) => match self.shared.refuse(claim.number, &snapshot, &cause)? {
                Commit::Skipped => Slot::Skipped,
                other => return Ok(other),
            },
        };
        let skipped = matches!(slot, Slot::Skipped);
        let step = match self.fill(&claim, id, slot, now) {
            Ok(step) => step,
            Err(commit) => return Ok(commit),
        };
        claim.settle();
        let closed = if step.is_full() { self.close(step)? } else { Commit::Held };
        Ok(if skipped && closed != Commit::Redo { Commit::Skipped } else { closed })
    }

    fn slot_for(&self, buffer: Box<Buffer>, peak: u32) -> Slot {
        let (spares, row) = (self.steps.spares.clone(), self.member.place.row.clone());
        Slot::Offered(Arc::new(Offer { buffer: Some(buffer), spares, peak, row }))
    }

    /// The step with `slot` in it, or why it is not wanted.
    fn fill(
        &self,
        claim: &Claim,
        id: u64,
        slot: Slot,
        now: Time,
    ) -> Result<sync::Arc<Step>, Commit> {
        loop {
            let step = self.steps.current.load_full();
            if step.id != id || step.is_full() || step.has_filled(claim.number) {
                let key = self.shared.dealer.plan.key(claim.number);
                let done = self.shared.store.snapshot().ledger().contains(key);
                let beaten = done || step.has_filled(claim.number);
                return Err(if beaten { Commit::Duplicate } else { Commit::Redo });
            }
            let mut next = step.with(claim.number, slot.clone());
            next.closer = next.is_full().then(|| self.hold(now));
            if let Some(step) = self.steps.replace(&step, next) {
                return Ok(step);
            }
        }
    }

    /// Pushes a full step, and opens the next.
    fn close(&mut self, step: sync::Arc<Step>) -> Result<Commit> {
        let (shared, plan) = (self.shared, &self.shared.dealer.plan);
        self.member.enter(Phase::Update, shared.dealer.clock.now());
        let push = || {
            let numbers = step.offers().map(|(number, _)| number).chain(step.skipped());
            let push = self.reader.prepare().computed_on(&step.snapshot);
            step.offers().fold(
                push.keys(numbers.map(|it| plan.key(it))),
                |push, (number, offer)| {
                    let gradients = offer.buffer.iter().flat_map(|buffer| &buffer.gradients);
                    push.weighted(plan.batch(number).size() as f64, gradients)
                },
            )
        };
        let commit = match shared.attempt_skipping(step.skipped(), push) {
            Ok(Ok(Commit::Applied)) => {
                step.offers().for_each(|(number, it)| it.row.count(plan.batch(number).size()));
                Ok(Commit::Applied)
            }
            // Another worker has closed it, with the same gradients.
            Ok(Ok(Commit::Duplicate)) => Ok(Commit::Applied),
            Ok(Err(cause)) => self.blame(&step, &cause).map(|()| Commit::Held),
            Ok(Ok(other)) => Ok(other),
            Err(error) => Err(error),
        };
        if !matches!(commit, Ok(Commit::Applied)) {
            self.steps.release(|hold| step.closer.is_some_and(|it| it.serial == hold.serial));
        }
        drop(step);
        self.current();
        commit
    }

    /// Holds the refusal of a whole step against its largest gradient, which does not depend on
    /// who computed what.
    fn blame(&self, step: &Step, cause: &Error) -> Result<()> {
        let Some((number, offer)) = step.offers().max_by_key(|(_, offer)| offer.peak) else {
            return Ok(());
        };
        let skip = self.shared.refuse(number, &step.snapshot, cause)? == Commit::Skipped;
        self.steps.current.update(|current| match current.slot(number) {
            Some(Slot::Offered(there)) if Arc::ptr_eq(there, offer) => {
                let slot = if skip { Slot::Skipped } else { Slot::Open };
                Step { closer: None, ..current.with(number, slot) }
            }
            _ => current.clone(),
        });
        Ok(())
    }

    /// The step that goes with the store as it is now, opened if need be.
    fn current(&mut self) -> sync::Arc<Step> {
        let (steps, dealer) = (self.steps, &self.shared.dealer);
        loop {
            let step = steps.current.load_full();
            let snapshot = self.reader.pull();
            if step.follows(snapshot, &dealer.plan) {
                return step;
            }
            let next = Step::open(snapshot.clone(), &dealer.plan, steps.shape);
            if let Some(next) = steps.replace(&step, next) {
                // First, so that those who wake find its buffers among the spares.
                drop(step);
                dealer.signal.notify();
                return next;
            }
        }
    }

    fn hold(&self, since: Time) -> Hold {
        Hold { holder: self.member.place.id, serial: unique(), since }
    }
}
