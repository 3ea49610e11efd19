//! An immutable copy of the cluster's columns, and the report written from it.

use std::fmt;
use std::sync::Arc;

use super::event::NodeStatus;
use super::health::Health;
use super::spec::NodeSpec;
use super::tally;
use crate::clock::Time;
use crate::sync::Ordering::Relaxed;
use crate::sync::{AtomicU64, unique};
use crate::table::{Cell, Cells, Roster, Selection, Series, Table};

/// A column of a [`View`]. A node with no sample yet has no value in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum NodeMetric {
    /// The time since the last heartbeat.
    SilenceSeconds,
    /// The moving average of the latency.
    LatencySeconds,
    /// The moving average of the delivery ratio.
    Delivery,
    /// The moving average of the throughput.
    Throughput,
    /// The GPU memory that the node has.
    GpuTotalBytes,
    /// The GPU memory in use.
    GpuUsedBytes,
    /// The GPU memory that is not in use, or zero if the node has failed.
    GpuAvailableBytes,
    /// The main memory that the node has.
    SystemTotalBytes,
}

/// A copy of every node's status and metrics, for sums, extremes and filters at vector speed. It
/// never changes, and is cheap to clone. It displays as the cluster's report.
///
/// ```
/// use paceline::cluster::{Cluster, NodeMetric, NodeSpec, NodeStatus};
///
/// let cluster = Cluster::new();
/// cluster.register("small", NodeSpec::new().gpu_memory_bytes(12 << 30))?;
/// cluster.register("large", NodeSpec::new().gpu_memory_bytes(80 << 30))?;
///
/// let view = cluster.view();
/// let roomy = view.series(NodeMetric::GpuAvailableBytes).within(40e9..);
/// let chosen = roomy.and(&view.with_status(NodeStatus::Active));
/// assert_eq!(view.roster().select(&chosen).next().unwrap().name(), "large");
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone)]
pub struct View(Arc<Columns>);

struct Columns {
    /// Orders views by when their copying began.
    ticket: u64,
    time: Time,
    roster: Roster<NodeSpec>,
    /// `NodeStatus` as a number.
    status: Series,
    /// In the order of `NodeMetric`.
    metrics: [Series; 8],
}

impl View {
    pub(super) fn of(table: &Table<NodeSpec>, health: &Health, time: Time) -> Self {
        let (ticket, roster) = (unique(), table.roster());
        let [mut silence, mut latency, mut delivery, mut status, mut available] =
            [(); 5].map(|()| Vec::with_capacity(roster.len()));
        for pulse in roster.runs(&health.pulse).flatten() {
            silence.push(time.since(pulse.beat().time()).as_secs_f64());
            latency.push(pulse.latency.average_nanos().unwrap_or(f64::NAN) / 1e9);
            delivery.push(pulse.delivery.get().unwrap_or(f64::NAN));
        }
        for (state, free) in roster.runs(&health.tally).flatten().map(tally::read) {
            status.push(f64::from(state as u8));
            available.push(free as f64);
        }
        // Relaxed: metrics, as `health` explains.
        let bytes = |cells| copy(&roster, cells, |word: &AtomicU64| word.load(Relaxed) as f64);
        let metrics = [
            silence,
            latency,
            delivery,
            copy(&roster, &health.throughput, |it| it.get().unwrap_or(f64::NAN)),
            bytes(&health.gpu_total),
            bytes(&health.gpu_used),
            available,
            bytes(&health.system_total),
        ];
        let (status, metrics) = (status.into(), metrics.map(Series::from));
        Self(Arc::new(Columns { ticket, time, roster, status, metrics }))
    }

    pub(super) fn is_newer_than(&self, other: &Self) -> bool {
        self.0.ticket > other.0.ticket
    }

    /// When it was taken.
    pub fn time(&self) -> Time {
        self.0.time
    }

    /// Its nodes, in the order of every series. A column of the caller's own, scanned over this
    /// roster, lines up with them.
    pub fn roster(&self) -> &Roster<NodeSpec> {
        &self.0.roster
    }

    /// Every node's value of `metric`.
    pub fn series(&self, metric: NodeMetric) -> &Series {
        &self.0.metrics[metric as usize]
    }

    /// The nodes that had `status`.
    pub fn with_status(&self, status: NodeStatus) -> Selection {
        let code = f64::from(status as u8);
        self.0.status.within(code..=code)
    }
}

fn copy<C: Cell>(
    roster: &Roster<NodeSpec>,
    cells: &Cells<C>,
    read: impl Fn(&C) -> f64,
) -> Vec<f64> {
    let mut values = Vec::with_capacity(roster.len());
    roster.runs(cells).for_each(|run| values.extend(run.iter().map(&read)));
    values
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const GIB: f64 = (1_u64 << 30) as f64;
        let active = self.with_status(NodeStatus::Active).count();
        write!(f, "Active nodes: {active}/{}", self.roster().len())?;
        for (at, row) in self.roster().iter().enumerate() {
            let value = |metric| Some(self.series(metric).values()[at]).filter(|it| !it.is_nan());
            let statuses = [NodeStatus::Active, NodeStatus::Degraded, NodeStatus::Failed];
            let status = statuses[self.0.status.values()[at] as usize];
            // Names are escaped, so that none can add a line or a terminal command.
            write!(f, "\n  {}: {status}", row.name().escape_debug())?;
            if !row.data().gpu_name.is_empty() {
                write!(f, ", {}", row.data().gpu_name.escape_debug())?;
            }
            let memory = value(NodeMetric::GpuUsedBytes).zip(value(NodeMetric::GpuTotalBytes));
            if let Some((used, total)) = memory.filter(|&(_, total)| total > 0.0) {
                write!(f, ", {:.1} of {:.1} GiB used", used / GIB, total / GIB)?;
            }
            for (metric, label, scale, unit) in [
                (NodeMetric::LatencySeconds, "latency", 1e3, " ms"),
                (NodeMetric::Delivery, "delivery", 1e2, "%"),
                (NodeMetric::Throughput, "throughput", 1.0, ""),
                (NodeMetric::SilenceSeconds, "last beat", 1.0, " s ago"),
            ] {
                if let Some(value) = value(metric) {
                    write!(f, ", {label} {:.2}{unit}", value * scale)?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (time, nodes) = (self.time(), self.roster().len());
        f.debug_struct("View").field("time", &time).field("nodes", &nodes).finish_non_exhaustive()
    }
}
