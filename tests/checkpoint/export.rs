//! Other tools' models come back as they went in, and no other file is harmed.

use std::fs;

use paceline::Error;
use paceline::checkpoint::{self, Checkpoint, Export, Folder, Precision};
use paceline::params::{Snapshot, Store};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::foreign::model;
use crate::{Scratch, trained};

const INDEX: &str = "model.safetensors.index.json";

fn load(scratch: &Scratch, name: &str) -> Snapshot {
    checkpoint::load(scratch.path(name)).unwrap().build().unwrap().snapshot()
}

/// Each tensor of a file, by name.
fn tensors(scratch: &Scratch, name: &str) -> Vec<(String, Dtype, Vec<u8>)> {
    let bytes = fs::read(scratch.path(name)).unwrap();
    let all = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let mut all = Vec::from_iter(all.map(|(name, it)| (name, it.dtype(), it.data().to_vec())));
    all.sort();
    all
}

/// A model of five types in the files "one" and "sub/two".
fn sharded() -> Scratch {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("sub")).unwrap();
    let (norm, wide) = (0.1f32.to_le_bytes(), 0.5f64.to_le_bytes());
    scratch
        .write("one", model(&[("wte", "BF16", &[2], &[1, 2, 3, 4]), ("norm", "F32", &[], &norm)]));
    let rest: [(_, _, &[usize], &[u8]); 3] =
        [("half", "F16", &[], &[5, 6]), ("wide", "F64", &[], &wide), ("n", "U8", &[], &[7])];
    scratch.write("sub/two", model(&rest));
    let files =
        json!({"wte": "one", "norm": "one", "half": "sub/two", "wide": "sub/two", "n": "sub/two"});
    let metadata = json!({"total_size": 19, "total_parameters": 6});
    scratch.write(INDEX, json!({"metadata": metadata, "weight_map": files}).to_string());
    scratch
}

fn index(scratch: &Scratch) -> Value {
    serde_json::from_slice(&fs::read(scratch.path(INDEX)).unwrap()).unwrap()
}

#[test]
fn types_shards_and_metadata_come_back_as_they_went_in() {
    let (original, out) = (sharded(), Scratch::new());
    let snapshot = load(&original, "");
    let like = |name| Export::new(out.path(name)).unwrap().like(original.path("")).unwrap();
    like("").write(&snapshot).unwrap();
    assert_eq!((out.names(), index(&out)), (original.names(), index(&original)));
    let shards = ["one", "sub/two"];
    assert_eq!(shards.map(|it| tensors(&out, it)), shards.map(|it| tensors(&original, it)));
    let by = Checkpoint::load(out.path("one")).unwrap().take_metadata("by");
    assert_eq!(by.unwrap(), "another tool");

    like("whole").write(&snapshot).unwrap();
    let mut all = shards.map(|it| tensors(&original, it)).concat();
    all.sort();
    assert_eq!(tensors(&out, "whole"), all);

    like("whole").precision(Precision::Bf16).write(&snapshot).unwrap();
    let types = Vec::from_iter(tensors(&out, "whole").into_iter().map(|it| it.1));
    assert_eq!(types, [Dtype::BF16, Dtype::U8, Dtype::BF16, Dtype::BF16, Dtype::BF16]);
}

#[test]
fn a_tie_joins_its_tensors_shard_and_a_new_tensor_the_last() {
    let scratch = sharded();
    let store =
        checkpoint::load(scratch.path("")).unwrap().tensor("new", [], [1.0]).build().unwrap();
    let (snapshot, folder) = (store.snapshot(), scratch.path(""));
    let export = Export::new(&folder).unwrap().like(&folder).unwrap();
    export.clone().tie("head", "wte").write(&snapshot).unwrap();
    assert_eq!(tensors(&scratch, "one")[0], ("head".into(), Dtype::BF16, vec![1, 2, 3, 4]));
    let (index, loaded) = (index(&scratch), load(&scratch, ""));
    assert_eq!([&index["weight_map"]["head"], &index["weight_map"]["new"]], ["one", "sub/two"]);
    assert_eq!(index["metadata"]["total_size"], 27);
    assert_eq!(loaded.get("head").unwrap(), snapshot.get("wte").unwrap());

    let check = |alias, tensor| export.clone().tie(alias, tensor).check(&snapshot);
    assert!(matches!(check("head", "absent"), Err(Error::UnknownTensor { .. })));
    assert!(matches!(check("norm", "wte"), Err(Error::DuplicateName { .. })));
}

#[test]
fn a_finite_value_with_no_room_is_refused_and_no_shard_is_replaced() {
    let scratch = sharded();
    let (before, folder) = (tensors(&scratch, "one"), scratch.path(""));
    let export = Export::new(&folder).unwrap().like(&folder).unwrap();
    let frozen = |name, value| {
        let builder = Store::builder().tensor("norm", [], [9.0]).tensor(name, [], [value]);
        builder.freeze([name]).build().unwrap().snapshot()
    };
    for (name, value) in [("half", 65_520.0), ("wte", f32::MIN)] {
        let error = export.write(&frozen(name, value)).unwrap_err().to_string();
        assert!(error.contains(name) && error.contains(&format!("{value:e}")), "{error}");
        assert_eq!((tensors(&scratch, "one"), scratch.names().len()), (before.clone(), 3));
    }
    export.write(&frozen("half", f32::NEG_INFINITY)).unwrap();
}

#[test]
fn a_destination_that_cannot_work_is_refused_before_there_is_anything_to_write() {
    let (scratch, original) = (Scratch::new(), sharded());
    scratch.write("file", "");
    for name in ["absent/model", "file/model", "absent/", INDEX] {
        let error = Export::new(scratch.path(name)).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
    assert!(Export::new("").is_err());
    assert_eq!(Export::new(scratch.path("model.zst")).is_ok(), cfg!(feature = "zstd"));
    let export = Export::new(scratch.path("")).unwrap();
    assert_eq!(scratch.names(), ["file"]);

    export.write(&load(&original, "")).unwrap();
    assert_eq!(scratch.names(), ["file", "model.safetensors"]);
    let error = export.like(original.path("")).unwrap_err().to_string();
    assert!(error.contains("loaded in place of the shards"), "{error}");
}

#[cfg(unix)]
#[test]
fn a_blob_of_a_model_cache_is_never_written_and_other_links_are_followed() {
    let (scratch, store) = (Scratch::new(), trained(1));
    let link = |target, name| std::os::unix::fs::symlink(target, scratch.path(name)).unwrap();
    for folder in ["blobs", "snapshots/a", "snapshots/b", "own/blobs"] {
        fs::create_dir_all(scratch.path(folder)).unwrap();
    }
    let [blob, own] = ["blobs/0f3a", "own/blobs/file"].map(|name| scratch.write(name, "shared"));
    link("../../blobs/0f3a", "snapshots/a/model.safetensors");
    link("../../blobs/0f3a", "snapshots/b/model.safetensors");
    link("snapshots/b/model.safetensors", "latest");
    link("own/blobs/file", "mine");
    for name in ["snapshots/a/model.safetensors", "latest", "mine"] {
        checkpoint::export(&store.snapshot(), scratch.path(name)).unwrap();
        assert_eq!(tensors(&scratch, name).len(), 6);
    }
    assert_eq!(fs::read(blob).unwrap(), b"shared");
    assert_ne!(fs::read(own).unwrap(), b"shared");
    assert!(scratch.path("latest").is_symlink() && scratch.path("mine").is_symlink());
}

#[test]
fn another_tools_model_with_a_checkpoints_name_is_not_rotated_away() {
    let scratch = Scratch::new();
    let theirs = scratch.write("checkpoint-00000500.safetensors", model(&[("n", "U8", &[], &[7])]));
    let folder = Folder::new(scratch.path("")).keep(1);
    (0..2).for_each(|_| _ = folder.save(&Checkpoint::new()).unwrap());
    assert!(theirs.exists() && scratch.names().len() == 2);
}
