//! The index of a sharded model.

use paceline::checkpoint;

use crate::Scratch;
use crate::foreign::model;

const INDEX: &str = "model.safetensors.index.json";
const TEXT: &str = r#"{"weight_map": {"a": "model.safetensors", "b": "two"}}"#;

/// Each shard also has an old copy of the other's tensor, and one that no index lists.
fn shards() -> Scratch {
    let scratch = Scratch::new();
    for (name, a, b) in [("model.safetensors", 1.0f32, -1.0f32), ("two", -2.0, 2.0)] {
        let (a, b, stray) = (a.to_le_bytes(), b.to_le_bytes(), vec![0; 300_000]);
        let stray = ("stray", "F8_E4M3", &[stray.len()][..], &stray[..]);
        scratch.write(name, model(&[("a", "F32", &[], &a), stray, ("b", "F32", &[], &b)]));
    }
    scratch
}

#[track_caller]
fn assert_loads(path: std::path::PathBuf) {
    let snapshot = checkpoint::load(path).unwrap().build().unwrap().snapshot();
    let values = snapshot.tensors().iter().map(|it| (it.name(), snapshot.get(it.id()).unwrap()[0]));
    assert_eq!(Vec::from_iter(values), [("a", 1.0), ("b", 2.0)]);
}

#[test]
fn the_index_decides_which_tensors_there_are_and_where_each_comes_from() {
    let scratch = shards();
    assert_loads(scratch.write(INDEX, TEXT));
    assert_loads(scratch.path(""));
}

#[test]
fn a_byte_order_mark_is_passed_over_and_utf_16_is_named() {
    let (scratch, marked) = (shards(), format!("\u{FEFF}{TEXT}"));
    assert_loads(scratch.write(INDEX, &marked));
    for text in [TEXT, &marked] {
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            let path = scratch.write(INDEX, Vec::from_iter(text.encode_utf16().flat_map(order)));
            let error = checkpoint::load(path).unwrap_err().to_string();
            assert!(error.contains(&format!("{INDEX}: it is in UTF-16")), "{error}");
        }
    }
}

#[test]
fn a_variants_index_opens_by_its_name_or_as_the_only_one_of_its_folder() {
    let scratch = shards();
    std::fs::rename(scratch.path("model.safetensors"), scratch.path("one")).unwrap();
    let text = TEXT.replace("model.safetensors", "one");
    assert_loads(scratch.write("model.safetensors.index.fp16.json", &text));
    scratch.write("pytorch_model.bin.index.json", "{}");
    assert_loads(scratch.path(""));
    assert_loads(scratch.write("model.bf16.safetensors.index.json", &text));
    let error = checkpoint::load(scratch.path("")).unwrap_err().to_string();
    assert!(error.contains("several variants"), "{error}");
}
