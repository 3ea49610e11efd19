//! Structures that last for the whole soak, and a round that leaves each as full as it found it.
//!
//! Every name is new, so that nothing kept by name goes unseen.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec, Sample};
use paceline::monitor::Monitor;
use paceline::optim::AdamW;
use paceline::params::{Snapshot, Store};
use paceline::pod::{self, FailureKind, Mode, Pod, Task};
use paceline::scheduler::{DeviceSpec, Fleet, Job, Policy, Scheduler};
use paceline::shards::{self, Shards, ShardsBuilder};

use crate::run::Run;

/// The snapshots that are kept at any time.
const KEPT: usize = 8;
/// Longer than any soak, so that a starved machine fails no worker.
const PATIENCE: Duration = Duration::from_secs(1 << 20);

pub struct World {
    cluster: Cluster,
    scheduler: Scheduler<Vec<u8>>,
    store: Store,
    snapshots: Mutex<VecDeque<Snapshot>>,
    shards: Shards,
    pods: [Pod; 3],
    run: Run,
    /// Its clock gains a second a sample, so the history is full within the warm-up.
    monitor: (Monitor, ManualClock),
    /// Workers that stay while the others come and go.
    _residents: Mutex<[pod::Worker; 3]>,
}

fn store() -> Store {
    let builder = Store::builder().optimizer(AdamW::new(1e-3));
    builder.tensor("a", [64], [0.0; 64]).tensor("b", [8], [0.0; 8]).build().unwrap()
}

/// Short epochs without end.
fn endless() -> ShardsBuilder {
    Shards::builder(100).batch_size(2).epochs(1 << 40).workers(2).lease_timeout(PATIENCE)
}

impl World {
    pub fn new() -> Self {
        let pods = [Mode::asynchronous(), Mode::sync(3), Mode::bulk(2)].map(|mode| {
            let devices = [(); 2].map(|()| DeviceSpec::new());
            Pod::builder(&store(), endless()).mode(mode).devices(devices).build().unwrap()
        });
        let fleet = Fleet::builder().policy(Policy::predictive()).build().unwrap();
        fleet.register("resident", DeviceSpec::new()).unwrap();
        let cluster = Cluster::builder().quantiles(true).phi_accrual(8.0).build().unwrap();
        let (store, time) = (store(), ManualClock::new());
        let monitor =
            Monitor::builder().pod(&pods[0]).store(&store).cluster(&cluster).fleet(&fleet);
        let monitor = monitor.clock(time.clock()).interval(None).retention(Duration::from_secs(8));
        Self {
            monitor: (monitor.build().unwrap(), time),
            cluster,
            scheduler: Scheduler::new(&fleet),
            store,
            snapshots: Mutex::default(),
            shards: endless().build().unwrap(),
            _residents: Mutex::new(pods.each_ref().map(|pod| pod.join(2).unwrap())),
            pods,
            run: Run::new(endless()),
        }
    }

    /// Round `number` of thread 0 or 1.
    pub fn round(&self, thread: usize, number: u64) {
        let name = format!("{thread}-{number:012}");
        self.nodes_and_jobs(&name, number);
        self.snapshots(&name, (thread as u64, number));
        lease(&self.shards.join(thread).unwrap());
        train(&self.pods[number as usize % self.pods.len()], thread);
        self.run.round(thread, number);
        if number % 100 == 99 {
            whole_run();
        }
    }

    fn nodes_and_jobs(&self, name: &str, number: u64) {
        let Self { cluster, scheduler, monitor: (monitor, time), .. } = self;
        let mut events = cluster.events();
        cluster.register(name, NodeSpec::new()).unwrap();
        let node = cluster.register(name, NodeSpec::new().label("rack", name)).unwrap();
        node.record(Sample::heartbeat().latency(Duration::from_micros(number))).unwrap();
        scheduler.fleet().register(name, DeviceSpec::new().node(&node)).unwrap();

        let submit = |size| scheduler.submit(Job::new(vec![0; 100]).size(size)).unwrap();
        let tickets = [1, 2, 3, 4].map(|kind| submit(kind << (number % 40)));
        tickets[0].cancel();
        drop(scheduler.try_take());
        let lost = scheduler.try_take();
        node.fail().unwrap();
        scheduler.sweep();
        drop(lost);
        node.recover().unwrap();
        scheduler.try_take().into_iter().for_each(|it| it.reject());
        std::iter::from_fn(|| scheduler.try_take()).for_each(|it| _ = it.finish());

        cluster.sweep();
        time.advance(Duration::from_secs(1));
        monitor.sample();
        assert!(events.try_iter().count() >= 2);
        assert!(scheduler.fleet().remove(name) && node.remove());
    }

    fn snapshots(&self, name: &str, key: (u64, u64)) {
        let mut worker = self.store.worker(name).unwrap();
        worker.push([("b", &[0.5; 8])]).unwrap();
        worker.push([("b", &[f32::NAN; 8])]).unwrap_err();
        let snapshot = worker.pull().clone();
        worker.prepare().gradients([("a", &[0.5; 64])]).keys([key]).commit().unwrap();
        let mut kept = self.snapshots.lock().unwrap();
        kept.push_back(snapshot);
        if kept.len() > KEPT {
            kept.remove(key.1 as usize % KEPT);
        }
    }
}

/// Drops one lease and commits the next two.
fn lease(worker: &shards::Worker) {
    for commit in [false, true, true] {
        if let Poll::Ready(Some(lease)) = worker.try_take().unwrap()
            && commit
        {
            lease.commit().unwrap();
        }
    }
}

/// A worker joins, runs a job, drops a lease, commits three, and leaves.
fn train(pod: &Pod, rank: usize) {
    let mut worker = pod.join(rank).unwrap();
    pod.scheduler().submit(Job::new(Task::new(|_| Ok(())))).unwrap();
    for gradient in [None, Some(0.5), Some(0.5), Some(0.5)] {
        if let Poll::Ready(Some(mut lease)) = worker.try_take().unwrap()
            && let Some(gradient) = gradient
        {
            lease.gradients_mut().as_mut_slice().fill(gradient);
            worker.commit(lease).unwrap();
        }
    }
}

/// A pod from its start to its end, with threads of its own and a failure.
fn whole_run() {
    let shards = Shards::builder(8).batch_size(1).workers(2).lease_timeout(PATIENCE);
    let pod = Pod::builder(&store(), shards).mode(Mode::sync(2)).build().unwrap();
    let failed = pod.join(0).unwrap();
    pod.fail(0, FailureKind::Software, "a drill").unwrap();
    drop(failed);
    let work = |worker: &mut pod::Worker| {
        while let Some(lease) = worker.take()? {
            worker.commit(lease)?;
        }
        Ok(())
    };
    pod.run(work).unwrap();
}
