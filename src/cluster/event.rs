//! Statuses and their changes.

use std::fmt;
use std::sync::Arc;

use crate::clock::Time;

/// How a node is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NodeStatus {
    /// Beating, and within every limit.
    Active,
    /// Alive, but past a limit on latency, delivery or silence.
    Degraded,
    /// Silent for too long, or failed by hand.
    Failed,
}

impl fmt::Display for NodeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Active => "active",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        })
    }
}

/// Why a status changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// The average latency rose above its limit.
    Latency,
    /// The average delivery ratio fell below its limit.
    Delivery,
    /// It has been silent for longer than its limit, though not yet for its timeout.
    Silence,
    /// A degraded node came back inside every limit.
    WithinLimits,
    /// The heartbeat timeout passed, or phi reached its threshold.
    Timeout,
    /// A silent node beat again.
    Heartbeat,
    /// [`Node::fail`](super::Node::fail) or [`Node::recover`](super::Node::recover) was called.
    ByHand,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Latency => "high latency",
            Self::Delivery => "low delivery",
            Self::Silence => "late heartbeat",
            Self::WithinLimits => "within limits",
            Self::Timeout => "no heartbeat",
            Self::Heartbeat => "heartbeat",
            Self::ByHand => "by hand",
        })
    }
}

/// One change of one node's status.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub(super) node: Arc<str>,
    pub(super) node_id: u64,
    pub(super) previous: NodeStatus,
    pub(super) status: NodeStatus,
    pub(super) cause: Cause,
    pub(super) time: Time,
}

impl Event {
    /// The node's name.
    pub fn node(&self) -> &str {
        &self.node
    }

    /// The node's [id](super::Node::id), which tells it from a later one of the same name.
    pub fn node_id(&self) -> u64 {
        self.node_id
    }

    /// The status before.
    pub fn previous(&self) -> NodeStatus {
        self.previous
    }

    /// The status after.
    pub fn status(&self) -> NodeStatus {
        self.status
    }

    /// Why it changed.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// When the change was noticed.
    pub fn time(&self) -> Time {
        self.time
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { node, previous, status, cause, .. } = self;
        write!(f, "{}: {previous} -> {status} ({cause})", node.escape_debug())
    }
}
