//! Under a cap on memory, a size takes memory as it is used, or is refused.

use std::time::Duration;

use paceline::Error;
use paceline::cluster::{Cluster, NodeSpec};
use paceline::collective::{Group, Topology};
use paceline::monitor::Monitor;
use paceline::params::Store;
use paceline::pod::{Mode, Pod};
use paceline::shards::Shards;

use crate::{alone, store};

/// Runs `body` in a process of its own, with 2 GB of address space.
fn capped(body: impl FnOnce()) {
    alone(|| {
        let cap = libc::rlimit { rlim_cur: 2_000_000_000, rlim_max: 2_000_000_000 };
        // SAFETY: it only reads `cap`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &cap) }, 0);
        body();
    });
}

#[test]
fn mailboxes_that_do_not_fit_are_refused() {
    capped(|| {
        let ring = |ranks| Group::builder(Topology::ring(ranks).unwrap());
        let many = ring(256).mailbox_capacity(65_536).build();
        assert!(matches!(many, Err(Error::OutOfMemory { .. })));
        let large = ring(2).mailbox_capacity(65_536).payload::<[u8; 8192]>().build();
        assert!(matches!(large, Err(Error::OutOfMemory { .. })));
        assert_eq!(ring(256).build().unwrap().1.len(), 256);
    });
}

#[test]
fn the_largest_limits_take_memory_only_as_it_is_used() {
    capped(|| {
        let cluster = Cluster::builder().event_capacity(usize::MAX).build().unwrap();
        cluster.register("node", NodeSpec::new()).unwrap().fail().unwrap();
        let monitor = Monitor::builder().store(&store()).cluster(&cluster).interval(None);
        let monitor = monitor.max_history_bytes(usize::MAX).retention(Duration::from_secs(1 << 40));
        monitor.build().unwrap().sample();
        assert_eq!(Group::builder(Topology::mesh(256).unwrap()).build().unwrap().1.len(), 256);
    });
}

#[test]
fn lists_of_indices_that_do_not_fit_are_refused() {
    capped(|| {
        let shards = Shards::of_lists([0..1 << 31, 1 << 31..1 << 32]);
        assert!(matches!(Pod::builder(&store(), shards).build(), Err(Error::OutOfMemory { .. })));
    });
}

#[test]
fn a_pod_whose_step_does_not_fit_ends_at_once_and_names_memory() {
    capped(|| {
        let store = Store::builder().tensor("w", [1 << 24], vec![0.0; 1 << 24]).build().unwrap();
        let pod = Pod::builder(&store, Shards::builder(64).batch_size(1).workers(2));
        let pod = pod.mode(Mode::sync(64)).recovery_timeout(Duration::MAX).build().unwrap();
        let ended = pod.run(|worker| {
            while let Some(lease) = worker.take()? {
                worker.commit(lease)?;
            }
            Ok(())
        });
        let error = ended.unwrap_err().to_string();
        assert!(error.contains("ran out of memory") && error.contains("allocate"), "{error}");
    });
}
