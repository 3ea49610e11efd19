//! The settings that a pod keeps after it is built.

use std::time::Duration;

use super::failure::Recovery;
use super::mode::Mode;
use super::refusal::OnRefusal;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) mode: Mode,
    pub(super) spares: usize,
    /// By `FailureKind`.
    pub(super) recoveries: [Recovery; 5],
    pub(super) recovery_timeout: Duration,
    pub(super) failure_limit: usize,
    pub(super) retries: u32,
    pub(super) refusal: OnRefusal,
}
