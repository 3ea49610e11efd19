//! The handle to one node. Its metrics are relaxed, as `health` explains.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use super::health::{Health, Pulse};
use super::judge::State;
use super::phi::Intervals;
use super::sweep::settle;
use super::{Cause, Cluster, ClusterError, Latency, NodeSpec, NodeStatus, Sample};
use crate::clock::{Time, nanos};
use crate::error::{Error, Result};
use crate::sync::Ordering::Relaxed;
use crate::table::{Row, Value};

/// A handle to one node. Any threads may write through it and its clones at once.
///
/// Once the node is removed or replaced, its handles refuse to write and read as failed.
#[derive(Clone)]
pub struct Node {
    cluster: Cluster,
    row: Row<NodeSpec>,
}

impl Node {
    pub(super) fn new(cluster: Cluster, row: Row<NodeSpec>) -> Self {
        Self { cluster, row }
    }

    /// The name that it registered under.
    pub fn name(&self) -> &str {
        self.row.name()
    }

    /// A number that tells this node from every other, also one of the same name.
    pub fn id(&self) -> u64 {
        self.row.id()
    }

    /// What it registered with.
    pub fn spec(&self) -> &NodeSpec {
        self.row.data()
    }

    /// Its row, for [columns of the caller's own](Cluster::add_column).
    pub fn row(&self) -> &Row<NodeSpec> {
        &self.row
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
        let (health, slot, pulse) = (self.health(), self.row.slot(), self.pulse());
        let alpha = self.cluster.0.settings.smoothing;
        let time = sample.time.unwrap_or_else(|| self.cluster.clock().now());
        let registered = if sample.heartbeat { self.beat(pulse, time) } else { !self.is_removed() };
        if !registered {
            return Err(self.removed());
        }
        if !sample.heartbeat {
            pulse.updated.fetch_max(time.pack(), Relaxed);
        }
        if let Some(latency) = sample.latency.map(nanos) {
            if let Some(histograms) = &health.histogram {
                histograms.at(slot).add(latency);
            }
            pulse.latency.add(latency, alpha);
        }
        if let Some(ratio) = sample.delivery {
            pulse.delivery.add(ratio, alpha);
        }
        if let Some(rate) = sample.throughput {
            health.throughput.at(slot).add(rate, alpha);
        }
        if let Some(bytes) = sample.gpu_used_bytes {
            health.gpu_used.at(slot).store(bytes, Relaxed);
            health.refresh(slot);
        }
        if let Some((start, end)) = sample.layers {
            health.layers.at(slot).store(u64::from(start) << 32 | u64::from(end), Relaxed);
        }
        Ok(())
    }

    /// Fails the node until [`recover`](Self::recover) is called, whatever its heartbeats say.
    pub fn fail(&self) -> Result<()> {
        self.by_hand(|state| (state != State::FailedByHand).then_some(State::FailedByHand))
    }

    /// Makes a failed node active. That counts as a heartbeat, so it gets a full timeout to show
    /// that it is alive. A node that has not failed stays as it is.
    pub fn recover(&self) -> Result<()> {
        self.by_hand(|state| {
            (state.status() == NodeStatus::Failed).then(|| {
                let _ = self.pulse().advance(self.cluster.clock().now());
                State::Active
            })
        })
    }

    /// Removes this very node, and never one that replaced it. Says whether it was still there.
    pub fn remove(&self) -> bool {
        let removed = self.cluster.0.table.remove_row(&self.row);
        self.health().retire(self.row.slot());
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
        if self.is_removed() { NodeStatus::Failed } else { self.health().status(self.row.slot()) }
    }

    /// The time of its newest heartbeat, or of its registration.
    pub fn last_heartbeat(&self) -> Time {
        self.pulse().beat().time()
    }

    /// The time of its newest sample of any kind, or of its registration.
    pub fn last_update(&self) -> Time {
        self.last_heartbeat().max(Time::unpack(self.pulse().updated.load(Relaxed)))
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
        let histogram = self.health().histogram.as_ref()?.at(self.row.slot());
        Some(histogram.quantile(q)?.max(min).min(max))
    }

    /// The moving average of its delivery ratio, once there is a sample.
    pub fn delivery(&self) -> Option<f64> {
        self.pulse().delivery.get()
    }

    /// The moving average of its throughput, once there is a sample.
    pub fn throughput(&self) -> Option<f64> {
        self.health().throughput.at(self.row.slot()).get()
    }

    /// The GPU memory that it last reported in use.
    pub fn gpu_used_bytes(&self) -> u64 {
        self.health().gpu_used.at(self.row.slot()).load(Relaxed)
    }

    /// The rest of its GPU memory, whatever its status.
    pub fn gpu_available_bytes(&self) -> u64 {
        self.health().gpu_free(self.row.slot())
    }

    /// The model layers that it is streaming, if any.
    pub fn layers(&self) -> Option<Range<u32>> {
        let word = self.health().layers.at(self.row.slot()).load(Relaxed);
        Some((word >> 32) as u32..word as u32).filter(|layers| !layers.is_empty())
    }

    /// Records a heartbeat, and says whether the node is still registered.
    #[inline(always)]
    fn beat(&self, pulse: &Pulse, time: Time) -> bool {
        match pulse.advance(time) {
            Err(current) => return !current.retired(),
            // An outage is not an interval to learn from.
            Ok(last) if last.marked() => self.health().refresh(self.row.slot()),
            Ok(last) if self.cluster.0.settings.phi.is_some() => {
                let learn = |word| Some(Intervals(word).with(time.since(last.time())).0);
                let _ = pulse.intervals.fetch_update(Relaxed, Relaxed, learn);
            }
            Ok(_) => {}
        }
        true
    }

    fn by_hand(&self, next: impl Fn(State) -> Option<State>) -> Result<()> {
        let mut registered = false;
        self.cluster.0.journal.commit(self.health(), self.cluster.clock().now(), |changes| {
            let state = settle(self.health(), &self.row, changes).map(|(state, _)| state);
            registered = state.is_some();
            if let Some((state, next)) = state.zip(state.and_then(&next)) {
                changes.add(&self.row, state, next, Cause::ByHand);
            }
        });
        if registered { Ok(()) } else { Err(self.removed()) }
    }

    #[inline(always)]
    fn check(&self, sample: &Sample) -> Result<()> {
        let capacity = || self.health().gpu_total.at(self.row.slot()).load(Relaxed);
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
        &self.cluster.0.health
    }

    #[inline]
    fn pulse(&self) -> &Pulse {
        self.health().pulse.at(self.row.slot())
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        self.row == other.row
    }
}

impl Eq for Node {}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Node").field(&self.name()).field(&self.status()).finish()
    }
}
