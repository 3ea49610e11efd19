//! Checkpoints and model files, through the public API.

#[path = "../support/allocations.rs"]
mod allocations;
mod copies;
#[cfg(unix)]
mod crash;
mod damage;
mod embedding;
mod export;
mod folder;
mod foreign;
mod format;
mod index;
mod resume;
mod sequences;
mod settings;
mod streams;

use std::path::PathBuf;
use std::time::Duration;

use paceline::optim::{Adagrad, AdamW, Clip, Schedule, Sgd};
use paceline::params::Store;

/// Long enough for any machine. It only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(60);

/// A folder that is removed on drop.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        // Some file systems flush a file that is truncated and written again, which is slow.
        let _ = std::fs::remove_file(self.path(name));
        std::fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn names(&self) -> Vec<String> {
        let entries = std::fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// A safetensors file with this header and data.
fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// The header and the data of a file.
fn parts(file: &[u8]) -> (&str, &[u8]) {
    let (header, data) =
        file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
    (str::from_utf8(header).unwrap(), data)
}

/// A file of ours with this header, under a header checksum that matches it.
fn resealed(header: &str, data: &[u8]) -> Vec<u8> {
    let at = r#"{"__metadata__":{"paceline.checksum":""#.len();
    let rest = &header[at + 8..];
    file(&format!("{}{:08x}{rest}", &header[..at], crc32fast::hash(rest.as_bytes())), data)
}

/// A store that uses every kind of setting, after `pushes` pushes.
fn trained(pushes: u64) -> Store {
    let store = Store::builder()
        .tensor("w", [2, 3], [0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
        .tensor("b", [3], [1.0; 3])
        .tensor("plain", [], [2.0])
        .tensor("summed", [1], [3.0])
        .tensor("none", [0, 4], [])
        .tensor("mask", [2], [0.0, f32::NEG_INFINITY])
        .optimizer(AdamW::new(0.1).betas(0.5, 0.9))
        .group(["b"], Sgd::new(0.1).momentum(0.9).dampening(0.25))
        .group(["plain"], Sgd::new(0.3).weight_decay(0.1))
        .group(["summed"], Adagrad::new(0.2))
        .freeze(["mask"])
        .clip(Clip::GlobalNorm(1.5))
        .schedule(Schedule::cosine(40, 0.1).warmup(3))
        .build()
        .unwrap();
    store.set_learning_rate(0.1 / 3.0).unwrap();
    train(&store, pushes);
    store
}

/// Pushes up to version `until`. Each push depends only on its version; "b" sits every third out.
fn train(store: &Store, until: u64) {
    let mut gradients = store.new_gradients().unwrap();
    for version in store.version()..until {
        let values = gradients.as_mut_slice().iter_mut().zip(version..);
        values.for_each(|(value, n)| *value = (n * n % 17) as f32 / 8.0 - 1.0);
        let chosen =
            gradients.iter().filter(|(id, _)| version % 3 != 0 || *id != store.id("b").unwrap());
        store.prepare().gradients(chosen).keys([(version % 2, version / 2)]).commit().unwrap();
    }
}

/// All that a snapshot shows.
fn contents(store: &Store) -> String {
    let snapshot = store.snapshot();
    let tensors = snapshot.tensors().iter();
    let tensors = tensors
        .map(|it| (it.name(), it.shape(), it.is_frozen(), snapshot.tensor_bytes(it.id()).unwrap()));
    format!("{} {:?} {:?}", snapshot.version(), snapshot.ledger(), tensors.collect::<Vec<_>>())
}

/// Checks that `store` is `trained` up to its version, and goes on exactly as that would.
#[track_caller]
fn assert_resumes(store: Store) {
    assert_eq!(contents(&store), contents(&trained(store.version())));
    train(&store, store.version() + 20);
    assert_eq!(contents(&store), contents(&trained(store.version())));
}
