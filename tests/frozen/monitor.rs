//! What goes on while a sample is being taken.

use paceline::cluster::{Cluster, NodeSpec};
use paceline::monitor::{Metric, Monitor};
use paceline::params::Store;

use crate::harness::{FROZEN, never_held_up};

#[test]
fn watched_work_and_the_latest_sample() {
    let store = &Store::builder().tensor("w", [1], [0.0]).build().unwrap();
    let cluster = Cluster::new();
    let node = &cluster.register("a", NodeSpec::new()).unwrap();
    let monitor =
        &Monitor::builder().store(store).cluster(&cluster).interval(None).build().unwrap();
    never_held_up(|thread| {
        move || {
            if thread == FROZEN {
                monitor.sample();
            }
            store.push([("w", &[1.0])]).unwrap();
            node.heartbeat().unwrap();
            assert_eq!(monitor.latest(Metric::Version).unwrap().len(), 1);
            #[cfg(feature = "prometheus")]
            assert!(monitor.prometheus().contains("version"));
        }
    });
}
