//! The part of a member that the other members can reach.

use std::sync::Arc;

use super::gate::Members;
use super::mailbox::Mailbox;
use crate::sync::{AtomicU64, CachePadded, Signal};

/// What the others can reach of a member.
pub(super) struct Desk<T> {
    pub(super) mailbox: Mailbox<T>,
    /// For a message or a parcel that came, room in the mailbox, and the end of an epoch.
    pub(super) signal: Signal,
    /// For which round it waits for others. Only a timeout reads it, to say who does not.
    pub(super) waiting: CachePadded<AtomicU64>,
}

impl<T> Desk<T> {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        let mailbox = Mailbox::new(capacity);
        Arc::new(Self { mailbox, signal: Signal::new(), waiting: CachePadded::default() })
    }
}

impl<T> Members<Desk<T>> {
    pub(super) fn wake(&self) {
        self.each.iter().for_each(|desk| desk.signal.notify());
    }
}
