//! Two nodes beat; one slows down, falls silent and returns. Runs in simulated time.

use std::time::Duration;

use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec, Sample};

const GIB: u64 = 1 << 30;
const SECOND: Duration = Duration::from_secs(1);

fn main() -> paceline::Result<()> {
    let time = ManualClock::new();
    let cluster = Cluster::builder()
        .clock(time.clock())
        .sweep_interval(SECOND)
        .max_latency(Duration::from_millis(10))
        .build()?;
    let gpu = |name, gib| NodeSpec::new().gpu_name(name).gpu_memory_bytes(gib * GIB);
    let east = cluster.register("east", gpu("RTX 4090", 24))?;
    let west = cluster.register("west", gpu("RTX 3060", 12))?;
    let beat = |millis| Sample::heartbeat().latency(Duration::from_millis(millis));

    for (phase, west_millis) in [
        ("Both beat", Some(2)),
        ("West slows down", Some(25)),
        ("West falls silent", None),
        ("West returns", Some(2)),
    ] {
        println!("== {phase}");
        for _ in 0..15 {
            time.advance(SECOND);
            east.record(beat(1).delivery(0.99).gpu_used_bytes(18 * GIB))?;
            if let Some(millis) = west_millis {
                west.record(beat(millis).gpu_used_bytes(4 * GIB))?;
            }
            cluster.sweep().iter().for_each(|event| println!("{event}"));
        }
        println!("{}", cluster.view());
        println!("Available: {} GiB\n", cluster.census().gpu_available_bytes / GIB);
    }
    Ok(())
}
