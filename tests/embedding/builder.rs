//! Settings and first weights.

use paceline::Error;
use paceline::optim::{Adagrad, Adam, AdamW, Optimizer, Sgd};
use paceline::params::Embedding;

use crate::{weights, zeros};

#[test]
fn the_default_is_zeros_and_sgd_at_a_hundredth() {
    let table = Embedding::builder(2, 3).build().unwrap();
    assert_eq!((table.rows(), table.width(), table.learning_rate()), (2, 3, 0.01));
    table.push(&[1], &[1.0; 3]).unwrap();
    assert_eq!(weights(&table), [0.0, 0.0, 0.0, -0.01, -0.01, -0.01]);
    assert_eq!(table.accumulator(1), None);
}

#[test]
fn a_closure_fills_each_row_from_zeros() {
    let diagonal = |row: usize, values: &mut [f32]| values[row] = row as f32 + 1.0;
    let table = Embedding::builder(2, 2).weights_with(diagonal).build().unwrap();
    assert_eq!(weights(&table), [1.0, 0.0, 0.0, 2.0]);
}

#[test]
fn bad_weights_are_refused_by_row() {
    let builder = || Embedding::builder(2, 2);
    let short = builder().weights(&[0.0; 3]).build().unwrap_err();
    assert!(matches!(short, Error::Length { len: 3, expected: 4, .. }), "{short}");
    for builder in [
        builder().weights(&[0.0, 0.0, 0.0, f32::NAN]),
        builder().weights_with(|row, values| values[0] = 1.0 / (1.0 - row as f32)),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert_eq!(error, "row 1 of the weights holds a NaN or an infinity");
    }
}

#[test]
fn rules_that_a_table_cannot_follow_are_refused_by_name() {
    let rules: [(Optimizer, &str); 7] = [
        (Sgd::new(0.1).momentum(0.9).into(), "momentum is 0.9, expected 0 for an embedding"),
        (Sgd::new(0.1).weight_decay(0.5).into(), "weight_decay is 0.5"),
        (Adagrad::new(0.1).weight_decay(0.5).into(), "weight_decay is 0.5"),
        (Adam::new(0.1).into(), "optimizer is Adam or AdamW, expected SGD or Adagrad"),
        (AdamW::new(0.1).into(), "optimizer is Adam or AdamW"),
        (Sgd::new(-1.0).into(), "learning rate is -1"),
        (Adagrad::new(0.1).eps(f64::NAN).into(), "eps is NaN"),
    ];
    for (optimizer, message) in rules {
        let error = Embedding::builder(1, 1).optimizer(optimizer).build().unwrap_err();
        assert!(error.to_string().starts_with(message), "{error}");
    }
}

#[test]
fn impossible_sizes_are_errors() {
    let build = |rows, width| Embedding::builder(rows, width).build().unwrap_err();
    assert!(matches!(build(4, 0), Error::Setting { name: "width", .. }));
    for (rows, width) in [(usize::MAX, 2), (2, usize::MAX), (usize::MAX / 16, 1)] {
        assert!(matches!(build(rows, width), Error::OutOfMemory { .. }));
    }
}

#[test]
fn a_table_may_have_no_rows() {
    let table = zeros(Adagrad::new(1.0), 0, 4);
    table.push(&[], &[]).unwrap();
    assert!(table.push(&[0], &[1.0; 4]).is_err());
    assert_eq!(table.accumulator(0), None);
}
