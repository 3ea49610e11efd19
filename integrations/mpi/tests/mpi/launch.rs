//! What `mpirun` and MPI allow a rank's threads and children.

use std::env;

use paceline::Threads;
use paceline::params::Store;
use paceline_mpi::{Error, Replica, World};

use crate::{IN_JOB, job, launcher, on_ranks, text, weights, zeros};

#[test]
fn helpers_on_a_rank_that_is_bound_to_one_core_get_a_warning() {
    if env::var_os(IN_JOB).is_some() {
        let (world, threads) = (World::init().unwrap(), Threads::new(2).unwrap());
        let first = || Store::builder().tensor("w", [1], [0.0]).build();
        Replica::new_with(&world, first, |builder| builder.threads(&threads)).unwrap();
        return;
    }
    let cores = std::thread::available_parallelism().unwrap().get();
    for (bind_to, warns) in [("hwthread", true), ("none", cores < 2)] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = launcher(1, bind_to, scratch.path());
        command.arg(env::current_exe().unwrap()).args(["--exact", "--nocapture"]);
        let output = command.arg(std::thread::current().name().unwrap()).output().unwrap();
        assert!(output.status.success(), "{}", text(&output));
        assert_eq!(text(&output).contains("--bind-to none"), warns, "{}", text(&output));
    }
}

#[test]
fn a_program_that_chose_one_thread_gets_a_warning() {
    let output = job(1, || {
        let _universe = mpi::initialize_with_threading(mpi::Threading::Single).unwrap();
        drop(World::init().unwrap());
    });
    let Some(output) = output else { return };
    assert!(output.status.success() && text(&output).contains("ask for MPI_THREAD_FUNNELED"));
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_is_refused_and_leaves_the_job_alone() {
    on_ranks(&[2], |world| {
        let (mut replica, mut status) = (zeros(world, 1), -1);
        // SAFETY: the child never returns, so its copy of the world is dropped only once.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let refused = matches!(replica.step(1.0), Err(Error::Init { .. }));
                drop(std::ptr::read(world));
                libc::_exit((!refused).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        crate::fill(&mut replica, 1.0);
        replica.step(1.0).unwrap();
        assert_eq!(weights(&replica), [-1.0]);
    });
}
