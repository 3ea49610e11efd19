//! Following a cluster's events.

use std::time::Duration;

use super::event::Event;
use super::handle::Cluster;
use crate::error::{Error, Result};
use crate::sync::Deadline;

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

impl Cluster {
    /// Follows the changes of status from now on.
    pub fn events(&self) -> Events {
        Events { next: self.0.journal.end(), cluster: self.clone(), missed: 0 }
    }
}

impl Events {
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
