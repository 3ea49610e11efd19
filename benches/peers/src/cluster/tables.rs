//! The same health table on paceline and on each peer.
//!
//! A heartbeat moves a time forward, and updates a latency's average, extremes and count. A scan
//! counts the active nodes and adds up the free memory of those that have not failed. The maps
//! with integer keys get a fast hasher.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, RwLock};
use std::time::Duration;

use foldhash::fast::RandomState;
use paceline::clock::Time;
use paceline::cluster::{Cluster, Node, NodeSpec, NodeStatus, Sample};

const ALPHA: f64 = 0.1;

/// A health table whose nodes are numbered from zero.
pub trait Health: Sync {
    fn new(nodes: usize) -> Self;
    fn beat(&self, node: usize, time: Time, latency: Duration);
    fn scan(&self) -> (usize, u64);
}

pub fn name(node: usize) -> String {
    format!("node-{node:06}")
}

pub fn spec(node: usize) -> NodeSpec {
    let spec = NodeSpec::new().gpu_name("NVIDIA H100 80GB").compute_capability(9, 0);
    spec.gpu_memory_bytes(free(node)).system_memory_bytes(512 << 30).label("rack", "r17")
}

fn free(node: usize) -> u64 {
    (node as u64 % 8 + 1) << 33
}

/// One node in twenty has failed.
fn status(node: usize) -> NodeStatus {
    if node % 20 == 7 { NodeStatus::Failed } else { NodeStatus::Active }
}

#[inline]
fn tally((active, bytes): (usize, u64), (status, free): (NodeStatus, u64)) -> (usize, u64) {
    let usable = u64::from(status != NodeStatus::Failed).wrapping_neg() & free;
    (active + usize::from(status == NodeStatus::Active), bytes + usable)
}

pub struct Ours(Cluster, Vec<Node>);

impl Health for Ours {
    fn new(nodes: usize) -> Self {
        let cluster = Cluster::new();
        let nodes: Vec<_> =
            (0..nodes).map(|i| cluster.register(&name(i), spec(i)).unwrap()).collect();
        let failed = nodes.iter().enumerate().filter(|(i, _)| status(*i) == NodeStatus::Failed);
        failed.for_each(|(_, node)| node.fail().unwrap());
        Self(cluster, nodes)
    }

    #[inline]
    fn beat(&self, node: usize, time: Time, latency: Duration) {
        self.1[node].record(Sample::heartbeat().at(time).latency(latency)).unwrap();
    }

    fn scan(&self) -> (usize, u64) {
        let census = self.0.census();
        (census.active, census.gpu_available_bytes)
    }
}

/// A node behind a lock.
pub struct Plain {
    offer: (NodeStatus, u64),
    beat: Time,
    average: f64,
    min: u64,
    max: u64,
    count: u64,
}

impl Plain {
    fn new(node: usize) -> Self {
        let offer = (status(node), free(node));
        Self { offer, beat: Time::default(), average: 0.0, min: u64::MAX, max: 0, count: 0 }
    }

    #[inline]
    fn beat(&mut self, time: Time, latency: Duration) {
        let nanos = latency.as_nanos() as u64;
        self.beat = self.beat.max(time);
        self.average += if self.count == 0 { 1.0 } else { ALPHA } * (nanos as f64 - self.average);
        (self.min, self.max, self.count) =
            (self.min.min(nanos), self.max.max(nanos), self.count + 1);
    }
}

/// The same figures, for peers that share a node between threads.
#[derive(Default)]
pub struct Atomics {
    beat: AtomicU64,
    average: AtomicU64,
    inverted_min: AtomicU64,
    max: AtomicU64,
    count: AtomicU64,
}

impl Atomics {
    #[inline]
    fn beat(&self, time: Time, latency: Duration) {
        let nanos = latency.as_nanos() as u64;
        self.beat.fetch_max(time.since(Time::default()).as_nanos() as u64, Relaxed);
        let _ = self.average.fetch_update(Relaxed, Relaxed, |bits| {
            let (old, weight) = (f64::from_bits(bits), if bits == 0 { 1.0 } else { ALPHA });
            Some((old + weight * (nanos as f64 - old)).to_bits())
        });
        if self.inverted_min.load(Relaxed) < !nanos {
            self.inverted_min.fetch_max(!nanos, Relaxed);
        }
        if self.max.load(Relaxed) < nanos {
            self.max.fetch_max(nanos, Relaxed);
        }
        self.count.fetch_add(1, Relaxed);
    }
}

pub type Dash = dashmap::DashMap<usize, Plain, RandomState>;

impl Health for Dash {
    fn new(nodes: usize) -> Self {
        (0..nodes).map(|node| (node, Plain::new(node))).collect()
    }

    #[inline]
    fn beat(&self, node: usize, time: Time, latency: Duration) {
        self.get_mut(&node).unwrap().beat(time, latency);
    }

    fn scan(&self) -> (usize, u64) {
        self.iter().map(|node| node.offer).fold((0, 0), tally)
    }
}

pub type Papaya = papaya::HashMap<usize, (Atomics, (NodeStatus, u64)), RandomState>;

impl Health for Papaya {
    fn new(nodes: usize) -> Self {
        (0..nodes).map(|node| (node, (Atomics::default(), (status(node), free(node))))).collect()
    }

    #[inline]
    fn beat(&self, node: usize, time: Time, latency: Duration) {
        self.pin().get(&node).unwrap().0.beat(time, latency);
    }

    fn scan(&self) -> (usize, u64) {
        self.pin().values().map(|node| node.1).fold((0, 0), tally)
    }
}

/// Heartbeats need only the read lock, and scans run over plain, dense components.
pub struct Hecs(RwLock<hecs::World>, Vec<hecs::Entity>);

impl Health for Hecs {
    fn new(nodes: usize) -> Self {
        let mut world = hecs::World::new();
        let ids =
            (0..nodes).map(|i| world.spawn((Atomics::default(), status(i), free(i)))).collect();
        Self(RwLock::new(world), ids)
    }

    #[inline]
    fn beat(&self, node: usize, time: Time, latency: Duration) {
        self.0.read().unwrap().get::<&Atomics>(self.1[node]).unwrap().beat(time, latency);
    }

    fn scan(&self) -> (usize, u64) {
        let world = self.0.read().unwrap();
        let mut query = world.query::<(&NodeStatus, &u64)>();
        query.iter().map(|(status, free)| (*status, *free)).fold((0, 0), tally)
    }
}

pub struct ByName(Mutex<HashMap<String, Plain>>, Vec<String>);

impl Health for ByName {
    fn new(nodes: usize) -> Self {
        let map = (0..nodes).map(|node| (name(node), Plain::new(node))).collect();
        Self(Mutex::new(map), (0..nodes).map(name).collect())
    }

    #[inline]
    fn beat(&self, node: usize, time: Time, latency: Duration) {
        self.0.lock().unwrap().get_mut(&self.1[node]).unwrap().beat(time, latency);
    }

    fn scan(&self) -> (usize, u64) {
        self.0.lock().unwrap().values().map(|node| node.offer).fold((0, 0), tally)
    }
}
