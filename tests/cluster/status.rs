use paceline::clock::ManualClock;
use paceline::cluster::NodeStatus::{Active, Degraded, Failed};
use paceline::cluster::{Cause, Cluster, ClusterBuilder, NodeSpec, NodeStatus, Sample};

use crate::{ms, one_node};

/// Advances the time, sweeps, and gives the changes.
fn after(time: &ManualClock, cluster: &Cluster, millis: u64) -> Vec<(NodeStatus, Cause)> {
    time.advance(ms(millis));
    cluster.sweep().iter().map(|event| (event.status(), event.cause())).collect()
}

#[test]
fn silence_fails_a_node_and_a_heartbeat_brings_it_back() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let start = node.last_heartbeat();
    assert_eq!(after(&time, &cluster, 5_000), []);
    assert_eq!(after(&time, &cluster, 1), [(Failed, Cause::Timeout)]);
    assert_eq!(after(&time, &cluster, 1_000), []);

    node.record(Sample::heartbeat().at(start)).unwrap();
    node.record(Sample::observed().latency(ms(1))).unwrap();
    assert_eq!(node.status(), Failed);
    node.heartbeat().unwrap();
    assert_eq!((node.status(), cluster.census().active), (Active, 1));
    assert_eq!(after(&time, &cluster, 0), [(Active, Cause::Heartbeat)]);
    assert_eq!(after(&time, &cluster, 0), []);
}

#[test]
fn a_timeout_of_its_own_overrides_the_clusters() {
    let (time, cluster, usual) = one_node(Cluster::builder().heartbeat_timeout(ms(2_000)));
    let [short, long] = [100, 9_000].map(|millis| {
        let spec = NodeSpec::new().heartbeat_timeout(ms(millis));
        cluster.register(&millis.to_string(), spec).unwrap()
    });
    after(&time, &cluster, 101);
    assert_eq!(cluster.nodes_with(Failed), [short]);
    after(&time, &cluster, 1_900);
    assert_eq!((usual.status(), cluster.nodes_with(Active)), (Failed, vec![long]));
}

#[test]
fn a_node_failed_by_hand_stays_failed_until_recovered() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let mut events = cluster.events();
    node.recover().unwrap();
    node.fail().unwrap();
    node.fail().unwrap();
    time.advance(ms(1));
    node.heartbeat().unwrap();
    assert_eq!((after(&time, &cluster, 60_000), node.status()), (vec![], Failed));
    node.recover().unwrap();
    assert_eq!((after(&time, &cluster, 5_000), node.status()), (vec![], Active));
    let seen: Vec<_> = events.try_iter().map(|event| event.to_string()).collect();
    assert_eq!(seen, ["a: active -> failed (by hand)", "a: failed -> active (by hand)"]);
}

#[test]
fn failing_a_silent_node_by_hand_keeps_it_from_returning() {
    let (time, cluster, node) = one_node(Cluster::builder());
    after(&time, &cluster, 6_000);
    let mut events = cluster.events();
    node.fail().unwrap();
    node.heartbeat().unwrap();
    assert_eq!(
        (after(&time, &cluster, 0), node.status(), events.try_wait()),
        (vec![], Failed, None)
    );
}

#[test]
fn limits_degrade_with_hysteresis() {
    let builder = || Cluster::builder().smoothing(1.0).max_latency(ms(100)).min_delivery(0.9);
    let statuses = |builder, samples: [Sample; 4], cause| {
        let (_, cluster, node) = one_node(builder);
        let mut events = cluster.events();
        let statuses = samples.map(|sample| {
            node.record(sample).unwrap();
            cluster.sweep();
            node.status()
        });
        assert_eq!(events.try_wait().unwrap().cause(), cause);
        assert_eq!(events.try_wait().unwrap().cause(), Cause::WithinLimits);
        statuses
    };
    let latencies = [100, 101, 81, 79].map(|millis| Sample::observed().latency(ms(millis)));
    let deliveries = [0.9, 0.89, 0.915, 0.925].map(|ratio| Sample::observed().delivery(ratio));
    for (samples, cause) in [(latencies, Cause::Latency), (deliveries, Cause::Delivery)] {
        assert_eq!(statuses(builder(), samples, cause), [Active, Degraded, Degraded, Active]);
        let at_once = statuses(builder().hysteresis(0.0), samples, cause);
        assert_eq!(at_once, [Active, Degraded, Active, Active]);
    }
}

#[test]
fn a_late_node_degrades_before_it_fails() {
    let (time, cluster, node) = one_node(Cluster::builder().max_silence(ms(2_000)));
    assert_eq!(after(&time, &cluster, 2_001), [(Degraded, Cause::Silence)]);
    node.heartbeat().unwrap();
    assert_eq!(after(&time, &cluster, 1_700), []);
    node.heartbeat().unwrap();
    assert_eq!(after(&time, &cluster, 0), [(Active, Cause::WithinLimits)]);
    assert_eq!(after(&time, &cluster, 3_000), [(Degraded, Cause::Silence)]);
    assert_eq!(after(&time, &cluster, 3_000), [(Failed, Cause::Timeout)]);
}

#[test]
fn a_pause_of_the_whole_process_fails_nobody() {
    let builder = Cluster::builder().sweep_interval(ms(1_000)).max_silence(ms(3_000));
    let (time, cluster, node) = one_node(builder);
    let hasty = cluster.register("hasty", NodeSpec::new().heartbeat_timeout(ms(500))).unwrap();
    for _ in 0..5 {
        assert_eq!(after(&time, &cluster, 30_000), []);
        assert_eq!(after(&time, &cluster, 0), []);
        node.heartbeat().unwrap();
        hasty.heartbeat().unwrap();
    }
}

#[test]
fn a_sweep_by_hand_allows_for_pauses_while_any_sweeper_runs() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let [first, second] = [(); 2].map(|()| {
        time.advance(ms(1));
        let sweeper = cluster.start_sweeper().unwrap();
        // Its next sweep is then a second away, so the one by hand finds the pause.
        while cluster.last_view().time() != time.clock().now() {
            std::thread::yield_now();
        }
        sweeper
    });
    drop(first);
    assert_eq!(after(&time, &cluster, 30_000), []);
    drop(second);
    after(&time, &cluster, 30_000);
    assert_eq!(node.status(), Failed);
}

#[test]
fn a_node_that_died_in_a_pause_fails_a_timeout_later() {
    let (time, cluster, _) = one_node(Cluster::builder().sweep_interval(ms(1_000)));
    after(&time, &cluster, 30_000);
    assert_eq!((1..9).find(|_| !after(&time, &cluster, 1_000).is_empty()), Some(5));
}

#[test]
fn a_dead_node_fails_although_every_sweep_is_late() {
    for (interval, gap, sweeps) in [(1_000, 30_000, 4), (1_000, 2_500, 4), (10, 30_000, 10)] {
        let (time, cluster, dead) = one_node(Cluster::builder().sweep_interval(ms(interval)));
        let alive = cluster.register("alive", NodeSpec::new()).unwrap();
        let failed_at = (1..20).find(|_| {
            alive.heartbeat().unwrap();
            !after(&time, &cluster, gap).is_empty()
        });
        assert_eq!((failed_at, cluster.nodes_with(Failed)), (Some(sweeps), vec![dead]));
    }
}

/// The silence, in steps of 100 ms, that fails a node which has beaten at these intervals.
fn tolerated(builder: ClusterBuilder, intervals: &[u64]) -> u64 {
    let (time, cluster, node) = one_node(builder);
    for &interval in intervals {
        time.advance(ms(interval));
        node.heartbeat().unwrap();
    }
    (1..1_000).find(|_| !after(&time, &cluster, 100).is_empty()).unwrap() * 100
}

#[test]
fn phi_accrual_follows_each_nodes_rhythm() {
    let (phi, jittery) = (|| Cluster::builder().phi_accrual(8.0), [500, 3_500].repeat(20));
    // The mean, plus 5.61 deviations of at least a quarter of it.
    assert_eq!(tolerated(phi(), &[1_000; 40]), 2_500);
    assert_eq!(tolerated(phi(), &jittery), 10_500);
    assert_eq!(tolerated(phi().phi_accrual(3.0), &jittery), 6_700);
    assert_eq!(tolerated(phi(), &[1_000; 3]), 5_100);
    assert_eq!(tolerated(Cluster::builder(), &jittery), 5_100);
}

#[test]
fn phi_accrual_does_not_learn_from_an_outage() {
    let (time, cluster, node) = one_node(Cluster::builder().phi_accrual(8.0));
    for millis in [1_000; 10].into_iter().chain([600_000, 1_000]) {
        after(&time, &cluster, millis);
        node.heartbeat().unwrap();
    }
    assert_eq!(after(&time, &cluster, 2_500), [(Failed, Cause::Timeout)]);
}
