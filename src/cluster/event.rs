//! Statuses, their changes, and following them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Cluster;
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::sync::Deadline;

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

/// A follower of a cluster's events. Each follower gets every event once, and all in one order.
///
/// A follower holds nobody up; one that falls too far behind skips the oldest events, and counts
/// them.
#[derive(Debug)]
pub struct Events {
    cluster: Cluster,
    /// The number of the next event.
    next: u64,
    missed: u64,
}

impl Events {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { next: cluster.0.journal.end(), cluster, missed: 0 }
    }

    /// The next event, or a timeout error if there is none within `timeout` of real time.
    pub fn wait(&mut self, timeout: Duration) -> Result<Event> {
        let cluster = self.cluster.clone();
        let event = cluster.0.journal.signal.wait(Deadline::after(timeout), || self.try_wait());
        event.ok_or_else(|| Error::timeout("a change of a node's status", timeout))
    }

    /// The next event, if there is one yet.
    pub fn try_wait(&mut self) -> Option<Event> {
        let (number, event) =
            self.cluster.0.journal.first_from(self.next, &self.cluster.0.health)?;
        self.missed += number - self.next;
        self.next = number + 1;
        Some(event)
    }

    /// The events that there are by now. It never waits.
    pub fn try_iter(&mut self) -> impl Iterator<Item = Event> {
        std::iter::from_fn(|| self.try_wait())
    }

    /// The events skipped so far, by falling more than the
    /// [event capacity](super::ClusterBuilder::event_capacity) behind.
    pub fn missed(&self) -> u64 {
        self.missed
    }
}
