//! What members send each other.

use crate::priority::Priority;

/// What a message is for. It is a label for the receiver, and does not affect delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MessageKind {
    /// Tensors, samples and the like.
    Data,
    /// An instruction.
    Control,
    /// A step of the members' own synchronisation.
    Sync,
    /// A sign of life.
    Heartbeat,
    /// A report of a failure.
    Error,
}

/// A payload of the caller's, with a kind and a priority.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message<T> {
    /// What it is for.
    pub kind: MessageKind,
    /// How urgent it is. A mailbox has separate room for each priority.
    pub priority: Priority,
    /// The size that counts towards the link's bandwidth.
    pub bytes: usize,
    /// The content. It is moved, never copied.
    pub payload: T,
}

impl<T> Message<T> {
    /// A message of normal priority that counts as `size_of::<T>()` bytes.
    pub fn new(kind: MessageKind, payload: T) -> Self {
        Self { kind, priority: Priority::Normal, bytes: size_of::<T>(), payload }
    }

    /// Sets the priority.
    #[must_use]
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets the size, for a payload that owns more than it holds in place.
    #[must_use]
    pub fn bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }
}

/// A message as it arrives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received<T> {
    /// The sender's rank.
    pub from: usize,
    /// What was sent.
    pub message: Message<T>,
}
