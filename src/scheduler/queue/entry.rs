//! A submitted job and its state.
//!
//! The state is one word:
//!
//! | bits | holds |
//! |---|---|
//! | 0 to 2 | the status |
//! | 3 to 10 | the attempt |
//! | 11 | whether a thread is ending the job |
//! | 12 to 14 | how often this attempt was put back before anyone got it |
//! | 15 to 63 | the device |
//!
//! ```text
//! Waiting(n) -> Running(n, device) -> Waiting(n + 1), or Waiting(n) put back once more
//!      \              \
//!       `--------------`-> ending -> Finished | Failed | TimedOut | Cancelled
//! ```
//!
//! Every step but the last is a compare-and-swap, and no value ever comes back. So each attempt is
//! handed out once, a holder whose attempt was taken away can change nothing, and a job ends once.
//! The thread that ends it counts it before the last step: an owner who sees a final status also
//! finds the place in the queue free.

use std::sync::Arc;

use crate::clock::Time;
use crate::scheduler::Job;
use crate::sync::Ordering::{AcqRel, Acquire, Release};
use crate::sync::{AtomicCell, AtomicU64};

pub(super) const MAX_RETRIES: u32 = u8::MAX as u32;
const ENDING: u64 = 1 << 11;
const PUT_BACK: u32 = 12;
const DEVICE: u32 = 15;

/// Where a job stands. All but the first two are final.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum JobStatus {
    /// It is in the queue.
    Waiting,
    /// It has been handed out.
    Running,
    /// It was done.
    Finished,
    /// It was rejected, or failed or was lost on its last allowed attempt, or the device that it
    /// requires is gone for good.
    Failed,
    /// Its timeout passed first.
    TimedOut,
    /// Its owner cancelled it, or the scheduler was closed while it waited.
    Cancelled,
}

impl JobStatus {
    /// Whether the job has ended, well or not.
    #[inline]
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct JobState(u64);

impl JobState {
    #[inline]
    pub(super) fn waiting(attempt: u32) -> Self {
        Self(u64::from(attempt) << 3)
    }

    #[inline]
    pub(super) fn running_on(self, device: u64) -> Self {
        Self(device << DEVICE | self.with(JobStatus::Running).0)
    }

    /// Waiting again for the same attempt, unless that has happened too often to tell apart.
    pub(super) fn put_back(self) -> Option<Self> {
        let next = self.with(JobStatus::Waiting).0 % (1 << DEVICE) + (1 << PUT_BACK);
        (next < 1 << DEVICE).then_some(Self(next))
    }

    /// Whether the job has ended, or is being ended.
    #[inline]
    pub(super) fn is_over(self) -> bool {
        self.0 & (ENDING | 7) > JobStatus::Running as u64
    }

    /// Whether the job waits, and is not being ended.
    #[inline]
    pub(super) fn is_waiting(self) -> bool {
        self.0 & (ENDING | 7) == JobStatus::Waiting as u64
    }

    #[inline]
    fn with(self, status: JobStatus) -> Self {
        Self(self.0 & !7 | status as u64)
    }

    #[inline]
    pub(super) fn status(self) -> JobStatus {
        use JobStatus::*;
        [Waiting, Running, Finished, Failed, TimedOut, Cancelled][(self.0 as usize & 7).min(5)]
    }

    /// Counted from zero.
    #[inline]
    pub(super) fn attempt(self) -> u32 {
        (self.0 >> 3) as u32 & MAX_RETRIES
    }

    /// The id of the device, while the job is running.
    #[inline]
    pub(super) fn device(self) -> Option<u64> {
        (self.status() == JobStatus::Running).then_some(self.0 >> DEVICE)
    }
}

pub(super) struct JobEntry<T> {
    state: AtomicU64,
    /// The entry keeps itself alive until it ends. The logs hold it weakly, so the payload is
    /// dropped with the last ticket or assignment, and not when a page is next replaced.
    itself: AtomicCell<Option<Arc<Self>>>,
    pub(super) id: u64,
    pub(super) submitted: Time,
    pub(super) deadline: Time,
    pub(super) job: Job<T>,
}

impl<T> JobEntry<T> {
    #[inline(always)]
    pub(super) fn new(id: u64, job: Job<T>, submitted: Time, deadline: Time) -> Arc<Self> {
        let (state, itself) = (AtomicU64::new(JobState::waiting(0).0), AtomicCell::default());
        let entry = Arc::new(Self { state, itself, id, submitted, deadline, job });
        entry.itself.swap(Some(entry.clone()));
        entry
    }

    #[inline]
    pub(super) fn state(&self) -> JobState {
        // Acquire: pairs with `change` and `end`, so an owner that sees the end sees what the job
        // wrote.
        JobState(self.state.load(Acquire))
    }

    /// Goes to `to`, if the state is still `from`.
    #[inline]
    pub(super) fn change(&self, from: JobState, to: JobState) -> bool {
        // AcqRel: pairs with `state` and with other changes.
        self.state.compare_exchange(from.0, to.0, AcqRel, Acquire).is_ok()
    }

    /// Ends the job, if the state is still `from`. It runs `count` before `status` shows.
    #[inline]
    pub(super) fn end(&self, from: JobState, status: JobStatus, count: impl FnOnce()) -> bool {
        let won = self.change(from, JobState(from.0 | ENDING));
        if won {
            count();
            self.itself.swap(None);
            // Release: pairs with `state`. Nobody else changes a job that is ending.
            self.state.store(from.with(status).0, Release);
        }
        won
    }
}
