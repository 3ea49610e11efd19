//! A node's status and free memory in one word, for a [census](super::census).
//!
//! A node's tally word is made to be added up as it is, one instruction a node:
//!
//! | bits | holds |
//! |---|---|
//! | 0 to 51 | free GPU bytes, under 2^48; zero if the node has failed |
//! | 52 to 56 | 1 if it is degraded |
//! | 57 to 61 | 1 if it has failed |
//!
//! Each field has room for the sum of 16 words. Loads are relaxed: a word stands alone.

use super::event::NodeStatus;
use crate::sync::AtomicU64;
use crate::sync::Ordering::Relaxed;

pub(super) const MAX_GPU_BYTES: u64 = (1 << 48) - 1;
pub(super) const DEGRADED: u32 = 52;
pub(super) const FAILED: u32 = 57;
/// The words that one sum has room for.
pub(super) const GROUP: usize = 16;

pub(super) fn pack(status: NodeStatus, free_bytes: u64) -> u64 {
    match status {
        NodeStatus::Active => free_bytes,
        NodeStatus::Degraded => 1 << DEGRADED | free_bytes,
        NodeStatus::Failed => 1 << FAILED,
    }
}

/// One node's status, and the GPU bytes that it offers.
#[inline]
pub(super) fn read(word: &AtomicU64) -> (NodeStatus, u64) {
    let word = word.load(Relaxed);
    let status = match word >> DEGRADED {
        0 => NodeStatus::Active,
        1 => NodeStatus::Degraded,
        _ => NodeStatus::Failed,
    };
    (status, word & MAX_GPU_BYTES)
}
