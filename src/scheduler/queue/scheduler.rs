//! The handle through which threads submit and take jobs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::board::{JobBoard, SchedulerStats, wait};
use super::handles::{Assignment, BoardRef, Ticket};
use super::search::Search;
use super::settings::Settings;
use crate::error::{Error, Refused, Result};
use crate::scheduler::{Device, Fleet, Job, SchedulerError};

/// A bounded queue of jobs with payloads of type `T`, placed on a [`Fleet`] as they are taken.
///
/// It starts no thread: the caller's threads take jobs and run them. Clones share it, and
/// dropping the last [closes](Self::close) it.
pub struct Scheduler<T>(Arc<Owner<T>>);

/// Tickets and assignments hold the board, but do not keep it open.
struct Owner<T> {
    for_tickets: BoardRef<T>,
    for_assignments: BoardRef<T>,
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        self.for_tickets.close();
    }
}

impl<T> Scheduler<T> {
    /// A scheduler with the default settings. Several can share a fleet.
    pub fn new(fleet: &Fleet) -> Self {
        Self::with(fleet.clone(), Settings::default())
    }

    pub(super) fn with(fleet: Fleet, settings: Settings) -> Self {
        let board = Arc::new(JobBoard::new(fleet, settings));
        let hold = || Arc::new(board.clone().into());
        Self(Arc::new(Owner { for_tickets: hold(), for_assignments: hold() }))
    }

    /// Queues `job`, without waiting. It is handed back if the queue is full or closed, or if no
    /// registered device could ever run it.
    #[allow(clippy::result_large_err, reason = "a box would make each refusal allocate")]
    pub fn submit(&self, job: Job<T>) -> Result<Ticket<T>, Refused<Job<T>>> {
        let (board, now) = (self.board(), self.board().now());
        match board.admit(&job.work.needs, now) {
            Ok(id) => Ok(Ticket { entry: board.enter(id, job, now), board: board.clone() }),
            Err(cause) => Err(Refused { value: job, error: cause.into() }),
        }
    }

    /// The first waiting job that a device has room for, placed by the fleet's policy.
    pub fn try_take(&self) -> Option<Assignment<T>> {
        self.take_where(None)
    }

    /// The first waiting job that `device` has room for, whatever the policy would choose. This is
    /// for a thread that drives one device.
    pub fn try_take_on(&self, device: &Device) -> Option<Assignment<T>> {
        self.take_where(Some(device.id()))
    }

    /// Like [`try_take`](Self::try_take), but waits up to `timeout` of real time for a job and for
    /// room. It fails with a timeout, or at once if the scheduler is closed.
    pub fn take(&self, timeout: Duration) -> Result<Assignment<T>> {
        self.wait_where(None, timeout)
    }

    /// Like [`try_take_on`](Self::try_take_on), and waits as [`take`](Self::take) does.
    pub fn take_on(&self, device: &Device, timeout: Duration) -> Result<Assignment<T>> {
        self.wait_where(Some(device.id()), timeout)
    }

    /// Applies timeouts, takes back the jobs of lost devices, and fails those that require a device
    /// that is gone for good. Taking does this by itself: every 50 ms, and at once after a device
    /// is removed or set to error or offline.
    pub fn sweep(&self) {
        self.board().sweep(self.board().now());
    }

    /// Refuses new jobs, cancels those that are waiting, and wakes the threads that wait for one.
    /// Running jobs can still finish, but are not retried.
    pub fn close(&self) {
        self.board().close();
    }

    /// Whether it has been [closed](Self::close), so that no more jobs will come.
    pub fn is_closed(&self) -> bool {
        self.board().is_closed()
    }

    /// The jobs that are running on `device`, oldest first.
    pub fn running_on(&self, device: &Device) -> Vec<Ticket<T>> {
        let (board, mut tickets) = (self.board(), Vec::new());
        board.for_each_job(|entry, state| {
            if state.device() == Some(device.id()) {
                tickets.push(Ticket { board: board.clone(), entry });
            }
        });
        tickets.sort_by_key(Ticket::id);
        tickets
    }

    /// What the scheduler has measured. It visits every job that has not ended.
    pub fn stats(&self) -> SchedulerStats {
        self.board().stats()
    }

    /// The fleet that it places jobs on.
    pub fn fleet(&self) -> &Fleet {
        &self.board().fleet
    }

    fn take_where(&self, only: Option<u64>) -> Option<Assignment<T>> {
        let board = &self.0.for_assignments;
        Search::run(board, only).map(|claim| Assignment { board: board.clone(), claim })
    }

    fn wait_where(&self, only: Option<u64>, timeout: Duration) -> Result<Assignment<T>> {
        let poll = || match self.is_closed() {
            true => Some(Err(SchedulerError::Closed.into())),
            false => self.take_where(only).map(Ok),
        };
        wait(self.fleet().signal(), timeout, poll)
            .unwrap_or_else(|| Err(Error::timeout("a job that a device has room for", timeout)))
    }

    fn board(&self) -> &BoardRef<T> {
        &self.0.for_tickets
    }
}

impl<T> Clone for Scheduler<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Scheduler<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scheduler").field(&self.stats()).finish()
    }
}
