//! The `train_mpi` example, as its user runs it.

use std::path::PathBuf;
use std::process::{Output, Stdio};
use std::time::Duration;

use paceline::checkpoint::Folder;
use serde_json::Value;

use crate::{launcher, mpirun, text};

/// The training samples of the digits. They make 23 batches, so 7 epochs leave the last step short
/// of a batch on two ranks and on three.
const SAMPLES: u64 = 1_438;
const BATCHES: u64 = 23 * 7;

fn program() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let program = test.parent().unwrap().with_file_name("examples/train_mpi");
    assert!(program.exists(), "`cargo test` builds the example, but not with `--test`");
    program
}

fn train(ranks: usize, arguments: &[&str]) -> Output {
    mpirun(ranks, &program(), &[&["--epochs", "7"], arguments].concat())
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

#[test]
fn a_bad_destination_is_refused_before_training() {
    let folder = tempfile::tempdir().unwrap();
    let (run, nowhere) = (folder.path().join("run"), folder.path().join("absent/model"));
    let saving = ["--checkpoint", run.to_str().unwrap()];
    let refused = train(2, &[&saving[..], &["--export", nowhere.to_str().unwrap()]].concat());
    assert!(!refused.status.success() && text(&refused).contains("absent/model"));

    let _lock = Folder::new(&run).lock().unwrap();
    let refused = train(2, &saving);
    assert!(text(&refused).contains("another process"), "{}", text(&refused));
    assert_eq!(run.read_dir().unwrap().count(), 0);
}

#[test]
fn sigterm_to_mpirun_saves() {
    let scratch = tempfile::tempdir().unwrap();
    let run = scratch.path().join("run");
    let endless = ["--epochs", "1000000", "--checkpoint-every-versions", "1000000000"];
    let mut job = launcher(2, "none", scratch.path());
    // Time for the save on a busy machine.
    job.args(["--mca", "odls_base_sigkill_timeout", "5"]).arg(program()).args(endless);
    job.arg("--checkpoint").arg(&run).stdout(Stdio::null()).stderr(Stdio::null());
    let mut job = job.spawn().unwrap();
    // The folder is made after the signals are caught.
    while !run.exists() && job.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    // SAFETY: it takes no pointer.
    #[allow(unsafe_code)]
    unsafe {
        libc::kill(job.id() as i32, libc::SIGTERM)
    };
    job.wait().unwrap();
    assert!(Folder::new(run).resume().unwrap().is_some());
}

#[test]
fn a_checkpoint_of_other_images_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, saving) = (Folder::new(scratch.path()), scratch.path().to_str().unwrap());
    summary(1, &["--checkpoint", saving]);
    let saved = folder.resume().unwrap().unwrap().checkpoint;
    folder.save(&saved.metadata("images.crc32", "0")).unwrap();
    assert!(text(&train(1, &["--checkpoint", saving])).contains("trained on other images"));
}
