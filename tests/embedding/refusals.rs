//! Bad input is named, and changes nothing.

use paceline::Error;
use paceline::optim::{Adagrad, Optimizer, Sgd};
use paceline::params::{Bags, Embedding, EmbeddingError};

use crate::{PUSHES, bits, weights, zeros};

/// The error that both kinds of push give on a table of 4 rows of 2, which they leave as it was.
fn refused(optimizer: impl Into<Optimizer>, bags: Bags<'_>, gradient: &[f32]) -> Error {
    let table = zeros(optimizer, 4, 2);
    table.push(&[0, 3], &[1e-9; 4]).unwrap();
    let before = bits(&table);
    let [error, lossy] = PUSHES.map(|push| push(&table, bags, gradient).unwrap_err());
    assert_eq!(error.to_string(), lossy.to_string());
    // Nothing of a refused push may linger for the next one.
    table.push(&[0], &[0.0; 2]).unwrap();
    assert_eq!(bits(&table), before, "{error}");
    error
}

/// The message for bags that neither a push nor a gather takes with `len` values.
fn misfit(bags: Bags<'_>, len: usize) -> String {
    let message = refused(Adagrad::new(1.0), bags, &vec![1.0; len]).to_string();
    let mut out = vec![7.0; len];
    let error = zeros(Sgd::new(1.0), 4, 2).gather(bags, &mut out).unwrap_err();
    assert_eq!(error.to_string(), message.replace("gradient", "output"));
    assert_eq!(out, vec![7.0; len]);
    message
}

#[test]
fn a_row_past_the_end_among_valid_rows_changes_no_row() {
    let message = misfit((&[0, 1, 4, 2]).into(), 8);
    assert_eq!(message, "row 4, at position 2, is past the table's 4 rows");
    let error = refused(Sgd::new(1.0), Bags::sum(&[0, usize::MAX], &[0]), &[1.0; 2]);
    assert!(matches!(error, Error::Embedding(EmbeddingError::UnknownRow { position: 1, .. })));
}

#[test]
fn bad_offsets_are_named() {
    for (offsets, message) in [
        (&[1, 2][..], "bag 0 starts at 1, expected 0"),
        (&[0, 2, 1], "bag 2 starts at 1, expected 2 to 3"),
        (&[0, 4], "bag 1 starts at 4, expected 0 to 3"),
        (&[], "3 rows were given with no offsets, expected a first offset of 0"),
    ] {
        assert_eq!(misfit(Bags::mean(&[0, 1, 2], offsets), offsets.len() * 2), message);
    }
}

#[test]
fn a_wrong_length_is_named() {
    for len in [0, 3, 5, 6] {
        let message = misfit((&[0, 1]).into(), len);
        assert!(message.starts_with(&format!("gradient for 2 rows of width 2 has {len} values")));
    }
    assert!(misfit(Bags::sum(&[0, 1], &[0]), 4).starts_with("gradient for 1 bags"));
}

#[test]
fn a_nan_or_an_infinity_anywhere_is_refused() {
    let all_bags = [(&[0, 1, 0]).into(), Bags::mean(&[0, 1, 2], &[0, 2, 2])];
    let rules: [Optimizer; 3] =
        [Sgd::new(1.0).into(), Sgd::new(0.0).into(), Adagrad::new(1.0).into()];
    for optimizer in rules {
        for (bags, at) in all_bags.into_iter().flat_map(|bags| (0..6).map(move |at| (bags, at))) {
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut gradient = [1.0; 6];
                gradient[at] = bad;
                let error = refused(optimizer, bags, &gradient).to_string();
                let vector = at / 2;
                assert_eq!(
                    error,
                    format!("vector {vector} of the gradient holds a NaN or an infinity")
                );
            }
        }
    }
}

#[test]
fn a_finite_gradient_that_could_overflow_is_refused() {
    let cases: [(Optimizer, f32); 4] = [
        (Sgd::new(1e-20).into(), f32::MAX), // the sum of the duplicates
        (Sgd::new(1e20).into(), 1e20),      // the step
        (Adagrad::new(1.0).into(), 1e20),   // the accumulator
        (Adagrad::new(1e38).into(), 1.0),   // the step, from the rate alone
    ];
    for (optimizer, large) in cases {
        let gradient = [0.0, 0.0, large, 0.0, large, 0.0];
        let table = zeros(optimizer, 4, 2);
        for push in PUSHES {
            let error = push(&table, (&[0, 2, 2]).into(), &gradient).unwrap_err();
            assert!(matches!(error, Error::Overflow { what, .. } if what == "gradient for row 2"));
        }
        assert!(bits(&table).iter().all(|&bits| bits == 0));
    }
    let error = refused(Adagrad::new(1.0), (&[0, 1]).into(), &[1.0, 1.0, 1e20, 1.0]);
    assert!(matches!(error, Error::Overflow { .. }));
}

#[test]
fn no_push_that_is_taken_overflows_even_the_largest_weights() {
    let mut rng = fastrand::Rng::with_seed(9);
    let mut any = move || f32::from_bits(rng.u32(..f32::INFINITY.to_bits()));
    let mut taken = 0;
    for case in 0..20_000 {
        let optimizer: Optimizer = match case % 3 {
            0 => Sgd::new(any().into()).into(),
            1 => Adagrad::new(any().into()).eps(any().into()).into(),
            _ => Adagrad::new(any().into()).eps(0.0).into(),
        };
        let builder = Embedding::builder(1, 2).weights(&[f32::MAX, f32::MIN]);
        let table = builder.optimizer(optimizer).build().unwrap();
        taken += usize::from(table.push(&[0], &[-any(), any()]).is_ok());
        assert_eq!(weights(&table), [f32::MAX, f32::MIN], "{optimizer:?}");
        assert!(table.accumulator(0).is_none_or(f32::is_finite));
    }
    assert!((5_000..15_000).contains(&taken), "{taken}");
}
