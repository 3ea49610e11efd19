//! Sharing batches out among the workers: at the start of an epoch, by speed, and by theft.

use std::ops::Range;

use super::board::{BatchSpan, LeaseBoard, Rules, TakeRequest};

/// Throughputs are compared once in this many leases.
const REBALANCE_EVERY: u64 = 16;
/// Batches move only if more than one in this many would, so that noise moves none.
const TOLERANCE: u64 = 16;
/// A board with this many spans is not rebalanced. Each span can become a run in the ledger.
const MAX_SPANS: usize = 1024;

impl LeaseBoard {
    /// Deals out what is not done of the next epoch.
    pub(super) fn deal(&mut self, &TakeRequest { plan, rules, ledger, .. }: &TakeRequest<'_>) {
        let floor = plan.floor(ledger);
        let start = self.dealt.max(floor - floor % plan.per_epoch);
        self.dealt = start + plan.per_epoch;
        self.level_the_idle(rules);

        if plan.has_lists() {
            let lists = plan.bounds.len() - 1;
            let owner = |list: usize| list * rules.workers.min(lists) / lists;
            let mut first = 0;
            for last in (0..lists).filter(|&list| owner(list) != owner(list + 1)) {
                let (owner, range) = (owner(last), plan.bounds[first]..plan.bounds[last + 1]);
                let orphaned = !self.position(owner).is_ok_and(|at| !self.participants[at].failed);
                let gaps = plan.gaps(ledger, start + range.start..start + range.end);
                self.spans.extend(gaps.map(|gap| span(gap, owner, orphaned)));
                first = last + 1;
            }
        } else {
            let gaps: Vec<_> = plan.gaps(ledger, start..self.dealt).collect();
            let mut speeds = self.speeds();
            if !self.is_uneven(rules) {
                speeds.iter_mut().for_each(|speed| *speed = f64::from(*speed > 0.0));
            }
            let shares = shares(gaps.iter().map(|gap| gap.end - gap.start).sum(), &speeds);
            self.hand_out(gaps, shares);
        }
    }

    /// With balancing off, a worker that had run out of batches is not behind through being slow.
    fn level_the_idle(&mut self, rules: &Rules) {
        if rules.max_lead.is_some() && !rules.balance {
            let most =
                self.participants.iter().map(|participant| participant.finished).max().unwrap_or(0);
            for at in 0..self.participants.len() {
                if !self.owns_any(self.participants[at].rank) {
                    self.participants[at].finished = most;
                }
            }
        }
    }

    /// Moves waiting batches so that each worker has a share in proportion to its speed.
    #[inline]
    pub(super) fn rebalance_if_due(&mut self, rules: &Rules) {
        let due = self.serial.is_multiple_of(REBALANCE_EVERY) && self.spans.len() < MAX_SPANS;
        if !due || !self.is_uneven(rules) {
            return;
        }
        let owned = self.owned();
        let total = owned.iter().sum();
        let wanted = shares(total, &self.speeds());
        let lacking: Vec<_> =
            wanted.iter().zip(&owned).map(|(w, o)| w.saturating_sub(*o)).collect();
        if lacking.iter().sum::<u64>() > total / TOLERANCE {
            let mut spare = Vec::new();
            for (at, (owned, wanted)) in owned.into_iter().zip(wanted).enumerate() {
                self.cut_tail(self.participants[at].rank, owned.saturating_sub(wanted), &mut spare);
            }
            self.hand_out(spare, lacking);
        }
    }

    /// Gives the idle worker at `thief` a part of the batches of the one that would finish last.
    pub(super) fn steal(&mut self, thief: usize) -> bool {
        let (owned, speeds) = (self.owned(), self.speeds());
        let time = |at: usize| owned[at] as f64 / speeds[at];
        let owners = (0..owned.len()).filter(|&at| owned[at] > 0);
        let Some(victim) = owners.max_by(|&a, &b| time(a).total_cmp(&time(b))) else {
            return false;
        };

        let count = shares(owned[victim], &[speeds[thief], speeds[victim]])[0].max(1);
        let (mut taken, mut shares) = (Vec::new(), vec![0; owned.len()]);
        self.cut_tail(self.participants[victim].rank, count, &mut taken);
        shares[thief] = count;
        self.hand_out(taken, shares);
        true
    }

    /// Whether a worker should take no more, because at the very end of the run faster ones will
    /// finish all that is left before it finishes one batch. Only those seen to keep up count.
    #[inline]
    pub(super) fn is_outrun(&self, request: &TakeRequest<'_>) -> bool {
        let &TakeRequest { plan, rules, now, throughput, .. } = request;
        let last = self.dealt == plan.total && rules.balance && rules.max_lead.is_none();
        let Some(own) = throughput.filter(|_| last) else { return false };
        let (mut together, mut fastest) = (0.0, own);
        for participant in self.participants.iter().filter(|participant| participant.is_present()) {
            if let Some(speed) = participant.throughput.filter(|&speed| speed > own)
                && now.since(participant.seen).as_secs_f64() < plan.batch(0).size() as f64 / own
            {
                (together, fastest) = (together + speed, fastest.max(speed));
            }
        }
        let waiting: u64 = self.spans.iter().map(BatchSpan::waiting).sum();
        together > 0.0 && waiting as f64 / together + 1.0 / fastest < 1.0 / own
    }

    /// The waiting batches that each participant has to itself.
    pub(super) fn owned(&self) -> Vec<u64> {
        let mut owned = vec![0; self.participants.len()];
        for span in self.spans.iter().filter(|span| !span.orphaned) {
            if let Ok(at) = self.position(span.owner) {
                owned[at] += span.waiting();
            }
        }
        owned
    }

    fn measured(&self) -> impl Iterator<Item = f64> + Clone {
        self.participants
            .iter()
            .filter(|participant| !participant.failed)
            .filter_map(|participant| participant.throughput)
    }

    /// Each participant's throughput: zero if it has failed, and the mean if it has none yet.
    fn speeds(&self) -> Vec<f64> {
        let mean = mean(self.measured()).unwrap_or(1.0);
        let participants = self.participants.iter();
        participants
            .map(
                |participant| {
                    if participant.failed { 0.0 } else { participant.throughput.unwrap_or(mean) }
                },
            )
            .collect()
    }

    fn is_uneven(&self, rules: &Rules) -> bool {
        rules.balance && variation(self.measured()) > rules.max_variation
    }

    /// Takes the last `count` waiting batches from `rank`, which has that many to itself.
    fn cut_tail(&mut self, rank: usize, mut count: u64, into: &mut Vec<Range<u64>>) {
        for span in self.spans.iter_mut().rev().filter(|span| span.owner == rank && !span.orphaned)
        {
            let cut = count.min(span.waiting());
            if cut > 0 {
                into.push(span.end - cut..span.end);
                (span.end, count) = (span.end - cut, count - cut);
            }
        }
        self.spans.retain(|span| span.start < span.end);
    }

    /// Gives each participant its share of `ranges`. The shares add up to all of them.
    fn hand_out(&mut self, mut ranges: Vec<Range<u64>>, shares: Vec<u64>) {
        ranges.sort_unstable_by_key(|range| std::cmp::Reverse(range.start));
        for (participant, mut share) in self.participants.iter().zip(shares) {
            while share > 0
                && let Some(range) = ranges.pop()
            {
                let end = range.start + share.min(range.end - range.start);
                self.spans.push(span(range.start..end, participant.rank, false));
                share -= end - range.start;
                ranges.extend((end < range.end).then_some(end..range.end));
            }
        }
        self.spans.sort_unstable_by_key(|span| span.start);
    }
}

fn span(Range { start, end }: Range<u64>, owner: usize, orphaned: bool) -> BatchSpan {
    BatchSpan { start, end, owner, lease: 0, orphaned }
}

/// Splits `total` in proportion to `weights`, of which at least one is above zero.
fn shares(total: u64, weights: &[f64]) -> Vec<u64> {
    let (sum, mut so_far, mut given) = (weights.iter().sum::<f64>(), 0.0, 0);
    let shares = weights.iter().map(|weight| {
        so_far += weight;
        let rounded = (total as f64 * so_far / sum).round() as u64;
        let until = if so_far == sum { total } else { rounded.min(total) };
        until - std::mem::replace(&mut given, until)
    });
    shares.collect()
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}

/// The standard deviation over the mean.
fn variation(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let Some(centre) = mean(values.clone()) else { return 0.0 };
    mean(values.map(|value| (value - centre) * (value - centre))).unwrap_or(0.0).sqrt() / centre
}
