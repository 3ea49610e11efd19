//! The system that turns heartbeats and averages into statuses.

use std::time::Duration;

use super::event::{Cause, Event};
use super::handle::{Cluster, ClusterInner};
use super::health::{Beat, Health};
use super::journal::Changes;
use super::judge::{NodeReading, NodeState};
use super::pauses::SweeperPauses;
use super::phi::Intervals;
use super::spec::NodeSpec;
use crate::clock::Time;
use crate::error::Result;
use crate::sync::Ordering::Relaxed;
use crate::sync::{Background, Deadline};
use crate::table::{Row, RowSlot};

/// A thread that sweeps a cluster. Dropping it stops the thread. A forked child does not have the
/// thread: it can drop this, and start a sweeper of its own.
#[derive(Debug)]
#[must_use = "the thread stops when this is dropped"]
pub struct Sweeper(#[expect(dead_code, reason = "held for its drop")] (Background, Paced));

impl Cluster {
    /// Judges every node, publishes a [view](Self::last_view), and returns the changes that this
    /// call made. Followers get them too. Any threads may sweep at once.
    pub fn sweep(&self) -> Vec<Event> {
        let (shared, now) = (&*self.0, self.clock().now());
        // Relaxed: the count publishes nothing.
        let paced = shared.settings.sweep_interval.is_some() || shared.sweepers.load(Relaxed) > 0;
        let interval = paced.then(|| self.sweep_interval());
        shared.pauses.update(|pauses| pauses.after_sweep(now, interval));
        let sweep = Sweep { shared, pauses: &shared.pauses.load_full(), now };

        // Only the nodes that need a change are judged again inside the commit, so losing a race
        // for the journal does not cost another pass over all of them.
        shared.journal.catch_up(&shared.health);
        let roster = self.roster();
        let due: Vec<_> = roster.iter().filter(|row| sweep.is_due(row.slot())).collect();
        let decide = |changes: &mut Changes| due.iter().for_each(|row| sweep.decide(row, changes));
        let events = shared.journal.commit(&shared.health, now, decide);
        self.view();
        events
    }

    /// Starts a thread that sweeps at the [declared
    /// interval](super::ClusterBuilder::sweep_interval) of real time. With none declared that is a
    /// fifth of the heartbeat timeout, from 1 ms to 1 s. While it runs, calls of
    /// [`sweep`](Self::sweep) allow for pauses by that interval too.
    pub fn start_sweeper(&self) -> Result<Sweeper> {
        let (paced, cluster, interval) = (Paced::new(self), self.clone(), self.sweep_interval());
        let thread = Background::spawn("sweeper", move |control| {
            while !control.stopping() {
                let next = Deadline::after(interval);
                cluster.sweep();
                control.wait(next, || None::<()>);
            }
        });
        Ok(Sweeper((thread?, paced)))
    }

    fn sweep_interval(&self) -> Duration {
        let settings = &self.0.settings;
        let fifth = (settings.timeout / 5).clamp(Duration::from_millis(1), Duration::from_secs(1));
        settings.sweep_interval.unwrap_or(fifth)
    }
}

/// A cluster that counts one more sweeper for as long as this lives.
#[derive(Debug)]
struct Paced(Cluster);

impl Paced {
    fn new(cluster: &Cluster) -> Self {
        // Relaxed, here and in `drop`: the count publishes nothing.
        cluster.0.sweepers.fetch_add(1, Relaxed);
        Self(cluster.clone())
    }
}

impl Drop for Paced {
    fn drop(&mut self) {
        self.0.0.sweepers.fetch_sub(1, Relaxed);
    }
}

struct Sweep<'a> {
    shared: &'a ClusterInner,
    pauses: &'a SweeperPauses,
    now: Time,
}

impl Sweep<'_> {
    #[inline]
    fn is_due(&self, slot: RowSlot) -> bool {
        let health = &self.shared.health;
        let (state, beat) = (health.state(slot), health.pulse.at(slot).beat());
        has_returned(state, beat) || self.judge(slot, state, beat).is_some()
    }

    fn decide(&self, row: &Row<NodeSpec>, changes: &mut Changes) {
        let health = &self.shared.health;
        let Some((state, beat)) = settle(health, row, changes) else { return };
        if let Some((next, cause)) = self.judge(row.slot(), state, beat) {
            // A node that returned in this commit is not marked before that return is on record.
            let silence = || health.state(row.slot()) == state && health.mark(row.slot(), beat);
            if next != NodeState::Silent || silence() {
                changes.add(row, state, next, cause);
            }
        }
    }

    #[inline]
    fn judge(&self, slot: RowSlot, state: NodeState, beat: Beat) -> Option<(NodeState, Cause)> {
        let ClusterInner { settings, health, .. } = self.shared;
        let pulse = health.pulse.at(slot);
        // Relaxed: metrics, as `health` explains.
        let by_phi = || settings.phi?.allowed_silence(Intervals(pulse.intervals.load(Relaxed)));
        let reading = NodeReading {
            silence: self.pauses.silence(beat.time(), self.now),
            allowed_silence: match health.timeout.at(slot).load(Relaxed) {
                0 => by_phi().unwrap_or(settings.timeout),
                own => Duration::from_nanos(own),
            },
            latency_nanos: pulse.latency.average_nanos(),
            delivery: pulse.delivery.get(),
        };
        settings.limits.judge(state, &reading)
    }
}

/// Whether a heartbeat has ended a silence that is still on record.
fn has_returned(state: NodeState, beat: Beat) -> bool {
    state == NodeState::Silent && !beat.marked()
}

/// The state and beat of a node that is still registered, after adding its return if that is due.
pub(super) fn settle(
    health: &Health,
    row: &Row<NodeSpec>,
    changes: &mut Changes,
) -> Option<(NodeState, Beat)> {
    let (state, beat) = (health.state(row.slot()), health.pulse.at(row.slot()).beat());
    if beat.retired() {
        return None;
    }
    if has_returned(state, beat) {
        changes.add(row, state, NodeState::Active, Cause::Heartbeat);
        return Some((NodeState::Active, beat));
    }
    Some((state, beat))
}
