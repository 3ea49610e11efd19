//! The handle through which a thread takes part in a group.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::CollectiveError;
use super::call::Caller;
use super::desk::Desk;
use super::gate::Epoch;
use super::group::Group;
use super::link::LinkStatus;
use super::mailbox::{Envelope, Mailbox};
use super::message::{Message, Received};
use super::operation::{Operation, Reduce};
use super::roster::GroupRoster;
use super::round::Round;
use super::shared::GroupInner;
use crate::error::{Error, Refused, Result, require, require_memory};
use crate::sync::Deadline;

/// One rank of a [`Group`]. Dropping it, also in a panic, takes it out and tells the rest.
///
/// # Collectives
///
/// Members must call the same collectives in the same order. A call is only ever combined with the
/// others' calls of the same number, and it succeeds for all who remain or for none. On an error
/// the values are unchanged, and the group is ready for the next call:
///
/// - [`Departed`](CollectiveError::Departed): members have gone since the last call, or during it;
/// - [`Missing`](CollectiveError::Missing): one member's deadline came, and it names who was late;
/// - [`Mismatch`](CollectiveError::Mismatch): the calls or their lengths differ;
/// - [`Disconnected`](CollectiveError::Disconnected): the usable links do not join all members.
///
/// # Messages
///
/// ```
/// use paceline::Priority;
/// use paceline::collective::{Group, MessageKind, Message, Topology};
///
/// let (_group, members) = Group::builder(Topology::ring(4)?).payload::<&str>().build()?;
/// members[0].send(1, Message::new(MessageKind::Data, "a batch"))?;
/// members[2].send(1, Message::new(MessageKind::Control, "stop").priority(Priority::Critical))?;
///
/// let received = members[1].receive()?;
/// assert_eq!((received.from, received.message.payload), (2, "stop"));
///
/// let refused = members[0].send(2, Message::new(MessageKind::Data, "too far")).unwrap_err();
/// assert_eq!(refused.value.payload, "too far");
/// # Ok::<(), paceline::Error>(())
/// ```
#[must_use = "the member leaves when this is dropped"]
pub struct Member<T = ()> {
    group: Group<T>,
    timeout: Duration,
    caller: Caller<T>,
}

impl<T> Group<T> {
    /// Fills a rank whose member has gone. The new member has an empty mailbox, and is awaited in
    /// every collective that has not yet succeeded or failed: if the others give one up from now
    /// on, it fails for the new member too.
    pub fn join(&self, rank: usize) -> Result<Member<T>> {
        require(rank < self.topology().size(), "rank", rank, "a rank of the topology")?;
        require_memory(Mailbox::<T>::bytes(self.0.settings.mailbox_capacity))?;
        let desk = Desk::new(self.0.settings.mailbox_capacity);
        let abandoned = self.0.change(|members| members.with(rank, &desk))?;
        Member::new(self.clone(), rank, desk, abandoned)
    }
}

impl<T> Member<T> {
    pub(super) fn new(
        group: Group<T>,
        rank: usize,
        desk: Arc<Desk<T>>,
        abandoned: u64,
    ) -> Result<Self> {
        let caller = Caller::new(&group.0, rank, desk, abandoned)?;
        Ok(Self { timeout: group.0.settings.timeout, group, caller })
    }

    /// Its place in the topology.
    pub fn rank(&self) -> usize {
        self.caller.rank
    }

    /// The group that it belongs to.
    pub fn group(&self) -> &Group<T> {
        &self.group
    }

    /// The ranks that it can send to now, in order: those with a member and a link that is up.
    pub fn neighbors(&self) -> Vec<usize> {
        let epoch = self.group.0.gate.epoch.load_full();
        let ends = epoch.value.wiring.leaving(self.rank()).iter().map(|row| row.data().1);
        ends.filter(|&to| self.reach(&epoch, to).is_ok()).collect()
    }

    /// Sets how long this member's sends, receives and collectives may wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Replaces `values` with their sum or mean over all members.
    ///
    /// Everybody gets the same bits. They depend only on the values, the algorithm, the topology,
    /// who takes part and which links are up.
    pub fn all_reduce(&mut self, values: &mut [f32], reduce: Reduce) -> Result<Round<'_>> {
        self.caller.call(&self.group.0, Operation::AllReduce(reduce), values, self.timeout)
    }

    /// Replaces `values` with those of rank `root`.
    pub fn broadcast(&mut self, values: &mut [f32], root: usize) -> Result<Round<'_>> {
        self.caller.call(&self.group.0, Operation::Broadcast(root), values, self.timeout)
    }

    /// Puts `message` in the mailbox of the neighbour `to`, or hands it back at once.
    pub fn try_send(&self, to: usize, message: Message<T>) -> Result<(), Refused<Message<T>>> {
        let GroupInner { gate, settings, .. } = &*self.group.0;
        let epoch = gate.epoch.load();
        let desk = match self.reach(&epoch, to) {
            Ok(desk) => desk,
            Err(error) => return Err(Refused { value: message, error }),
        };
        let envelope = Envelope { from: self.rank(), sent: settings.clock.now(), message };
        desk.mailbox.put(envelope).map_err(|value| Refused {
            value,
            error: CollectiveError::MailboxFull { rank: to }.into(),
        })?;
        desk.signal.notify();
        Ok(())
    }

    /// As [`try_send`](Self::try_send), but waits for room until the timeout.
    pub fn send(&self, to: usize, mut message: Message<T>) -> Result<(), Refused<Message<T>>> {
        let mut deadline = None;
        loop {
            // Load the epoch first: any change that `try_send` misses then seals this epoch and
            // wakes its desks.
            let epoch = self.group.0.gate.epoch.load();
            let desk = match (self.try_send(to, message), epoch.members.get(to)) {
                (Err(Refused { value: back, error }), desk) if is_full(&error) => {
                    message = back;
                    desk
                }
                (outcome, _) => return outcome,
            };
            let Some(desk) = desk else { continue };
            let deadline = *deadline.get_or_insert_with(|| Deadline::after(self.timeout));
            let worth_trying = || desk.mailbox.has_room(message.priority) || epoch.sealed();
            if deadline.passed()
                || desk.signal.wait(deadline, || worth_trying().then_some(())).is_none()
            {
                let error =
                    Error::timeout(format!("room in the mailbox of rank {to}"), self.timeout);
                return Err(Refused { value: message, error });
            }
        }
    }

    /// The oldest message of the highest priority, if there is any.
    ///
    /// An evicted member still gets the messages that it had, and then an error.
    pub fn try_receive(&self) -> Result<Option<Received<T>>> {
        let GroupInner { gate, links, settings } = &*self.group.0;
        let (desk, epoch) = (&self.caller.desk, gate.epoch.load());
        let Some(Envelope { from, sent, message }) = desk.mailbox.take() else {
            return epoch.members.find(self.rank(), desk).map(|_| None);
        };
        desk.signal.notify();
        // A link that mended a gap may have been taken away since.
        if let Some(row) = epoch.value.wiring.link(from, self.rank()) {
            links.record(row, message.bytes, sent, settings.clock.now());
        }
        Ok(Some(Received { from, message }))
    }

    /// As [`try_receive`](Self::try_receive), but waits for a message until the timeout.
    pub fn receive(&self) -> Result<Received<T>> {
        let poll = || self.try_receive().transpose();
        poll()
            .or_else(|| self.caller.desk.signal.wait(Deadline::after(self.timeout), poll))
            .unwrap_or_else(|| {
                Err(Error::timeout(format!("a message for rank {}", self.rank()), self.timeout))
            })
    }

    /// The desk of `to`, if this member may send there.
    fn reach<'a>(&self, epoch: &'a Epoch<Desk<T>, GroupRoster>, to: usize) -> Result<&'a Desk<T>> {
        let from = self.rank();
        epoch.members.find(from, &self.caller.desk)?;
        let pair = epoch.value.wiring.pair(from, to)?;
        let desk = epoch.members.get(to).ok_or(CollectiveError::RankVacant { rank: to })?;
        match self.group.0.links.status(pair) {
            LinkStatus::Active => Ok(desk),
            _ => Err(CollectiveError::LinkDown { from, to }.into()),
        }
    }
}

fn is_full(error: &Error) -> bool {
    matches!(error, Error::Collective(CollectiveError::MailboxFull { .. }))
}

impl<T> Drop for Member<T> {
    fn drop(&mut self) {
        // The change fails only if the member was evicted, which leaves nothing to give back.
        let _ = self.group.0.change(|members| members.dropping(self.rank(), &self.caller.desk));
    }
}

impl<T> fmt::Debug for Member<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Member").field("rank", &self.rank()).finish_non_exhaustive()
    }
}
