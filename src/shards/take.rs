//! Deciding which batch a worker leases next: a pure function of the [board](super::board).

use std::task::Poll;

use super::board::{BatchSpan, Grant, LeaseBoard, Participant, Rules, TakeRequest};
use super::plan::Limit;
use crate::error::Result;

impl LeaseBoard {
    pub(super) fn take(&mut self, request: &TakeRequest<'_>) -> Result<Poll<Option<Grant>>> {
        let &TakeRequest { plan, rules, ledger, incarnation, limit, now, rank, id, .. } = request;
        let seen = self.participants[self.find(rank, id)?].seen;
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
        self.participants[at].throughput = request.throughput;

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
            self.participants[at].seen = seen;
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
    fn settle(&mut self, &TakeRequest { plan, rules, ledger, rank, .. }: &TakeRequest<'_>) {
        let Self { spans, participants, .. } = self;
        spans.retain(|span| {
            let matters = span.lease != 0 && (span.owner == rank || rules.max_lead.is_some());
            let done = matters && ledger.contains(plan.key(span.start));
            if done
                && let Ok(at) =
                    participants.binary_search_by_key(&span.owner, |participant| participant.rank)
            {
                participants[at].finished += 1;
            }
            !done
        });
    }

    /// Whether one more batch keeps a worker within its lead. With balancing off, a worker that has
    /// run out of batches cannot catch up, and so holds nobody back.
    fn may_begin(&self, at: usize, rules: &Rules) -> bool {
        let Some(lead) = rules.max_lead else { return true };
        let Participant { rank, finished, .. } = self.participants[at];
        let begun = finished + self.leases(rank);
        let too_slow =
            |participant: &Participant| begun.saturating_sub(participant.finished) >= lead;
        let has_work = |participant: &Participant| rules.balance || self.owns_any(participant.rank);
        let mut others = self
            .participants
            .iter()
            .filter(|participant| participant.rank != rank && participant.is_present());
        !others.any(|participant| too_slow(participant) && has_work(participant))
    }

    /// Whether `count` batches are done or have been leased.
    fn has_begun(
        &mut self,
        count: u64,
        &TakeRequest { plan, ledger, .. }: &TakeRequest<'_>,
    ) -> bool {
        self.begun.retain(|&number| !ledger.contains(plan.key(number)));
        plan.done(ledger) + self.begun.len() as u64 >= count
    }

    /// The span of a batch whose lease was dropped or has expired. The run cannot go on without
    /// that batch, so no lead holds the taker back.
    fn choose_again(&self, &TakeRequest { rules, rank, .. }: &TakeRequest<'_>) -> Option<usize> {
        let open = |span: &BatchSpan| rules.balance || span.owner == rank || span.orphaned;
        self.spans.iter().position(|it| it.lease == 0 && open(it) && self.begun.contains(&it.start))
    }

    /// The span whose first batch a worker should do next: its own or an orphaned one, else a
    /// stolen one, else one of the next epoch.
    fn choose(&mut self, at: usize, request: &TakeRequest<'_>) -> Option<usize> {
        let &TakeRequest { plan, rules, ledger, limit, rank, .. } = request;
        let end = if let Limit::Below(end) = limit { end.min(plan.total) } else { plan.total };
        loop {
            let open = |span: &BatchSpan| span.lease == 0 && (span.owner == rank || span.orphaned);
            if let Some(index) = self.spans.iter().position(open) {
                let BatchSpan { start, end, .. } = self.spans[index];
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
        let BatchSpan { start, end, .. } = self.spans[index];
        let leased =
            BatchSpan { start, end: start + 1, owner, lease: self.serial, orphaned: false };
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
