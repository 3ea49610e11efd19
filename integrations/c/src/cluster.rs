//! Nodes, their heartbeats and their metrics.

use std::ffi::c_char;

use paceline::cluster::{Cluster, Node, NodeSpec, NodeStatus, Sample, Sweeper};

use crate::field::{PacelineField, PacelineKey, fold, unknown};
use crate::pointer::{In, Out, Owned};
use crate::status::{
    Failure, PACELINE_ERROR_NOT_FOUND, PACELINE_ERROR_OTHER, PacelineStatus, Result, guard,
};

/// A set of nodes and their health. Any threads may use it at once.
pub struct PacelineCluster(Cluster);

/// One node of a cluster. Any threads may use it at once.
pub struct PacelineNode {
    pub(crate) node: Node,
    cluster: Cluster,
}

/// A thread that sweeps a cluster until this is freed.
pub struct PacelineSweeper(#[expect(dead_code, reason = "held for its drop")] Sweeper);

/// How a node is doing.
pub type PacelineNodeStatus = i32;

/// Beating, and within every limit.
pub const PACELINE_NODE_ACTIVE: PacelineNodeStatus = 31;
/// Alive, but past a limit on latency, delivery or silence.
pub const PACELINE_NODE_DEGRADED: PacelineNodeStatus = 32;
/// Silent for too long, failed by hand, or removed.
pub const PACELINE_NODE_FAILED: PacelineNodeStatus = 33;

/// A setting of a cluster or a node: the silence that fails a node. The default is 5.
pub const PACELINE_HEARTBEAT_TIMEOUT_SECONDS: PacelineKey = 200;
/// A setting of a cluster: fail nodes by phi accrual at this threshold, such as 8.
pub const PACELINE_PHI_THRESHOLD: PacelineKey = 201;
/// A setting of a cluster: how often sweeps run.
pub const PACELINE_SWEEP_INTERVAL_SECONDS: PacelineKey = 202;
/// A setting of a cluster: a new sample's weight in the averages. The default is 0.1.
pub const PACELINE_SMOOTHING: PacelineKey = 203;
/// A setting of a cluster: the average latency above which a node is degraded.
pub const PACELINE_MAX_LATENCY_SECONDS: PacelineKey = 204;
/// A setting of a cluster: the average delivery ratio below which a node is degraded.
pub const PACELINE_MIN_DELIVERY: PacelineKey = 205;
/// A setting of a cluster: the silence after which a node is degraded.
pub const PACELINE_MAX_SILENCE_SECONDS: PacelineKey = 206;
/// A setting of a cluster: how far inside its limits a node recovers. The default is 0.2.
pub const PACELINE_HYSTERESIS: PacelineKey = 207;
/// A setting of a node, and a metric of it and of the cluster.
pub const PACELINE_GPU_MEMORY_BYTES: PacelineKey = 220;
/// A setting of a node, and a metric of it and of the cluster.
pub const PACELINE_SYSTEM_MEMORY_BYTES: PacelineKey = 221;
/// A sample of a node. The metric is the moving average.
pub const PACELINE_LATENCY_SECONDS: PacelineKey = 240;
/// A sample of a node: the share of messages delivered. The metric is the moving average.
pub const PACELINE_DELIVERY: PacelineKey = 241;
/// A sample of a node, whose metric is the moving average, or a reading of a device.
pub const PACELINE_THROUGHPUT: PacelineKey = 242;
/// A sample of a node. The metric is the last one.
pub const PACELINE_GPU_USED_BYTES: PacelineKey = 243;
/// A metric of a node, and of the cluster's nodes that have not failed.
pub const PACELINE_GPU_AVAILABLE_BYTES: PacelineKey = 260;
/// A metric of a node: the time since its last heartbeat.
pub const PACELINE_SILENCE_SECONDS: PacelineKey = 261;
/// A metric of a cluster.
pub const PACELINE_ACTIVE_NODES: PacelineKey = 262;
/// A metric of a cluster.
pub const PACELINE_DEGRADED_NODES: PacelineKey = 263;
/// A metric of a cluster.
pub const PACELINE_FAILED_NODES: PacelineKey = 264;

#[inline(always)]
fn record(node: In<PacelineNode>, sample: Sample, fields: &[PacelineField]) -> Result {
    let sample = fold(
        sample,
        fields,
        #[inline(always)]
        |sample, field| match field.key {
            PACELINE_LATENCY_SECONDS => {
                Ok(sample.latency(field.seconds("PACELINE_LATENCY_SECONDS")?))
            }
            PACELINE_DELIVERY => Ok(sample.delivery(field.value)),
            PACELINE_THROUGHPUT => Ok(sample.throughput(field.value)),
            PACELINE_GPU_USED_BYTES => {
                Ok(sample.gpu_used_bytes(field.whole("PACELINE_GPU_USED_BYTES")?))
            }
            key => Err(unknown(key, "a node's samples")),
        },
    )?;
    Ok(node.get("node")?.node.record(sample)?)
}

/// Makes a cluster with no nodes. `fields` are its settings.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_new(
    fields: In<PacelineField>,
    count: usize,
    cluster: Out<*mut PacelineCluster>,
) -> PacelineStatus {
    guard(|| {
        cluster.make("cluster", || {
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            let builder = fold(Cluster::builder(), fields, |builder, field| {
                Ok(match field.key {
                    PACELINE_HEARTBEAT_TIMEOUT_SECONDS => builder
                        .heartbeat_timeout(field.seconds("PACELINE_HEARTBEAT_TIMEOUT_SECONDS")?),
                    PACELINE_PHI_THRESHOLD => builder.phi_accrual(field.value),
                    PACELINE_SWEEP_INTERVAL_SECONDS => {
                        builder.sweep_interval(field.seconds("PACELINE_SWEEP_INTERVAL_SECONDS")?)
                    }
                    PACELINE_SMOOTHING => builder.smoothing(field.value),
                    PACELINE_MAX_LATENCY_SECONDS => {
                        builder.max_latency(field.seconds("PACELINE_MAX_LATENCY_SECONDS")?)
                    }
                    PACELINE_MIN_DELIVERY => builder.min_delivery(field.value),
                    PACELINE_MAX_SILENCE_SECONDS => {
                        builder.max_silence(field.seconds("PACELINE_MAX_SILENCE_SECONDS")?)
                    }
                    PACELINE_HYSTERESIS => builder.hysteresis(field.value),
                    key => return Err(unknown(key, "a cluster's settings")),
                })
            })?;
            Ok(PacelineCluster(builder.build()?))
        })
    })
}

/// Adds an active node, in place of any of the same name. `fields` are its settings.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_register(
    cluster: In<PacelineCluster>,
    name: In<c_char>,
    fields: In<PacelineField>,
    count: usize,
    node: Out<*mut PacelineNode>,
) -> PacelineStatus {
    guard(|| {
        node.make("node", || {
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            let spec = fold(NodeSpec::new(), fields, |spec, field| {
                Ok(match field.key {
                    PACELINE_HEARTBEAT_TIMEOUT_SECONDS => {
                        spec.heartbeat_timeout(field.seconds("PACELINE_HEARTBEAT_TIMEOUT_SECONDS")?)
                    }
                    PACELINE_GPU_MEMORY_BYTES => {
                        spec.gpu_memory_bytes(field.whole("PACELINE_GPU_MEMORY_BYTES")?)
                    }
                    PACELINE_SYSTEM_MEMORY_BYTES => {
                        spec.system_memory_bytes(field.whole("PACELINE_SYSTEM_MEMORY_BYTES")?)
                    }
                    key => return Err(unknown(key, "a node's settings")),
                })
            })?;
            let cluster = cluster.get("cluster")?.0.clone();
            Ok(PacelineNode { node: cluster.register(name.text("name")?, spec)?, cluster })
        })
    })
}

/// Gives a new handle to the node of this name.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_find(
    cluster: In<PacelineCluster>,
    name: In<c_char>,
    node: Out<*mut PacelineNode>,
) -> PacelineStatus {
    guard(|| {
        node.make("node", || {
            let (cluster, name) = (cluster.get("cluster")?.0.clone(), name.text("name")?);
            Ok(PacelineNode { node: cluster.find(name).ok_or_else(|| missing(name))?, cluster })
        })
    })
}

/// Removes the node of this name.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_remove(
    cluster: In<PacelineCluster>,
    name: In<c_char>,
) -> PacelineStatus {
    guard(|| {
        let (cluster, name) = (cluster.get("cluster")?, name.text("name")?);
        cluster.0.remove(name).then_some(()).ok_or_else(|| missing(name))
    })
}

fn missing(name: &str) -> Failure {
    Failure::new(PACELINE_ERROR_NOT_FOUND, format!("no node named {name:?}"))
}

/// Judges every node. `changes`, which may be null, gets how many statuses this changed.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_sweep(
    cluster: In<PacelineCluster>,
    changes: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        changes.optional("changes")?.set(cluster.get("cluster")?.0.sweep().len());
        Ok(())
    })
}

/// Starts a thread that sweeps at the cluster's interval.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_start_sweeper(
    cluster: In<PacelineCluster>,
    sweeper: Out<*mut PacelineSweeper>,
) -> PacelineStatus {
    guard(|| {
        sweeper.make("sweeper", || Ok(PacelineSweeper(cluster.get("cluster")?.0.start_sweeper()?)))
    })
}

/// Gives a metric of the whole cluster.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_metric(
    cluster: In<PacelineCluster>,
    key: PacelineKey,
    value: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let cluster = &cluster.get("cluster")?.0;
        value.required("value")?.set(match key {
            PACELINE_ACTIVE_NODES => cluster.census().active as f64,
            PACELINE_DEGRADED_NODES => cluster.census().degraded as f64,
            PACELINE_FAILED_NODES => cluster.census().failed as f64,
            PACELINE_GPU_AVAILABLE_BYTES => cluster.census().gpu_available_bytes as f64,
            PACELINE_GPU_MEMORY_BYTES => cluster.memory().gpu_total_bytes as f64,
            PACELINE_SYSTEM_MEMORY_BYTES => cluster.memory().system_total_bytes as f64,
            _ => return Err(unknown(key, "a cluster's metrics")),
        });
        Ok(())
    })
}

/// Gives a readable summary with a line for each node, as text. Its size changes with the
/// nodes.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_report(
    cluster: In<PacelineCluster>,
    buffer: Out<c_char>,
    capacity: usize,
    size: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let table = cluster.get("cluster")?.0.view().to_string();
        // SAFETY: `capacity` is the length of `buffer`.
        unsafe { buffer.text(capacity, size, &table) }
    })
}

/// Frees a cluster's handle. Its nodes and sweepers stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_cluster_free(cluster: Owned<PacelineCluster>) {
    cluster.free();
}

/// Stops the thread, waits for it, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_sweeper_free(sweeper: Owned<PacelineSweeper>) {
    sweeper.free();
}

/// Records a heartbeat with any samples in `fields`: all of it, or nothing.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_heartbeat(
    node: In<PacelineNode>,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        record(node, Sample::heartbeat(), fields)
    })
}

/// Records samples that are no sign of life, such as what a peer measured of the node.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_record(
    node: In<PacelineNode>,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        record(node, Sample::observed(), fields)
    })
}

/// Gives a node's status.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_status(
    node: In<PacelineNode>,
    status: Out<PacelineNodeStatus>,
) -> PacelineStatus {
    guard(|| {
        status.required("status")?.set(match node.get("node")?.node.status() {
            NodeStatus::Active => PACELINE_NODE_ACTIVE,
            NodeStatus::Degraded => PACELINE_NODE_DEGRADED,
            NodeStatus::Failed => PACELINE_NODE_FAILED,
            other => {
                return Err(Failure::new(PACELINE_ERROR_OTHER, format!("the node is {other}")));
            }
        });
        Ok(())
    })
}

/// Gives a metric of a node, or NaN for an average with no sample yet.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_metric(
    node: In<PacelineNode>,
    key: PacelineKey,
    value: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let PacelineNode { node, cluster } = node.get("node")?;
        value.required("value")?.set(match key {
            PACELINE_LATENCY_SECONDS => {
                node.latency().map_or(f64::NAN, |it| it.average.as_secs_f64())
            }
            PACELINE_DELIVERY => node.delivery().unwrap_or(f64::NAN),
            PACELINE_THROUGHPUT => node.throughput().unwrap_or(f64::NAN),
            PACELINE_GPU_USED_BYTES => node.gpu_used_bytes() as f64,
            PACELINE_GPU_AVAILABLE_BYTES => node.gpu_available_bytes() as f64,
            PACELINE_GPU_MEMORY_BYTES => node.spec().gpu_memory_bytes as f64,
            PACELINE_SYSTEM_MEMORY_BYTES => node.spec().system_memory_bytes as f64,
            PACELINE_SILENCE_SECONDS => {
                cluster.clock().now().since(node.last_heartbeat()).as_secs_f64()
            }
            _ => return Err(unknown(key, "a node's metrics")),
        });
        Ok(())
    })
}

/// Fails a node until it is recovered, whatever its heartbeats say.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_fail(node: In<PacelineNode>) -> PacelineStatus {
    guard(|| Ok(node.get("node")?.node.fail()?))
}

/// Makes a failed node active.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_recover(node: In<PacelineNode>) -> PacelineStatus {
    guard(|| Ok(node.get("node")?.node.recover()?))
}

/// Frees a node's handle. The node stays in its cluster.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_node_free(node: Owned<PacelineNode>) {
    node.free();
}
