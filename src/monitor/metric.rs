//! Every metric, with its name and meaning.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::pod::Phase;

/// Makes the enum and its descriptions from one list, so that docs and help texts agree.
macro_rules! metrics {
    ($($variant:ident $(($payload:ty))? $name:literal $help:literal)*) => {
        /// Something that a monitor samples. It displays as its name in Prometheus, except that
        /// the subjects of `Custom` are exported [under their own](super::MonitorBuilder::custom).
        ///
        /// A metric has one value for each *subject*: each node, device, link or worker, or the
        /// run as a whole. Those whose names end in `_total` are counters, which only rise.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Metric {
            $(
                #[doc = concat!($help, " (`paceline_", $name, "`).")]
                $variant $(($payload))?,
            )*
        }

        impl Metric {
            pub(super) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => concat!("paceline_", $name),)*
                }
            }

            #[cfg(any(feature = "prometheus", feature = "alertmanager"))]
            pub(super) fn help(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $help,)*
                }
            }
        }
    };
}

metrics! {
    Version "store_version" "The store's version"
    Pushes "store_pushes_total" "Pushes that were applied"
    DuplicatePushes "store_duplicate_pushes_total" "Pushes whose keys were all done"
    RefusedPushes "store_refused_pushes_total" "Pushes that were refused"
    Pulls "store_pulls_total" "Pulls by the store's workers"
    MeanStaleness "store_mean_staleness" "The mean staleness of all applied pushes, in versions"
    GradNorm "store_grad_norm"
        "The largest gradient norm, before clipping, since the sample before, or else the last"
    LearningRate "store_learning_rate" "The default group's learning rate, before the schedule"
    StoreMemoryBytes "store_memory_bytes" "The store's live, pooled and pinned buffers"
    StoreWorkerPushes "store_worker_pushes_total"
        "The applied pushes of each of the store's workers"
    StoreWorkerLag "store_worker_lag" "The versions since each of the store's workers last pulled"

    Batches "pod_batches" "The batches of all epochs"
    BatchesDone "pod_batches_done" "The batches that are in the weights, or were skipped"
    WorkerFailures "pod_failures_total" "Failures of the pod's workers"
    FigureMean "pod_figure_mean"
        "The mean of each figure that commits report, over the epoch or since the last hook"
    FigureRecent "pod_figure_recent" "The moving average of each figure over about 20 batches"
    TimeShare "pod_time_ratio"
        "The recent share of busy time in each of compute, communication and synchronization"
    WorkerUp "worker_up" "1 for each rank whose worker is taking batches, else 0"
    WorkerThroughput "worker_throughput" "The samples a second of each rank"
    WorkerSlowdown "worker_slowdown_ratio"
        "Each rank's recent compute time a batch, over the median of the others"
    WorkerPhaseSeconds(Phase) "worker_phase_seconds_total"
        "The time that each rank has spent in a phase"

    ActiveNodes "cluster_active_nodes" "Nodes that are active"
    DegradedNodes "cluster_degraded_nodes" "Nodes that are degraded"
    FailedNodes "cluster_failed_nodes" "Nodes that have failed"
    NodeUp "node_up" "0 for each node that has failed, else 1"
    NodeSilenceSeconds "node_silence_seconds" "The time since each node's last heartbeat"
    NodeLatencySeconds "node_latency_seconds" "The moving average of each node's latency"
    NodeDelivery "node_delivery_ratio" "The moving average of each node's delivery ratio"
    NodeThroughput "node_throughput" "The moving average of each node's throughput"
    NodeGpuMemoryRatio "node_gpu_memory_ratio"
        "The share of each live node's GPU memory that is in use"

    DeviceUp "device_up" "0 for each device that is offline or has a fault, else 1"
    DeviceUtilization "device_utilization_ratio"
        "How busy each device says it is, or else its share of time with a job between samples"
    DeviceMemoryRatio "device_memory_ratio"
        "The share of each live device's memory that is reported in use or reserved"
    DeviceTemperatureCelsius "device_temperature_celsius" "The temperature of each device"
    DevicePowerWatts "device_power_watts" "The power that each device draws"
    DeviceJobs "device_jobs" "The jobs that each device holds"
    DeviceErrors "device_errors_total" "Each device's own count of errors"
    DeviceFailedJobsRatio "device_failed_jobs_ratio"
        "The share of each device's jobs that failed or timed out, in the last interval with any"

    LinkUp "link_up" "0 for each link that has failed or is under maintenance, else 1"
    LinkBytes "link_bytes_total" "The bytes that each link has carried"
    LinkLatencySeconds "link_latency_seconds" "The moving average of each link's latency"

    MemoryPressure "memory_pressure_ratio"
        "The share in use of the fullest memory, or 1 if a push has just run out"
    Custom "custom" "The value of each metric of the user's own"

    FiringAlerts "monitor_firing_alerts" "The alerts that were firing at the sample before"
    UntrackedAlerts "monitor_untracked_alerts"
        "The subjects that met a rule at the sample before, beyond the 1,000 that a rule follows"
    DroppedAlerts "monitor_dropped_alerts_total" "Alerts that a sink had no room for, or failed on"
    HistoryBytes "monitor_history_bytes" "The memory that the history held at the sample before"
}

impl Metric {
    pub(super) fn is_counter(self, subject: &str) -> bool {
        if self == Self::Custom { subject } else { self.name() }.ends_with("_total")
    }

    pub(super) fn phase(self) -> Option<&'static str> {
        if let Self::WorkerPhaseSeconds(phase) = self { Some(phase_name(phase)) } else { None }
    }
}

/// The user's labels, as names and values, which go on every exported series and posted alert.
pub(super) type Labels = Vec<(String, String)>;

pub(super) fn phase_name(phase: Phase) -> &'static str {
    match phase {
        Phase::Idle => "idle",
        Phase::Forward => "forward",
        Phase::Backward => "backward",
        Phase::Update => "update",
        Phase::AllReduce => "all_reduce",
        Phase::Checkpoint => "checkpoint",
        Phase::Waiting => "waiting",
        Phase::Job => "job",
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        self.phase().map_or(Ok(()), |phase| write!(f, "{{phase={phase:?}}}"))
    }
}

impl Serialize for Metric {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
