//! Whole runs of `train_grpc` and `paceline-server`, compared with the same run in one process.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use paceline::checkpoint;
use paceline::optim::{AdamW, Schedule};
use paceline::pod::{Mode, Pod};
use paceline::shards::Shards;
use paceline_grpc::{Client, ServerStats};
use serde_json::Value;

use crate::data::{BATCH, Dataset, Samples};
use crate::eventually;
use crate::model::{self, Mlp, TENSORS};
use crate::process::Process;
use crate::proxy::{Fate, Proxy};

static DATA: LazyLock<Arc<Dataset>> = LazyLock::new(|| Dataset::load(None).unwrap().into());

/// In `sync` the weights show any batch that was lost or counted twice, in every bit.
const SYNC: Run = Run { mode: "--mode sync --mode-size 3", slots: Some(3), epochs: 10 };
const ASYNC: Run = Run { mode: "", slots: None, epochs: 30 };
static SYNC_CHECKSUM: LazyLock<String> = LazyLock::new(|| SYNC.in_one_process().1);

struct Run {
    mode: &'static str,
    slots: Option<usize>,
    epochs: u64,
}

impl Run {
    fn mode(&self) -> Mode {
        self.slots.map_or(Mode::asynchronous(), Mode::sync)
    }

    fn steps(&self) -> u64 {
        self.mode().steps(DATA.batches_an_epoch(), self.epochs)
    }

    fn samples(&self) -> u64 {
        self.epochs * DATA.train.len() as u64
    }

    /// The accuracy and the checksum.
    fn in_one_process(&self) -> (f64, String) {
        let store = model::new(&DATA, 0).optimizer(AdamW::new(3e-3));
        let store = store.schedule(Schedule::cosine(self.steps(), 0.01)).build().unwrap();
        let shards = Shards::builder(DATA.train.len()).batch_size(BATCH).epochs(self.epochs);
        let pod = Pod::builder(&store, shards).mode(self.mode()).build().unwrap();
        let (mut worker, mut mlp, mut samples) =
            (pod.join(0).unwrap(), Mlp::default(), Samples::default());
        while let Some(mut lease) = worker.take().unwrap() {
            let (batch, snapshot, gradients) = lease.parts();
            DATA.gather(batch.samples(), &mut samples);
            let out = gradients.get_disjoint_mut(TENSORS).unwrap();
            mlp.gradient(model::weights(snapshot).unwrap(), &samples, out);
            worker.commit(lease).unwrap();
        }
        let snapshot = store.snapshot();
        let weights = model::weights(&snapshot).unwrap();
        (mlp.accuracy(weights, &DATA.test), format!("{:08x}", model::checksum(weights)))
    }

    fn server(&self, folder: &Path, more: &str) -> Process {
        let rule = "--optimizer adamw --learning-rate 3e-3 --cosine-floor 0.01";
        Process::server(
            folder,
            &format!("{rule} --cosine-steps {} {} {more}", self.steps(), self.mode),
        )
    }

    fn trainers(&self, folder: &Path, address: std::net::SocketAddr) -> Vec<Process> {
        let flags = format!("--connect {address} --epochs {} --retries 12 --json", self.epochs);
        (0..3).map(|_| Process::trainer(folder, &flags)).collect()
    }

    /// Waits for the trainers, which must agree on the final weights, and gives their summaries.
    fn finish(&self, trainers: Vec<Process>) -> Vec<Value> {
        let summaries: Vec<_> = trainers.into_iter().map(summary).collect();
        for summary in &summaries {
            assert!(summary["finished"] == true && summary["version"] == self.steps(), "{summary}");
            let expected = self.slots.map(|_| Value::from(&**SYNC_CHECKSUM));
            assert_eq!(
                summary["checksum"],
                *expected.as_ref().unwrap_or(&summaries[0]["checksum"])
            );
        }
        summaries
    }
}

fn summary(trainer: Process) -> Value {
    serde_json::from_str(&trainer.succeed()).unwrap()
}

fn stats(address: std::net::SocketAddr) -> impl FnMut() -> ServerStats {
    let mut client = Client::builder(address).connect().unwrap();
    move || client.stats().unwrap()
}

#[test]
fn three_trainers_reach_the_accuracy_of_one_process() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = ASYNC.server(folder.path(), "");
    let address = server.address();
    let trainers = ASYNC.trainers(folder.path(), address);
    let (alone, summaries) = (ASYNC.in_one_process().0, ASYNC.finish(trainers));

    let together = summaries[0]["accuracy"].as_f64().unwrap();
    assert!(alone > 0.9 && together >= alone - 0.02, "{together}, and {alone} alone");
    let samples: Vec<_> = summaries.iter().map(|it| it["samples"].as_u64().unwrap()).collect();
    assert!(!samples.contains(&0) && samples.iter().sum::<u64>() == ASYNC.samples(), "{samples:?}");
}

#[test]
fn every_sample_counts_once_when_a_trainer_is_killed() {
    for run in [SYNC, Run { epochs: 10, ..ASYNC }] {
        let folder = tempfile::tempdir().unwrap();
        let mut server = run.server(folder.path(), "--lease-timeout 2");
        let address = server.address();
        let (mut trainers, mut stats) = (run.trainers(folder.path(), address), stats(address));
        eventually(|| matches!(stats(), it if it.workers == 3 && it.batches_done >= 20));
        drop(trainers.pop());

        run.finish(trainers);
        eventually(|| stats().failures > 0);
        assert_eq!(stats().samples, run.samples());
    }
}

#[test]
fn a_server_that_is_killed_resumes_and_the_run_ends_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--checkpoint saves --checkpoint-every-versions 8";
    let mut server = SYNC.server(folder.path(), flags);
    let address = server.address();
    let proxy = Proxy::to(address);
    // The replies stop part of the way, so the run cannot end before the server is killed.
    proxy.plan([Fate::Pass; 120].into_iter().chain(std::iter::repeat(Fate::Cut)));
    let trainers = SYNC.trainers(folder.path(), proxy.address);
    eventually(|| folder.path().join("saves/checkpoint-00000002.safetensors").exists());
    let before = stats(address)();
    // Meanwhile the trainers reach a server that refuses them, and not a port that anyone may take.
    let full = paceline_grpc::Server::builder().max_clients(1).start().unwrap();
    let _only = crate::connect(&full);
    proxy.redirect(full.address());
    drop(server);

    let mut server = SYNC.server(folder.path(), flags);
    let address = server.address();
    let resumed = stats(address)();
    assert!((8..SYNC.steps()).contains(&resumed.version.unwrap()), "{resumed:?}");
    assert_ne!(resumed.incarnation, before.incarnation);
    proxy.redirect(address);
    proxy.plan([]);
    full.shutdown();
    SYNC.finish(trainers);
}

#[test]
fn nothing_applies_twice_when_replies_are_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = SYNC.server(folder.path(), "");
    let address = server.address();
    let (proxy, mut rng) = (Proxy::to(address), fastrand::Rng::with_seed(1));
    proxy.plan((0..).map(move |_| if rng.u8(..16) == 0 { Fate::Cut } else { Fate::Pass }));
    SYNC.finish(SYNC.trainers(folder.path(), proxy.address));
    assert!(proxy.lost() >= 20);
    assert_eq!(stats(address)().samples, SYNC.samples());
}

#[test]
fn a_trainer_can_host_the_server_and_resumes_from_its_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--epochs 2 --checkpoint saves --export final --json";
    let first = summary(Process::trainer(folder.path(), flags));
    assert_eq!(first["checksum"], Run { epochs: 2, ..ASYNC }.in_one_process().1);
    let exported = checkpoint::load(folder.path().join("final")).unwrap().build().unwrap();
    let checksum = model::checksum(model::weights(&exported.snapshot()).unwrap());
    assert_eq!(first["checksum"], format!("{checksum:08x}"));

    let again = summary(Process::trainer(folder.path(), flags));
    assert!(again["samples"] == 0 && again["checksum"] == first["checksum"], "{again}");
}
