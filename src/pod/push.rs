//! The push that makes batches count, whichever mechanism has gathered them.

use std::collections::HashMap;
use std::sync::Arc;

use super::buffer::Buffer;
use super::extras::{Merged, Share, merge};
use super::figures::BatchFigures;
use super::gate::Pass;
use super::member::{Excuse, Member, Phase};
use super::shared::PodInner;
use crate::error::{Error, Result};
use crate::params::{self, Outcome, Push, Snapshot, TensorId};
use crate::shards::Dealer;
use crate::sync::Deadline;

/// What the store made of a push.
pub(super) enum PushVerdict {
    Applied,
    /// All its batches were done already.
    Duplicate,
    /// Some of its batches were done already, or the store has been restored.
    Redo,
    /// Its values are at fault.
    Refused(Error),
}

#[derive(Clone, Copy)]
pub(super) struct Pusher<'a> {
    pub(super) shared: &'a PodInner,
    pub(super) member: &'a Member,
    pub(super) reader: &'a params::Worker,
}

impl<'a> Pusher<'a> {
    /// Pushes the batches `numbers`, computed on `basis`: the weighted mean of `gradients`, with
    /// the extras in `shares`. The same atomic step marks the `skipped` batches as done.
    #[inline]
    pub(super) fn push<N, G>(
        self,
        basis: &Snapshot,
        numbers: impl Fn() -> N,
        gradients: impl Fn() -> G,
        shares: &[Share<'_>],
        skipped: &[u64],
    ) -> Result<PushVerdict>
    where
        N: Iterator<Item = u64>,
        G: Iterator<Item = (f64, &'a Buffer)>,
    {
        let plan = &self.shared.dealer.plan;
        let begin = || {
            let keys = numbers().chain(skipped.iter().copied()).map(|number| plan.key(number));
            self.reader.prepare().computed_on(basis).keys(keys)
        };
        if shares.is_empty() {
            let add =
                |push: Push<'a>, (weight, buffer): (f64, &'a Buffer)| match buffer.covers_all() {
                    true => push.weighted(weight, &buffer.gradients),
                    false => push.weighted(weight, buffer.covered()),
                };
            return self.attempt(skipped, || gradients().fold(begin(), add));
        }
        let assigned = merge(shares)?;
        self.with_extras(basis, shares, || {
            self.attempt(skipped, || whole(begin(), gradients(), shares, &assigned))
        })
    }

    /// Makes the figures and the rows in `shares` count if `push` does.
    fn with_extras(
        self,
        basis: &Snapshot,
        shares: &[Share<'_>],
        push: impl FnOnce() -> Result<PushVerdict>,
    ) -> Result<PushVerdict> {
        let state = &self.shared.state;
        let rows = || shares.iter().flat_map(|share| &share.extras.rows);
        let _inside = rows().next().map(|_| self.enter_gate()).transpose()?;

        let reports = shares.iter().filter(|share| !share.extras.figures.is_empty());
        let reports = Vec::from_iter(reports.map(|&Share { number, samples, extras }| {
            Arc::new(BatchFigures {
                key: state.dealer.plan.key(number),
                incarnation: basis.incarnation(),
                period: state.period(number, basis),
                samples,
                values: extras.figures.clone(),
            })
        }));
        if !reports.is_empty() {
            state.figures.announce(&reports, &state.store);
        }
        let verdict = push();
        match verdict {
            Ok(PushVerdict::Applied) => rows().for_each(|rows| rows.apply()),
            _ if reports.is_empty() => {}
            // The reports may be the ones that count for the push that came first.
            Ok(PushVerdict::Duplicate) => {}
            _ => state.figures.withdraw(&reports),
        }
        verdict
    }

    /// Waits for any save or rollback that is at the tables.
    fn enter_gate(self) -> Result<Option<Pass<'a>>> {
        let Some(gate) = &self.shared.state.tables.gate else { return Ok(None) };
        let Dealer { signal, clock, rules, .. } = &*self.shared.dealer;
        let enter = || gate.try_enter(signal);
        let wait = || signal.wait(Deadline::after(rules.take_timeout), enter);
        let pass =
            enter().or_else(|| self.member.aside((Phase::Waiting, Excuse::Pod), clock, wait));
        pass.map(Some)
            .ok_or_else(|| Error::timeout("a save or a rollback of tables", rules.take_timeout))
    }

    /// Commits `push()`, and notes the `skipped` batches in the same atomic step. The note is left
    /// out if the ledger has no room for it.
    #[inline]
    fn attempt<'p>(self, skipped: &[u64], push: impl Fn() -> Push<'p>) -> Result<PushVerdict> {
        let notes = self.shared.dealer.plan.skipped_source();
        let outcome = match skipped {
            [] => push().commit(),
            _ => match push().keys(skipped.iter().map(|&number| (notes, number))).commit() {
                Err(Error::LedgerFull { source, .. }) if source == notes => push().commit(),
                outcome => outcome,
            },
        };
        match outcome {
            Ok(Outcome::Applied(_)) => Ok(PushVerdict::Applied),
            Ok(Outcome::Duplicate) => Ok(PushVerdict::Duplicate),
            Err(Error::Incarnation | Error::KeyConflict { .. }) => Ok(PushVerdict::Redo),
            Err(
                cause @ (Error::NonFinite { .. }
                | Error::Overflow { .. }
                | Error::CounterOverflow { .. }),
            ) => Ok(PushVerdict::Refused(cause)),
            Err(error) => Err(error),
        }
    }
}

/// Adds the dense part of some batches to `push`. A tensor that any of them assigns takes nothing
/// else from any of them.
fn whole<'p, 'b: 'p>(
    push: Push<'p>,
    gradients: impl Iterator<Item = (f64, &'b Buffer)>,
    shares: &[Share<'_>],
    assigned: &'p HashMap<TensorId, Merged<'_>>,
) -> Push<'p> {
    let push = gradients.fold(push, |push, (weight, buffer)| {
        let buffer: &'p Buffer = buffer;
        push.weighted(weight, buffer.covered().filter(|(id, _)| !assigned.contains_key(id)))
    });
    let increments = shares.iter().flat_map(|share| &share.extras.increments).copied();
    push.increment(increments.filter(|(id, _)| !assigned.contains_key(id)))
        .assign_bytes(assigned.iter().map(|(id, merged)| (id, merged.bytes())))
}
