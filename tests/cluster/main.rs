//! Node health, through the public API.

#[path = "../support/allocations.rs"]
mod allocations;
mod events;
mod metrics;
mod model;
mod status;
mod views;

use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, ClusterBuilder, Node, NodeSpec};

const GIB: u64 = 1 << 30;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A cluster on a manual clock, with one node named "a" that has 24 GiB.
fn one_node(builder: ClusterBuilder) -> (ManualClock, Cluster, Node) {
    let time = ManualClock::new();
    let cluster = builder.clock(time.clock()).build().unwrap();
    let node = cluster.register("a", NodeSpec::new().gpu_memory_bytes(24 * GIB)).unwrap();
    (time, cluster, node)
}
