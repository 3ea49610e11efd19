//! What has threads works in a forked child or refuses, and the parent never notices.

use std::collections::HashSet;
use std::sync::mpsc::channel;
use std::time::Duration;

use paceline::checkpoint::Folder;
use paceline::cluster::{Cluster, NodeSpec, NodeStatus};
use paceline::monitor::{Metric, Monitor, Sink};
use paceline::optim::Sgd;
use paceline::params::{Applier, Store};
use paceline::{Error, Threads};

use crate::{HANG, Pipe, alone, fork, names, store};

#[track_caller]
fn assert_forked<T>(result: paceline::Result<T>, name: &str) {
    let error = result.map(drop).unwrap_err();
    assert!(matches!(error, Error::Forked { .. }), "{error}");
    assert!(error.to_string().starts_with(&format!("the {name} belongs to the process")));
}

#[test]
fn helper_threads_start_again_in_a_child_and_in_its_child() {
    fn push(store: &Store) {
        store.push([("w", &vec![1.0; 1 << 16])]).unwrap();
        let expected = -(store.version() as f32);
        assert!(store.snapshot().get("w").unwrap().iter().all(|&it| it == expected));
    }
    alone(|| {
        let builder = Store::builder().tensor("w", [1 << 16], vec![0.0; 1 << 16]);
        let builder = builder.optimizer(Sgd::new(1.0)).threads(&Threads::new(3).unwrap());
        let mut store = Some(builder.build().unwrap());
        let starts_helpers = |store: &Store| {
            assert_eq!(names("/proc/self/task").len(), 1);
            (0..2).for_each(|_| push(store));
            assert_eq!(names("/proc/self/task").len(), 3);
        };
        push(store.as_ref().unwrap());
        fork(|| drop(store.take())).passes();
        let child = || {
            let store = store.take().unwrap();
            starts_helpers(&store);
            fork(|| starts_helpers(&store)).passes();
        };
        fork(child).passes();
        push(&store.unwrap());
    });
}

#[test]
fn an_applier_refuses_a_child_and_hands_its_buffer_back() {
    alone(|| {
        let (store, (release, held)) = (store(), channel::<()>());
        let (applier, buffer) = (Applier::new(&store).unwrap(), || store.new_gradients().unwrap());
        let ticket = applier.submit_with(buffer(), move |push| {
            held.recv().unwrap();
            push
        });
        let mut both = Some((applier, ticket.unwrap()));
        let child = || {
            let (applier, mut ticket) = both.take().unwrap();
            let refused = applier.submit(buffer()).unwrap_err();
            assert_forked(Err::<(), _>(refused.error), "applier");
            assert_forked(applier.flush(HANG), "applier");
            assert_forked(ticket.wait(HANG), "applier");
            let own = Applier::new(&store).unwrap();
            drop((applier, ticket));
            own.submit(refused.value).unwrap().wait(HANG).unwrap().outcome.unwrap();
        };
        fork(child).passes();
        release.send(()).unwrap();
        both.unwrap().1.wait(HANG).unwrap().outcome.unwrap();
        assert_eq!(store.version(), 1);
    });
}

#[test]
fn a_saver_refuses_a_child_that_was_forked_in_the_middle_of_a_save() {
    alone(|| {
        let (store, folder) = (store(), Folder::new("saves").every_versions(1));
        let pipes = std::sync::Arc::new([Pipe::new(), Pipe::new(), Pipe::new()]);
        let ([saving, go_on, ended], theirs) = (&*pipes, pipes.clone());
        let saver = folder.start_saver_with(&store, move |checkpoint| {
            theirs[0].send(0);
            theirs[1].receive();
            Ok(checkpoint)
        });
        let mut saver = Some(saver.unwrap());
        store.push([("w", &[1.0])]).unwrap();
        saving.receive();
        let child = fork(|| {
            let saver = saver.take().unwrap();
            assert_forked(saver.check(), "saver");
            assert_forked(saver.wait(HANG), "saver");
            assert_forked(saver.finish(), "saver");
            // The turn that the parent's thread had at the fork holds nothing up.
            ended.receive();
            folder.save(&crate::checkpoint()).unwrap();
        });
        go_on.send(0);
        saver.unwrap().wait(HANG).unwrap();
        ended.send(0);
        child.passes();
        assert_eq!(names("saves").len(), 2);
    });
}

#[test]
fn a_monitor_refuses_a_child_that_was_forked_in_the_middle_of_a_sample() {
    alone(|| {
        let ((entered, sampling), (release, held)) = (channel(), channel::<()>());
        let stuck = move || {
            if std::thread::current().name() == Some("paceline-monitor") {
                let _ = (entered.send(()), held.recv());
            }
            1.0
        };
        let builder = Monitor::builder().store(&store()).custom("stuck", "", stuck);
        let builder = builder.sink(Sink::log()).interval(Duration::from_millis(20));
        let mut monitor = Some(builder.build().unwrap());
        sampling.recv_timeout(HANG).unwrap();
        let child = || {
            let monitor = monitor.take().unwrap();
            monitor.sample();
            assert!(monitor.report().overall.is_none());
            assert_forked(monitor.latest(Metric::Version), "monitor");
            assert_forked(monitor.history(Metric::Version, ..), "monitor");
            assert_forked(monitor.history_of(Metric::Version, "", ..), "monitor");
            assert_forked(monitor.flush(HANG), "monitor");
        };
        fork(child).passes();
        drop(release);
        assert_eq!(monitor.unwrap().history(Metric::Version, ..).unwrap().max(), Some(0.0));
    });
}

#[test]
fn a_monitor_with_no_threads_works_in_a_child() {
    alone(|| {
        let store = store();
        let monitor = Monitor::builder().store(&store).interval(None).build().unwrap();
        let child = || {
            store.push([("w", &[1.0])]).unwrap();
            monitor.sample();
            assert_eq!(monitor.latest(Metric::Version).unwrap()[0].value, 1.0);
        };
        fork(child).passes();
    });
}

#[cfg(feature = "prometheus")]
#[test]
fn a_child_neither_ends_the_parents_page_nor_keeps_its_port() {
    use std::io::Write;
    alone(|| {
        let monitor = Monitor::builder().store(&store()).build().unwrap();
        let mut server = Some(monitor.serve("127.0.0.1:0").unwrap());
        let address = server.as_ref().unwrap().address();
        let (dropped, end) = (Pipe::new(), Pipe::new());
        let child = fork(|| {
            assert_forked(monitor.serve("127.0.0.1:0"), "monitor");
            drop(server.take());
            dropped.send(0);
            end.receive();
        });
        dropped.receive();
        for _ in 0..2 {
            let mut stream = std::net::TcpStream::connect(address).unwrap();
            stream.set_read_timeout(Some(HANG)).unwrap();
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
            assert!(std::io::read_to_string(stream).unwrap().contains("paceline_store_version"));
        }
        drop(server);
        let again = monitor.serve(address);
        end.send(0);
        child.passes();
        drop(again.unwrap());
    });
}

#[test]
fn a_child_can_drop_the_sweeper_and_sweep_for_itself() {
    alone(|| {
        let time = paceline::clock::ManualClock::new();
        let cluster = Cluster::builder().clock(time.clock()).build().unwrap();
        let node = cluster.register("node", NodeSpec::new()).unwrap();
        let mut sweeper = Some(cluster.start_sweeper().unwrap());
        let child = || {
            drop(sweeper.take());
            time.advance(Duration::from_secs(60));
            cluster.sweep();
            assert_eq!(node.status(), NodeStatus::Failed);
            drop(cluster.start_sweeper().unwrap());
        };
        fork(child).passes();
        assert_eq!(node.status(), NodeStatus::Active);
    });
}

#[test]
fn siblings_make_different_incarnations_and_temporary_names() {
    alone(|| {
        let (inherited, made) = (store(), Pipe::new());
        let sibling = || {
            made.send(store().snapshot().incarnation());
            inherited.restore(inherited.to_builder()).unwrap();
            made.send(inherited.snapshot().incarnation());
            (0..20).for_each(|_| paceline::checkpoint::save(&inherited, "file").unwrap());
        };
        [fork(sibling), fork(sibling), fork(sibling)].into_iter().for_each(|it| it.passes());
        assert_eq!(HashSet::<u64>::from_iter((0..6).map(|_| made.receive())).len(), 6);
        assert_eq!(names("."), ["file"]);
    });
}
