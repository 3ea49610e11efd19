//! What the library says on standard error.

use paceline::checkpoint::{self, Precision};
use paceline::params::Store;

use crate::alone;

#[test]
fn a_finite_value_that_becomes_infinite_is_named() {
    let errors = alone(|| {
        let tensors = [("large", 1e5), ("mask", f32::NEG_INFINITY), ("small", 1.0)];
        let add = |builder: paceline::params::StoreBuilder, (name, value)| {
            builder.tensor(name, [], [value]).freeze([name])
        };
        let store = tensors.into_iter().fold(Store::builder(), add).build().unwrap();
        checkpoint::export_as(&store.snapshot(), "half", Precision::F16).unwrap();

        let header = r#"{"mask":{"dtype":"F64","shape":[],"data_offsets":[0,8]},
            "wide":{"dtype":"F64","shape":[],"data_offsets":[8,16]}}"#;
        let (len, data) = (header.len() as u64, [f64::INFINITY, -1e300].map(f64::to_le_bytes));
        let file = [&len.to_le_bytes(), header.as_bytes(), data.as_flattened()].concat();
        std::fs::write("double", file).unwrap();
        drop(checkpoint::load("double").unwrap());
    });
    let Some(errors) = errors else { return };
    let [export, load] = errors.lines().collect::<Vec<_>>()[..] else { panic!("{errors}") };
    assert!(export.contains(r#""large" as F16, which has no room for its 1e5"#), "{export}");
    assert!(load.contains(r#"double: tensor "wide" holds -1e300"#), "{load}");
}
