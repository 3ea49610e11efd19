//! Heartbeats, sweeps and the journal of status changes.

use std::cell::RefCell;
use std::time::Duration;

use loom::thread;
use paceline_loom::clock::ManualClock;
use paceline_loom::cluster::NodeStatus::{Active, Failed};
use paceline_loom::cluster::{Cluster, Node, NodeSpec, NodeStatus, Sample};

use crate::model;

/// A cluster whose one node, of 8 bytes, the next sweep would fail.
fn overdue() -> (ManualClock, Cluster, Node) {
    let time = ManualClock::new();
    let cluster = Cluster::builder().clock(time.clock()).smoothing(0.5).build().unwrap();
    let node = cluster.register("a", NodeSpec::new().gpu_memory_bytes(8)).unwrap();
    time.advance(Duration::from_secs(6));
    (time, cluster, node)
}

/// Runs `first` and `second` at once on that cluster. `check` gets the statuses of the events.
fn race(
    first: fn(&Cluster, &Node),
    second: fn(&Cluster, &Node),
    check: fn(&Cluster, &Node, &[NodeStatus]),
) {
    let setup = || {
        let (_, cluster, node) = overdue();
        (RefCell::new(cluster.events()), cluster, node)
    };
    crate::race(
        2,
        setup,
        move |(_, cluster, node)| first(cluster, node),
        move |(_, cluster, node)| second(cluster, node),
        move |(events, cluster, node), (), ()| {
            let statuses = Vec::from_iter(events.borrow_mut().try_iter().map(|it| it.status()));
            check(cluster, node, &statuses);
        },
    );
}

fn sweep(cluster: &Cluster, _: &Node) {
    cluster.sweep();
}

#[test]
fn heartbeat_against_the_sweep_that_would_fail_it() {
    race(
        |_, node| node.heartbeat().unwrap(),
        sweep,
        |cluster, node, events| {
            assert_eq!((node.status(), cluster.census().active), (Active, 1));
            // Either it never failed, or the next sweep tells of its return.
            assert_eq!(cluster.sweep().len(), events.len());
        },
    );
}

/// A node that was marked silent takes the slow way, as all do under phi accrual.
#[test]
fn a_returning_heartbeat_does_not_undo_a_removal() {
    crate::race(
        2,
        || {
            let (_, cluster, node) = overdue();
            cluster.sweep();
            node
        },
        |node| _ = node.heartbeat(),
        |node| node.remove(),
        |node, (), removed| assert!(removed && node.is_removed()),
    );
}

#[test]
fn two_sweeps_make_one_event() {
    race(sweep, sweep, |_, node, events| {
        assert_eq!((node.status(), events), (Failed, &[Failed][..]))
    });
}

#[test]
fn a_stalled_sweep_against_a_second_silence() {
    model(2, || {
        let (time, cluster, node) = overdue();
        let theirs = (cluster.clone(), node.clone());
        let other = thread::spawn(move || {
            theirs.1.heartbeat().unwrap();
            time.advance(Duration::from_secs(6));
            theirs.0.sweep();
        });
        cluster.sweep();
        other.join().unwrap();
        assert_eq!(cluster.census().failed, usize::from(node.status() == Failed));
    });
}

#[test]
fn a_late_verdict_against_a_recovery() {
    race(
        |_, node| node.fail().unwrap(),
        |_, node| node.recover().unwrap(),
        |cluster, node, events| {
            assert!(events == [Failed] || events == [Failed, Active]);
            assert_eq!(Some(&node.status()), events.last());
            assert_eq!(cluster.census().active, events.len() - 1);
        },
    );
}

#[test]
fn memory_against_a_change_of_status() {
    race(
        |_, node| node.record(Sample::observed().gpu_used_bytes(3)).unwrap(),
        |_, node| {
            node.fail().unwrap();
            node.recover().unwrap();
        },
        |cluster, _, _| {
            let census = cluster.census();
            assert_eq!((census.active, census.gpu_available_bytes), (1, 5));
        },
    );
}

#[test]
fn no_sample_is_lost() {
    race(
        |_, node| node.record(Sample::heartbeat().latency(Duration::from_nanos(10))).unwrap(),
        |_, node| {
            node.record(Sample::heartbeat().latency(Duration::from_nanos(30))).unwrap();
        },
        |_, node, _| {
            let it = node.latency().unwrap();
            let nanos = [it.min, it.average, it.max].map(|latency| latency.as_nanos());
            assert_eq!((nanos, it.count), ([10, 20, 30], 2));
        },
    );
}

#[test]
fn two_registrations_of_one_name() {
    model(2, || {
        let cluster = Cluster::new();
        let spec = |bytes| NodeSpec::new().gpu_memory_bytes(bytes);
        // Allocates the pages, whose races are the table's to check.
        cluster.register("warm", spec(0)).unwrap().remove();
        let theirs = cluster.clone();
        let other = thread::spawn(move || theirs.register("a", spec(1)).unwrap());
        let nodes = [cluster.register("a", spec(2)).unwrap(), other.join().unwrap()];
        let live: Vec<_> = nodes.into_iter().filter(|node| node.heartbeat().is_ok()).collect();
        assert_eq!((live.len(), &live), (1, &cluster.nodes()));
        assert_eq!(cluster.census().gpu_available_bytes, live[0].spec().gpu_memory_bytes);
    });
}

#[test]
fn no_delivery_is_lost() {
    race(
        |_, node| node.record(Sample::observed().delivery(0.0)).unwrap(),
        |_, node| node.record(Sample::observed().delivery(1.0)).unwrap(),
        |_, node, _| assert_eq!(node.delivery(), Some(0.5)),
    );
}

#[test]
fn a_latency_covers_the_samples_that_it_counts() {
    race(
        |_, node| {
            for nanos in [10, 30] {
                node.record(Sample::observed().latency(Duration::from_nanos(nanos))).unwrap();
            }
        },
        |_, node| {
            let seen = node.latency().map(|it| (it.count, it.min.as_nanos(), it.max.as_nanos()));
            assert!(matches!(seen, None | Some((1, 10, 10 | 30) | (2, 10, 30))), "{seen:?}");
        },
        |_, node, _| assert_eq!(node.latency().unwrap().count, 2),
    );
}

#[test]
fn a_heartbeat_does_not_undo_a_removal() {
    race(
        |_, node| drop(node.heartbeat()),
        |_, node| assert!(node.remove()),
        |_, node, _| assert!(node.is_removed()),
    );
}

#[test]
fn a_late_refresh_never_hides_a_failure() {
    race(
        |_, node| node.record(Sample::observed().gpu_used_bytes(3)).unwrap(),
        |cluster, node| {
            node.fail().unwrap();
            assert_eq!(cluster.census().failed, 1);
        },
        |cluster, _, _| assert_eq!(cluster.census().failed, 1),
    );
}

#[test]
fn an_event_shows_in_the_status() {
    race(
        |_, node| node.fail().unwrap(),
        |cluster, node| assert!(cluster.events().try_wait().is_none() || node.status() == Failed),
        |_, _, events| assert_eq!(events, [Failed]),
    );
}

#[test]
fn a_recovered_node_shows_its_new_heartbeat() {
    let failed = || {
        let (_, cluster, node) = overdue();
        node.fail().unwrap();
        (cluster.clock().now(), node)
    };
    crate::race(
        2,
        failed,
        |(_, node)| node.recover().unwrap(),
        |(now, node)| node.status() == Failed || node.last_heartbeat() == *now,
        |_, (), in_order| assert!(in_order),
    );
}
