//! Samples, sweeps and membership.

use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec, Sample};

use crate::harness::never_held_up;

#[test]
fn samples_of_one_node_and_totals() {
    let cluster = Cluster::builder().phi_accrual(8.0).quantiles(true).build().unwrap();
    let node = cluster.register("a", NodeSpec::new().gpu_memory_bytes(8)).unwrap();
    let sample = Sample::observed().latency(Duration::from_millis(1)).delivery(1.0).throughput(1.0);
    cluster.view();
    let round = || {
        node.heartbeat().unwrap();
        node.record(sample.gpu_used_bytes(3).layers(0..2)).unwrap();
        assert!(node.latency().is_some());
        assert_eq!(cluster.census().gpu_available_bytes, 5);
        std::hint::black_box(cluster.memory());
        assert_eq!(cluster.last_view().roster().len(), 1);
    };
    never_held_up(|_| &round);
}

#[test]
fn sweeps_views_verdicts_and_registrations() {
    let time = ManualClock::new();
    let cluster = Cluster::builder().clock(time.clock()).event_capacity(8).build().unwrap();
    let node = cluster.register("a", NodeSpec::new()).unwrap();
    let round = || {
        let mut events = cluster.events();
        let passing = cluster.register("b", NodeSpec::new()).unwrap();
        time.advance(Duration::from_secs(60));
        cluster.sweep();
        node.heartbeat().unwrap();
        node.fail().unwrap();
        node.recover().unwrap();
        passing.remove();
        assert!(cluster.view().roster().find("a").is_some() && cluster.census().total() > 0);
        assert!(cluster.last_view().roster().find("a").is_some() && events.try_iter().count() > 0);
    };
    never_held_up(|_| &round);
}
