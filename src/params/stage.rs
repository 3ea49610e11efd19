//! The points between the steps of a write, at which unit tests freeze the writer.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WritePoint {
    Posted,
    Claimed,
    Loaded,
    Gathered,
    Computing,
    Built,
    Announced,
    Swapped,
    Retired,
}

#[cfg(all(test, not(paceline_loom)))]
pub(super) use super::tests::reach;

#[cfg(not(all(test, not(paceline_loom))))]
#[inline(always)]
pub(super) fn reach(_: WritePoint) {}
