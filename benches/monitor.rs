//! Taking a sample, and querying the history.

use std::time::Duration;

use criterion::Criterion;
use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec};
use paceline::monitor::{Metric, Monitor, Rule};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for nodes in [100, 10_000] {
        let (cluster, time) = (Cluster::new(), ManualClock::new());
        for node in 0..nodes {
            cluster.register(&format!("node-{node}"), NodeSpec::new()).unwrap();
        }
        let monitor = Monitor::builder().cluster(&cluster).clock(time.clock()).interval(None);
        let monitor = monitor.rule(Rule::below("down", Metric::NodeUp, 1.0)).build().unwrap();
        let sample = || {
            time.advance(Duration::from_secs(1));
            monitor.sample();
        };
        criterion.bench_function(&format!("a sample of {nodes} nodes"), |b| b.iter(sample));
        criterion.bench_function(&format!("an hour's median, {nodes} nodes"), |b| {
            b.iter(|| monitor.history_of(Metric::NodeUp, "node-99", ..).unwrap().quantile(0.5));
        });
    }
    criterion.final_summary();
}
