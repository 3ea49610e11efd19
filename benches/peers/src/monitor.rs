//! What a monitor costs: one sample of many nodes, and a run that it watches.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use paceline::clock::ManualClock;
use paceline::cluster::{Cluster, NodeSpec, Sample};
use paceline::monitor::{Metric, Monitor, MonitorBuilder, Rule, Server, Sink};
use paceline::optim::AdamW;
use paceline::params::Store;
use paceline::pod::{Pod, Worker};
use paceline::shards::Shards;

use crate::Result;
use crate::heap;
use crate::measure::{quantile, race, repeat, seconds};
use crate::report::{Report, Target};

const SECOND: Duration = Duration::from_secs(1);
/// About as many as the trainer has for Fashion-MNIST.
const WEIGHTS: usize = 200_000;

fn cluster(nodes: usize) -> Result<Cluster> {
    let cluster = Cluster::new();
    for at in 0..nodes {
        let node =
            cluster.register(&format!("node-{at}"), NodeSpec::new().gpu_memory_bytes(100))?;
        let sample = Sample::heartbeat().latency(SECOND / 1000).delivery(1.0).throughput(9.0);
        node.record(sample.gpu_used_bytes(50))?;
    }
    Ok(cluster)
}

/// Takes a sample a simulated second after the last, and judges three rules for each node.
fn sampler(cluster: &Cluster) -> Result<impl Fn() + use<>> {
    let time = ManualClock::new();
    let monitor = Monitor::builder()
        .cluster(cluster)
        .rule(Rule::below("down", Metric::NodeUp, 1.0))
        .rule(Rule::above("slow", Metric::NodeLatencySeconds, 0.1))
        .rule(Rule::above("full", Metric::NodeGpuMemoryRatio, 0.9))
        .clock(time.clock())
        .interval(None)
        .build()?;
    Ok(move || {
        time.advance(SECOND);
        monitor.sample();
    })
}

pub fn sample(report: &mut Report) -> Result {
    let nodes = cluster(10_000)?;
    let sample = sampler(&nodes)?;
    let mut changed = |count| {
        let once = |_| {
            nodes.register("node-0", NodeSpec::new()).unwrap();
            seconds(&sample)
        };
        (0..count).map(once).sum()
    };
    let [steady, changed] = race([&mut repeat(&sample), &mut changed]);
    // At one sample a second, nothing is in the cache any more.
    let mut other_work = vec![0_u8; 256 << 20];
    let once = |round| {
        std::hint::black_box(&mut other_work).iter_mut().for_each(|byte| *byte ^= round);
        seconds(&sample)
    };
    let cold = quantile(&mut (0..21).map(once).collect::<Vec<_>>(), 0.5);
    for (work, time) in [
        ("a monitor's sample of 10,000 nodes, 3 rules", steady),
        ("the same after a change of members", changed),
        ("the same from a cold cache", cold),
    ] {
        report.time(work, time, "the most allowed", 1e-3, Target::Within(1.0));
    }

    let nodes = cluster(100_000)?;
    let hour = || sampler(&nodes).inspect(|sample| (0..3700).for_each(|_| sample()));
    let (sampler, usage) = heap::watch(hour);
    drop(sampler?);
    let work = "a monitor's peak memory over an hour of 100,000 nodes";
    let stated = f64::from((64 << 20) + 3 * 64 * 100_000);
    report.bytes(work, usage.peak, "its stated cap", stated, Target::Within(1.0));
    Ok(())
}

fn watch(pod: &Pod) -> MonitorBuilder {
    Monitor::builder()
        .pod(pod)
        .rule(Rule::unchanged("stalled", Metric::Version).hold(60 * SECOND))
        .rule(Rule::above("refused", Metric::RefusedPushes, 0.0).per_second())
        .rule(Rule::above("exploding", Metric::GradNorm, 1e9))
        .sink(Sink::log())
}

fn scrape(server: &Server) -> Result {
    let (mut stream, mut answer) = (TcpStream::connect(server.address())?, String::new());
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    answer.contains("paceline_store_version").then_some(()).ok_or(answer.into())
}

/// The seconds a batch over `time`, which begins with a scrape if there is a server.
fn pace(pod: &Pod, server: Option<&Server>, time: Duration) -> Result<f64> {
    let (before, start) = (pod.store().version(), Instant::now());
    server.map(scrape).transpose()?;
    std::thread::sleep(time.saturating_sub(start.elapsed()));
    Ok(start.elapsed().as_secs_f64() / (pod.store().version() - before).max(1) as f64)
}

/// The processor time so far of the monitor's threads, and of all the others. Linux only.
fn processor_seconds() -> Result<[f64; 2]> {
    let mut sums = [0.0; 2];
    for task in std::fs::read_dir("/proc/self/task")? {
        let task = task?.path();
        let name = std::fs::read_to_string(task.join("comm"))?;
        let ours = ["monito", "metric", "alerts"].map(|it| format!("paceline-{it}\n"));
        let stats = std::fs::read_to_string(task.join("schedstat"))?;
        let nanos: f64 = stats.split(' ').next().unwrap_or_default().parse()?;
        sums[usize::from(!ours.contains(&name))] += nanos / 1e9;
    }
    Ok(sums)
}

/// A cost under 1% drowns in the noise of two whole runs. So this takes many short turns in one
/// run, at ten times the default rate, and also reads the monitor's own processor time.
fn measure(pod: &Pod, report: &mut Report) -> Result {
    const TURN: Duration = Duration::from_millis(100);
    let turn = |watched: bool| {
        // One sample falls into a turn.
        let start = || watch(pod).interval(TURN * 6 / 10).retention(SECOND).build();
        let server = watched.then(|| start()?.serve("127.0.0.1:0")).transpose()?;
        pace(pod, server.as_ref(), TURN)
    };
    let (mut ratios, mut bare) = (Vec::new(), Vec::new());
    for round in 0..120 {
        let order = [round % 2 == 0, round % 2 == 1];
        let paces = [turn(order[0])?, turn(order[1])?];
        ratios.push(paces[round % 2] / paces[1 - round % 2]);
        bare.push(paces[1 - round % 2]);
    }
    let (ratio, bare) = (quantile(&mut ratios, 0.5), quantile(&mut bare, 0.5));
    let work = "a batch, 2 workers, sampled and scraped 10 times a second";
    report.time(work, ratio * bare, "with no monitor", bare, Target::Within(1.01));

    let server = watch(pod).build()?.serve("127.0.0.1:0")?;
    pace(pod, None, SECOND / 2)?;
    let before = processor_seconds()?;
    (0..5).try_for_each(|_| pace(pod, Some(&server), SECOND).map(drop))?;
    let after = processor_seconds()?;
    let share = (after[0] - before[0]) / (after[1] - before[1]);
    let work = "the monitor's processor time over the run's, once a second";
    let percent = |share: f64| format!("{:.3}%", 100.0 * share);
    report.row(work, share, "the most allowed", 0.01, Target::Within(1.0), percent);
    Ok(())
}

/// The workers do little but push, which is where a monitor's reads could get in their way.
pub fn training(report: &mut Report) -> Result {
    let store = Store::builder().tensor("w", [WEIGHTS], vec![0.0; WEIGHTS]);
    let store = store.optimizer(AdamW::new(1e-3)).build()?;
    let pod = Pod::builder(&store, Shards::builder(60_000).epochs(u64::MAX).workers(2)).build()?;
    let work = |worker: &mut Worker| -> Result {
        while let Some(mut lease) = worker.take()? {
            let (batch, snapshot, gradients) = lease.parts();
            let target = (batch.number() % 7) as f32;
            let pairs = gradients.get_mut("w")?.iter_mut().zip(snapshot.get("w")?);
            pairs.for_each(|(gradient, weight)| *gradient = weight - target);
            worker.commit(lease)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let run = scope.spawn(|| pod.run(work));
        let measured = measure(&pod, report);
        pod.stop();
        run.join().map_err(|_| "the run panicked")??;
        measured
    })
}
