//! A saving process that is killed, or whose writes fail. The process is this test binary again.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use paceline::checkpoint::{Checkpoint, Folder};
use paceline::optim::{Adam, State};
use paceline::params::Store;

use crate::{Scratch, assert_resumes, train, trained};

/// Makes a checkpoint some 160 kB, so that it takes several writes.
const BALLAST: usize = 20_000;

fn folder(path: impl Into<std::path::PathBuf>) -> Folder {
    Folder::new(path).keep(1)
}

fn resume(folder: &Folder) -> Store {
    let mut resumed = folder.resume().unwrap().unwrap();
    assert!(resumed.skipped.is_empty(), "{:?}", resumed.skipped);
    resumed.checkpoint.take_store().unwrap().build().unwrap()
}

/// Resumes, and then pushes and saves until a save fails or it is killed.
#[test]
#[ignore = "the child process of the other tests here"]
fn child() {
    let Some(path) = std::env::var_os("SAVE_INTO") else { return };
    let (folder, ballast) = (folder(path), State::new(Adam::new(0.1), BALLAST).unwrap());
    let store = resume(&folder);
    for _ in 0..1000 {
        train(&store, store.version() + 1);
        match folder.save(&Checkpoint::new().store(&store).state("ballast", &ballast)) {
            Ok(_) => println!("\nsaved {}", store.version()),
            Err(error) => return println!("\nfailed: {error}"),
        }
    }
}

fn start(scratch: &Scratch, shell: &str) -> Child {
    Command::new("sh")
        .args(["-c", &format!(r#"ulimit -c 0; {shell} exec "$0" "$@""#)])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", "--ignored", "--nocapture", "crash::child"])
        .env("SAVE_INTO", scratch.path(""))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

fn with_one_checkpoint() -> (Scratch, Folder) {
    let scratch = Scratch::new();
    let folder = folder(scratch.path(""));
    folder.save(&Checkpoint::new().store(&trained(3))).unwrap();
    (scratch, folder)
}

/// Limits on a file's size, in blocks of 512 or 1,024 bytes: in the header, and all over the data.
fn limits() -> impl Iterator<Item = usize> {
    (0..6).chain((6..150).step_by(9))
}

#[test]
fn killed_at_any_byte_of_a_save_the_folder_resumes_and_is_tidied() {
    let (scratch, folder) = with_one_checkpoint();
    for blocks in limits() {
        // Passing the limit raises a signal that kills the process there and then.
        let ended = start(&scratch, &format!("ulimit -f {blocks};")).wait_with_output().unwrap();
        assert!(ended.status.signal().is_some(), "{blocks} blocks: {ended:?}");
        assert_eq!((resume(&folder).version(), scratch.names().len()), (3, 2));
    }
    assert_resumes(resume(&folder));
    folder.save(&Checkpoint::new()).unwrap();
    assert_eq!(scratch.names(), ["checkpoint-00000002.safetensors"]);
}

#[test]
fn killed_at_any_moment_no_finished_save_is_lost() {
    let (scratch, folder) = with_one_checkpoint();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..60 {
        let mut child = start(&scratch, "");
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut saved = lines.filter_map(|line| line.strip_prefix("saved ")?.parse::<u64>().ok());
        let first = saved.next().unwrap();
        // Moves the kill about within the next saves.
        (0..rng.u32(..3_000_000)).for_each(|n| _ = std::hint::black_box(n));
        child.kill().unwrap();
        child.wait().unwrap();
        let store = resume(&folder);
        assert!(store.version() >= saved.last().unwrap_or(first));
        assert_resumes(store);
    }
}

#[test]
fn a_write_that_fails_partway_is_an_error_and_leaves_only_the_old_file() {
    let (scratch, folder) = with_one_checkpoint();
    for blocks in limits() {
        // With the signal ignored, the write fails as on a full disk.
        let child = start(&scratch, &format!("trap '' XFSZ; ulimit -f {blocks};"));
        let output = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert!(output.contains("failed: cannot write") && !output.contains("saved"), "{output}");
        assert_eq!((resume(&folder).version(), scratch.names().len()), (3, 1));
    }
}
