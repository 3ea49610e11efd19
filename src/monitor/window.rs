//! Running totals of the workers' time, over the whole run and over its recent part.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::clock::Time;
use crate::pod::{Phase, WorkerStats};

/// What the samples of some span add up to.
#[derive(Clone, Debug, Default)]
pub(super) struct Totals {
    pub(super) ranks: BTreeMap<usize, WorkTotals>,
    /// The sum of the memory pressures, if any sample had one.
    pub(super) pressure: Option<f64>,
    pub(super) samples: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct WorkTotals {
    /// By `Phase`.
    pub(super) times: [Duration; Phase::ALL.len()],
    /// Those committed, whether or not they have counted yet.
    pub(super) batches: u64,
    /// Whether the rank had computed before the span, so that its first batch may be only a part.
    pub(super) begun: bool,
}

/// The recent part is two buckets, of which the older is forgotten when the newer is `length` old.
pub(super) struct Window {
    length: Duration,
    /// What each rank last showed, once there has been a sample.
    seen: Option<BTreeMap<usize, WorkTotals>>,
    overall: Totals,
    older: Totals,
    newer: Totals,
    turned: Time,
}

impl Window {
    pub(super) fn new(length: Duration, now: Time) -> Self {
        let [overall, older, newer] = Default::default();
        Self { length, seen: None, overall, older, newer, turned: now }
    }

    pub(super) fn add(&mut self, now: Time, workers: &[WorkerStats], pressure: Option<f64>) {
        let mut new = Totals { ranks: BTreeMap::new(), pressure, samples: 1 };
        let first = self.seen.is_none();
        let seen = self.seen.get_or_insert_default();
        for worker in workers {
            let work = seen.entry(worker.shard.rank).or_default().advance(worker);
            // What was done before the monitor began is not its to judge.
            if !first {
                new.ranks.insert(worker.shard.rank, work);
            }
        }
        self.overall.add(&new);
        self.newer.add(&new);
        if now.since(self.turned) >= self.length {
            (self.older, self.turned) = (std::mem::take(&mut self.newer), now);
        }
    }

    /// All the time that `rank` has spent in `phase`. It never falls.
    pub(super) fn time(&self, rank: usize, phase: Phase) -> Duration {
        let work = self.seen.as_ref().and_then(|seen| seen.get(&rank));
        work.map_or(Duration::ZERO, |work| work.times[phase as usize])
    }

    pub(super) fn overall(&self) -> &Totals {
        &self.overall
    }

    pub(super) fn recent(&self) -> Totals {
        let mut recent = self.older.clone();
        recent.add(&self.newer);
        recent
    }
}

impl WorkTotals {
    pub(super) fn computing(&self) -> Duration {
        self.times[Phase::Forward as usize] + self.times[Phase::Backward as usize]
    }

    /// Catches up with `worker`, and gives what is new. A time can seem to fall if it is read in
    /// the middle of a change of phase.
    fn advance(&mut self, worker: &WorkerStats) -> Self {
        let begun = !self.computing().is_zero();
        let times = Phase::ALL.map(|phase| {
            let seen = &mut self.times[phase as usize];
            let new = worker.time(phase).saturating_sub(*seen);
            *seen += new;
            new
        });
        let before = std::mem::replace(&mut self.batches, worker.commits);
        Self { times, batches: self.batches.saturating_sub(before), begun }
    }
}

impl Totals {
    /// `other` is of the span that follows.
    fn add(&mut self, other: &Self) {
        self.pressure = self.pressure.into_iter().chain(other.pressure).reduce(|a, b| a + b);
        self.samples += other.samples;
        for (&rank, theirs) in &other.ranks {
            let ours = self
                .ranks
                .entry(rank)
                .or_insert(WorkTotals { begun: theirs.begun, ..<_>::default() });
            ours.batches = ours.batches.saturating_add(theirs.batches);
            ours.times.iter_mut().zip(theirs.times).for_each(|(ours, theirs)| *ours += theirs);
        }
    }
}
