//! Queries, the retention and the cap.

use super::*;

fn values(history: paceline::Result<History>) -> Vec<f64> {
    history.unwrap().points().iter().map(|point| point.value).collect()
}

#[test]
fn a_range_gives_its_samples_with_mean_extremes_and_quantiles() {
    let dial = Dial::default();
    let rig = Rig::new(dial.watched("x"));
    for second in 1..=100 {
        dial.set(f64::from(second * 37 % 101));
        rig.tick();
    }
    let all = rig.monitor.history(Metric::Custom, at(1)..).unwrap();
    assert_eq!((all.mean(), all.min(), all.max()), (Some(50.5), Some(1.0), Some(100.0)));
    let quantiles = [0.0, 0.5, 0.99, 1.0, 1.1, f64::NAN].map(|q| all.quantile(q));
    assert_eq!(quantiles, [Some(1.0), Some(50.0), Some(99.0), Some(100.0), None, None]);
    assert_eq!(values(rig.monitor.history(Metric::Custom, at(1)..at(3))), [37.0, 74.0]);
    assert_eq!(values(rig.monitor.history(Metric::Custom, ..=at(1))), [0.0, 37.0]);
    let now = rig.monitor.clock().now();
    assert_eq!(values(rig.monitor.history(Metric::Custom, now - SECOND..)), [27.0, 64.0]);
    assert_eq!(now - 1000 * SECOND, at(0));

    let none = rig.monitor.history(Metric::Custom, at(9)..at(3)).unwrap();
    assert_eq!([none.mean(), none.min(), none.max(), none.quantile(0.5)], [None; 4]);
    let json = serde_json::to_string(&rig.monitor.history(Metric::Custom, at(2)..at(3)).unwrap());
    assert_eq!(json.unwrap(), r#"[{"time":2.0,"value":74.0,"min":74.0,"max":74.0}]"#);
}

#[test]
fn samples_older_than_the_retention_are_forgotten() {
    let rig = Rig::new(Monitor::builder().store(&store()).retention(10 * SECOND));
    (0..50).for_each(|_| rig.tick());
    let history = rig.monitor.history_of(Metric::Version, "", ..).unwrap();
    assert_eq!((history.points().len(), history.points()[0].time), (11, at(40)));
}

#[test]
fn each_subject_keeps_its_own_history_as_others_come_and_go() {
    let (cluster, nodes) = cluster(3);
    let used = |node: &Node, bytes| node.record(Sample::observed().gpu_used_bytes(bytes)).unwrap();
    nodes.iter().zip([25, 50, 75]).for_each(|(node, bytes)| used(node, bytes));
    let rig = Rig::new(Monitor::builder().cluster(&cluster));
    cluster.remove("n0");
    rig.tick();
    used(&cluster.register("new", NodeSpec::new().gpu_memory_bytes(100)).unwrap(), 100);
    rig.tick();

    let of = |node| values(rig.monitor.history_of(Metric::NodeGpuMemoryRatio, node, ..));
    assert_eq!([of("n0"), of("n2"), of("new"), of("?")], [&[0.25][..], &[0.75; 3], &[1.0], &[]]);
    let all = rig.monitor.history(Metric::NodeGpuMemoryRatio, ..).unwrap();
    assert_eq!((all.min(), all.max()), (Some(0.25), Some(1.0)));
    assert_eq!(values(Ok(all)), [0.5, 0.625, 0.75]);
    assert!(values(rig.monitor.history(Metric::NodeLatencySeconds, ..)).is_empty());
}

#[test]
fn the_cap_holds_at_100_000_nodes_and_the_summaries_still_cover_them_all() {
    const CAP: usize = 256 << 10;
    let ((cluster, nodes), fleet) = (cluster(100_000), Fleet::new());
    fleet.register("gpu", DeviceSpec::new()).unwrap();
    nodes[99_999].record(Sample::observed().gpu_used_bytes(99)).unwrap();
    let builder = Monitor::builder().cluster(&cluster).fleet(&fleet);
    let rig = Rig::new(builder.retention(20 * SECOND).max_history_bytes(CAP));
    (0..30).for_each(|_| rig.tick());

    let held = rig.monitor.history(Metric::HistoryBytes, ..).unwrap().max().unwrap();
    assert!((0.9 * CAP as f64..=CAP as f64).contains(&held), "{held}");
    let all = rig.monitor.history(Metric::NodeGpuMemoryRatio, ..).unwrap();
    assert_eq!((all.points().len(), all.max()), (21, Some(0.99)));
    let kept = |metric, subject| values(rig.monitor.history_of(metric, subject, ..)).len();
    assert_eq!([kept(Metric::NodeUp, "n0"), kept(Metric::NodeUp, "n99999")], [21, 0]);
    assert_eq!(kept(Metric::DeviceUp, "gpu"), 21);
    assert_eq!(rig.value(Metric::NodeGpuMemoryRatio, "n99999"), Some(0.99));
}

#[test]
fn the_cap_holds_when_long_names_churn_and_samples_come_too_fast() {
    const CAP: usize = 64 << 10;
    let (cluster, name) = (Cluster::new(), |round: usize| format!("{round:0>3000}"));
    let builder = Monitor::builder().cluster(&cluster).retention(10 * SECOND);
    let rig = Rig::new(builder.max_history_bytes(CAP));
    for round in 1..200 {
        cluster.remove(&name(round - 1));
        cluster.register(&name(round), NodeSpec::new()).unwrap();
        rig.monitor.sample();
        assert!(rig.value(Metric::HistoryBytes, "").unwrap() <= CAP as f64);
    }
    let samples = values(rig.monitor.history(Metric::NodeUp, ..)).len();
    assert!((15..=CAP / 3000).contains(&samples), "{samples}");
}
