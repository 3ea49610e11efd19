//! Random operations against a plain, single-threaded model.

use std::collections::BTreeMap;

use paceline::cluster::NodeStatus::{self, Active, Degraded, Failed};
use paceline::cluster::{Cluster, NodeMetric, NodeSpec, Sample};

use crate::{ms, one_node};

struct Model {
    status: NodeStatus,
    /// The status in the last event.
    told: NodeStatus,
    by_hand: bool,
    beat: u64,
    latency: Option<f64>,
    total: u64,
    used: u64,
}

type Changes = Vec<(String, NodeStatus)>;

impl Model {
    fn tell(&mut self, name: &str, changes: &mut Changes) {
        if std::mem::replace(&mut self.told, self.status) != self.status {
            changes.push((name.into(), self.status));
        }
    }

    fn sweep(&mut self, name: &str, now: u64, changes: &mut Changes) {
        let returned = self.told != self.status;
        self.tell(name, changes);
        let limit = if self.status == Degraded { 40e6 } else { 50e6 };
        self.status = match self.status {
            Failed => Failed,
            // A return is on record before the node can fail again.
            status if now - self.beat > 5_000 && returned => status,
            _ if now - self.beat > 5_000 => Failed,
            _ if self.latency.is_some_and(|latency| latency > limit) => Degraded,
            _ => Active,
        };
        self.tell(name, changes);
    }
}

fn run(seed: u64, names: u32) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (time, cluster, _) = one_node(Cluster::builder().smoothing(0.5).max_latency(ms(50)));
    cluster.remove("a");
    let (mut models, mut now, mut events) = (BTreeMap::<String, Model>::new(), 0, cluster.events());
    for _ in 0..2_000 {
        let (name, mut changes) = (random.u32(0..names).to_string(), Changes::new());
        match (random.u8(0..16), cluster.find(&name).zip(models.get_mut(&name))) {
            (0, _) => assert_eq!(cluster.remove(&name), models.remove(&name).is_some()),
            (1 | 2, _) => {
                let millis = random.u64(0..3_000);
                time.advance(ms(millis));
                now += millis;
            }
            (3 | 4, _) => {
                cluster.sweep();
                models.iter_mut().for_each(|(name, model)| model.sweep(name, now, &mut changes));
            }
            (5, _) | (_, None) => {
                let total = random.u64(0..1 << 36);
                cluster.register(&name, NodeSpec::new().gpu_memory_bytes(total)).unwrap();
                let (status, told, by_hand, latency) = (Active, Active, false, None);
                let model = Model { status, told, by_hand, beat: now, latency, total, used: 0 };
                models.insert(name, model);
            }
            (6, Some((node, model))) => {
                node.fail().unwrap();
                model.tell(&name, &mut changes);
                (model.status, model.by_hand) = (Failed, true);
                model.tell(&name, &mut changes);
            }
            (7 | 8, Some((node, model))) => {
                node.recover().unwrap();
                if model.status == Failed {
                    (model.status, model.by_hand, model.beat) = (Active, false, now);
                }
                model.tell(&name, &mut changes);
            }
            (_, Some((node, model))) => {
                let (millis, used) = (random.u64(0..100), random.u64(0..=model.total));
                node.record(Sample::heartbeat().latency(ms(millis)).gpu_used_bytes(used)).unwrap();
                let nanos = millis as f64 * 1e6;
                model.latency = Some(model.latency.map_or(nanos, |old| old + 0.5 * (nanos - old)));
                (model.beat, model.used) = (now, used);
                if model.status == Failed && !model.by_hand {
                    model.status = Active;
                }
            }
        }
        let mut seen: Changes =
            events.try_iter().map(|it| (it.node().into(), it.status())).collect();
        seen.sort_by(|a, b| a.0.cmp(&b.0));
        assert_eq!(seen, changes, "seed {seed}");
        compare(&cluster, &models);
    }
}

fn compare(cluster: &Cluster, models: &BTreeMap<String, Model>) {
    let (census, view) = (cluster.census(), cluster.view());
    let counts = [(Active, census.active), (Degraded, census.degraded), (Failed, census.failed)];
    for (status, count) in counts {
        assert_eq!(count, models.values().filter(|model| model.status == status).count());
        assert_eq!(count, view.with_status(status).count());
        assert!(cluster.nodes_with(status).iter().all(|it| models[it.name()].status == status));
    }
    let usable = models.values().filter(|model| model.status != Failed);
    let available: u64 = usable.map(|model| model.total - model.used).sum();
    assert_eq!(census.gpu_available_bytes, available);
    assert_eq!(cluster.memory().gpu_available_bytes, available);
    assert_eq!(view.series(NodeMetric::GpuAvailableBytes).sum(), available as f64);
}

#[test]
fn random_operations_match_the_model() {
    for seed in 0..12 {
        run(seed, [2, 10, 150][seed as usize % 3]);
    }
}
