//! The names that dashboards and scripts rely on, against their listings.

use paceline::collective::{Group, Reduce, Topology};
use paceline::scheduler::Job;
use serde_json::{Value, json};

use super::*;

/// A monitor in which every metric has a value, and all text that a user chooses is hostile.
pub fn everything() -> Monitor {
    reporting(None)
}

/// The same, with the metrics that a pod has only once its commits report a figure.
#[cfg(feature = "prometheus")]
pub fn everything_with_figures() -> Monitor {
    reporting(Some(0.5))
}

fn reporting(figure: Option<f64>) -> Monitor {
    let time = ManualClock::new();
    let (pod, cluster, fleet) = (pod(Mode::asynchronous(), 2, &time), Cluster::new(), Fleet::new());
    let (group, members) = Group::builder(Topology::ring(2).unwrap()).build().unwrap();
    let builder = Monitor::builder().custom("loss", HOSTILE, || 0.0);
    #[cfg(feature = "prometheus")]
    let builder = builder.label("run", HOSTILE);
    let builder = builder.rule(Rule::below(HOSTILE, Metric::Custom, 1.0));
    let rig = Rig::on(&time, builder.pod(&pod).cluster(&cluster).fleet(&fleet).group(&group));

    let _reader = pod.store().worker(HOSTILE).unwrap();
    for (mut worker, seconds) in [(0, 1), (1, 9)].map(|(rank, it)| (pod.join(rank).unwrap(), it)) {
        let mut lease = worker.take().unwrap().unwrap();
        lease.gradients_mut().as_mut_slice().fill(0.0);
        figure.into_iter().for_each(|value| lease.split().2.figure(HOSTILE, value).unwrap());
        time.advance(seconds * SECOND);
        worker.commit(lease).unwrap();
    }
    let node = cluster.register(HOSTILE, NodeSpec::new().gpu_memory_bytes(100)).unwrap();
    node.record(Sample::heartbeat().latency(SECOND).delivery(1.0).throughput(1.0)).unwrap();
    let device = fleet.register(HOSTILE, DeviceSpec::new().memory_bytes(100)).unwrap();
    device.record(Telemetry::new().temperature_celsius(70.0).power_watts(1.0).errors(0)).unwrap();
    fleet.place(&Job::new(())).unwrap().finish();
    std::thread::scope(|scope| {
        for mut member in members {
            scope.spawn(move || _ = member.all_reduce(&mut [1.0; 8], Reduce::Sum).unwrap());
        }
    });
    rig.tick();
    rig.monitor
}

#[test]
#[cfg(feature = "prometheus")]
fn the_metrics_are_those_listed() {
    let mut lines = listing::series(&everything().prometheus(), "run");
    lines.retain(|line| !line.starts_with("paceline_loss "));
    listing::check("api/text/metrics.txt", lines);
}

#[test]
#[cfg(feature = "prometheus")]
fn the_metrics_of_figures_are_those_listed() {
    let always = listing::series(&everything().prometheus(), "run");
    let mut lines = listing::series(&everything_with_figures().prometheus(), "run");
    lines.retain(|line| !always.contains(line));
    listing::check("api/text/figure-metrics.txt", lines);
}

/// The path and type of every value in `value`.
fn keys(path: &str, value: &Value) -> Vec<String> {
    let kind = match value {
        Value::Object(map) => {
            return map.iter().flat_map(|(key, it)| keys(&format!("{path}.{key}"), it)).collect();
        }
        Value::Array(list) if !list.is_empty() => return keys(&format!("{path}[]"), &list[0]),
        Value::Array(_) | Value::Null => panic!("{path} has no value, which may hide keys"),
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
    };
    vec![format!("{path} {kind}")]
}

#[test]
fn the_keys_of_the_json_are_those_listed() {
    let monitor = everything();
    let values = [
        ("Report", json!(monitor.report())),
        ("History", json!(monitor.history(Metric::Version, ..).unwrap())),
        ("Reading", json!(monitor.latest(Metric::Version).unwrap()[0])),
    ];
    listing::check("api/text/json.txt", values.iter().flat_map(|(name, it)| keys(name, it)));
}
