//! Real jobs under Open MPI's `mpirun`, on shared memory and loopback.

mod failures;
mod launch;
mod steps;
mod trainer;

use std::env;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::Mutex;

use paceline::optim::Sgd;
use paceline::params::Store;
use paceline_mpi::{Replica, World};

/// Set in the processes that `mpirun` starts.
const IN_JOB: &str = "OMPI_COMM_WORLD_RANK";

/// Runs `program` on `ranks` ranks, for two minutes at most.
fn mpirun(ranks: usize, program: &Path, arguments: &[&str]) -> Output {
    // Waiting ranks spin, so jobs take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let scratch = tempfile::tempdir().unwrap();
    let mut command = launcher(ranks, "none", scratch.path());
    command.arg(program).args(arguments).output().expect("mpirun; on Debian, install openmpi-bin")
}

/// `mpirun` with its own options alone.
fn launcher(ranks: usize, bind_to: &str, scratch: &Path) -> Command {
    let mut command = Command::new("mpirun");
    // SAFETY: it takes no argument and cannot fail.
    #[allow(unsafe_code)]
    if unsafe { libc::geteuid() } == 0 {
        command.arg("--allow-run-as-root");
    }
    command
        .args(["-n", &ranks.to_string(), "--oversubscribe", "--bind-to", bind_to])
        .args(["--timeout", "120", "--mca", "mpi_yield_when_idle", "1"])
        .args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader"])
        .args(["--mca", "oob_tcp_if_include", "lo"])
        .env("TMPDIR", scratch);
    command
}

fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr[..]].concat()).into()
}

/// Runs the calling test again on `ranks` ranks, where this runs `body` and gives none.
fn job(ranks: usize, body: impl FnOnce()) -> Option<Output> {
    if env::var_os(IN_JOB).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    Some(mpirun(ranks, &env::current_exe().unwrap(), &["--exact", &test, "--nocapture"]))
}

/// Passes if `body` returns on every rank, in a job of each of these sizes.
fn on_ranks(sizes: &[usize], body: impl Fn(&World)) {
    for &ranks in sizes {
        let run = || {
            body(&World::init().unwrap());
            println!("a rank passed");
        };
        let Some(output) = job(ranks, run) else { return };
        let text = text(&output);
        assert!(output.status.success(), "{text}");
        assert_eq!(text.matches("a rank passed").count(), ranks, "{text}");
    }
}

/// One tensor "w" of zeros, which a step moves by minus the mean gradient.
fn zeros(world: &World, len: usize) -> Replica<'_> {
    let builder = Store::builder().tensor("w", [len], vec![0.0; len]).optimizer(Sgd::new(1.0));
    Replica::new(world, || builder.build()).unwrap()
}

fn weights(replica: &Replica<'_>) -> Vec<f32> {
    replica.store().snapshot().get("w").unwrap().to_vec()
}

fn fill(replica: &mut Replica<'_>, value: f32) {
    replica.gradients_mut().as_mut_slice().fill(value);
}
