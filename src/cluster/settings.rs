//! The settings that a cluster keeps after it is built.

use std::time::Duration;

use super::judge::HealthLimits;
use super::phi::Phi;
use crate::clock::Clock;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) clock: Clock,
    pub(super) timeout: Duration,
    pub(super) phi: Option<Phi>,
    pub(super) sweep_interval: Option<Duration>,
    pub(super) smoothing: f64,
    pub(super) limits: HealthLimits,
    pub(super) quantiles: bool,
    pub(super) event_capacity: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            clock: Clock::system(),
            timeout: Duration::from_secs(5),
            phi: None,
            sweep_interval: None,
            smoothing: 0.1,
            limits: HealthLimits { latency: None, delivery: None, silence: None, hysteresis: 0.2 },
            quantiles: false,
            event_capacity: 1024,
        }
    }
}
