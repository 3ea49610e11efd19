//! The words through which a follower hands a push to a publisher, and gets its answer.
//!
//! Two counters say who owns an inbox's memory. While they are equal it is the follower's, who has
//! the inbox's lock. It writes a whole push and only then counts a request, so a half-written push
//! is never read. The memory is then the publisher's, who applies the push, writes the answer and
//! counts that. Only one thread answers, so each request is applied once at most.

use crate::sync::AtomicU64;
use crate::sync::Ordering::{Acquire, Relaxed, Release};

/// A view of one inbox's words.
#[derive(Clone, Copy, Debug)]
pub struct Inbox<'a> {
    requests: &'a AtomicU64,
    pub(super) answers: &'a AtomicU64,
    /// Whether the inbox may have memory. Relaxed: it is written only under the inbox's lock.
    reserved: &'a AtomicU64,
    /// Counts the requests of all inboxes. The publisher sleeps on it.
    doorbell: &'a AtomicU64,
}

impl<'a> Inbox<'a> {
    pub(super) const WORDS: usize = 3;

    pub(super) fn new(words: &'a [AtomicU64], doorbell: &'a AtomicU64) -> Self {
        Self { requests: &words[0], answers: &words[1], reserved: &words[2], doorbell }
    }

    /// For the holder of the lock: whether the memory is its own.
    pub fn is_answered(self) -> bool {
        // Acquire: pairs with the release in `answer`. Relaxed: the lock orders the requests.
        self.answers.load(Acquire) == self.requests.load(Relaxed)
    }

    /// Hands the memory to the publisher.
    pub fn request(self) {
        // Release: pairs with the acquire in `is_requested`.
        self.requests.fetch_add(1, Release);
        // Release: pairs with the acquire in `rings`.
        self.doorbell.fetch_add(1, Release);
    }

    /// For the publisher, before it looks at the inboxes. If it then finds no request, it may sleep
    /// for as long as the doorbell has this value.
    pub fn rings(self) -> u64 {
        // Acquire: pairs with the second release in `request`.
        self.doorbell.load(Acquire)
    }

    /// For the publisher: whether the memory is its own.
    pub fn is_requested(self) -> bool {
        // Acquire: pairs with the first release in `request`. Relaxed: only the caller answers.
        self.requests.load(Acquire) != self.answers.load(Relaxed)
    }

    /// Hands the memory back.
    pub fn answer(self) {
        // Release: pairs with the acquire in `is_answered`. Relaxed: `is_requested` has read it.
        self.answers.store(self.requests.load(Relaxed), Release);
    }

    /// Whether the inbox may have memory to take back.
    pub fn is_reserved(self) -> bool {
        self.reserved.load(Relaxed) != 0
    }

    /// For the holder of the lock, before it reserves the memory and after it releases it.
    pub fn set_reserved(self, reserved: bool) {
        self.reserved.store(reserved.into(), Relaxed);
    }
}
