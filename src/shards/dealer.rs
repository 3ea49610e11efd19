//! The board, shared between threads.
//!
//! Every change drafts the next board from the current one and swaps it in, so a take, a theft and
//! an expiry each happen whole, in one order. The ledger lives elsewhere: with the shards, or in a
//! store. A take reads it after the board, so it is never older than the one that the board was
//! made from, and a restore is never undone by a taker that has not seen it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::board::{Grant, LeaseBoard, Rules, TakeRequest};
use super::plan::{BatchPlan, Limit};
use super::progress::{MAX_WORKERS, Progress, RankEntry};
use super::row::{RankRow, WorkerStats, WorkerStatus};
use crate::clock::{Clock, Time};
use crate::error::{Error, Result, require};
use crate::ledger::Ledger;
use crate::sync::{self, CachePadded, Deadline, Signal, Swap};

/// A waiter looks at the clock at least this often, since nothing wakes it when a lease expires.
const LONGEST_NAP: Duration = Duration::from_millis(20);

pub(crate) struct Dealer {
    pub(crate) plan: BatchPlan,
    pub(crate) rules: Rules,
    pub(crate) clock: Clock,
    board: CachePadded<Swap<LeaseBoard>>,
    rows: Swap<BTreeMap<usize, Arc<RankRow>>>,
    /// For whatever may give a waiting worker something to do.
    pub(crate) signal: Signal,
}

/// One worker's hold on a rank.
#[derive(Debug)]
pub(crate) struct RankPlace {
    pub(crate) rank: usize,
    pub(crate) id: u64,
    pub(crate) row: Arc<RankRow>,
}

impl Dealer {
    pub(super) fn new(plan: BatchPlan, rules: Rules, clock: Clock) -> Self {
        let board = Swap::new(LeaseBoard::new(rules.workers, clock.now())).into();
        Self { plan, rules, clock, board, rows: Swap::new(BTreeMap::new()), signal: Signal::new() }
    }

    pub(crate) fn join(&self, rank: usize) -> Result<RankPlace> {
        require(rank < MAX_WORKERS, "rank", rank, "below 1024")?;
        let id = sync::unique();
        self.change(|board| board.join(rank, id, self.clock.now(), &self.rules))?;
        let row = self.row(rank);
        row.forget_pace();
        Ok(RankPlace { rank, id, row })
    }

    pub(crate) fn leave(&self, place: &RankPlace, failed: bool) {
        self.amend(|board| board.leave(place.rank, place.id, failed));
    }

    pub(crate) fn renew(&self, place: &RankPlace, now: Time) -> Result<()> {
        self.change(|board| board.renew(place.rank, place.id, now).map(drop))
    }

    pub(crate) fn release(&self, grant: Grant) {
        self.amend(|board| board.release(grant.serial, &self.rules));
    }

    /// Leases a batch. `read` gives the current ledger, with its incarnation and its limit.
    #[inline]
    pub(crate) fn take(
        &self,
        &RankPlace { rank, id, ref row }: &RankPlace,
        now: Time,
        mut read: impl FnMut() -> (u64, Ledger, Limit),
    ) -> Result<Poll<Option<Grant>>> {
        let (plan, rules, throughput) = (&self.plan, &self.rules, row.throughput());
        loop {
            let board = self.board.load_full();
            let (incarnation, ref ledger, limit) = read();
            let request =
                TakeRequest { plan, rules, ledger, incarnation, limit, now, rank, id, throughput };
            let mut next = board.draft();
            let taken = next.take(&request)?;
            if !next.changed {
                return Ok(taken);
            }
            if self.board.compare_and_swap(&board, sync::Arc::new(next)) {
                self.signal.notify();
                return Ok(taken);
            }
        }
    }

    /// Polls until there is a result. It gives up once `done` has stood still for `take_timeout`.
    pub(crate) fn wait<T, P: PartialEq>(
        &self,
        done: impl Fn() -> P,
        mut poll: impl FnMut() -> Result<Poll<T>>,
    ) -> Result<T> {
        let Rules { lease_timeout, take_timeout, .. } = self.rules;
        let nap = (lease_timeout / 8).min(LONGEST_NAP).min(take_timeout);
        let mut ready = || match poll() {
            Ok(Poll::Pending) => None,
            Ok(Poll::Ready(value)) => Some(Ok(value)),
            Err(error) => Some(Err(error)),
        };
        let (mut seen, mut deadline) = (done(), Deadline::after(take_timeout));
        loop {
            if let Some(result) = self.signal.wait(Deadline::after(nap), &mut ready) {
                return result;
            }
            let now_done = done();
            if now_done != seen {
                (seen, deadline) = (now_done, Deadline::after(take_timeout));
            } else if deadline.passed() {
                return Err(Error::timeout("a batch, while others hold the rest", take_timeout));
            }
        }
    }

    /// The figures of every rank that has had a worker. `judge` may overrule a status.
    pub(crate) fn stats(
        &self,
        judge: impl Fn(usize, WorkerStatus) -> WorkerStatus,
    ) -> Vec<WorkerStats> {
        let (board, rows, now) = (self.board.load_full(), self.rows.load_full(), self.clock.now());
        let owned = board.owned();
        let stats = rows.iter().map(|(&rank, row)| {
            let at = board.position(rank).ok();
            let status = match at.map(|at| &board.participants[at]) {
                Some(participant) if participant.failed => WorkerStatus::Failed,
                Some(participant) if participant.id == 0 => WorkerStatus::Absent,
                Some(participant) if participant.is_overdue(now, &self.rules) => {
                    WorkerStatus::Failed
                }
                Some(_) => WorkerStatus::Active,
                None => WorkerStatus::Absent,
            };
            let stats = row.stats(rank, judge(rank, status), self.rules.slow_below);
            WorkerStats { owned: at.map_or(0, |at| owned[at]), ..stats }
        });
        stats.collect()
    }

    pub(crate) fn save(&self, ledger: Ledger) -> Progress {
        let workers = self.rows.load_full().iter().map(|(&rank, row)| (rank, row.save())).collect();
        Progress { plan: Some(self.plan.describe()), ledger, workers }
    }

    /// Sets every rank's counts and state to those of `progress`.
    pub(crate) fn restore(&self, progress: &Progress) {
        progress.workers.keys().for_each(|&rank| drop(self.row(rank)));
        for (rank, row) in self.rows.load_full().iter() {
            row.restore(progress.workers.get(rank).unwrap_or(&RankEntry::default()));
        }
    }

    fn row(&self, rank: usize) -> Arc<RankRow> {
        self.rows.update(|rows| {
            let mut rows = rows.clone();
            rows.entry(rank).or_insert_with(|| Arc::new(RankRow::new()));
            rows
        });
        self.rows.load()[&rank].clone()
    }

    fn change(&self, change: impl Fn(&mut LeaseBoard) -> Result<()>) -> Result<()> {
        loop {
            let board = self.board.load_full();
            let mut next = board.draft();
            change(&mut next)?;
            if self.board.compare_and_swap(&board, sync::Arc::new(next)) {
                self.signal.notify();
                return Ok(());
            }
        }
    }

    fn amend(&self, change: impl Fn(&mut LeaseBoard)) {
        // The change never declines.
        let _ = self.change(|board| {
            change(board);
            Ok(())
        });
    }
}
