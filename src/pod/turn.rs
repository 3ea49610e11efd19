//! A worker's takes and commits in the modes that have [steps](super::steps).

use std::sync::Arc;
use std::task::Poll;

use super::buffer::Buffer;
use super::extras::Share;
use super::lease::{Claim, Lease, Taken, Token};
use super::member::{Member, Phase};
use super::push::{PushVerdict, Pusher};
use super::refusal::Commit;
use super::shared::PodInner;
use super::step::{Offer, Slot, SlotClaim, SlottedStep};
use super::steps::Steps;
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::params;
use crate::shards::{Dealer, Limit};
use crate::sync::{self, unique};

/// One worker's view of the steps, for one call.
pub(super) struct Turn<'a> {
    pub(super) shared: &'a PodInner,
    pub(super) steps: &'a Steps,
    pub(super) member: &'a Member,
    pub(super) reader: &'a mut params::Worker,
}

/// What came of filling a slot.
enum Fill {
    /// The step, with the slot in it.
    Accepted(sync::Arc<SlottedStep>),
    /// Another worker has filled the slot, or the batch is done.
    Duplicate,
    /// The step is full or over without the batch.
    TooLate,
}

impl Turn<'_> {
    /// Claims a slot. On the way it closes a full step whose closer has stalled or gone.
    pub(super) fn take(&mut self, now: Time) -> Result<Taken> {
        let (steps, Dealer { plan, rules, .. }) = (self.steps, &*self.shared.dealer);
        let state = &self.shared.state;
        let late = |hold: &SlotClaim| hold.is_overdue(now, rules.lease_timeout);
        loop {
            let pause = state.pause();
            let step = steps.follow(self.reader);
            let paused = || state.limit(pause.as_deref(), &step.snapshot) == Limit::Closed;
            if step.slots.is_empty() {
                return Ok(if paused() { Poll::Pending } else { Poll::Ready(None) });
            } else if !step.is_full() {
                // The closer of the step before may still be applying its rows.
                if paused() || !state.tables.are_settled() {
                    break;
                }
                let Some(number) = step.choose(plan, steps.shape, late) else { break };
                let hold = self.hold(now);
                if steps.replace(&step, step.with(number, Slot::Claimed(hold))).is_some() {
                    let token = Token::Slot { step: step.id, serial: hold.serial };
                    return Ok(Poll::Ready(Some((number, token, step.snapshot.clone()))));
                }
            } else if step.closer.as_ref().is_some_and(|closer| !late(closer)) {
                break;
            } else {
                let next =
                    SlottedStep { closer: Some(self.hold(now)), ..SlottedStep::clone(&step) };
                steps.replace(&step, next).map(|step| self.close(step)).transpose()?;
            }
        }
        Ok(Poll::Pending)
    }

    /// Offers a lease's gradient to step `id`, and closes that step if this fills it.
    pub(super) fn offer(&mut self, lease: Lease, id: u64, now: Time) -> Result<Commit> {
        let Lease { mut claim, snapshot, mut buffer, .. } = lease;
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
            Fill::Accepted(step) => step,
            Fill::Duplicate => return Ok(Commit::Duplicate),
            Fill::TooLate => return Ok(Commit::Redo),
        };
        claim.settle();
        let closed = if step.is_full() { self.close(step)? } else { Commit::Held };
        Ok(if skipped && closed != Commit::Redo { Commit::Skipped } else { closed })
    }

    fn slot_for(&self, buffer: Box<Buffer>, peak: u32) -> Slot {
        let (spares, row) = (self.steps.spares.clone(), self.member.place.row.clone());
        Slot::Offered(Arc::new(Offer { buffer: Some(buffer), spares, peak, row }))
    }

    /// Puts `slot` into the current step, if that is still step `id` and wants the batch.
    fn fill(&self, claim: &Claim, id: u64, slot: Slot, now: Time) -> Fill {
        loop {
            let step = self.steps.current.load_full();
            if step.id != id || step.is_full() || step.has_filled(claim.number) {
                let key = self.shared.dealer.plan.key(claim.number);
                let done = self.shared.state.store.snapshot().ledger().contains(key);
                let beaten = done || step.has_filled(claim.number);
                return if beaten { Fill::Duplicate } else { Fill::TooLate };
            }
            let mut next = step.with(claim.number, slot.clone());
            next.closer = next.is_full().then(|| self.hold(now));
            if let Some(step) = self.steps.replace(&step, next) {
                return Fill::Accepted(step);
            }
        }
    }

    /// Pushes a full step, and opens the next.
    fn close(&mut self, step: sync::Arc<SlottedStep>) -> Result<Commit> {
        let (shared, plan) = (self.shared, &self.shared.dealer.plan);
        self.member.enter(Phase::Update, shared.dealer.clock.now());
        let buffers =
            || step.offers().filter_map(|(number, it)| Some((number, it.buffer.as_deref()?)));
        let size = |number| plan.batch(number).size();
        let shares = buffers().filter_map(|(number, buffer)| {
            Some(Share { extras: buffer.extras.as_deref()?, number, samples: size(number) })
        });
        let verdict = Pusher { shared, member: self.member, reader: self.reader }.push(
            &step.snapshot,
            || step.offers().map(|(number, _)| number),
            || buffers().map(|(number, buffer)| (size(number) as f64, buffer)),
            &shares.collect::<Vec<_>>(),
            &step.skipped().collect::<Vec<_>>(),
        );
        let commit = verdict.and_then(|verdict| match verdict {
            PushVerdict::Applied => {
                step.offers().for_each(|(number, it)| it.row.count(size(number)));
                Ok(Commit::Applied)
            }
            // Another worker has closed it, with the same gradients.
            PushVerdict::Duplicate => Ok(Commit::Applied),
            PushVerdict::Redo => Ok(Commit::Redo),
            PushVerdict::Refused(cause) => self.blame(&step, &cause).map(|()| Commit::Held),
        });
        if !matches!(commit, Ok(Commit::Applied)) {
            self.steps.release(|hold| step.closer.is_some_and(|it| it.serial == hold.serial));
        }
        drop(step);
        self.steps.follow(self.reader);
        commit
    }

    /// Holds the refusal of a whole step against its largest gradient, which does not depend on
    /// who computed what.
    fn blame(&self, step: &SlottedStep, cause: &Error) -> Result<()> {
        let Some((number, offer)) = step.offers().max_by_key(|(_, offer)| offer.peak) else {
            return Ok(());
        };
        let skip = self.shared.refuse(number, &step.snapshot, cause)? == Commit::Skipped;
        self.steps.current.update(|current| match current.slot(number) {
            Some(Slot::Offered(there)) if Arc::ptr_eq(there, offer) => {
                let slot = if skip { Slot::Skipped } else { Slot::Open };
                SlottedStep { closer: None, ..current.with(number, slot) }
            }
            _ => current.clone(),
        });
        Ok(())
    }

    fn hold(&self, since: Time) -> SlotClaim {
        SlotClaim { holder: self.member.place.id, serial: unique(), since }
    }
}
