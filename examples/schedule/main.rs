//! Compares every placement preset on the same jobs, in simulated time.

mod simulation;

fn main() -> paceline::Result<()> {
    println!("Means over ten seeds\n");
    println!("{:22}{:>12}{:>12}{:>12}{:>12}", "policy", "makespan", "over bound", "p50", "p99");
    for policy in simulation::presets() {
        let it = simulation::mean_outcome(&policy)?;
        let (over, p50, p99) = (it.makespan / it.lower_bound - 1.0, it.p50 * 1e3, it.p99 * 1e3);
        let (makespan, over) = (it.makespan, over * 100.0);
        println!("{policy:22?}{makespan:>10.2} s{over:>11.1}%{p50:>9.1} ms{p99:>9.1} ms");
    }
    Ok(())
}
