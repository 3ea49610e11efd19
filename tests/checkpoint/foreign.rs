//! Other tools' models, in and out.

use half::{bf16, f16};
use paceline::Error;
use paceline::checkpoint::{self, Checkpoint, Precision};
use paceline::optim::Sgd;
use paceline::params::{DataType, Store};
use safetensors::{Dtype, SafeTensors};

use crate::{Scratch, contents, file};

/// A file of these tensors, each a name, a type, a shape and bytes, end to end with no padding.
pub fn model(tensors: &[(&str, &str, &[usize], &[u8])]) -> Vec<u8> {
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        let offsets = [data.len(), data.len() + bytes.len()];
        entries.push(format!(
            r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":{offsets:?}}}"#
        ));
        data.extend(*bytes);
    }
    file(&format!(r#"{{{},"__metadata__":{{"by":"another tool"}}}}"#, entries.join(",")), &data)
}

#[test]
fn every_type_loads_at_any_alignment_and_integers_are_exported_unchanged() {
    let scratch = Scratch::new();
    let count = (i64::MAX - 1).to_le_bytes();
    let path = scratch.write(
        "m",
        model(&[
            ("flags", "BOOL", &[3], &[1, 0, 1]),
            ("paceline.w", "F32", &[1], &1.5f32.to_le_bytes()),
            ("half", "F16", &[], &f16::from_f32(2.5).to_le_bytes()),
            ("brain", "BF16", &[1, 1], &bf16::from_f32(-3.0).to_le_bytes()),
            ("double", "F64", &[1], &0.1f64.to_le_bytes()),
            ("none", "F16", &[0, 2], &[]),
            ("count", "I64", &[], &count),
            ("nan bits", "I32", &[1], &[0xFF; 4]),
        ]),
    );
    assert_eq!(Checkpoint::load(&path).unwrap().take_metadata("by").unwrap(), "another tool");
    let load = || checkpoint::load(&path).unwrap();
    assert!(matches!(load().group(["count"], Sgd::new(1.0)).build(), Err(Error::NotFloat { .. })));
    let store = load().optimizer(Sgd::new(1.0)).build().unwrap();
    let mut gradients = store.new_gradients().unwrap();
    gradients.as_mut_slice().copy_from_slice(&[1.0, 1.0, 1.0, 0.0]);
    store.push(&gradients).unwrap();

    let snapshot = store.snapshot();
    let floats =
        ["paceline.w", "half", "brain", "double"].map(|name| snapshot.get(name).unwrap()[0]);
    assert_eq!(
        (floats, snapshot.info("count").unwrap().data_type()),
        ([0.5, 1.5, -4.0, 0.1], DataType::I64)
    );
    assert!(matches!(snapshot.get("count"), Err(Error::NotFloat { .. })));
    assert!(matches!(store.push([("count", &[1.0])]), Err(Error::NotFloat { .. })));

    checkpoint::save(&store, scratch.path("saved")).unwrap();
    let resumed = checkpoint::load(scratch.path("saved")).unwrap().build().unwrap();
    assert_eq!(contents(&resumed), contents(&store));

    for (precision, dtype, tenth) in [
        (Precision::F32, Dtype::F32, &0.1f32.to_le_bytes()[..]),
        (Precision::Bf16, Dtype::BF16, &bf16::from_f32(0.1).to_le_bytes()),
        (Precision::F16, Dtype::F16, &f16::from_f32(0.1).to_le_bytes()),
    ] {
        checkpoint::export_as(&snapshot, scratch.path("out"), precision).unwrap();
        let bytes = std::fs::read(scratch.path("out")).unwrap();
        let exported = SafeTensors::deserialize(&bytes).unwrap();
        let tensor = |name| exported.tensor(name).map(|it| (it.dtype(), it.data())).unwrap();
        assert_eq!((exported.len(), tensor("double")), (8, (dtype, tenth)));
        assert_eq!(
            [tensor("count"), tensor("flags")],
            [(Dtype::I64, &count[..]), (Dtype::BOOL, &[1, 0, 1])]
        );
        for (name, view) in exported.iter() {
            let offset = view.data().as_ptr().addr() - bytes.as_ptr().addr();
            assert_eq!(offset * 8 % view.dtype().bitsize(), 0, "{name} is misaligned");
        }
        let again = checkpoint::load(scratch.path("out")).unwrap();
        assert!(again.tensors().eq(snapshot.tensors().iter().map(|it| (it.name(), it.shape()))));
    }
}

#[test]
fn large_half_precision_tensors_go_out_and_in_piece_by_piece() {
    let scratch = Scratch::new();
    let values: Vec<f32> = (0..200_003).map(|at| (at % 251) as f32).collect();
    let store = Store::builder().tensor("w", [values.len()], &values).build().unwrap();
    for precision in [Precision::Bf16, Precision::F16] {
        checkpoint::export_as(&store.snapshot(), scratch.path("out"), precision).unwrap();
        let loaded = checkpoint::load(scratch.path("out")).unwrap().build().unwrap();
        assert!(loaded.snapshot().get("w").unwrap() == values);
    }
}

#[test]
fn a_non_finite_tensor_is_named_unless_it_is_frozen() {
    let scratch = Scratch::new();
    let (infinite, huge) = (f32::NEG_INFINITY.to_le_bytes(), 1e300f64.to_le_bytes());
    for (dtype, bytes) in [("F32", &infinite[..]), ("F64", &huge), ("F16", &f16::NAN.to_le_bytes())]
    {
        let load =
            || checkpoint::load(scratch.write("m", model(&[("mask", dtype, &[], bytes)]))).unwrap();
        assert!(load().build().unwrap_err().to_string().starts_with(r#"tensor "mask""#));
        assert!(
            !load().freeze(["mask"]).build().unwrap().snapshot().get("mask").unwrap()[0]
                .is_finite()
        );
    }

    let large = || Store::builder().tensor("w", [], [1e5]);
    let export = |store: Store| {
        checkpoint::export_as(&store.snapshot(), scratch.path("out"), Precision::F16)
    };
    let error = export(large().build().unwrap()).unwrap_err();
    assert!(error.to_string().starts_with(r#"tensor "w" as F16"#) && scratch.names() == ["m"]);
    export(large().freeze(["w"]).build().unwrap()).unwrap();
}

#[test]
fn a_type_that_cannot_be_trained_or_carried_is_named() {
    let scratch = Scratch::new();
    let error =
        checkpoint::load(scratch.write("m", model(&[("q", "F8_E4M3", &[1], &[0])]))).unwrap_err();
    assert!(
        error.to_string().ends_with(r#"tensor "q" is F8_E4M3, which cannot be loaded"#),
        "{error}"
    );
}

#[test]
fn a_sharded_model_loads_from_its_index_or_its_folder() {
    let scratch = Scratch::new();
    let error = checkpoint::load(scratch.path("")).unwrap_err();
    assert!(error.to_string().contains("a folder with no model.safetensors"), "{error}");
    std::fs::create_dir(scratch.path("more")).unwrap();
    let shard = |file, name, value: f32| {
        scratch.write(file, model(&[(name, "F32", &[], &value.to_le_bytes())]))
    };
    let outside = shard("one", "a", 1.0);
    shard("more/two", "b", 2.0);
    shard("twin", "a", 3.0);
    let index = |a: &str, b: &str| {
        let index =
            serde_json::json!({"metadata": {"total_size": 8}, "weight_map": {"a": a, "b": b}});
        scratch.write("model.safetensors.index.json", index.to_string())
    };
    for path in [index("./one", "more/two"), scratch.path("")] {
        let snapshot = checkpoint::load(path).unwrap().build().unwrap().snapshot();
        assert_eq!(["a", "b"].map(|name| snapshot.get(name).unwrap()), [[1.0], [2.0]]);
    }
    for (a, b, complaint) in [
        ("more/../one", "more/two", "outside the index's folder"),
        (outside.to_str().unwrap(), "more/two", "outside the index's folder"),
        ("one", "./one", r#"tensor "b" is not in "./one""#),
        ("one", "twin", r#"tensor "a" is in two shards"#),
        ("one", "absent", "absent"),
        ("one", "more", "not a regular file"),
    ] {
        let error = checkpoint::load(index(a, b)).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    let error = checkpoint::load(scratch.write("x.index.json", "{}")).unwrap_err();
    assert!(error.to_string().contains("weight_map"), "{error}");
}
