//! A member's bounded queue of messages.

use super::Message;
use crate::clock::Time;
use crate::priority::Priority;
use crate::sync::ArrayQueue;

const PRIORITIES: usize = Priority::Critical as usize + 1;

/// A message on its way.
pub(super) struct Envelope<T> {
    pub(super) from: usize,
    pub(super) sent: Time,
    pub(super) message: Message<T>,
}

/// A queue for each priority, so that a flood of data cannot keep a heartbeat out.
pub(super) struct Mailbox<T>([ArrayQueue<Envelope<T>>; PRIORITIES]);

impl<T> Mailbox<T> {
    /// The memory that a mailbox takes from the start. A queue keeps a word beside each message.
    pub(super) fn bytes(capacity: usize) -> usize {
        size_of::<(usize, Envelope<T>)>().saturating_mul(capacity * PRIORITIES)
    }

    pub(super) fn new(capacity: usize) -> Self {
        Self(std::array::from_fn(|_| ArrayQueue::new(capacity)))
    }

    /// Hands the message back if there is no room at its priority.
    pub(super) fn put(&self, envelope: Envelope<T>) -> Result<(), Message<T>> {
        self.0[envelope.message.priority as usize].push(envelope).map_err(|it| it.message)
    }

    /// The oldest message of the highest priority.
    pub(super) fn take(&self) -> Option<Envelope<T>> {
        self.0.iter().rev().find_map(ArrayQueue::pop)
    }

    pub(super) fn has_room(&self, priority: Priority) -> bool {
        !self.0[priority as usize].is_full()
    }

    pub(super) fn congested(&self) -> bool {
        self.0.iter().any(ArrayQueue::is_full)
    }
}
