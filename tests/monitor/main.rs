//! The monitor, through the public API.

#[cfg(feature = "alertmanager")]
mod alertmanager;
mod alerts;
#[path = "../support/allocations.rs"]
mod allocations;
mod bottlenecks;
#[cfg(feature = "prometheus")]
mod export;
mod history;
#[cfg(any(feature = "prometheus", feature = "alertmanager"))]
mod http;
#[path = "../support/listing.rs"]
mod listing;
mod names;
#[cfg_attr(not(all(feature = "prometheus", feature = "alertmanager")), path = "programs_absent.rs")]
mod programs;
mod sinks;
mod sources;

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use paceline::Error;
use paceline::clock::{ManualClock, Time};
use paceline::cluster::{Cluster, Node, NodeSpec, Sample};
use paceline::monitor::*;
use paceline::params::Store;
use paceline::pod::{Mode, Phase, Pod};
use paceline::scheduler::{Device, DeviceSpec, Fleet, Telemetry};
use paceline::shards::Shards;

const SECOND: Duration = Duration::from_secs(1);
/// For what is sure to happen.
const PATIENCE: Duration = Duration::from_secs(60);
const HOSTILE: &str = "a\"} 1\nforged{b=\"\\n\r\t\0\u{1b}[2J\u{2028}é\\";

/// A monitor with no thread, on its own clock, with a sink that keeps every alert.
struct Rig {
    monitor: Monitor,
    time: ManualClock,
    alerts: Receiver<Alert>,
}

impl Rig {
    fn new(builder: MonitorBuilder) -> Self {
        Self::on(&ManualClock::new(), builder)
    }

    fn on(time: &ManualClock, builder: MonitorBuilder) -> Self {
        let (sender, alerts) = channel();
        let sink = Sink::callback(move |alert| drop(sender.send(alert.clone())));
        let monitor = builder.clock(time.clock()).interval(None).sink(sink).build().unwrap();
        Self { monitor, time: time.clone(), alerts }
    }

    /// Samples a second later.
    fn tick(&self) {
        self.time.advance(SECOND);
        self.monitor.sample();
    }

    /// Ticks, and gives the new alerts: `+rule subject` if one fires, and with `-` if resolved.
    fn news(&self) -> Vec<String> {
        self.tick();
        self.monitor.flush(PATIENCE).unwrap();
        let sign = |alert: &Alert| if alert.resolved { '-' } else { '+' };
        let line = |it: Alert| format!("{}{} {}", sign(&it), it.rule, it.subject).trim().to_owned();
        self.alerts.try_iter().map(line).collect()
    }

    fn value(&self, metric: Metric, subject: &str) -> Option<f64> {
        let latest = self.monitor.latest(metric).unwrap();
        latest.into_iter().find(|it| it.subject == subject).map(|it| it.value)
    }
}

/// A value that a test sets, and a monitor reads.
#[derive(Clone, Default)]
struct Dial(Arc<Mutex<f64>>);

impl Dial {
    fn set(&self, value: f64) {
        *self.0.lock().unwrap() = value;
    }

    /// A builder that watches it as `name`.
    fn watched(&self, name: &str) -> MonitorBuilder {
        let value = self.0.clone();
        Monitor::builder().custom(name, "A test's own", move || *value.lock().unwrap())
    }
}

/// A device with a hostile name, whose temperature a test sets.
struct Hostile(Fleet, Device);

impl Hostile {
    const METRIC: Metric = Metric::DeviceTemperatureCelsius;

    fn new() -> Self {
        let fleet = Fleet::new();
        let device = fleet.register(HOSTILE, DeviceSpec::new()).unwrap();
        Self(fleet, device)
    }

    fn set(&self, value: f64) {
        self.1.record(Telemetry::new().temperature_celsius(value)).unwrap();
    }

    fn watched(&self) -> MonitorBuilder {
        Monitor::builder().fleet(&self.0)
    }
}

fn store() -> Store {
    Store::builder().tensor("w", [2], [0.0; 2]).build().unwrap()
}

/// Nodes named `n0`, `n1` and so on, each with 100 bytes of GPU memory.
fn cluster(nodes: usize) -> (Cluster, Vec<Node>) {
    let cluster = Cluster::new();
    let spec = NodeSpec::new().gpu_memory_bytes(100);
    let nodes = (0..nodes).map(|at| cluster.register(&format!("n{at}"), spec.clone()).unwrap());
    let nodes = nodes.collect();
    (cluster, nodes)
}

fn pod(mode: Mode, workers: usize, time: &ManualClock) -> Pod {
    let shards = Shards::builder(100_000).batch_size(1).workers(workers).clock(time.clock());
    Pod::builder(&store(), shards).mode(mode).sweep_interval(None).build().unwrap()
}

fn at(seconds: u32) -> Time {
    Time::default() + seconds * SECOND
}

#[test]
fn bad_settings_are_refused_with_their_cause() {
    let new = || Monitor::builder().store(&store());
    let rule = || Rule::above("r", Metric::Version, 1.0);
    for (builder, complaint) in [
        (new().interval(Duration::ZERO), "interval is 0ns"),
        (new().retention(Duration::ZERO), "retention is 0ns"),
        (new().retention(Duration::MAX), "shorter retention"),
        (new().window(Duration::ZERO), "window is 0ns"),
        (new().max_history_bytes(1000), "max_history_bytes is 1000, for 3601 samples"),
        (new().store_budget_bytes(0), "store_budget_bytes is 0"),
        (Monitor::builder().store_budget_bytes(1), "a store to watch"),
        (new().rule(rule()).rule(rule()), "rule \"r\" is named twice"),
        (
            new().custom("x", "A test's own", || 0.0).custom("x", "A test's own", || 0.0),
            "metric \"x\" is named twice",
        ),
        (new().custom(HOSTILE, "", || 0.0), "one of a to z"),
        (new().custom("", "", || 0.0), "one of a to z"),
        (new().custom("store_version", "", || 0.0), "a first word"),
        (new().custom("worker", "", || 0.0), "a first word"),
        (new().rule(Rule::above("", Metric::Version, 1.0)), "a rule's name"),
        (new().rule(Rule::below("r", Metric::Version, f64::NAN)), "threshold is NaN"),
        (new().rule(Rule::below("r", Metric::NodeUp, 1.0)), "metric is NodeUp"),
        (new().rule(Rule::unchanged("r", Metric::Version).per_second()), "a threshold"),
        (new().rule(Rule::missing("r", Metric::Version).per_second()), "a threshold"),
        (new().rule(rule().subject("n0")), "subject is \"n0\""),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    let monitor = new().build().unwrap();
    assert!(matches!(monitor.latest(Metric::NodeUp), Err(Error::Setting { .. })));
    assert!(matches!(monitor.history(Metric::LinkUp, ..), Err(Error::Setting { .. })));
}

#[test]
fn its_thread_samples_at_the_interval_and_stops_with_the_last_clone() {
    let start = |interval: Duration| {
        let (sender, sampled) = channel();
        let builder = Monitor::builder()
            .custom("x", "A test's own", move || sender.send(()).map_or(0.0, |()| 1.0));
        (builder.interval(interval).retention(SECOND).build().unwrap(), sampled)
    };
    let ((fast, often), (slow, once)) = (start(SECOND / 1000), start(3600 * SECOND));
    let clone = fast.clone();
    drop(fast);
    often.try_iter().for_each(drop);
    (0..20).for_each(|_| often.recv_timeout(PATIENCE).unwrap());
    drop((clone, slow));
    // These end only once the monitors have let go of the senders.
    often.iter().for_each(drop);
    assert_eq!(once.iter().count(), 1);
}

#[test]
fn a_sample_that_is_stuck_stops_no_push_and_no_heartbeat() {
    let ((entered, inside), (release, released)) = (channel(), channel::<()>());
    let (store, (cluster, nodes)) = (store(), cluster(1));
    let stuck = move || entered.send(()).map_or(0.0, |()| released.recv().map_or(0.0, |()| 1.0));
    release.send(()).unwrap();
    let rig = Rig::new(Monitor::builder().store(&store).cluster(&cluster).custom(
        "stuck",
        "A test's own",
        stuck,
    ));
    inside.recv().unwrap();
    std::thread::scope(|scope| {
        let monitor = &rig.monitor;
        scope.spawn(|| monitor.sample());
        inside.recv_timeout(PATIENCE).unwrap();
        assert_eq!(store.push([("w", &[1.0, 1.0])]).unwrap().version(), 1);
        assert_eq!(allocations::during(|| nodes[0].record(Sample::heartbeat()).unwrap()), 0);
        assert_eq!(rig.value(Metric::Version, ""), Some(0.0));
        drop(release);
    });
}
