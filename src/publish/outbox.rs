//! A follower's hold on one inbox: taking it, waiting for its answer, and giving it back.

use std::time::Duration;

use super::areas::Areas;
use super::name::Role;
use super::segment::Segment;
use super::{LOOK_EVERY, PublishError, system};
use crate::error::{Error, Result};
use crate::sync::Deadline;
use crate::sync::Ordering::Relaxed;

/// The inbox whose lock a follower has.
#[derive(Clone, Copy)]
pub(super) struct Outbox {
    pub(super) index: usize,
    /// Whether it holds a request of this follower's, or the answer.
    pub(super) sent: bool,
}

pub(super) fn inboxes(segment: &Segment) -> Result<&Areas> {
    segment.inboxes.as_ref().ok_or_else(|| segment.error(PublishError::NoStore))
}

impl Outbox {
    /// Takes a free inbox. It passes over one that still has a dead follower's request.
    pub(super) fn open(segment: &Segment) -> Result<Self> {
        let areas = inboxes(segment)?;
        for index in 0..areas.count() {
            if !segment.locks.try_lock(Role::Inbox(index))? {
                continue;
            }
            let (this, inbox) = (Self { index, sent: false }, segment.board().inbox(index));
            if inbox.is_answered() {
                inbox.set_reserved(true);
                let reserved = areas.reserve(&segment.locks, index);
                return reserved.map(|()| this).inspect_err(|_| this.close(segment));
            }
            this.close(segment);
        }
        Err(segment.error(PublishError::TooManyFollowers { limit: segment.seats }))
    }

    /// Frees the inbox at `index` if its follower has died.
    pub(super) fn reclaim(segment: &Segment, index: usize) {
        if segment.board().inbox(index).is_reserved()
            && segment.locks.try_lock(Role::Inbox(index)).unwrap_or(false)
        {
            Self { index, sent: false }.close(segment);
        }
    }

    /// Gives up the lock, and the memory too unless the publisher has it.
    pub(super) fn close(self, segment: &Segment) {
        let inbox = segment.board().inbox(self.index);
        if let Some(areas) = segment.inboxes.as_ref().filter(|_| inbox.is_answered()) {
            areas.release(&segment.locks, self.index);
            inbox.set_reserved(false);
        }
        segment.locks.unlock(Role::Inbox(self.index));
    }

    /// Waits until the memory is the follower's.
    pub(super) fn wait(self, segment: &Segment, timeout: Duration) -> Result<()> {
        let (inbox, deadline) = (segment.board().inbox(self.index), Deadline::after(timeout));
        loop {
            // Relaxed: the count is only the value to sleep on.
            let seen = inbox.answers.load(Relaxed);
            if inbox.is_answered() {
                return Ok(());
            }
            // A publisher may answer and then end.
            if !segment.is_publisher_alive() && !inbox.is_answered() {
                return Err(segment.error(PublishError::Gone));
            } else if deadline.passed() && !inbox.is_answered() {
                return Err(Error::timeout("the publisher's answer to a push", timeout));
            }
            system::sleep(inbox.answers, seen, deadline.at_most(LOOK_EVERY));
        }
    }
}
