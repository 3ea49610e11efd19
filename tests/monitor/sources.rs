//! Each metric has the value of what it measures.

use paceline::collective::{Group, LinkStatus, Reduce, Topology};
use paceline::pod::FailureKind;
use paceline::scheduler::{DeviceStatus, Job};

use super::*;

#[track_caller]
fn expect<const N: usize>(rig: &Rig, subject: &str, values: [(Metric, f64); N]) {
    for (metric, value) in values {
        let sampled = rig.value(metric, subject);
        assert!(sampled.is_some_and(|it| (it - value).abs() < 1e-6), "{metric} is {sampled:?}");
    }
}

#[test]
fn a_store_and_its_workers() {
    let store = Store::builder().tensor("a", [], [0.0]).tensor("b", [], [0.0]).build().unwrap();
    let rig = Rig::new(Monitor::builder().store(&store));
    assert_eq!(rig.value(Metric::GradNorm, ""), None);
    let mut worker = store.worker("w").unwrap();
    worker.pull();
    worker.push([("a", &[30.0]), ("b", &[40.0])]).unwrap();
    worker.push([("a", &[3.0]), ("b", &[4.0])]).unwrap();
    store.push([("a", &[f32::NAN])]).unwrap_err();
    rig.tick();
    let memory = store.stats().memory;
    let bytes = memory.live_bytes + memory.pooled_bytes + memory.pinned_bytes;
    expect(&rig, "", [(Metric::Version, 2.0), (Metric::Pushes, 2.0), (Metric::Pulls, 1.0)]);
    expect(&rig, "", [(Metric::RefusedPushes, 1.0), (Metric::DuplicatePushes, 0.0)]);
    expect(&rig, "", [(Metric::MeanStaleness, 0.5), (Metric::StoreMemoryBytes, bytes as f64)]);
    expect(&rig, "", [(Metric::LearningRate, store.learning_rate())]);
    expect(&rig, "w", [(Metric::StoreWorkerPushes, 2.0), (Metric::StoreWorkerLag, 2.0)]);
    // A spike between two samples is seen, once.
    expect(&rig, "", [(Metric::GradNorm, 50.0)]);
    rig.tick();
    expect(&rig, "", [(Metric::GradNorm, 5.0)]);
}

#[test]
fn nodes() {
    let time = ManualClock::new();
    let cluster = Cluster::builder().clock(time.clock()).max_latency(SECOND).build().unwrap();
    let spec = || NodeSpec::new().gpu_memory_bytes(100);
    let [slow, dead, ..] =
        ["slow", "dead", "a", "b"].map(|it| cluster.register(it, spec()).unwrap());
    let rig = Rig::on(&time, Monitor::builder().cluster(&cluster));
    let sample = Sample::heartbeat().latency(2 * SECOND).delivery(0.75).throughput(7.0);
    slow.record(sample.gpu_used_bytes(40)).unwrap();
    dead.record(Sample::observed().gpu_used_bytes(100)).unwrap();
    dead.fail().unwrap();
    cluster.sweep();
    rig.tick();
    expect(&rig, "", [(Metric::ActiveNodes, 2.0), (Metric::DegradedNodes, 1.0)]);
    expect(&rig, "", [(Metric::FailedNodes, 1.0), (Metric::MemoryPressure, 0.4)]);
    expect(&rig, "slow", [(Metric::NodeUp, 1.0), (Metric::NodeSilenceSeconds, 1.0)]);
    expect(&rig, "slow", [(Metric::NodeLatencySeconds, 2.0), (Metric::NodeDelivery, 0.75)]);
    expect(&rig, "slow", [(Metric::NodeThroughput, 7.0), (Metric::NodeGpuMemoryRatio, 0.4)]);
    expect(&rig, "dead", [(Metric::NodeUp, 0.0)]);
}

#[test]
fn devices() {
    let time = ManualClock::new();
    let fleet = Fleet::builder().clock(time.clock()).build().unwrap();
    let device = fleet.register("d", DeviceSpec::new().memory_bytes(1024)).unwrap();
    let rig = Rig::on(&time, Monitor::builder().fleet(&fleet));
    (0..10).for_each(|_| rig.tick());
    let place = || fleet.place(&Job::new(()).memory_bytes(256)).unwrap();
    (0..3).for_each(|_| _ = place().finish());
    place().fail();
    time.advance(SECOND);
    let _held = place();
    rig.tick();
    expect(&rig, "d", [(Metric::DeviceUtilization, 0.5), (Metric::DeviceFailedJobsRatio, 0.25)]);
    expect(&rig, "d", [(Metric::DeviceUp, 1.0), (Metric::DeviceJobs, 1.0)]);
    expect(&rig, "d", [(Metric::DeviceMemoryRatio, 0.25)]);
    assert_eq!(rig.value(Metric::DeviceTemperatureCelsius, "d"), None);

    let readings = Telemetry::new().utilization(0.9).memory_used_bytes(512).errors(3);
    device.record(readings.temperature_celsius(70.0).power_watts(200.0)).unwrap();
    rig.tick();
    expect(&rig, "d", [(Metric::DeviceUtilization, 0.9), (Metric::DeviceMemoryRatio, 0.5)]);
    expect(&rig, "d", [(Metric::DeviceErrors, 3.0), (Metric::DeviceFailedJobsRatio, 0.25)]);
    expect(
        &rig,
        "d",
        [(Metric::DeviceTemperatureCelsius, 70.0), (Metric::DevicePowerWatts, 200.0)],
    );
    device.set_status(DeviceStatus::Offline).unwrap();
    rig.tick();
    expect(&rig, "d", [(Metric::DeviceUp, 0.0)]);
    assert_eq!(rig.value(Metric::MemoryPressure, ""), None);
}

#[test]
fn links() {
    let (group, members) = Group::builder(Topology::ring(3).unwrap()).build().unwrap();
    let rig = Rig::new(Monitor::builder().group(&group));
    let _members = std::thread::scope(|scope| {
        let threads = members.into_iter().map(|mut member| {
            scope.spawn(|| {
                member.all_reduce(&mut [1.0; 300], Reduce::Sum).map(drop).map(|()| member)
            })
        });
        let threads: Vec<_> = threads.collect();
        threads.into_iter().map(|it| it.join().unwrap().unwrap()).collect::<Vec<_>>()
    });
    group.set_link_status(1, 2, LinkStatus::Maintenance).unwrap();
    rig.tick();
    expect(&rig, "0>1", [(Metric::LinkUp, 1.0)]);
    expect(&rig, "2>1", [(Metric::LinkUp, 0.0)]);
    let link = group.links().into_iter().find(|link| link.bytes > 0).unwrap();
    let (name, latency) = (format!("{}>{}", link.from, link.to), link.latency.unwrap());
    expect(&rig, &name, [(Metric::LinkBytes, link.bytes as f64)]);
    expect(&rig, &name, [(Metric::LinkLatencySeconds, latency.as_secs_f64())]);
}

#[test]
fn a_pod_with_its_store_and_cluster() {
    let time = ManualClock::new();
    let pod = pod(Mode::asynchronous(), 2, &time);
    let rig = Rig::on(&time, Monitor::builder().pod(&pod));
    let (mut worker, _other) = (pod.join(0).unwrap(), pod.join(1).unwrap());
    let lease = worker.take().unwrap().unwrap();
    time.advance(2 * SECOND);
    worker.commit(lease).unwrap();
    pod.fail(1, FailureKind::Memory, "staged").unwrap();
    rig.tick();
    expect(
        &rig,
        "",
        [(Metric::Batches, 1e5), (Metric::BatchesDone, 1.0), (Metric::WorkerFailures, 1.0)],
    );
    expect(&rig, "", [(Metric::Version, 1.0)]);
    expect(&rig, "worker-0", [(Metric::NodeUp, 1.0)]);
    expect(&rig, "0", [(Metric::WorkerUp, 1.0), (Metric::WorkerThroughput, 0.5)]);
    let [forward, idle] = [Phase::Forward, Phase::Idle].map(Metric::WorkerPhaseSeconds);
    expect(&rig, "0", [(forward, 2.0), (idle, 1.0)]);
    expect(&rig, "1", [(Metric::WorkerUp, 0.0)]);
    expect(&rig, "compute", [(Metric::TimeShare, 1.0)]);
}

#[test]
fn the_figures_that_a_pods_commits_report() {
    let time = ManualClock::new();
    let shards = Shards::builder(2).batch_size(1).epochs(2).clock(time.clock());
    let pod = Pod::builder(&store(), shards).sweep_interval(None).build().unwrap();
    let (rig, mut worker) = (Rig::on(&time, Monitor::builder().pod(&pod)), pod.join(0).unwrap());
    for loss in [9.0, 7.0, 3.0, 1.0] {
        let mut lease = worker.take().unwrap().unwrap();
        lease.split().2.figure("loss", loss).unwrap();
        worker.commit(lease).unwrap();
    }
    rig.tick();
    expect(&rig, "loss", [(Metric::FigureMean, 2.0), (Metric::FigureRecent, 5.0)]);
}

#[test]
fn a_custom_metric_that_panics_has_no_value_and_harms_no_other() {
    let broken = || std::panic::resume_unwind(Box::new(()));
    let rig = Rig::new(Monitor::builder().custom("broken", "A test's own", broken).custom(
        "loss",
        "A test's own",
        || 0.5,
    ));
    rig.tick();
    let [only] = &rig.monitor.latest(Metric::Custom).unwrap()[..] else { panic!("not one") };
    assert_eq!((&*only.subject, only.value, only.time), ("loss", 0.5, at(1)));
}
