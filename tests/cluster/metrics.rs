use std::thread;
use std::time::Duration;

use paceline::Error;
use paceline::cluster::{Cluster, ClusterError, NodeSpec, NodeStatus, Sample};

use crate::{GIB, allocations, ms, one_node};

#[test]
fn the_first_sample_sets_an_average_and_the_next_moves_it() {
    let (_, _, node) = one_node(Cluster::builder());
    assert_eq!((node.latency(), node.delivery(), node.throughput()), (None, None, None));
    node.record(Sample::observed().latency(ms(1000)).delivery(0.98).throughput(100.0)).unwrap();
    node.record(Sample::observed().latency(ms(2000)).delivery(0.90)).unwrap();
    let latency = node.latency().unwrap();
    assert_eq!((latency.average, latency.count), (ms(1100), 2));
    assert_eq!((latency.min, latency.max), (ms(1000), ms(2000)));
    assert!((node.delivery().unwrap() - 0.972).abs() < 1e-12);
    assert_eq!(node.throughput(), Some(100.0));
}

#[test]
fn smoothing_sets_the_weight_of_a_sample() {
    let (_, _, node) = one_node(Cluster::builder().smoothing(0.5));
    for rate in [0.0, 100.0] {
        node.record(Sample::observed().throughput(rate)).unwrap();
    }
    assert_eq!(node.throughput(), Some(50.0));
}

#[test]
fn a_bad_sample_is_refused_whole() {
    let (time, _, node) = one_node(Cluster::builder());
    node.record(Sample::observed().delivery(0.5).throughput(3.0)).unwrap();
    let (before, good) = (node.last_update(), Sample::heartbeat().latency(ms(1)));
    time.advance(ms(10));
    let mut bad = vec![good.delivery(1.01), good.gpu_used_bytes(24 * GIB + 1)];
    bad.push(good.layers(std::ops::Range { start: 3, end: 2 }));
    for value in [f64::NAN, -1.0, f64::INFINITY] {
        bad.extend([good.delivery(value), good.throughput(value)]);
    }
    for sample in bad {
        let error = node.record(sample).unwrap_err();
        assert!(matches!(error, Error::Cluster(ClusterError::InvalidSample { .. })), "{sample:?}");
    }
    assert_eq!((node.delivery(), node.throughput(), node.latency()), (Some(0.5), Some(3.0), None));
    assert_eq!((node.last_update(), node.gpu_used_bytes()), (before, 0));
    assert_eq!(
        node.record(good.delivery(f64::NAN)).unwrap_err().to_string(),
        r#"delivery for node "a" is NaN, expected from 0 to 1"#
    );
}

#[test]
fn extreme_samples_stay_finite() {
    let (time, cluster, node) = one_node(Cluster::builder().quantiles(true).phi_accrual(8.0));
    let last = time.clock().now() + Duration::MAX;
    for _ in 0..2 {
        node.record(Sample::heartbeat().at(last).latency(Duration::MAX).throughput(f64::MAX))
            .unwrap();
    }
    assert_eq!(node.throughput(), Some(f64::MAX));
    assert_eq!(node.latency_quantile(0.5), Some(Duration::from_nanos(u64::MAX)));
    assert_eq!(cluster.sweep(), []);
}

#[test]
fn times_only_move_forward_and_only_heartbeats_are_signs_of_life() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let start = cluster.clock().now();
    time.advance(ms(300));
    node.heartbeat().unwrap();
    node.record(Sample::heartbeat().at(start + ms(100)).latency(ms(1))).unwrap();
    assert_eq!((node.last_heartbeat(), node.latency().unwrap().count), (start + ms(300), 1));
    time.advance(ms(200));
    node.record(Sample::observed().throughput(1.0)).unwrap();
    node.record(Sample::observed().at(start)).unwrap();
    assert_eq!((node.last_heartbeat(), node.last_update()), (start + ms(300), start + ms(500)));
}

#[test]
fn memory_and_layers_hold_the_last_value() {
    let (_, cluster, node) = one_node(Cluster::builder());
    assert_eq!(node.layers(), None);
    node.record(Sample::observed().gpu_used_bytes(20 * GIB).layers(0..12)).unwrap();
    assert_eq!((node.gpu_used_bytes(), node.gpu_available_bytes()), (20 * GIB, 4 * GIB));
    assert_eq!((node.layers(), cluster.census().gpu_available_bytes), (Some(0..12), 4 * GIB));
    node.record(Sample::observed().layers(5..5)).unwrap();
    assert_eq!(node.layers(), None);
}

#[test]
fn quantiles_are_within_a_sixteenth() {
    let mut random = fastrand::Rng::with_seed(2);
    let (_, _, node) = one_node(Cluster::builder().quantiles(true));
    assert_eq!(node.latency_quantile(0.5), None);
    let mut nanos: Vec<u64> = (0..5_000).map(|_| (random.f64() * 41.0).exp2() as u64).collect();
    for &sample in &nanos {
        node.record(Sample::observed().latency(Duration::from_nanos(sample))).unwrap();
    }
    nanos.sort_unstable();
    for q in (0..=100).map(|percent| f64::from(percent) / 100.0) {
        let exact = nanos[((5_000.0 * q).ceil() as usize).max(1) - 1];
        let found = node.latency_quantile(q).unwrap().as_nanos() as u64;
        assert!(found.abs_diff(exact) <= exact / 16, "{q}: {found} for {exact}");
    }
    assert_eq!((node.latency_quantile(1.5), node.latency_quantile(f64::NAN)), (None, None));

    let (_, _, without) = one_node(Cluster::builder());
    without.record(Sample::observed().latency(ms(1))).unwrap();
    assert_eq!(without.latency_quantile(0.5), None);
}

#[test]
fn a_node_that_registers_again_leaves_its_old_handle_powerless() {
    let (_, cluster, old) = one_node(Cluster::builder());
    old.record(Sample::observed().latency(ms(9))).unwrap();
    let spec = NodeSpec::new().gpu_name("H100").compute_capability(9, 0).gpu_memory_bytes(80 * GIB);
    let new = cluster.register("a", spec.label("rack", "1").label("rack", "2")).unwrap();

    let refused = [old.heartbeat(), old.record(Sample::observed().gpu_used_bytes(GIB)), old.fail()];
    for result in refused {
        assert!(matches!(result, Err(Error::Cluster(ClusterError::Removed { .. }))));
    }
    assert!(old.is_removed() && !old.remove() && old.id() != new.id());
    assert_eq!(
        (old.status(), new.status(), new.latency()),
        (NodeStatus::Failed, NodeStatus::Active, None)
    );
    assert_eq!((cluster.nodes(), cluster.census().gpu_available_bytes), (vec![new], 80 * GIB));

    let found = cluster.find("a").unwrap();
    assert_eq!(found.spec().find_label("rack"), Some("2"));
    assert_eq!(found.spec().compute_capability, Some((9, 0)));
    assert!(found.remove() && found.is_removed() && !cluster.remove("a"));
}

#[test]
fn bad_settings_and_specs_are_refused_by_name() {
    let name = |error| match error {
        Error::Setting { name, .. } => name,
        other => panic!("{other}"),
    };
    let new = Cluster::builder;
    for (builder, setting) in [
        (new().heartbeat_timeout(ms(0)), "heartbeat_timeout"),
        (new().sweep_interval(ms(0)), "sweep_interval"),
        (new().max_latency(ms(0)), "max_latency"),
        (new().max_silence(ms(0)), "max_silence"),
        (new().min_delivery(f64::NAN), "min_delivery"),
        (new().smoothing(0.0), "smoothing"),
        (new().hysteresis(1.0), "hysteresis"),
        (new().phi_accrual(f64::NAN), "phi_accrual"),
        (new().event_capacity(0), "event_capacity"),
    ] {
        assert_eq!(name(builder.build().unwrap_err()), setting);
    }
    let (_, cluster, node) = one_node(new());
    for (node, spec, setting) in [
        ("", NodeSpec::new(), "name"),
        ("a", NodeSpec::new().gpu_memory_bytes(1 << 48), "gpu_memory_bytes"),
        ("a", NodeSpec::new().heartbeat_timeout(ms(0)), "heartbeat_timeout"),
    ] {
        assert_eq!(name(cluster.register(node, spec).unwrap_err()), setting);
    }
    assert_eq!(cluster.nodes(), [node]);
}

#[test]
fn no_sample_is_lost_between_threads() {
    let (_, _, node) = one_node(Cluster::builder());
    thread::scope(|scope| {
        for millis in 1..=4 {
            let (node, sample) = (&node, Sample::heartbeat().latency(ms(millis)));
            scope.spawn(move || (0..25_000).for_each(|_| node.record(sample).unwrap()));
        }
    });
    let latency = node.latency().unwrap();
    assert_eq!((latency.count, latency.min, latency.max), (100_000, ms(1), ms(4)));
}

#[test]
fn hot_paths_do_not_allocate() {
    let (time, cluster, node) = one_node(Cluster::builder().quantiles(true).phi_accrual(8.0));
    let column = cluster.add_column("own", 0_u64).unwrap();
    time.advance(ms(6_000));
    assert_eq!(cluster.sweep().len(), 1);
    let sample = Sample::heartbeat().latency(ms(1)).delivery(1.0).throughput(1.0);
    let count = allocations::during(|| {
        for _ in 0..3 {
            time.advance(ms(1));
            node.record(sample.gpu_used_bytes(GIB).layers(1..2)).unwrap();
            column.add(node.row(), 1).unwrap();
        }
        assert_eq!(column.scan(&cluster.roster()).unwrap().sum::<u64>(), 3);
        assert_eq!((node.status(), cluster.census().active), (NodeStatus::Active, 1));
        assert_eq!(cluster.memory().gpu_available_bytes, 23 * GIB);
        assert_eq!(cluster.last_view().roster().len(), 1);
    });
    assert_eq!(count, 0);
}
