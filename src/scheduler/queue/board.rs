//! What a scheduler's handles share, and the steps in a job's life besides being
//! [taken](super::search).

use std::iter::{once, repeat_n};
use std::sync::Arc;
use std::time::Duration;

use super::aging::Aging;
use super::entry::{JobEntry, JobState, JobStatus};
use super::log::{Log, Which};
use super::settings::{Order, Settings};
use crate::clock::Time;
use crate::error::Result;
use crate::priority::Priority;
use crate::scheduler::fleet::Counter;
use crate::scheduler::job::Needs;
use crate::scheduler::timing::Timer;
use crate::scheduler::{Fleet, Job, SchedulerError, Timing};
use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::{AtomicBool, AtomicU64, CachePadded, Deadline, Signal, StripedCounters, fence};
use crate::table::Value;

/// How often takers look for timeouts and failed nodes, and waiters wake to do so.
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
const TIME_CLASSES: usize = 32;

/// What a scheduler has measured since it was built. Each job ends in one of the four ways.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SchedulerStats {
    /// The jobs that it has accepted.
    pub submitted: u64,
    /// Those that are waiting now.
    pub waiting: usize,
    /// Those that are running now.
    pub running: usize,
    /// Those that finished.
    pub finished: u64,
    /// Those that failed for good.
    pub failed: u64,
    /// Those that timed out, waiting or running.
    pub timed_out: u64,
    /// Those that were cancelled.
    pub cancelled: u64,
    /// How often a job was taken back to be handed out again.
    pub retried: u64,
    /// The time from submission to the first attempt.
    pub queue_wait: Timing,
}

/// Written by those who submit. Relaxed, as are all counters here: they publish nothing.
#[derive(Default)]
struct Intake {
    submitted: AtomicU64,
    /// No more than the jobs that have ended. It spares most submissions a sum of the counters.
    known_ended: AtomicU64,
}

/// The counter of retries. Before it are those of the four ends, in the order of [`JobStatus`].
const RETRIED: usize = 4;

pub(super) struct JobBoard<T> {
    pub(super) fleet: Fleet,
    settings: Settings,
    /// In the order of service. The first is for jobs that are handed out again.
    pub(super) lanes: Box<[Log<T>]>,
    closed: AtomicBool,
    /// Wakes the owners who wait for a job to end.
    pub(super) ends: Signal,
    intake: CachePadded<Intake>,
    counters: StripedCounters,
    next_sweep: AtomicU64,
    /// The fleet's count of losses at the last sweep.
    losses: AtomicU64,
    pub(super) aging: CachePadded<Aging>,
    /// From submission to the first attempt.
    pub(super) waits: CachePadded<Timer>,
}

impl<T> JobBoard<T> {
    pub(super) fn new(fleet: Fleet, settings: Settings) -> Self {
        let classes = match settings.order {
            Order::FirstCome => 1,
            Order::Priority => Priority::Critical as usize + 1,
            Order::ShortestFirst => TIME_CLASSES,
        };
        Self {
            fleet,
            waits: CachePadded::default(),
            aging: Aging::new(1 + classes, settings.patience).into(),
            settings,
            lanes: once(Which::Retried)
                .chain(repeat_n(Which::New, classes))
                .map(Log::new)
                .collect(),
            closed: AtomicBool::new(false),
            ends: Signal::new(),
            intake: CachePadded::default(),
            counters: StripedCounters::default(),
            next_sweep: AtomicU64::new(0),
            losses: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(super) fn now(&self) -> Time {
        self.fleet.clock().now()
    }

    /// Takes a place for a job with `needs`, and gives its number.
    #[inline(always)]
    pub(super) fn admit(&self, needs: &Needs, now: Time) -> Result<u64, SchedulerError> {
        if self.is_closed() {
            return Err(SchedulerError::Closed);
        }
        if let Some(misfit) = self.fleet.misfit(needs) {
            return Err(SchedulerError::Unfit(misfit));
        }
        let (Intake { submitted, known_ended }, capacity) = (&*self.intake, self.settings.capacity);
        let take_place = |ended: u64| {
            let next =
                |count: u64| (count.saturating_sub(ended) < capacity as u64).then(|| count + 1);
            submitted.fetch_update(Relaxed, Relaxed, next)
        };
        let place = take_place(known_ended.load(Relaxed)).or_else(|_| {
            // With nobody taking, this is where jobs that have timed out make room.
            self.sweep_if_due(now);
            let ended = self.ended().iter().sum();
            known_ended.store(ended, Relaxed);
            take_place(ended)
        });
        place.map_err(|_| SchedulerError::Full { capacity })
    }

    /// Queues a job that was admitted as number `id`.
    #[inline(always)]
    pub(super) fn enter(&self, id: u64, job: Job<T>, now: Time) -> Arc<JobEntry<T>> {
        let class = match self.settings.order {
            Order::FirstCome => 0,
            Order::Priority => Priority::Critical as usize - job.priority as usize,
            Order::ShortestFirst => {
                let micros = (self.fleet.guess(&job.work) * 1e6) as u64;
                (micros.checked_ilog2().map_or(0, |log| log as usize + 1)).min(TIME_CLASSES - 1)
            }
        };
        let deadline = now + job.timeout.unwrap_or(self.settings.timeout);
        let entry = JobEntry::new(id, job, now, deadline);
        self.offer(1 + class, &entry, JobState::waiting(0));
        entry
    }

    fn offer(&self, lane: usize, entry: &Arc<JobEntry<T>>, state: JobState) {
        self.lanes[lane].push(entry);
        // The fence in `notify` also pairs with the one in `close`: either `close` sees the job, or
        // this call sees the flag.
        self.fleet.signal().notify();
        if self.is_closed() {
            self.end(entry, state, JobStatus::Cancelled, || ());
        }
    }

    /// Shows `visit` every job that has not ended, and its state, lane by lane.
    pub(super) fn for_each_job(&self, mut visit: impl FnMut(Arc<JobEntry<T>>, JobState)) {
        self.lanes[1..].iter().for_each(|lane| lane.for_each_open(&mut visit));
    }

    /// Ends the job with `status`, if it is still in the state `from`. It runs `count` before the
    /// owner can see the end.
    #[inline]
    pub(super) fn end(
        &self,
        entry: &JobEntry<T>,
        from: JobState,
        status: JobStatus,
        count: impl FnOnce(),
    ) -> bool {
        let ended = entry.end(from, status, || {
            self.counters.add(status as usize - JobStatus::Finished as usize, 1);
            count();
        });
        if ended {
            self.ends.notify();
        }
        ended
    }

    /// Times the job out if that is due and it is still in the state `from`. Says if it was due.
    #[inline]
    pub(super) fn expire(&self, entry: &JobEntry<T>, from: JobState, now: Time) -> bool {
        let due = now > entry.deadline;
        if due {
            let count =
                || from.device().into_iter().for_each(|id| self.fleet.count(id, Counter::TimedOut));
            self.end(entry, from, JobStatus::TimedOut, count);
        }
        due
    }

    /// The job's state, with its timeout applied.
    pub(super) fn refresh(&self, entry: &JobEntry<T>) -> JobState {
        loop {
            let state = entry.state();
            if state.is_over() || !self.expire(entry, state, self.now()) {
                return state;
            }
        }
    }

    /// Takes back the attempt `from`: the job waits again, or fails if that was its last.
    pub(super) fn retry(&self, entry: &Arc<JobEntry<T>>, from: JobState, count: impl FnOnce()) {
        if from.attempt() >= self.settings.retries {
            self.end(entry, from, JobStatus::Failed, count);
            return;
        }
        let next = JobState::waiting(from.attempt() + 1);
        if entry.change(from, next) {
            self.counters.add(RETRIED, 1);
            count();
            self.offer(0, entry, next);
        }
    }

    /// Takes back a claim that nobody was given, at no cost in retries.
    #[cold]
    pub(super) fn put_back(&self, entry: &Arc<JobEntry<T>>, from: JobState) {
        match from.put_back() {
            Some(next) if entry.change(from, next) => self.offer(0, entry, next),
            Some(_) => {}
            None => self.retry(entry, from, || ()),
        }
    }

    /// Applies timeouts, takes back the jobs of lost devices, and fails those that require a device
    /// that is gone for good.
    #[cold]
    pub(super) fn sweep(&self, now: Time) {
        // SeqCst: pairs with the fence in `Search::try_job`.
        fence(SeqCst);
        let count = |state: JobState| {
            move || state.device().into_iter().for_each(|id| self.fleet.count(id, Counter::Failed))
        };
        let mut lost = Vec::new();
        self.for_each_job(|entry, state| {
            if self.expire(&entry, state, now) {
                return;
            }
            let needs = &entry.job.work.needs;
            if needs.device.is_some() && self.fleet.misfit(needs).is_some() {
                self.end(&entry, state, JobStatus::Failed, count(state));
            } else if state.device().is_some_and(|id| !self.fleet.is_up(id)) {
                lost.push((entry, state));
            }
        });
        lost.sort_unstable_by_key(|(entry, _)| entry.id);
        lost.iter().for_each(|(entry, state)| self.retry(entry, *state, count(*state)));
    }

    #[inline]
    pub(super) fn sweep_if_due(&self, now: Time) {
        // Two threads may both find it due; a sweep too many does no harm.
        let (Self { next_sweep, losses, .. }, lost) = (self, self.fleet.losses());
        if now.pack() >= next_sweep.load(Relaxed) || lost != losses.load(Relaxed) {
            next_sweep.store((now + SWEEP_INTERVAL).pack(), Relaxed);
            losses.store(lost, Relaxed);
            self.sweep(now);
        }
    }

    pub(super) fn close(&self) {
        // Relaxed: the fence in `notify` orders this store, and pairs with the one in `offer`.
        self.closed.store(true, Relaxed);
        self.fleet.signal().notify();
        self.for_each_job(|entry, state| {
            if state.status() == JobStatus::Waiting {
                self.end(&entry, state, JobStatus::Cancelled, || ());
            }
        });
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        // Relaxed: see `close`.
        self.closed.load(Relaxed)
    }

    pub(super) fn stats(&self) -> SchedulerStats {
        let (mut waiting, mut running) = (0, 0);
        self.for_each_job(|_, state| match state.status() {
            JobStatus::Waiting => waiting += 1,
            _ => running += 1,
        });
        let [finished, failed, timed_out, cancelled] = self.ended();
        SchedulerStats {
            submitted: self.intake.submitted.load(Relaxed),
            waiting,
            running,
            finished,
            failed,
            timed_out,
            cancelled,
            retried: self.counters.sum(RETRIED),
            queue_wait: self.waits.read(),
        }
    }

    fn ended(&self) -> [u64; 4] {
        std::array::from_fn(|at| self.counters.sum(at))
    }
}

/// Waits on `signal` for `timeout` of real time. It also polls at every sweep interval, since
/// nothing signals a deadline, a node's failure or the end of a rest.
pub(super) fn wait<R>(
    signal: &Signal,
    timeout: Duration,
    mut poll: impl FnMut() -> Option<R>,
) -> Option<R> {
    let clock = crate::clock::Clock::system();
    let end = clock.now() + timeout;
    loop {
        let left = end.since(clock.now());
        let result = signal.wait(Deadline::after(left.min(SWEEP_INTERVAL)), &mut poll);
        if result.is_some() || left <= SWEEP_INTERVAL {
            return result;
        }
    }
}
