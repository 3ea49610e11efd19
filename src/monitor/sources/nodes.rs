//! The metrics of a cluster, from a view of its columns.

use crate::cluster::{self, Cluster, NodeSpec, NodeStatus};
use crate::monitor::Metric;
use crate::monitor::frame::{FrameSection, Subjects, ratio};
use crate::table::{Roster, Row};

pub(super) struct Nodes {
    cluster: Cluster,
    /// The names of the last roster. Listing them costs more than all the rest of a sample.
    listed: Option<(Roster<NodeSpec>, Subjects)>,
}

impl Nodes {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster, listed: None }
    }

    pub(super) fn read(&mut self) -> [FrameSection; 2] {
        let view = self.cluster.view();
        let roster = view.roster();
        self.listed.take_if(|(listed, _)| !listed.is(roster));
        let list = || (roster.clone(), roster.iter().map(Row::shared_name).collect());
        let (_, names) = self.listed.get_or_insert_with(list);

        let column = |metric| view.series(metric).values().iter();
        let sizes = column(cluster::NodeMetric::GpuTotalBytes);
        let memory = column(cluster::NodeMetric::GpuUsedBytes).zip(sizes);
        let mut memory: Vec<_> = memory.map(|(&used, &total)| ratio(used, total)).collect();
        let (mut up, failed) = (vec![1.0; names.len()], view.with_status(NodeStatus::Failed));
        failed.iter().for_each(|at| (up[at], memory[at]) = (0.0, f64::NAN));

        let mut nodes = FrameSection::of("node", names.clone());
        nodes.columns =
            vec![(Metric::NodeUp, up.into()), (Metric::NodeGpuMemoryRatio, memory.into())];
        for (metric, source) in [
            (Metric::NodeSilenceSeconds, cluster::NodeMetric::SilenceSeconds),
            (Metric::NodeLatencySeconds, cluster::NodeMetric::LatencySeconds),
            (Metric::NodeDelivery, cluster::NodeMetric::Delivery),
            (Metric::NodeThroughput, cluster::NodeMetric::Throughput),
        ] {
            nodes.columns.push((metric, view.series(source).clone()));
        }
        let (failed, degraded) = (failed.count(), view.with_status(NodeStatus::Degraded).count());
        let census = FrameSection::whole([
            (Metric::ActiveNodes, (names.len() - degraded - failed) as f64),
            (Metric::DegradedNodes, degraded as f64),
            (Metric::FailedNodes, failed as f64),
        ]);
        [census, nodes]
    }
}
