//! The files of `paceline-server` and `train_grpc`: no work is lost, and none is overwritten.
#![cfg(unix)]

use std::fs;
use std::path::Path;
use std::process::Command;

use paceline::checkpoint::{self, Export, Precision};
use paceline::params::Store;
use paceline_grpc::ErrorKind::*;
use paceline_grpc::{Client, Plan};

use crate::binary::checkpoints;
use crate::process::{Process, SERVER};
use crate::raw::{InitializeHeader, InitializeRequest, Raw, assert_status, floats};
use crate::{MEBI, assert_refused, eventually, pair, values};

const RULE: &str = "--optimizer sgd --learning-rate 1";

fn load(path: impl AsRef<Path>) -> Store {
    checkpoint::load(path).unwrap().build().unwrap()
}

fn initialized(mut client: Client) -> Client {
    client.initialize(&pair().build().unwrap().snapshot()).unwrap();
    client
}

/// The header of a safetensors file.
fn header(path: impl AsRef<Path>) -> serde_json::Value {
    let bytes = fs::read(path).unwrap();
    let len = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    serde_json::from_slice(&bytes[8..][..len]).unwrap()
}

#[test]
fn a_folder_in_use_is_refused_at_the_start_and_a_killed_server_blocks_nobody() {
    let folder = tempfile::tempdir().unwrap();
    let mut first = Process::server(folder.path(), "--checkpoint saves");
    first.address();
    Process::server(folder.path(), "--checkpoint saves").fail("another process is using");
    Process::trainer(folder.path(), "--checkpoint saves").fail("another process is using");
    drop(first);
    Process::server(folder.path(), "--checkpoint saves").address();
}

#[test]
fn restarts_that_train_nothing_add_no_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    for _ in 0..3 {
        let mut server = Process::server(folder.path(), &format!("--checkpoint saves {RULE}"));
        initialized(server.client());
        server.stop();
    }
    assert_eq!(checkpoints(folder.path()), ["checkpoint-00000001.safetensors"]);
}

#[test]
fn a_finished_run_is_on_the_disk_before_the_server_is_killed() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--checkpoint saves --export out {RULE}");
    let mut server = Process::server(folder.path(), &flags);
    let mut worker = initialized(server.worker(Plan::new(3).batch_size(1)));
    while let Some(lease) = worker.take().unwrap() {
        worker.commit(lease, [("a", &[1.0; 2])]).unwrap();
    }
    let saved = server.read("saved ");
    assert_eq!(server.read("exported "), "version 3");
    drop(server);
    for file in [&saved, "out"] {
        assert_eq!(values(&load(folder.path().join(file)), "a"), [-3.0; 2]);
    }
}

#[test]
fn a_run_that_fails_is_saved_and_its_first_cause_is_printed() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = Process::server(folder.path(), &format!("--checkpoint saves {RULE}"));
    let mut worker = initialized(server.worker(Plan::new(2).batch_size(1)));
    for value in [1.0, f32::NAN, f32::NAN, f32::NAN] {
        let lease = worker.take().unwrap().unwrap();
        _ = worker.commit(lease, [("a", &[value; 2])]);
    }
    server.await_warning("attempt 3 of batch 1");
    assert_eq!(load(folder.path().join(server.read("saved "))).version(), 1);
}

#[test]
fn the_export_is_written_although_the_last_checkpoint_fails() {
    let folder = tempfile::tempdir().unwrap();
    let flags = format!("--checkpoint saves --export out {RULE}");
    let mut server = Process::server(folder.path(), &flags);
    initialized(server.client()).push([("a", &[1.0; 2])]).unwrap();
    fs::remove_dir_all(folder.path().join("saves")).unwrap();
    fs::write(folder.path().join("saves"), "in the way").unwrap();
    server.signal("TERM");
    server.fail("saves");
    assert_eq!(values(&load(folder.path().join("out")), "a"), [-1.0; 2]);
}

#[test]
fn a_model_is_exported_in_its_own_types_and_shards_with_its_ties() {
    let folder = tempfile::tempdir().unwrap();
    let (model, tuned) = (folder.path().join("model"), folder.path().join("tuned"));
    [&model, &tuned].into_iter().for_each(|it| fs::create_dir(it).unwrap());
    for (name, precision) in [("a", Precision::Bf16), ("b", Precision::F32)] {
        let store = Store::builder().tensor(name, [2], [1.0; 2]).build().unwrap();
        let export = Export::new(model.join(format!("{name}.safetensors"))).unwrap();
        export.precision(precision).write(&store.snapshot()).unwrap();
    }
    let index = r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#;
    fs::write(model.join("model.safetensors.index.json"), index).unwrap();
    let export =
        |flags: &str| Process::server(folder.path(), &format!("--model model {RULE} {flags}"));

    let mut server = export("--export tuned --export-like model --export-tie head a");
    server.client().push([("a", &[0.5; 2])]).unwrap();
    server.stop();
    let [a, b] = ["a", "b"].map(|name| header(tuned.join(format!("{name}.safetensors"))));
    assert_eq!([&a["a"]["dtype"], &a["head"]["dtype"], &b["b"]["dtype"]], ["BF16", "BF16", "F32"]);
    assert_eq!(values(&load(&tuned), "head"), [0.5; 2]);

    let mut server = export("--export half --export-precision f16");
    server.address();
    server.stop();
    assert_eq!(header(folder.path().join("half"))["b"]["dtype"], "F16");
    export("--export tuned --export-tie head absent").fail("absent");
}

#[test]
fn other_data_is_refused_by_its_hash_and_a_run_that_has_none_takes_one_on() {
    let folder = tempfile::tempdir().unwrap();
    let plan = Plan::new(9).batch_size(1);
    for hashes in [&[None][..], &[Some(1), Some(2), None], &[Some(2), Some(1)]] {
        let mut server = Process::server(folder.path(), "--checkpoint saves");
        let address = server.address();
        for &hash in hashes {
            let plan = hash.into_iter().fold(plan.clone(), Plan::data_hash);
            let mut worker = initialized(Client::builder(address).plan(plan).connect().unwrap());
            if hash == Some(2) {
                assert_refused(worker.take(), Mismatch, "other data");
            } else {
                let lease = worker.take().unwrap().unwrap();
                worker.commit(lease, [("a", &[1.0; 2])]).unwrap();
            }
        }
        server.stop();
    }
}

#[test]
fn a_token_file_may_have_a_byte_order_mark_and_any_line_end() {
    let folder = tempfile::tempdir().unwrap();
    let text = "\u{feff}sesame\r\n";
    let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    for bytes in [text.as_bytes().to_vec(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        fs::write(folder.path().join("token"), bytes).unwrap();
        let mut server = Process::server(folder.path(), "--token-file token");
        let address = server.address();
        initialized(Client::builder(address).token("sesame").connect().unwrap());
        // Only a trainer that is let in can find that the model is another.
        let flags = format!("--connect {address} --token-file token");
        Process::trainer(folder.path(), &flags).fail("another model");
    }
    fs::write(folder.path().join("token"), vec![b'a'; 2 << 20]).unwrap();
    Process::server(folder.path(), "--token-file token").fail("over the limit");
}

#[cfg(target_os = "linux")]
#[test]
fn under_a_cap_on_memory_a_model_that_is_too_large_is_refused() {
    let script = r#"ulimit -v 2000000 && exec "$0" --listen 127.0.0.1:0"#;
    // Each of the allocator's arenas reserves 64 MiB, and their number follows the cores.
    let mut command = Command::new("sh");
    let mut server =
        Process::spawn(command.args(["-c", script, SERVER]).env("MALLOC_ARENA_MAX", "2"));
    let address = server.address();
    let mut raw = Raw::connect(address);
    let header = Some(InitializeHeader { tensors: vec![floats("w", 3000 * MEBI)] });
    let messages = tokio_stream::iter([InitializeRequest { header, ..<_>::default() }]);
    assert_status(raw.runtime.block_on(raw.stub.initialize(messages)), "busy", "no memory");
    initialized(Client::builder(address).connect().unwrap());
}

#[test]
fn a_trainer_that_hosts_checks_its_export_first_and_saves_on_sigterm() {
    let folder = tempfile::tempdir().unwrap();
    let flags = "--epochs 100000 --checkpoint saves --export";
    Process::trainer(folder.path(), &format!("{flags} absent/out")).fail("absent");

    let mut trainer = Process::trainer(folder.path(), &format!("{flags} out"));
    let line = trainer.await_warning("more workers can join");
    let mut client = Client::builder(line.rsplit(' ').next().unwrap()).connect().unwrap();
    eventually(|| client.stats().unwrap().batches_done > 0);
    assert_eq!(client.stats().unwrap().figures[0].name, "loss");
    drop(client);
    trainer.stop();
    let newest = checkpoints(folder.path()).pop().unwrap();
    let saved = load(folder.path().join("saves").join(newest));
    assert!(saved.version() > 0);
    assert_eq!(values(&saved, "fc2.bias"), values(&load(folder.path().join("out")), "fc2.bias"));
}
