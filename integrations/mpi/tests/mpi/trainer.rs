//! The `train_mpi` example, as its user runs it.

use std::process::Output;

use serde_json::Value;

use crate::{mpirun, text};

/// The training samples of the digits. They make 23 batches, so 7 epochs leave the last step short
/// of a batch on two ranks and on three.
const SAMPLES: u64 = 1_438;
const BATCHES: u64 = 23 * 7;

fn train(ranks: usize, arguments: &[&str]) -> Output {
    let test = std::env::current_exe().unwrap();
    let program = test.parent().unwrap().with_file_name("examples/train_mpi");
    assert!(program.exists(), "`cargo test` builds the example, but not with `--test`");
    mpirun(ranks, &program, &[&["--epochs", "7"], arguments].concat())
}

fn summary(ranks: usize, arguments: &[&str]) -> Value {
    let output = train(ranks, &[&["--json"], arguments].concat());
    assert!(output.status.success(), "{}", text(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Checks that every rank printed the same checksum of its own weights, and gives all the output.
fn one_checksum(ranks: usize, arguments: &[&str]) -> String {
    let output = train(ranks, arguments);
    let text = text(&output);
    assert!(output.status.success(), "{text}");
    let sums: Vec<&str> = text.split("checksum ").skip(1).map(|rest| &rest[..8]).collect();
    assert_eq!(sums, vec![sums[0]; ranks], "{text}");
    text
}

#[test]
fn two_and_three_ranks_learn_and_end_with_one_checksum() {
    for ranks in [2, 3] {
        let text = one_checksum(ranks, &["--learning-rate", "0.02"]);
        let (_, accuracy) = text.split_once("test accuracy ").unwrap();
        assert!(accuracy.split_once('%').unwrap().0.parse::<f64>().unwrap() > 93.0, "{text}");
        assert!(text.contains(&format!("{} samples", 7 * SAMPLES)), "{text}");
        assert!(text.contains(&format!("version {},", BATCHES.div_ceil(ranks as u64))), "{text}");
    }
}

#[test]
fn a_nan_on_one_rank_costs_only_its_batch() {
    let text = one_checksum(3, &["--nan-rank", "2@5"]);
    assert!(text.contains("step 5: ") && text.contains("from ranks [2]"), "{text}");
    assert!(text.contains(&format!("{} samples", 7 * SAMPLES - 64)), "{text}");
}

#[test]
fn a_killed_job_resumes_to_the_bits_of_an_unbroken_one() {
    let unbroken = summary(3, &[]);
    for (killed, ranks) in [("1@30", 3), ("0@30", 2)] {
        let folder = tempfile::tempdir().unwrap();
        let saving =
            ["--checkpoint", folder.path().to_str().unwrap(), "--checkpoint-every-versions", "23"];
        let output = train(3, &[&saving[..], &["--kill-rank", killed]].concat());
        assert!(
            !output.status.success() && text(&output).contains("signal 9"),
            "{}",
            text(&output)
        );

        // The checkpoint holds 23 steps of three batches, which are three epochs.
        let resumed = summary(ranks, &saving);
        assert_eq!(resumed["samples"], 4 * SAMPLES);
        if ranks == 3 {
            assert_eq!(resumed["checksum"], unbroken["checksum"]);
        } else {
            assert_eq!(resumed["version"], 23 + 46);
            let refused = train(2, &[&saving[..], &["--seed", "1"]].concat());
            assert!(!refused.status.success());
            assert_eq!(text(&refused).matches("the checkpoint is of").count(), 2);
        }
    }
}

#[test]
fn the_export_holds_the_final_weights() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.safetensors");
    let summary = summary(2, &["--export", file.to_str().unwrap()]);
    let snapshot = paceline::checkpoint::load(&file).unwrap().build().unwrap().snapshot();
    let names = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"];
    let checksum =
        crc32fast::hash(&names.map(|name| snapshot.tensor_bytes(name).unwrap()).concat());
    assert_eq!(summary["checksum"], format!("{checksum:08x}"));
}
