//! Who owns and who leases which batches: a value, and pure functions that change it.
//!
//! Every batch that has been dealt and is not done lies in exactly one span, so none is lost and
//! none is leased twice at once. Only the ledger says what is done: a commit leaves the board
//! alone, and a later take drops what the ledger has by then.

use std::task::Poll;
use std::time::Duration;

use super::ShardsError;
use super::plan::{Limit, Plan};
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
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) owner: usize,
    /// The serial of the lease on its single batch, or 0 if it is waiting to be taken.
    pub(super) lease: u64,
    /// Whether any worker may take from it.
    pub(super) adrift: bool,
}

impl Span {
    pub(super) fn waiting(&self) -> u64 {
        if self.lease == 0 { self.end - self.start } else { 0 }
    }
}

/// A rank that is expected, present or failed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hand {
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
pub(super) struct Request<'a> {
    pub(super) plan: &'a Plan,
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
pub(super) struct Board {
    /// That of the ledger which the spans follow.
    incarnation: u64,
    /// The end of the last epoch that was dealt.
    pub(super) dealt: u64,
    /// Ascending, and none empty.
    pub(super) spans: Vec<Span>,
    /// By rank.
    pub(super) hands: Vec<Hand>,
    /// Under a [`Limit::Count`], the batches that have been leased and are not done. An expired
    /// lease can still be committed, so each counts towards the limit until it is done.
    begun: Vec<u64>,
    /// The leases ever granted.
    pub(super) serial: u64,
    /// Whether this board differs from the one that it was drafted from in a way that others
    /// should see even if no lease comes of it.
    pub(super) changed: bool,
}

impl Board {
    pub(super) fn new(workers: usize, now: Time) -> Self {
        Self { hands: (0..workers).map(|rank| Hand::new(rank, now)).collect(), ..Self::default() }
    }

    /// A copy to change.
    pub(super) fn draft(&self) -> Self {
        let mut spans = Vec::with_capacity(self.spans.len() + 1);
        spans.extend_from_slice(&self.spans);
        Self {
            spans,
            hands: self.hands.clone(),
            begun: self.begun.clone(),
            changed: false,
            ..*self
        }
    }

    pub(super) fn position(&self, rank: usize) -> Result<usize, usize> {
        self.hands.binary_search_by_key(&rank, |hand| hand.rank)
    }

    fn find(&self, rank: usize, id: u64) -> Result<usize> {
        let at = self.position(rank).ok().filter(|&at| self.hands[at].id == id);
        at.ok_or_else(|| ShardsError::Replaced { rank }.into())
    }

    pub(super) fn join(&mut self, rank: usize, id: u64, now: Time, rules: &Rules) -> Result<()> {
        self.expire(now, rules);
        let at = self.position(rank).unwrap_or_else(|at| {
            self.hands.insert(at, Hand::new(rank, now));
            at
        });
        if self.hands[at].id != 0 && !self.hands[at].failed {
            return Err(ShardsError::RankTaken { rank }.into());
        }
        self.revive(at, now);
        self.hands[at].id = id;
        Ok(())
    }

    /// Frees the rank and all its batches, unless another worker has it by now.
    pub(super) fn leave(&mut self, rank: usize, id: u64, failed: bool) {
        let Ok(at) = self.find(rank, id) else { return };
        self.fail(at);
        self.hands[at].id = 0;
        if !failed {
            self.hands.remove(at);
        }
    }

    /// Renews a worker's leases, or brings it back if they have expired.
    pub(super) fn renew(&mut self, rank: usize, id: u64, now: Time) -> Result<usize> {
        let at = self.find(rank, id)?;
        if self.hands[at].failed {
            self.revive(at, now);
        }
        self.hands[at].seen = self.hands[at].seen.max(now);
        Ok(at)
    }

    /// Puts a leased batch back, unless the lease has expired.
    pub(super) fn release(&mut self, serial: u64, rules: &Rules) {
        if let Some(span) = self.spans.iter_mut().find(|span| span.lease == serial) {
            (span.lease, span.adrift) = (0, rules.balance);
        }
    }

    pub(super) fn take(&mut self, request: &Request<'_>) -> Result<Poll<Option<Grant>>> {
        let &Request { plan, rules, ledger, incarnation, limit, now, rank, id, .. } = request;
        let seen = self.hands[self.find(rank, id)?].seen;
        if limit != Limit::Closed && plan.floor(ledger) == plan.total {
            return Ok(Poll::Ready(None));
        }
        if self.incarnation != incarnation {
            (self.incarnation, self.dealt) = (incarnation, 0);
            self.spans.clear();
            self.begun.clear();
        }
        self.settle(request);
        self.expire(now, rules);
        let at = self.renew(rank, id, now)?;
        self.hands[at].throughput = request.throughput;

        let span = match limit {
            Limit::Closed => None,
            Limit::Count(count) if self.has_begun(count, request) => self.choose_again(request),
            _ if !self.may_begin(at, rules) || self.is_outrun(request) => None,
            _ => self.choose(at, request),
        };
        if let Some(span) = span {
            let grant = self.lease(span, rank);
            if matches!(limit, Limit::Count(_)) && !self.begun.contains(&grant.number) {
                self.begun.push(grant.number);
            }
            self.rebalance_if_due(rules);
            return Ok(Poll::Ready(Some(grant)));
        }
        // Waiting is a sign of life, but must not keep alive a lease that its holder has forgotten.
        if self.leases(rank) > 0 {
            self.hands[at].seen = seen;
        } else {
            self.changed |= now.since(seen) > rules.lease_timeout / 4;
        }
        Ok(Poll::Pending)
    }

    fn leases(&self, rank: usize) -> u64 {
        self.spans.iter().filter(|span| span.owner == rank && span.lease != 0).count() as u64
    }

    /// Drops the leases that have been committed: the taker's own, and the others' if their
    /// number matters.
    fn settle(&mut self, &Request { plan, rules, ledger, rank, .. }: &Request<'_>) {
        let Self { spans, hands, .. } = self;
        spans.retain(|span| {
            let matters = span.lease != 0 && (span.owner == rank || rules.max_lead.is_some());
            let done = matters && ledger.contains(plan.key(span.start));
            if done && let Ok(at) = hands.binary_search_by_key(&span.owner, |hand| hand.rank) {
                hands[at].finished += 1;
            }
            !done
        });
    }

    fn expire(&mut self, now: Time, rules: &Rules) {
        for at in 0..self.hands.len() {
            if !self.hands[at].failed && self.hands[at].is_overdue(now, rules) {
                self.fail(at);
            }
        }
    }

    fn fail(&mut self, at: usize) {
        (self.hands[at].failed, self.changed) = (true, true);
        let rank = self.hands[at].rank;
        for span in self.spans.iter_mut().filter(|span| span.owner == rank) {
            (span.lease, span.adrift) = (0, true);
        }
    }

    /// Gives a rank back what nobody has taken of its batches, and starts it level with the slowest.
    fn revive(&mut self, at: usize, now: Time) {
        let rank = self.hands[at].rank;
        let others = self.hands.iter().filter(|hand| hand.rank != rank && hand.is_present());
        let finished = others.map(|hand| hand.finished).min().unwrap_or(0);
        self.hands[at] = Hand { seen: now, failed: false, finished, ..self.hands[at] };
        self.spans.iter_mut().filter(|span| span.owner == rank).for_each(|it| it.adrift = false);
        self.changed = true;
    }

    /// Whether one more batch keeps a worker within its lead. With balancing off, a worker that has
    /// run out of batches cannot catch up, and so holds nobody back.
    fn may_begin(&self, at: usize, rules: &Rules) -> bool {
        let Some(lead) = rules.max_lead else { return true };
        let Hand { rank, finished, .. } = self.hands[at];
        let begun = finished + self.leases(rank);
        let too_slow = |hand: &Hand| begun.saturating_sub(hand.finished) >= lead;
        let has_work = |hand: &Hand| rules.balance || self.owns_any(hand.rank);
        let mut others = self.hands.iter().filter(|hand| hand.rank != rank && hand.is_present());
        !others.any(|hand| too_slow(hand) && has_work(hand))
    }

    pub(super) fn owns_any(&self, rank: usize) -> bool {
        self.spans.iter().any(|span| span.owner == rank)
    }

    /// Whether `count` batches are done or have been leased.
    fn has_begun(&mut self, count: u64, &Request { plan, ledger, .. }: &Request<'_>) -> bool {
        self.begun.retain(|&number| !ledger.contains(plan.key(number)));
        plan.done(ledger) + self.begun.len() as u64 >= count
    }

    /// The span of a batch whose lease was dropped or has expired. The run cannot go on without
    /// that batch, so no lead holds the taker back.
    fn choose_again(&self, &Request { rules, rank, .. }: &Request<'_>) -> Option<usize> {
        let open = |span: &Span| rules.balance || span.owner == rank || span.adrift;
        self.spans.iter().position(|it| it.lease == 0 && open(it) && self.begun.contains(&it.start))
    }

    /// The span whose first batch a worker should do next: its own or one adrift, else a stolen
    /// one, else one of the next epoch.
    fn choose(&mut self, at: usize, request: &Request<'_>) -> Option<usize> {
        let &Request { plan, rules, ledger, limit, rank, .. } = request;
        let end = if let Limit::Below(end) = limit { end.min(plan.total) } else { plan.total };
        loop {
            let open = |span: &Span| span.lease == 0 && (span.owner == rank || span.adrift);
            if let Some(index) = self.spans.iter().position(open) {
                let Span { start, end, .. } = self.spans[index];
                if !ledger.contains(plan.key(start)) {
                    return Some(index);
                }
                match plan.gaps(ledger, start..end).next() {
                    Some(gap) => self.spans[index].start = gap.start,
                    None => drop(self.spans.remove(index)),
                }
            } else if self.spans.iter().any(|span| span.lease == 0) {
                (rules.balance && self.steal(at)).then_some(())?;
            } else {
                (self.dealt < end).then(|| self.deal(request))?;
            }
            self.changed = true;
        }
    }

    fn lease(&mut self, index: usize, owner: usize) -> Grant {
        self.serial += 1;
        let Span { start, end, .. } = self.spans[index];
        let leased = Span { start, end: start + 1, owner, lease: self.serial, adrift: false };
        if leased.end == end {
            self.spans[index] = leased;
        } else {
            self.spans[index].start = leased.end;
            self.spans.insert(index, leased);
        }
        self.changed = true;
        Grant { number: start, serial: self.serial }
    }
}

impl Hand {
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
