//! Who owns and who leases which batches: a value, and pure functions that change it.
//!
//! Every batch that has been dealt and is not done lies in exactly one span, so none is lost and
//! none is leased twice at once. Only the ledger says what is done: a commit leaves the board
//! alone, and a later take drops what the ledger has by then.

use std::time::Duration;

use super::ShardsError;
use super::plan::{BatchPlan, Limit};
use crate::clock::Time;
use crate::error::Result;
use crate::ledger::Ledger;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub(crate) workers: usize,
    pub(crate) balance: bool,
    pub(crate) max_variation: f64,
    pub(crate) slow_below: f64,
    pub(crate) lease_timeout: Duration,
    pub(crate) take_timeout: Duration,
    /// The most batches that a worker may finish beyond the slowest live one.
    pub(crate) max_lead: Option<u64>,
}

/// Consecutive batches with one owner.
#[derive(Clone, Copy, Debug)]
pub(super) struct BatchSpan {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) owner: usize,
    /// The serial of the lease on its single batch, or 0 if it is waiting to be taken.
    pub(super) lease: u64,
    /// Whether any worker may take from it.
    pub(super) orphaned: bool,
}

impl BatchSpan {
    pub(super) fn waiting(&self) -> u64 {
        if self.lease == 0 { self.end - self.start } else { 0 }
    }
}

/// A rank that is expected, present or failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Participant {
    pub(super) rank: usize,
    /// Tells the workers that have had this rank apart; 0 while it has none.
    pub(super) id: u64,
    pub(super) seen: Time,
    pub(super) failed: bool,
    /// Samples a second.
    pub(super) throughput: Option<f64>,
    /// Its position in the race that `max_lead` bounds.
    pub(super) finished: u64,
}

/// What a take is decided on, besides the board.
pub(super) struct TakeRequest<'a> {
    pub(super) plan: &'a BatchPlan,
    pub(super) rules: &'a Rules,
    pub(super) ledger: &'a Ledger,
    pub(super) incarnation: u64,
    pub(super) limit: Limit,
    pub(super) now: Time,
    pub(super) rank: usize,
    pub(super) id: u64,
    pub(super) throughput: Option<f64>,
}

/// A lease, as the board knows it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub(crate) number: u64,
    pub(crate) serial: u64,
}

#[derive(Debug, Default)]
pub(super) struct LeaseBoard {
    /// That of the ledger which the spans follow.
    pub(super) incarnation: u64,
    /// The end of the last epoch that was dealt.
    pub(super) dealt: u64,
    /// Ascending, and none empty.
    pub(super) spans: Vec<BatchSpan>,
    /// By rank.
    pub(super) participants: Vec<Participant>,
    /// Under a [`Limit::Count`], the batches that have been leased and are not done. An expired
    /// lease can still be committed, so each counts towards the limit until it is done.
    pub(super) begun: Vec<u64>,
    /// The leases ever granted.
    pub(super) serial: u64,
    /// Whether this board differs from the one that it was drafted from in a way that others
    /// should see even if no lease comes of it.
    pub(super) changed: bool,
}

impl LeaseBoard {
    pub(super) fn new(workers: usize, now: Time) -> Self {
        Self {
            participants: (0..workers).map(|rank| Participant::new(rank, now)).collect(),
            ..Self::default()
        }
    }

    /// A copy to change.
    pub(super) fn draft(&self) -> Self {
        let mut spans = Vec::with_capacity(self.spans.len() + 1);
        spans.extend_from_slice(&self.spans);
        Self {
            spans,
            participants: self.participants.clone(),
            begun: self.begun.clone(),
            changed: false,
            ..*self
        }
    }

    pub(super) fn position(&self, rank: usize) -> Result<usize, usize> {
        self.participants.binary_search_by_key(&rank, |participant| participant.rank)
    }

    pub(super) fn find(&self, rank: usize, id: u64) -> Result<usize> {
        let at = self.position(rank).ok().filter(|&at| self.participants[at].id == id);
        at.ok_or_else(|| ShardsError::Replaced { rank }.into())
    }

    pub(super) fn join(&mut self, rank: usize, id: u64, now: Time, rules: &Rules) -> Result<()> {
        self.expire(now, rules);
        let at = self.position(rank).unwrap_or_else(|at| {
            self.participants.insert(at, Participant::new(rank, now));
            at
        });
        if self.participants[at].id != 0 && !self.participants[at].failed {
            return Err(ShardsError::RankTaken { rank }.into());
        }
        self.revive(at, now);
        self.participants[at].id = id;
        Ok(())
    }

    /// Frees the rank and all its batches, unless another worker has it by now.
    pub(super) fn leave(&mut self, rank: usize, id: u64, failed: bool) {
        let Ok(at) = self.find(rank, id) else { return };
        self.fail(at);
        self.participants[at].id = 0;
        if !failed {
            self.participants.remove(at);
        }
    }

    /// Renews a worker's leases, or brings it back if they have expired.
    pub(super) fn renew(&mut self, rank: usize, id: u64, now: Time) -> Result<usize> {
        let at = self.find(rank, id)?;
        if self.participants[at].failed {
            self.revive(at, now);
        }
        self.participants[at].seen = self.participants[at].seen.max(now);
        Ok(at)
    }

    /// Puts a leased batch back, unless the lease has expired.
    pub(super) fn release(&mut self, serial: u64, rules: &Rules) {
        if let Some(span) = self.spans.iter_mut().find(|span| span.lease == serial) {
            (span.lease, span.orphaned) = (0, rules.balance);
        }
    }

    pub(super) fn expire(&mut self, now: Time, rules: &Rules) {
        for at in 0..self.participants.len() {
            if !self.participants[at].failed && self.participants[at].is_overdue(now, rules) {
                self.fail(at);
            }
        }
    }

    fn fail(&mut self, at: usize) {
        (self.participants[at].failed, self.changed) = (true, true);
        let rank = self.participants[at].rank;
        for span in self.spans.iter_mut().filter(|span| span.owner == rank) {
            (span.lease, span.orphaned) = (0, true);
        }
    }

    /// Gives a rank back what nobody has taken of its batches, and starts it level with the
    /// slowest.
    fn revive(&mut self, at: usize, now: Time) {
        let rank = self.participants[at].rank;
        let others = self
            .participants
            .iter()
            .filter(|participant| participant.rank != rank && participant.is_present());
        let finished = others.map(|participant| participant.finished).min().unwrap_or(0);
        self.participants[at] =
            Participant { seen: now, failed: false, finished, ..self.participants[at] };
        self.spans.iter_mut().filter(|span| span.owner == rank).for_each(|it| it.orphaned = false);
        self.changed = true;
    }

    pub(super) fn owns_any(&self, rank: usize) -> bool {
        self.spans.iter().any(|span| span.owner == rank)
    }
}

impl Participant {
    fn new(rank: usize, seen: Time) -> Self {
        Self { rank, id: 0, seen, failed: false, throughput: None, finished: 0 }
    }

    pub(super) fn is_present(&self) -> bool {
        self.id != 0 && !self.failed
    }

    #[inline]
    pub(super) fn is_overdue(&self, now: Time, rules: &Rules) -> bool {
        now.since(self.seen) > rules.lease_timeout
    }
}
