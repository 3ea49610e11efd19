//! Node health against concurrent maps and an entity-component system.

mod tables;

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use paceline::clock::Clock;
use paceline::cluster::Cluster;
use paceline::table::{Column, Table};

use crate::measure::{beside, race, repeat, seconds};
use crate::plot::Panel;
use crate::report::{Report, Target};
use crate::{Result, heap};
use tables::{ByName, Dash, Health, Hecs, Ours, Papaya, name, spec};

const SIZES: [(usize, &str); 2] = [(1_000, "1,000"), (100_000, "100,000")];
const COMPANY: [(bool, &str); 2] = [(false, "alone"), (true, "beside a writer")];

/// Heartbeats for random nodes, at times later than any before.
fn beats(table: &impl Health, nodes: usize) -> impl FnMut() + Send {
    static SEED: AtomicU64 = AtomicU64::new(0);
    let mut random = fastrand::Rng::with_seed(SEED.fetch_add(1, Relaxed));
    let (start, mut step) = (Clock::system().now(), 0);
    move || {
        let bits = random.u64(..);
        let node = (((bits >> 32) * nodes as u64) >> 32) as usize;
        step += 1;
        let time = start + Duration::from_nanos(step);
        table.beat(node, time, Duration::new(0, 200_000 + u32::from(bits as u16)));
    }
}

/// Times `count` operations, with a second thread sending heartbeats if `writer` is set.
fn timed(table: &impl Health, nodes: usize, writer: bool, work: impl FnOnce() -> f64) -> f64 {
    if writer { beside(beats(table, nodes), work) } else { work() }
}

fn beating(table: &impl Health, nodes: usize, writer: bool) -> impl FnMut(u64) -> f64 {
    move |count| timed(table, nodes, writer, || repeat(beats(table, nodes))(count))
}

fn scanning(table: &impl Health, nodes: usize, writer: bool) -> impl FnMut(u64) -> f64 {
    move |count| timed(table, nodes, writer, || repeat(|| black_box(table).scan())(count))
}

pub fn heartbeat(report: &mut Report) -> Result {
    for (n, size) in SIZES {
        let (ours, hecs, by_name) = (Ours::new(n), Hecs::new(n), ByName::new(n));
        let (dash, papaya) = (<Dash as Health>::new(n), <Papaya as Health>::new(n));
        for (writer, company) in COMPANY {
            let [ours, dash, papaya, hecs, by_name] = race([
                &mut beating(&ours, n, writer),
                &mut beating(&dash, n, writer),
                &mut beating(&papaya, n, writer),
                &mut beating(&hecs, n, writer),
                &mut beating(&by_name, n, writer),
            ]);
            let work = format!("heartbeat at a given time, no clock read, {size} nodes, {company}");
            let peers = [
                ("DashMap", dash),
                ("papaya", papaya),
                ("`RwLock<hecs::World>`", hecs),
                ("`Mutex<HashMap>` by name", by_name),
            ];
            let (peer, theirs) =
                peers.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).ok_or("no peers")?;
            report.time(&work, ours, peer, theirs, Target::Ahead(1.0));
        }
    }
    Ok(())
}

pub fn scan(report: &mut Report) -> Result {
    for (n, size) in SIZES {
        let (ours, hecs, dash) = (Ours::new(n), Hecs::new(n), <Dash as Health>::new(n));
        assert!(ours.scan() == hecs.scan() && ours.scan() == dash.scan());
        for (writer, company) in COMPANY {
            let [ours, hecs] =
                race([&mut scanning(&ours, n, writer), &mut scanning(&hecs, n, writer)]);
            let work = format!("scan for active count and memory, {size} nodes, {company}");
            report.time(&work, ours, "`RwLock<hecs::World>`", hecs, Target::Ahead(2.0));
        }
    }
    let curves = [("paceline", timings::<Ours>()), ("DashMap", timings::<Dash>())];
    let panel = Panel { title: "A heartbeat during scans of 100,000 nodes", curves };
    let work = "heartbeat p99.9 during scans of 100,000 nodes";
    report.tail(work, 0.999, panel, Target::Ahead(100.0));
    padding(report)
}

/// The times of single heartbeats, a reading of the clock included.
fn timings<T: Health>() -> Vec<f64> {
    const NODES: usize = 100_000;
    let table = T::new(NODES);
    let mut beat = beats(&table, NODES);
    let scan = || _ = black_box(table.scan());
    beside(scan, || Vec::from_iter((0..300_000).map(|_| seconds(&mut beat))))
}

/// Two threads that each count in their own row, when the rows are neighbours.
fn padding(report: &mut Report) -> Result {
    let table = Table::new();
    let (a, b) = (&table.insert("a", ())?, &table.insert("b", ())?);
    let counting = |column: Column<u64>| {
        move |count| {
            let add = |row| column.add(row, 1).unwrap();
            beside(|| add(a), || repeat(|| add(b))(count))
        }
    };
    let [padded, dense] = race([
        &mut counting(table.add_padded_column("padded", 0)?),
        &mut counting(table.add_column("dense", 0)?),
    ]);
    let work = "two threads count in neighbouring rows of a padded column";
    report.time(work, padded, "a dense column", dense, Target::None);
    Ok(())
}

pub fn register(report: &mut Report) -> Result {
    let fill = |cluster: &Cluster, nodes| {
        (0..nodes).for_each(|node| drop(cluster.register(&name(node), spec(node)).unwrap()));
    };
    let filling = |nodes| {
        move |count| {
            let clusters = (0..count).map(|_| Cluster::new());
            clusters.map(|cluster| seconds(|| fill(&cluster, nodes))).sum::<f64>()
        }
    };
    let [large, small] = race([&mut filling(100_000), &mut filling(10_000)]);
    report.time("register 100,000 nodes", large, "10,000 nodes", small, Target::Within(15.0));

    let cluster = Cluster::new();
    let ((), bare) = heap::watch(|| fill(&cluster, 100_000));
    let (_, view) = heap::watch(|| cluster.view());
    let work = "memory a node, with a GPU name and a label";
    report.bytes(work, bare.held / 1e5, "the limit", 512.0, Target::Within(1.0));
    report.bytes(
        "memory a node in a view",
        view.held / 1e5,
        "the node",
        bare.held / 1e5,
        Target::None,
    );
    Ok(())
}
