//! What a node's status should be: pure functions of what a sweep read.

use std::time::Duration;

use super::event::{Cause, NodeStatus};

/// A status, with the two ways to fail told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeState {
    Active,
    Degraded,
    Silent,
    FailedByHand,
}

impl NodeState {
    /// From the low two bits of `word`.
    #[inline]
    pub(super) fn unpack(word: u64) -> Self {
        [Self::Active, Self::Degraded, Self::Silent, Self::FailedByHand][word as usize % 4]
    }

    #[inline]
    pub(super) fn status(self) -> NodeStatus {
        match self {
            Self::Active => NodeStatus::Active,
            Self::Degraded => NodeStatus::Degraded,
            Self::Silent | Self::FailedByHand => NodeStatus::Failed,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct HealthLimits {
    pub(super) latency: Option<Duration>,
    pub(super) delivery: Option<f64>,
    pub(super) silence: Option<Duration>,
    pub(super) hysteresis: f64,
}

pub(super) struct NodeReading {
    /// The time since the last heartbeat, less the sweeper's own pauses.
    pub(super) silence: Duration,
    pub(super) allowed_silence: Duration,
    pub(super) latency_nanos: Option<f64>,
    pub(super) delivery: Option<f64>,
}

impl HealthLimits {
    /// The change due to a node in `state`. A return from silence is not decided here.
    #[inline]
    pub(super) fn judge(
        &self,
        state: NodeState,
        reading: &NodeReading,
    ) -> Option<(NodeState, Cause)> {
        match state {
            NodeState::Silent | NodeState::FailedByHand => None,
            _ if reading.silence > reading.allowed_silence => {
                Some((NodeState::Silent, Cause::Timeout))
            }
            NodeState::Active => {
                self.breach(reading, 0.0).map(|cause| (NodeState::Degraded, cause))
            }
            NodeState::Degraded => {
                let clear = self.breach(reading, self.hysteresis).is_none();
                clear.then_some((NodeState::Active, Cause::WithinLimits))
            }
        }
    }

    /// The first limit that `reading` breaks, once each is tightened by the fraction `margin`.
    #[inline]
    fn breach(&self, reading: &NodeReading, margin: f64) -> Option<Cause> {
        let above = |nanos: f64, limit: Duration| nanos > limit.as_nanos() as f64 * (1.0 - margin);
        let below = |ratio: f64, limit: f64| ratio < limit + (1.0 - limit) * margin;
        if self.latency.zip(reading.latency_nanos).is_some_and(|(limit, it)| above(it, limit)) {
            Some(Cause::Latency)
        } else if self.delivery.zip(reading.delivery).is_some_and(|(limit, it)| below(it, limit)) {
            Some(Cause::Delivery)
        } else if self.silence.is_some_and(|limit| above(reading.silence.as_nanos() as f64, limit))
        {
            Some(Cause::Silence)
        } else {
            None
        }
    }
}
