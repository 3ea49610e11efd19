use paceline::cluster::{Cluster, NodeMetric, NodeSpec, NodeStatus, Sample};
use paceline::table::Series;

use crate::{GIB, ms, one_node};

#[test]
fn a_failed_node_counts_in_the_total_but_is_not_available() {
    let cluster = Cluster::new();
    let [_, second] = [24, 12].map(|gib| {
        let spec = NodeSpec::new().gpu_memory_bytes(gib * GIB).system_memory_bytes(4 * gib * GIB);
        cluster.register(&gib.to_string(), spec).unwrap()
    });
    second.fail().unwrap();
    let (memory, census) = (cluster.memory(), cluster.census());
    assert_eq!((memory.gpu_total_bytes, memory.gpu_available_bytes), (36 * GIB, 24 * GIB));
    assert_eq!((memory.system_total_bytes, memory.system_available_bytes), (144 * GIB, 96 * GIB));
    assert_eq!((census.active, census.failed, census.total()), (1, 1, 2));
}

#[test]
fn sums_of_the_largest_nodes_do_not_spill_into_the_counts() {
    let (cluster, most) = (Cluster::new(), (1 << 48) - 1);
    for name in 0..200 {
        let spec = NodeSpec::new().gpu_memory_bytes(most).system_memory_bytes(u64::MAX);
        cluster.register(&name.to_string(), spec).unwrap();
    }
    assert_eq!((cluster.census().active, cluster.census().gpu_available_bytes), (200, 200 * most));
    assert_eq!(cluster.memory().system_total_bytes, u64::MAX);
    cluster.nodes().iter().for_each(|node| node.fail().unwrap());
    assert_eq!((cluster.census().failed, cluster.census().degraded), (200, 0));
}

#[test]
fn a_view_never_changes_and_a_sweep_publishes_the_next() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let sample = Sample::observed().latency(ms(250)).delivery(0.5).throughput(7.0);
    node.record(sample.gpu_used_bytes(GIB)).unwrap();
    cluster.register("b", NodeSpec::new().system_memory_bytes(5)).unwrap();
    time.advance(ms(2_000));
    let view = cluster.view();
    node.fail().unwrap();
    cluster.remove("b");
    for (metric, count, sum) in [
        (NodeMetric::SilenceSeconds, 2, 4.0),
        (NodeMetric::LatencySeconds, 1, 0.25),
        (NodeMetric::Delivery, 1, 0.5),
        (NodeMetric::Throughput, 1, 7.0),
        (NodeMetric::GpuTotalBytes, 2, (24 * GIB) as f64),
        (NodeMetric::GpuUsedBytes, 2, GIB as f64),
        (NodeMetric::GpuAvailableBytes, 2, (23 * GIB) as f64),
        (NodeMetric::SystemTotalBytes, 2, 5.0),
    ] {
        assert_eq!((view.series(metric).count(), view.series(metric).sum()), (count, sum));
    }
    assert_eq!(cluster.last_view().with_status(NodeStatus::Active).count(), 2);
    cluster.sweep();
    assert_eq!(cluster.last_view().with_status(NodeStatus::Active).count(), 0);
    assert_eq!(view.with_status(NodeStatus::Active).count(), 2);
}

#[test]
fn a_column_of_the_users_lines_up_with_a_view() {
    let (_, cluster, slow) = one_node(Cluster::builder());
    let gigabits = cluster.add_column("gigabits", 400.0).unwrap();
    let [_, down] = ["fast", "down"].map(|name| cluster.register(name, NodeSpec::new()).unwrap());
    gigabits.set(slow.row(), 10.0).unwrap();
    down.fail().unwrap();
    let view = cluster.view();
    let series: Series = gigabits.scan(view.roster()).unwrap().collect();
    let usable = series.within(100.0..).and(&view.with_status(NodeStatus::Active));
    assert_eq!(Vec::from_iter(view.roster().select(&usable).map(|row| row.name())), ["fast"]);
}

#[test]
fn the_report_has_one_line_a_node_whatever_its_name() {
    assert_eq!(Cluster::new().view().to_string(), "Active nodes: 0/0");
    let (time, cluster, node) = one_node(Cluster::builder());
    cluster.register("b\n\u{1b}[2J", NodeSpec::new().gpu_name("A\r100")).unwrap();
    node.record(Sample::observed().latency(ms(2)).delivery(0.98).gpu_used_bytes(6 * GIB)).unwrap();
    time.advance(ms(500));
    let expected = [
        "Active nodes: 2/2",
        "  a: active, 6.0 of 24.0 GiB used, latency 2.00 ms, delivery 98.00%, last beat 0.50 s ago",
        r"  b\n\u{1b}[2J: active, A\r100, last beat 0.50 s ago",
    ];
    assert_eq!(cluster.view().to_string(), expected.join("\n"));
}
