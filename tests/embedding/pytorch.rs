//! Gathers and pushes against PyTorch's `EmbeddingBag`, from the vectors in `tests/data`.

use paceline::optim::{Adagrad, Optimizer, Sgd};
use paceline::params::{Bags, Embedding};
use serde_json::Value;

use crate::{PUSHES, weights};

const ROWS: usize = 7;

/// The generator of `pytorch_vectors.py`.
fn numbers() -> impl Iterator<Item = f32> {
    let next = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(1), next).skip(1).map(|it| ((it >> 21) as f32 - 1024.0) / 1024.0)
}

fn list(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(|it| it.as_f64().unwrap()).collect()
}

#[test]
fn gathers_and_weights_stay_within_1e_5_of_pytorch() {
    let vectors: Value =
        serde_json::from_str(include_str!("../data/embedding_vectors.json")).unwrap();
    let [rate, eps] = ["lr", "eps"].map(|name| vectors[name].as_f64().unwrap());
    let cases = vectors["cases"].as_array().unwrap();
    let mut compared = 0;
    for (case, push) in cases.iter().flat_map(|case| PUSHES.map(|push| (case, push))) {
        let (rule, mode) = (&case["rule"], case["mode"].as_str().unwrap());
        let width = case["width"].as_u64().unwrap() as usize;
        let optimizer: Optimizer = match rule == "SGD" {
            true => Sgd::new(rate).into(),
            false => Adagrad::new(rate).eps(eps).into(),
        };
        let mut numbers = numbers();
        let start = Vec::from_iter(numbers.by_ref().take(ROWS * width));
        let table = Embedding::builder(ROWS, width).optimizer(optimizer).weights(&start);
        let table = table.build().unwrap();

        for (step, batch) in (1..).zip(vectors["batches"].as_array().unwrap()) {
            let [rows, offsets] = ["rows", "offsets"]
                .map(|name| Vec::from_iter(list(&batch[name]).into_iter().map(|it| it as usize)));
            let (bags, count) = match mode {
                "sum" => (Bags::sum(&rows, &offsets), offsets.len()),
                "mean" => (Bags::mean(&rows, &offsets), offsets.len()),
                _ => (Bags::from(&rows), rows.len()),
            };
            let mut gathered = vec![0.0; count * width];
            table.gather(bags, &mut gathered).unwrap();
            push(&table, bags, &Vec::from_iter(numbers.by_ref().take(count * width))).unwrap();

            let Some(recorded) = case["steps"].get(step.to_string()) else { continue };
            for (name, ours) in [("gathered", gathered), ("weights", weights(&table))] {
                let theirs = list(&recorded[name]);
                assert_eq!(ours.len(), theirs.len());
                for (ours, theirs) in ours.into_iter().zip(theirs) {
                    let error = (f64::from(ours) - theirs).abs();
                    assert!(error < 1e-5, "{rule}, {mode}: {name} off by {error} at step {step}");
                }
                compared += 1;
            }
        }
    }
    assert_eq!(compared, 9 * 2 * 2 * 2);
}
