//! Building a cluster.

use std::time::Duration;

use super::handle::Cluster;
use super::judge::HealthLimits;
use super::phi::Phi;
use super::settings::Settings;
use crate::clock::Clock;
use crate::error::{Result, require};

/// The settings of a [`Cluster`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ClusterBuilder {
    settings: Settings,
    phi_threshold: Option<f64>,
}

impl Cluster {
    /// Settings for a new cluster.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }
}

impl ClusterBuilder {
    /// The source of time. The default is the system's.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.settings.clock = clock;
        self
    }

    /// A node fails once it has been silent for longer than this. The default is 5 s.
    pub fn heartbeat_timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Fails nodes by phi accrual: each is allowed a silence that follows the mean and spread of
    /// its own heartbeat intervals. A node fails when a live one would be this late once in
    /// 10<sup>threshold</sup> intervals. The threshold is from 1 to 100, and 8 is usual. The
    /// default is `None`, which leaves it off.
    ///
    /// The heartbeat timeout still applies to a node's first four intervals, and a node with a
    /// timeout of its own keeps it.
    pub fn phi_accrual(mut self, threshold: impl Into<Option<f64>>) -> Self {
        self.phi_threshold = threshold.into();
        self
    }

    /// Declares how often sweeps run, and sets the pace of a [`Sweeper`](super::Sweeper).
    ///
    /// A sweep that comes more than two intervals after the last takes the gap for a pause of the
    /// whole process, and does not hold it against the nodes. With no interval declared and no
    /// sweeper running, [`Cluster::sweep`] counts all the time that has passed.
    pub fn sweep_interval(mut self, interval: Duration) -> Self {
        self.settings.sweep_interval = Some(interval);
        self
    }

    /// The weight α of a new sample in the moving averages: above 0, at most 1. The default is 0.1.
    pub fn smoothing(mut self, alpha: f64) -> Self {
        self.settings.smoothing = alpha;
        self
    }

    /// A node whose average latency is above this is degraded. The default is no limit.
    pub fn max_latency(mut self, latency: Duration) -> Self {
        self.settings.limits.latency = Some(latency);
        self
    }

    /// A node whose average delivery ratio is below this is degraded. The default is no limit.
    pub fn min_delivery(mut self, ratio: f64) -> Self {
        self.settings.limits.delivery = Some(ratio);
        self
    }

    /// A node that has been silent for longer than this is degraded. The default is no limit.
    pub fn max_silence(mut self, silence: Duration) -> Self {
        self.settings.limits.silence = Some(silence);
        self
    }

    /// How far inside every limit a degraded node must come to be active again, as a fraction of
    /// the latency, loss or silence that the limit allows. The default is 0.2.
    pub fn hysteresis(mut self, fraction: f64) -> Self {
        self.settings.limits.hysteresis = fraction;
        self
    }

    /// Keeps a histogram of each node's latency, for
    /// [`Node::latency_quantile`](super::Node::latency_quantile). Off by default: it takes 2.5 kB
    /// a node.
    pub fn quantiles(mut self, keep: bool) -> Self {
        self.settings.quantiles = keep;
        self
    }

    /// How many events a follower may fall behind and still miss none. The default is 1,024.
    pub fn event_capacity(mut self, events: usize) -> Self {
        self.settings.event_capacity = events;
        self
    }

    /// The cluster, or an error that names a setting outside its range.
    pub fn build(self) -> Result<Cluster> {
        let Self { mut settings, phi_threshold } = self;
        let HealthLimits { latency, delivery, silence, hysteresis } = settings.limits;
        for (name, duration) in [
            ("heartbeat_timeout", Some(settings.timeout)),
            ("sweep_interval", settings.sweep_interval),
            ("max_latency", latency),
            ("max_silence", silence),
        ] {
            require(duration != Some(Duration::ZERO), name, Duration::ZERO, "more than zero")?;
        }
        let (alpha, events) = (settings.smoothing, settings.event_capacity);
        require(alpha > 0.0 && alpha <= 1.0, "smoothing", alpha, "above 0 and at most 1")?;
        require((0.0..1.0).contains(&hysteresis), "hysteresis", hysteresis, "from 0 to below 1")?;
        require(events > 0, "event_capacity", events, "at least 1")?;
        if let Some(ratio) = delivery {
            require((0.0..=1.0).contains(&ratio), "min_delivery", ratio, "from 0 to 1")?;
        }
        if let Some(phi) = phi_threshold {
            require((1.0..=100.0).contains(&phi), "phi_accrual", phi, "from 1 to 100")?;
            settings.phi = Some(Phi::new(phi));
        }
        Ok(Cluster::with(settings))
    }
}
