//! What the system calls and their callers agree on about mapped memory.

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// How a process maps memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    CopyOnWrite,
}
