//! What a node reports.

use std::ops::Range;
use std::time::Duration;

use crate::clock::Time;

/// Measurements for [`Node::record`](super::Node::record). What is not set stays as it was.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sample {
    pub(super) heartbeat: bool,
    pub(super) time: Option<Time>,
    pub(super) latency: Option<Duration>,
    pub(super) delivery: Option<f64>,
    pub(super) throughput: Option<f64>,
    pub(super) gpu_used_bytes: Option<u64>,
    pub(super) layers: Option<(u32, u32)>,
}

impl Sample {
    /// A sample that is no sign of life, such as what a peer measured of the node.
    #[inline]
    pub fn observed() -> Self {
        Self {
            heartbeat: false,
            time: None,
            latency: None,
            delivery: None,
            throughput: None,
            gpu_used_bytes: None,
            layers: None,
        }
    }

    /// A sample that is also a heartbeat.
    #[inline]
    pub fn heartbeat() -> Self {
        Self { heartbeat: true, ..Self::observed() }
    }

    /// When it was taken, by the [cluster's clock](super::Cluster::clock). That spares a reading
    /// of the clock, which costs more than all the rest. A node's times never move back.
    #[inline]
    pub fn at(self, time: Time) -> Self {
        Self { time: Some(time), ..self }
    }

    /// One latency.
    #[inline]
    pub fn latency(self, latency: Duration) -> Self {
        Self { latency: Some(latency), ..self }
    }

    /// The share of messages that were delivered, from 0 to 1.
    #[inline]
    pub fn delivery(self, ratio: f64) -> Self {
        Self { delivery: Some(ratio), ..self }
    }

    /// A rate of work, in the caller's unit: finite and not negative.
    #[inline]
    pub fn throughput(self, rate: f64) -> Self {
        Self { throughput: Some(rate), ..self }
    }

    /// The GPU memory in use, at most what the node has.
    #[inline]
    pub fn gpu_used_bytes(self, bytes: u64) -> Self {
        Self { gpu_used_bytes: Some(bytes), ..self }
    }

    /// The model layers that the node is streaming. An empty range means none.
    #[inline]
    pub fn layers(self, layers: Range<u32>) -> Self {
        Self { layers: Some((layers.start, layers.end)), ..self }
    }
}
