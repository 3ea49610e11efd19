//! One handle a role: the owner's ticket, and the runner's assignment.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::board::{JobBoard, wait};
use super::entry::{JobEntry, JobStatus};
use super::search::JobClaim;
use crate::error::{Error, Result};
use crate::scheduler::fleet::Counter;
use crate::scheduler::{Device, Job};
use crate::sync::CachePadded;

/// A count of references to the board. Submitters and takers each have their own, so that they do
/// not pass its cache line back and forth.
pub(super) type BoardRef<T> = Arc<CachePadded<Arc<JobBoard<T>>>>;

/// The owner's handle to a submitted job. Dropping it leaves the job to run.
pub struct Ticket<T> {
    pub(super) board: BoardRef<T>,
    pub(super) entry: Arc<JobEntry<T>>,
}

impl<T> Ticket<T> {
    /// The job's number: its place in the order of submission, from zero.
    pub fn id(&self) -> u64 {
        self.entry.id
    }

    /// The job, also after it has ended.
    pub fn job(&self) -> &Job<T> {
        &self.entry.job
    }

    /// Where the job stands. After [`Finished`](JobStatus::Finished), all that the runner wrote
    /// is visible. After any final status, the job is counted and its place in the queue is free.
    pub fn status(&self) -> JobStatus {
        self.board.refresh(&self.entry).status()
    }

    /// How the job ended, or a timeout error if it has not within `timeout` of real time.
    pub fn wait(&self, timeout: Duration) -> Result<JobStatus> {
        wait(&self.board.ends, timeout, || Some(self.status()).filter(|it| it.is_final()))
            .ok_or_else(|| Error::timeout(format!("job {}", self.id()), timeout))
    }

    /// Cancels the job, unless it has ended or another thread is just ending it. A runner that
    /// already has it [can tell](Assignment::is_wanted), and its finish no longer counts.
    pub fn cancel(&self) -> bool {
        loop {
            let state = self.board.refresh(&self.entry);
            if state.is_over() {
                return false;
            }
            if self.board.end(&self.entry, state, JobStatus::Cancelled, || ()) {
                return true;
            }
        }
    }
}

impl<T> Clone for Ticket<T> {
    fn clone(&self) -> Self {
        Self { board: self.board.clone(), entry: self.entry.clone() }
    }
}

impl<T> fmt::Debug for Ticket<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.id()).field(&self.entry.state().status()).finish()
    }
}

/// One attempt at a job, with its reservation on a device.
///
/// The reservation lasts as long as this does, even if the job is cancelled or times out: the
/// device may still be at work. Dropping it hands the job out again, which uses up a retry; in a
/// panic that counts as a failure.
#[must_use = "the job is handed out again when this is dropped"]
pub struct Assignment<T> {
    pub(super) board: BoardRef<T>,
    pub(super) claim: JobClaim<T>,
}

impl<T> Assignment<T> {
    /// The job's [number](Ticket::id).
    pub fn id(&self) -> u64 {
        self.claim.entry.id
    }

    /// The job. It is shared, since it may be handed out again while this attempt hangs.
    pub fn job(&self) -> &Job<T> {
        &self.claim.entry.job
    }

    /// The device that it is to run on.
    pub fn device(&self) -> &Device {
        self.claim.reservation.device()
    }

    /// How many attempts came before this one.
    pub fn retries(&self) -> u32 {
        self.claim.state.attempt()
    }

    /// Says that the job [begins to run](crate::scheduler::Reservation::start).
    pub fn start(&mut self) {
        self.claim.reservation.start();
    }

    /// Whether this attempt still counts. It does not once the job is cancelled, has timed out, or
    /// was taken back from a lost device.
    pub fn is_wanted(&self) -> bool {
        self.board.refresh(&self.claim.entry) == self.claim.state
    }

    /// Releases the device and teaches the predictor. Says whether this finished the job: of all
    /// attempts at most one gets `true`.
    pub fn finish(mut self) -> bool {
        let Self { board, claim: JobClaim { entry, state, reservation } } = &mut self;
        let now = reservation.now();
        // Release the device first, so that an owner who sees the end also finds the room free.
        reservation.succeed(now);
        let count = || reservation.count_finished(now);
        !board.expire(entry, *state, now) && board.end(entry, *state, JobStatus::Finished, count)
    }

    /// Holds a failure against the device, and hands the job out again if it has a retry left.
    pub fn fail(mut self) {
        self.give_back(true);
    }

    /// Fails the job for good, because the job itself is at fault and not the device.
    pub fn reject(mut self) {
        let Self { board, claim: JobClaim { entry, state, reservation } } = &mut self;
        let now = reservation.now();
        reservation.release(now);
        if !board.expire(entry, *state, now) {
            board.end(entry, *state, JobStatus::Failed, || ());
        }
    }

    #[cold]
    fn give_back(&mut self, failed: bool) {
        let Self { board, claim: JobClaim { entry, state, reservation } } = self;
        let now = reservation.now();
        if failed {
            reservation.blame(now)
        } else {
            reservation.release(now)
        }
        if !board.expire(entry, *state, now) {
            board.retry(entry, *state, || _ = failed.then(|| reservation.count(Counter::Failed)));
        }
    }
}

impl<T> Drop for Assignment<T> {
    fn drop(&mut self) {
        if !self.claim.reservation.is_released() {
            self.give_back(std::thread::panicking());
        }
    }
}

impl<T> fmt::Debug for Assignment<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Assignment").field(&self.id()).field(self.device()).finish()
    }
}
