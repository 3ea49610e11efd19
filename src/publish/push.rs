//! A follower's push to a published store.

#![allow(unsafe_code)]

use std::time::Duration;

use super::follower::{Follower, NAME};
use super::layout::TensorLayout;
use super::message::{self, Answer, MAX_KEYS, Request};
use super::outbox::{Outbox, inboxes};
use super::segment::Segment;
use super::system;
use crate::error::{Error, Result, require};
use crate::optim::check_scale;
use crate::params::Outcome;
use crate::simd::Values;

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
        let outbox = self.outbox.as_mut().expect("it was just set");
        let (segment, mistake) = (&self.segment, None);
        let mut push = Push { segment, outbox, timeout, request, mistake };
        push.inbox()?[segment.layout.flags()].fill(0);
        Ok(push)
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
    segment: &'a Segment,
    outbox: &'a mut Outbox,
    timeout: Duration,
    request: Request,
    mistake: Option<Error>,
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
    /// on. After [`Gone`](super::PublishError::Gone) it may be in the dead store's last checkpoint.
    /// In both cases, sending it again is safe if it has keys.
    pub fn commit(mut self) -> Result<Outcome> {
        let segment = self.segment;
        self.mistake.take().map_or(segment.process.require(NAME), Err)?;
        let request = Request { keys: std::mem::take(&mut self.request.keys), ..self.request };
        message::write(self.inbox()?, &request);
        segment.board().inbox(self.outbox.index).request();
        system::wake(segment.board().doorbell());
        self.outbox.sent = true;
        outcome(segment, *self.outbox, self.timeout)
    }

    /// No field holds this reference: one would be live all through `commit`, while the publisher
    /// writes its answer there.
    fn inbox(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the follower that this borrows has the inbox's lock, and its last request is
        // answered. Only `commit` makes another, and does not call this afterwards.
        Ok(unsafe { inboxes(self.segment)?.write(self.outbox.index) })
    }

    fn find(&self, name: &str) -> Result<&'a TensorLayout> {
        self.segment.layout.find(name)?.require_values()
    }

    fn open(&mut self, tensor: &TensorLayout) -> Result<&mut [f32]> {
        let flags = self.segment.layout.flags();
        let bytes = self.inbox()?;
        if std::mem::replace(&mut bytes[flags][tensor.index], 1) != 0 {
            return Err(Error::DuplicateName { what: "tensor", name: tensor.name().into() });
        }
        Ok(bytemuck::cast_slice_mut(&mut bytes[tensor.in_inbox.clone()]))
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
