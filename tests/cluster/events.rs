use std::collections::HashMap;
use std::thread;

use paceline::cluster::{Cluster, NodeSpec, NodeStatus};

use crate::{ms, one_node};

#[test]
fn each_follower_gets_each_event_once_from_when_it_began() {
    let (time, cluster, node) = one_node(Cluster::builder());
    let mut early = cluster.events();
    time.advance(ms(6_000));
    let swept = cluster.sweep();
    let mut late = cluster.events();
    node.recover().unwrap();

    let first = early.try_wait().unwrap();
    assert_eq!((first.node_id(), first.time()), (node.id(), cluster.clock().now()));
    assert_eq!(swept, [first]);
    assert_eq!(Vec::from_iter(late.try_iter()), [early.try_wait().unwrap()]);
    assert_eq!((early.try_wait(), early.wait(ms(1)).ok(), early.missed()), (None, None, 0));
}

#[test]
fn a_follower_that_falls_behind_counts_what_it_missed() {
    let (_, cluster, node) = one_node(Cluster::builder().event_capacity(4));
    let mut events = cluster.events();
    for _ in 0..5 {
        node.fail().unwrap();
        node.recover().unwrap();
    }
    assert_eq!((events.try_iter().count(), events.missed()), (4, 6));
}

#[test]
fn one_sweep_may_exceed_the_capacity() {
    let (time, cluster, node) = one_node(Cluster::builder().event_capacity(4));
    for name in 0..99 {
        cluster.register(&name.to_string(), NodeSpec::new()).unwrap();
    }
    let mut events = cluster.events();
    time.advance(ms(6_000));
    cluster.sweep();
    node.recover().unwrap();
    assert_eq!(events.try_iter().count(), 101);
}

#[test]
fn racing_sweeps_beats_and_hands_leave_an_unbroken_chain() {
    let (time, cluster, _) = one_node(Cluster::builder().event_capacity(usize::MAX));
    cluster.register("b", NodeSpec::new()).unwrap();
    let (nodes, mut events) = (cluster.nodes(), cluster.events());
    thread::scope(|scope| {
        for seed in 0..4 {
            let (time, cluster, nodes) = (&time, &cluster, &nodes);
            scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..2_000 {
                    let node = &nodes[random.usize(0..2)];
                    match random.u8(0..8) {
                        0 => node.fail().unwrap(),
                        1 | 2 => node.recover().unwrap(),
                        3 | 4 => node.heartbeat().unwrap(),
                        5 => time.advance(ms(4_000)),
                        _ => drop(cluster.sweep()),
                    }
                }
            });
        }
    });
    cluster.sweep();
    let mut followed: HashMap<_, _> =
        nodes.iter().map(|it| (it.id(), NodeStatus::Active)).collect();
    for event in events.try_iter() {
        assert_ne!(event.previous(), event.status());
        assert_eq!(followed.insert(event.node_id(), event.status()), Some(event.previous()));
    }
    assert!(nodes.iter().all(|node| followed[&node.id()] == node.status()));
    assert_eq!(cluster.census().failed, cluster.nodes_with(NodeStatus::Failed).len());
}

#[test]
fn the_background_sweeper_fails_a_node_and_stops_when_dropped() {
    let cluster = Cluster::builder().heartbeat_timeout(ms(10)).build().unwrap();
    cluster.register("a", NodeSpec::new()).unwrap();
    let (mut events, sweeper) = (cluster.events(), cluster.start_sweeper().unwrap());
    assert_eq!(events.wait(ms(60_000)).unwrap().status(), NodeStatus::Failed);
    drop(sweeper);
    let last = cluster.last_view().time();
    cluster.register("b", NodeSpec::new()).unwrap();
    assert_eq!((events.wait(ms(50)).ok(), cluster.last_view().time()), (None, last));

    // Dropping does not wait for the next sweep.
    let idle = Cluster::builder().sweep_interval(ms(u64::MAX)).build().unwrap();
    drop(idle.start_sweeper().unwrap());
}
