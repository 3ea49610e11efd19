//! Real pods in simulated time, each held back by something else.

use std::task::Poll;

use paceline::pod::{Lease, Worker};

use super::*;

const TICK: Duration = Duration::from_millis(10);

struct Run {
    rig: Rig,
    /// Each worker, and its lease with the ticks that it has held it.
    workers: Vec<(Option<(u32, Lease)>, Worker)>,
}

impl Run {
    fn new(mode: Mode, workers: usize, builder: MonitorBuilder) -> Self {
        let time = ManualClock::new();
        let pod = pod(mode, workers, &time);
        let workers = (0..workers).map(|rank| (None, pod.join(rank).unwrap())).collect();
        Self { rig: Rig::on(&time, builder.pod(&pod)), workers }
    }

    /// Runs for `seconds`. Each rank computes for its ticks, and then sends for `sending` more.
    fn work(&mut self, seconds: u32, computing: &[u32], sending: u32) -> Report {
        for tick in 1..=100 * seconds {
            for ((held, worker), &ticks) in self.workers.iter_mut().zip(computing) {
                if held.as_ref().is_some_and(|(age, _)| *age == ticks) {
                    worker.enter(Phase::AllReduce);
                }
                if let Some((_, lease)) = held.take_if(|(age, _)| *age >= ticks + sending) {
                    worker.commit(lease).unwrap();
                }
            }
            for (held, worker) in &mut self.workers {
                if held.is_none()
                    && let Poll::Ready(lease) = worker.try_take().unwrap()
                {
                    *held = lease.map(|lease| (0, lease));
                }
                held.iter_mut().for_each(|(age, _)| *age += 1);
            }
            self.rig.time.advance(TICK);
            if tick % 100 == 0 {
                self.rig.monitor.sample();
            }
        }
        self.rig.monitor.report()
    }
}

fn diagnose(mode: Mode, computing: &[u32], sending: u32) -> Diagnosis {
    Run::new(mode, computing.len(), Monitor::builder())
        .work(10, computing, sending)
        .overall
        .unwrap()
}

/// The bottleneck, its share in percent, its severity, and the straggler's rank.
fn verdict(it: &Diagnosis) -> (Bottleneck, u32, Severity, Option<usize>) {
    (it.bottleneck, (100.0 * it.share).round() as u32, it.severity, it.straggler.map(|it| it.rank))
}

#[test]
fn even_workers_are_bound_by_compute() {
    let diagnosis = diagnose(Mode::sync(4), &[8; 4], 2);
    assert_eq!(verdict(&diagnosis), (Bottleneck::Compute, 80, Severity::Info, None));
    let text = "bound by compute: 80% of busy time
  forward        32.00 s  80.0%
  all_reduce      8.00 s  20.0%";
    assert_eq!(diagnosis.to_string(), text);
    assert_eq!(diagnosis.time(Phase::AllReduce), 8 * SECOND);
    assert_eq!(diagnosis.times().map(|(_, time)| time).sum::<Duration>(), 40 * SECOND);
}

#[test]
fn slow_transfers_are_bound_by_communication_and_worse_the_slower() {
    for (sending, percent, severity) in
        [(4, 40, Severity::Warning), (6, 60, Severity::Error), (9, 90, Severity::Critical)]
    {
        let diagnosis = diagnose(Mode::asynchronous(), &[10 - sending; 3], sending);
        assert_eq!(verdict(&diagnosis), (Bottleneck::Communication, percent, severity, None));
    }
}

#[test]
fn a_straggler_makes_a_sync_run_wait_and_an_async_one_not() {
    let sync = diagnose(Mode::sync(4), &[2, 2, 10, 2], 0);
    assert_eq!(verdict(&sync), (Bottleneck::Synchronization, 60, Severity::Error, Some(2)));
    assert!((sync.straggler.unwrap().slowdown - 5.0).abs() < 0.1, "{sync}");
    assert!(sync.to_string().ends_with("straggler: rank 2, 5.0 times as slow as the others"));
    let free = diagnose(Mode::asynchronous(), &[2, 2, 10, 2], 0);
    assert_eq!(verdict(&free), (Bottleneck::Compute, 100, Severity::Info, Some(2)));
}

#[test]
fn a_straggler_is_slower_than_the_median_and_may_be_one_of_two_or_hung() {
    let straggler = |ticks: &[u32]| verdict(&diagnose(Mode::asynchronous(), ticks, 0)).3;
    assert_eq!(straggler(&[10]), None);
    assert_eq!(straggler(&[10, 13]), None);
    assert_eq!(straggler(&[20, 10]), Some(0));
    assert_eq!(straggler(&[10, 1, 10, 10]), None);
    assert_eq!(straggler(&[10, 9999, 10]), Some(1));
}

#[test]
fn a_full_device_node_or_store_is_bound_by_memory_whatever_the_phases_say() {
    let run = |builder| Run::new(Mode::asynchronous(), 2, builder).work(2, &[1, 1], 9).overall;
    let fleet = Fleet::new();
    let device = fleet.register("d", DeviceSpec::new().memory_bytes(100)).unwrap();
    for (used, expected) in [
        (89, (Bottleneck::Communication, 90, Severity::Critical, None)),
        (92, (Bottleneck::Memory, 92, Severity::Warning, None)),
        (96, (Bottleneck::Memory, 96, Severity::Error, None)),
    ] {
        device.record(Telemetry::new().memory_used_bytes(used)).unwrap();
        assert_eq!(verdict(&run(Monitor::builder().fleet(&fleet)).unwrap()), expected);
    }
    let (cluster, nodes) = cluster(3);
    nodes[1].record(Sample::observed().gpu_used_bytes(100)).unwrap();
    let full = run(Monitor::builder().cluster(&cluster)).unwrap();
    assert_eq!(verdict(&full), (Bottleneck::Memory, 100, Severity::Critical, None));

    // Snapshots that are never let go fill the store's budget.
    let store = store();
    let budget = 10 * store.stats().memory.live_bytes;
    let rig = Rig::new(Monitor::builder().store(&store).store_budget_bytes(budget).window(SECOND));
    assert_eq!(rig.monitor.report().to_string(), "no work was measured");
    let pin = |_| store.push([("w", &[1.0; 2])]).map(|_| store.snapshot());
    let _pinned: Vec<_> = (0..30).map(pin).collect();
    (0..2).for_each(|_| rig.tick());
    assert_eq!(rig.monitor.report().recent.unwrap().bottleneck, Bottleneck::Memory);
}

#[test]
fn the_recent_diagnosis_follows_a_change_that_the_whole_run_hides() {
    let late = |window: u32| {
        let rule = Rule::above("straggler", Metric::WorkerSlowdown, 3.0);
        let mut run =
            Run::new(Mode::sync(3), 3, Monitor::builder().window(window * SECOND).rule(rule));
        run.work(40, &[5; 3], 0);
        run.work(4, &[5, 50, 5], 0)
    };
    let report = late(2);
    assert_eq!(verdict(report.overall.as_ref().unwrap()).0, Bottleneck::Compute);
    let recent = verdict(report.recent.as_ref().unwrap());
    assert_eq!(recent, (Bottleneck::Synchronization, 60, Severity::Error, Some(1)));
    assert!(report.to_string().contains("\nrecently bound by synchronization"), "{report}");
    let json = serde_json::to_value(&report).unwrap();
    assert_eq!(json["recent"]["bottleneck"], "synchronization");
    assert_eq!(json["recent"]["times"]["waiting"], 3.6);
    assert_eq!(json["alerts"][0]["subject"], "1");

    let report = late(100);
    assert_eq!((&report.recent, report.alerts.len()), (&report.overall, 0));
}

#[test]
fn time_from_before_the_monitor_is_left_out() {
    let mut run = Run::new(Mode::asynchronous(), 1, Monitor::builder());
    run.work(10, &[1], 9);
    run.rig = Rig::on(&run.rig.time, Monitor::builder().pod(run.workers[0].1.pod()));
    assert_eq!(run.work(1, &[10], 0).overall.unwrap().bottleneck, Bottleneck::Compute);
}

#[test]
fn one_moment_of_full_memory_does_not_mark_a_whole_run() {
    let fleet = Fleet::new();
    let mut run = Run::new(Mode::asynchronous(), 1, Monitor::builder().fleet(&fleet));
    assert_eq!(run.work(4, &[10], 0).overall.unwrap().memory_pressure, None);
    let device = fleet.register("d", DeviceSpec::new().memory_bytes(100)).unwrap();
    device.record(Telemetry::new().memory_used_bytes(100)).unwrap();
    run.work(1, &[10], 0);
    fleet.remove("d");
    let overall = run.work(4, &[10], 0).overall.unwrap();
    assert_eq!((overall.bottleneck, overall.memory_pressure), (Bottleneck::Compute, Some(0.1)));
}

#[test]
fn equal_workers_that_are_out_of_step_are_no_stragglers() {
    for (mode, ticks) in [(Mode::asynchronous(), 170), (Mode::bulk(8), 30)] {
        let mut run = Run::new(mode, 2, Monitor::builder().window(2 * SECOND));
        // The second begins a second late.
        run.work(1, &[ticks], 0);
        for _ in 0..12 {
            let report = run.work(1, &[ticks; 2], 0);
            let stragglers = [&report.overall, &report.recent].map(|it| it.as_ref()?.straggler);
            assert_eq!(stragglers, [None; 2], "{mode:?}: {report}");
        }
    }
}

#[test]
fn a_worker_that_leaves_early_in_the_window_makes_no_other_a_straggler() {
    let mut run = Run::new(Mode::asynchronous(), 2, Monitor::builder().window(2 * SECOND));
    // A window begins here, with a tenth of a second left of a batch that takes 0.35.
    run.work(2, &[35; 2], 0);
    run.rig.time.advance(10 * TICK);
    let (held, mut worker) = run.workers.pop().unwrap();
    worker.commit(held.unwrap().1).unwrap();
    drop(worker);
    for _ in 0..5 {
        let report = run.work(1, &[35], 0);
        assert_eq!(report.recent.as_ref().unwrap().straggler, None, "{report}");
    }
}

#[test]
fn a_worker_that_hangs_in_the_first_step_of_a_sync_run_is_found() {
    assert_eq!(verdict(&diagnose(Mode::sync(3), &[10, 9999, 10], 0)).3, Some(1));
}
