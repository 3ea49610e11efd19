//! The handle to one node. Its metrics are relaxed, as `health` explains.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::ClusterError;
use super::event::{Cause, NodeStatus};
use super::handle::Cluster;
use super::health::{Health, Pulse};
use super::judge::NodeState;
use super::latency::Latency;
use super::phi::Intervals;
use super::sample::Sample;
use super::spec::NodeSpec;
use super::sweep::settle;
use crate::clock::{Time, nanos};
use crate::error::{Error, Result};
use crate::sync::Ordering::Relaxed;
use crate::table::{Pinned, Row, Value};

/// A handle to one node. Any threads may write through it and its clones at once.
///
/// Once the node is removed or replaced, its handles refuse to write and read as failed.
#[derive(Clone)]
pub struct Node {
    // With many nodes, a heartbeat waits for two cache misses: the handle's and the pulse's. The
    // less that depends on them, the more heartbeats overlap. So the usual one needs nothing else.
    pulse: Pinned<Pulse, (Cluster, Row<NodeSpec>)>,
}

impl Cluster {
    /// Adds an active node, which counts as having just beaten.
    ///
    /// A node of the same name is replaced in one step, whatever its status. Its metrics are not
    /// inherited, and its handles change nothing from then on.
    pub fn register(&self, name: &str, spec: NodeSpec) -> Result<Node> {
        spec.check()?;
        let draft = self.0.table.draft(name, spec)?;
        self.0.health.start(&draft, &self.0.settings);
        let (row, replaced) = draft.replace();
        replaced.inspect(|old| self.0.health.retire(old.slot()));
        Ok(self.handle(row))
    }

    /// The node named `name`. This hashes the name and allocates, so keep the handle.
    pub fn find(&self, name: &str) -> Option<Node> {
        self.0.table.find(name).map(|row| self.handle(row))
    }

    /// Every node.
    pub fn nodes(&self) -> Vec<Node> {
        self.roster().iter().map(|row| self.handle(row.clone())).collect()
    }

    /// The nodes that have `status`.
    pub fn nodes_with(&self, status: NodeStatus) -> Vec<Node> {
        let roster = self.roster();
        let rows = roster.iter().filter(|row| self.0.health.status(row.slot()) == status);
        rows.map(|row| self.handle(row.clone())).collect()
    }

    fn handle(&self, row: Row<NodeSpec>) -> Node {
        Node { pulse: self.0.health.pulse.pin(row.slot(), (self.clone(), row)) }
    }
}

impl Node {
    /// The name that it registered under.
    pub fn name(&self) -> &str {
        self.row().name()
    }

    /// A number that tells this node from every other, also one of the same name.
    pub fn id(&self) -> u64 {
        self.row().id()
    }

    /// What it registered with.
    pub fn spec(&self) -> &NodeSpec {
        self.row().data()
    }

    /// Its row, for [columns of the caller's own](Cluster::add_column).
    #[inline]
    pub fn row(&self) -> &Row<NodeSpec> {
        &self.pulse.value().1
    }

    /// Records a heartbeat now: short for `record(Sample::heartbeat())`.
    #[inline]
    pub fn heartbeat(&self) -> Result<()> {
        self.record(Sample::heartbeat())
    }

    /// Records all of `sample`, or none of it if a value is out of range or the node is gone.
    ///
    /// A heartbeat brings back at once a node that failed by silence; the next sweep emits the
    /// event. It never locks or allocates.
    // Always inlined, so that the parts that a sample lacks cost nothing.
    #[inline(always)]
    pub fn record(&self, sample: Sample) -> Result<()> {
        self.check(&sample)?;
        let (pulse, mode) = (self.pulse(), self.pulse().mode());
        let time = sample.time.unwrap_or_else(|| self.cluster().clock().now());
        let latency = sample.latency.map(nanos);
        if !(sample.heartbeat && mode.is_plain() && pulse.try_advance(time)) {
            self.record_slowly(sample.heartbeat, time, latency)?;
        }
        let alpha = mode.smoothing();
        if let Some(latency) = latency {
            pulse.latency.add(latency, alpha);
        }
        if let Some(ratio) = sample.delivery {
            pulse.delivery.add(ratio, alpha);
        }
        if let Some(rate) = sample.throughput {
            self.health().throughput.at(self.row().slot()).add(rate, alpha);
        }
        if let Some(bytes) = sample.gpu_used_bytes {
            self.health().gpu_used.at(self.row().slot()).store(bytes, Relaxed);
            self.health().refresh(self.row().slot());
        }
        if let Some((start, end)) = sample.layers {
            let layers = u64::from(start) << 32 | u64::from(end);
            self.health().layers.at(self.row().slot()).store(layers, Relaxed);
        }
        Ok(())
    }

    /// Fails the node until [`recover`](Self::recover) is called, whatever its heartbeats say.
    pub fn fail(&self) -> Result<()> {
        self.by_hand(|state| (state != NodeState::FailedByHand).then_some(NodeState::FailedByHand))
    }

    /// Makes a failed node active. That counts as a heartbeat, so it gets a full timeout to show
    /// that it is alive. A node that has not failed stays as it is.
    pub fn recover(&self) -> Result<()> {
        self.by_hand(|state| {
            (state.status() == NodeStatus::Failed).then(|| {
                let _ = self.pulse().advance(self.cluster().clock().now());
                NodeState::Active
            })
        })
    }

    /// Removes this very node, and never one that replaced it. Says whether it was still there.
    pub fn remove(&self) -> bool {
        let removed = self.cluster().0.table.remove_row(self.row());
        self.health().retire(self.row().slot());
        removed
    }

    /// Whether the node has been removed, or replaced by another of its name.
    #[inline]
    pub fn is_removed(&self) -> bool {
        self.pulse().beat().retired()
    }

    /// Its status.
    #[inline]
    pub fn status(&self) -> NodeStatus {
        if self.is_removed() { NodeStatus::Failed } else { self.health().status(self.row().slot()) }
    }

    /// The time of its newest heartbeat, or of its registration.
    pub fn last_heartbeat(&self) -> Time {
        self.pulse().beat().time()
    }

    /// The time of its newest sample of any kind, or of its registration.
    pub fn last_update(&self) -> Time {
        self.last_heartbeat()
            .max(Time::unpack(self.health().updated.at(self.row().slot()).load(Relaxed)))
    }

    /// Its latency, once there is a sample.
    pub fn latency(&self) -> Option<Latency> {
        self.pulse().latency.read()
    }

    /// The `q` quantile of its latency since it registered, to within 6.25% for up to an hour.
    ///
    /// `None` if [quantiles](super::ClusterBuilder::quantiles) are off, if there is no sample, or
    /// if `q` is not from 0 to 1.
    pub fn latency_quantile(&self, q: f64) -> Option<Duration> {
        let Latency { min, max, .. } = self.latency()?;
        let histogram = self.health().histogram.as_ref()?.at(self.row().slot());
        Some(histogram.quantile(q)?.max(min).min(max))
    }

    /// The moving average of its delivery ratio, once there is a sample.
    pub fn delivery(&self) -> Option<f64> {
        self.pulse().delivery.get()
    }

    /// The moving average of its throughput, once there is a sample.
    pub fn throughput(&self) -> Option<f64> {
        self.health().throughput.at(self.row().slot()).get()
    }

    /// The GPU memory that it last reported in use.
    pub fn gpu_used_bytes(&self) -> u64 {
        self.health().gpu_used.at(self.row().slot()).load(Relaxed)
    }

    /// The rest of its GPU memory, whatever its status.
    pub fn gpu_available_bytes(&self) -> u64 {
        self.health().gpu_free(self.row().slot())
    }

    /// The model layers that it is streaming, if any.
    pub fn layers(&self) -> Option<Range<u32>> {
        let word = self.health().layers.at(self.row().slot()).load(Relaxed);
        Some((word >> 32) as u32..word as u32).filter(|layers| !layers.is_empty())
    }

    /// Records the time and the latency's quantiles, for all but the usual heartbeat.
    #[inline(never)]
    fn record_slowly(&self, heartbeat: bool, time: Time, latency: Option<u64>) -> Result<()> {
        let (health, slot) = (self.health(), self.row().slot());
        let registered = if heartbeat { self.beat(time) } else { !self.is_removed() };
        if !registered {
            return Err(self.removed());
        }
        if !heartbeat {
            health.updated.at(slot).fetch_max(time.pack(), Relaxed);
        }
        if let Some((histograms, latency)) = health.histogram.as_ref().zip(latency) {
            histograms.at(slot).add(latency);
        }
        Ok(())
    }

    /// Records a heartbeat, and says whether the node is still registered.
    fn beat(&self, time: Time) -> bool {
        let pulse = self.pulse();
        match pulse.advance(time) {
            Err(current) => return !current.retired(),
            // An outage is not an interval to learn from.
            Ok(last) if last.marked() => self.health().refresh(self.row().slot()),
            Ok(last) if self.cluster().0.settings.phi.is_some() => {
                let learn = |word| Some(Intervals(word).with(time.since(last.time())).0);
                let _ = pulse.intervals.fetch_update(Relaxed, Relaxed, learn);
            }
            Ok(_) => {}
        }
        true
    }

    fn by_hand(&self, next: impl Fn(NodeState) -> Option<NodeState>) -> Result<()> {
        let mut registered = false;
        self.cluster().0.journal.commit(self.health(), self.cluster().clock().now(), |changes| {
            let state = settle(self.health(), self.row(), changes).map(|(state, _)| state);
            registered = state.is_some();
            if let Some((state, next)) = state.zip(state.and_then(&next)) {
                changes.add(self.row(), state, next, Cause::ByHand);
            }
        });
        if registered { Ok(()) } else { Err(self.removed()) }
    }

    #[inline(always)]
    fn check(&self, sample: &Sample) -> Result<()> {
        let capacity = || self.health().gpu_total.at(self.row().slot()).load(Relaxed);
        if let Some(ratio) = sample.delivery.filter(|it| !(0.0..=1.0).contains(it)) {
            Err(self.invalid("delivery", &ratio, "from 0 to 1"))
        } else if let Some(rate) = sample.throughput.filter(|it| !(0.0..=f64::MAX).contains(it)) {
            Err(self.invalid("throughput", &rate, "finite and not negative"))
        } else if let Some(bytes) = sample.gpu_used_bytes.filter(|&it| it > capacity()) {
            Err(self.invalid("gpu_used_bytes", &bytes, "at most the node's GPU memory"))
        } else if let Some((start, end)) = sample.layers.filter(|(start, end)| start > end) {
            Err(self.invalid("layers", &(start..end), "a start that is not after the end"))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn invalid(
        &self,
        metric: &'static str,
        value: &dyn fmt::Debug,
        expected: &'static str,
    ) -> Error {
        let (node, value) = (self.name().into(), format!("{value:?}"));
        ClusterError::InvalidSample { node, metric, value, expected }.into()
    }

    #[cold]
    fn removed(&self) -> Error {
        ClusterError::Removed { node: self.name().into() }.into()
    }

    #[inline]
    fn health(&self) -> &Health {
        &self.cluster().0.health
    }

    #[inline]
    fn pulse(&self) -> &Pulse {
        &self.pulse
    }

    #[inline]
    fn cluster(&self) -> &Cluster {
        &self.pulse.value().0
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.row() == other.row()
    }
}

impl Eq for Node {}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.name()).field(&self.status()).finish()
    }
}
