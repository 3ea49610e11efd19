//! The settings that a group keeps after it is built.

use std::time::Duration;

use super::plan::Algorithm;
use super::topology::Topology;
use crate::clock::Clock;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) topology: Topology,
    pub(super) algorithm: Algorithm,
    pub(super) timeout: Duration,
    pub(super) mend: bool,
    pub(super) clock: Clock,
    pub(super) mailbox_capacity: usize,
}
