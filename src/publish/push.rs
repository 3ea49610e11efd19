//! A follower's push to a published store.

#![allow(unsafe_code)]

use std::time::Duration;

use super::areas::Areas;
use super::follower::{NAME, is_alive};
use super::layout::TensorLayout;
use super::message::{self, Answer, MAX_KEYS, Request};
use super::name::Role;
use super::segment::Segment;
use super::{Follower, LOOK_EVERY, PublishError, system};
use crate::error::{Error, Result, require};
use crate::optim::check_scale;
use crate::params::Outcome;
use crate::simd::Values;
use crate::sync::{Deadline, Ordering::Relaxed};

/// The inbox whose lock a follower has.
#[derive(Clone, Copy)]
pub(super) struct Outbox {
    index: usize,
    /// Whether it holds a request of this follower's, or the answer.
    sent: bool,
}

fn inboxes(segment: &Segment) -> Result<&Areas> {
    segment.inboxes.as_ref().ok_or_else(|| segment.error(PublishError::NoStore))
}

impl Outbox {
    /// Takes a free inbox. It passes over one that still has a dead follower's request.
    fn open(segment: &Segment) -> Result<Self> {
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
    fn wait(self, segment: &Segment, timeout: Duration) -> Result<()> {
        let (inbox, deadline) = (segment.board().inbox(self.index), Deadline::after(timeout));
        loop {
            // Relaxed: it is only the value to sleep on.
            let seen = inbox.answers.load(Relaxed);
            if inbox.is_answered() {
                return Ok(());
            }
            // A publisher may answer and then end.
            if !is_alive(segment) && !inbox.is_answered() {
                return Err(segment.error(PublishError::Gone));
            } else if deadline.passed() && !inbox.is_answered() {
                return Err(Error::timeout("the publisher's answer to a push", timeout));
            }
            system::sleep(inbox.answers, seen, deadline.at_most(LOOK_EVERY));
        }
    }
}

impl Follower {
    /// Begins a push to the published store, computed on the version held.
    ///
    /// A follower has one push in flight. If the last one timed out, this waits up to `timeout` for
    /// its answer. The commit waits as long for its own.
    pub fn prepare(&mut self, timeout: Duration) -> Result<Push<'_>> {
        self.segment.process.require(NAME)?;
        let outbox = self.outbox.map_or_else(|| Outbox::open(&self.segment), Ok)?;
        outbox.wait(&self.segment, timeout)?;
        self.outbox = Some(Outbox { sent: false, ..outbox });
        let (incarnation, version) = (self.incarnation(), self.version());
        let request =
            Request { incarnation, version, max_staleness: None, scale: 1.0, keys: Vec::new() };
        let segment = &self.segment;
        // SAFETY: this follower has the inbox's lock, and its last request is answered. It counts
        // no other until the push, which borrows it, gives this up.
        let bytes = unsafe { inboxes(segment)?.write(outbox.index) };
        bytes[segment.layout.flags()].fill(0);
        let outbox = self.outbox.as_mut().expect("it was just set");
        Ok(Push { sender: Sender { segment, outbox, timeout }, bytes, request, mistake: None })
    }

    /// Waits for the outcome of the last push committed, after a commit that timed out. There is
    /// none once the next push has begun, or the follower has moved to a successor.
    pub fn wait_outcome(&self, timeout: Duration) -> Result<Option<Outcome>> {
        self.segment.process.require(NAME)?;
        let sent = self.outbox.filter(|outbox| outbox.sent);
        sent.map(|outbox| outcome(&self.segment, outbox, timeout)).transpose()
    }
}

fn outcome(segment: &Segment, outbox: Outbox, timeout: Duration) -> Result<Outcome> {
    outbox.wait(segment, timeout)?;
    // SAFETY: the request is answered, and the caller has borrowed the follower that has the lock.
    let answer = message::read::<Answer>(unsafe { inboxes(segment)?.read(outbox.index) });
    answer.map_err(|cause| segment.error(cause))?.into_result(&segment.locks.path)
}

/// One step of a published store, from [`Follower::prepare`]. Nothing happens until
/// [`commit`](Self::commit), which also reports the first mistake in what was given.
#[must_use = "a push does nothing until it is committed"]
pub struct Push<'a> {
    sender: Sender<'a>,
    bytes: &'a mut [u8],
    request: Request,
    mistake: Option<Error>,
}

struct Sender<'a> {
    segment: &'a Segment,
    outbox: &'a mut Outbox,
    timeout: Duration,
}

impl<'a> Push<'a> {
    /// Adds a copy of these gradients. A tensor that has none sits the push out.
    pub fn gradients<'v, K: AsRef<str>, V: Into<Values<'v>>>(
        mut self,
        gradients: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let result = gradients.into_iter().try_for_each(|(name, values)| {
            let (tensor, values) = (self.find(name.as_ref())?, values.into());
            tensor.require_len(values.len(), "gradient")?;
            // Through the cache, where the store will soon look for it.
            values.widen(self.open(tensor)?);
            Ok(())
        });
        self.note(result)
    }

    /// Adds a gradient with no copy: the room that the store will read. It holds anything, so write
    /// all of it.
    pub fn gradient_mut(&mut self, name: &str) -> Result<&mut [f32]> {
        self.open(self.find(name)?)
    }

    /// Adds keys, up to 1,024, as [the store's push](crate::params::Push::keys) does.
    pub fn keys(mut self, keys: impl IntoIterator<Item = (u64, u64)>) -> Self {
        self.request.keys.extend(keys.into_iter().take(MAX_KEYS + 1));
        let count = self.request.keys.len();
        self.note(require(count <= MAX_KEYS, "the number of keys", count, "at most 1,024"))
    }

    /// Multiplies the gradients by `scale` before clipping.
    pub fn scale(mut self, scale: f64) -> Self {
        self.request.scale = scale;
        self.note(check_scale(scale))
    }

    /// Refuses the push if more than `versions` versions have come since the one held.
    pub fn max_staleness(mut self, versions: u64) -> Self {
        self.request.max_staleness = Some(versions);
        self
    }

    /// Sends the push, and waits for its outcome. The store applies all of it once, or none of it.
    /// Its version is published just afterwards, where [`Follower::wait_newer`] finds it.
    ///
    /// After [`Error::Timeout`] the push is still in flight, and [`Follower::wait_outcome`] waits
    /// on. After [`PublishError::Gone`] it may be in the dead store's last checkpoint. In both
    /// cases, sending it again is safe if it has keys.
    pub fn commit(self) -> Result<Outcome> {
        let Self { sender: Sender { segment, outbox, timeout }, bytes, request, mistake } = self;
        mistake.map_or(segment.process.require(NAME), Err)?;
        message::write(bytes, &request);
        segment.board().inbox(outbox.index).request();
        system::wake(segment.board().doorbell());
        outbox.sent = true;
        outcome(segment, *outbox, timeout)
    }

    fn find(&self, name: &str) -> Result<&'a TensorLayout> {
        self.sender.segment.layout.find(name)?.require_values()
    }

    fn open(&mut self, tensor: &TensorLayout) -> Result<&mut [f32]> {
        let flag = &mut self.bytes[self.sender.segment.layout.flags()][tensor.index];
        if std::mem::replace(flag, 1) != 0 {
            return Err(Error::DuplicateName { what: "tensor", name: tensor.name().into() });
        }
        Ok(bytemuck::cast_slice_mut(&mut self.bytes[tensor.in_inbox.clone()]))
    }

    fn note(mut self, result: Result<()>) -> Self {
        self.mistake = self.mistake.or(result.err());
        self
    }
}

impl std::fmt::Debug for Push<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Push").field("keys", &self.request.keys).finish_non_exhaustive()
    }
}
