//! Who a client is to the server.

use std::ops::Range;

use crate::wire::{proto, random};

/// No two processes may share it.
#[derive(Debug)]
pub(super) struct Identity {
    pub(super) process: u32,
    /// Its id as a worker.
    pub(super) id: u64,
    pub(super) joined: bool,
    /// The keys that are left for its pushes.
    source: u64,
    numbers: Range<u64>,
}

impl Identity {
    pub(super) fn new() -> Self {
        Self {
            process: std::process::id(),
            id: own_source(),
            joined: false,
            source: 0,
            numbers: 0..0,
        }
    }

    pub(super) fn has_keys(&self) -> bool {
        !self.numbers.is_empty()
    }

    /// Takes the keys that the server has issued. If it issues none, the client draws a source.
    pub(super) fn set_keys(&mut self, issued: Option<proto::KeyRange>) {
        let issued =
            issued.filter(|it| it.count > 0).and_then(|proto::KeyRange { first, count }| {
                Some((first?.source, first?.number..first?.number.checked_add(count)?))
            });
        (self.source, self.numbers) = issued.unwrap_or_else(|| (own_source(), 0..u64::MAX));
    }

    pub(super) fn drop_keys(&mut self) {
        self.numbers = 0..0;
    }

    pub(super) fn next_key(&mut self) -> Option<proto::Key> {
        self.numbers.next().map(|number| proto::Key { source: self.source, number })
    }
}

/// The top bit keeps it apart from the reserved sources, and from small numbers.
fn own_source() -> u64 {
    random() | 1 << 63
}
