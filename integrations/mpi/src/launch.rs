//! Whether the job was launched with room for this process's threads.

use std::io::Write;

use mpi::Threading;

use crate::error::{Error, Result};

/// Judges the thread level that MPI provides. The watchdog, helpers and savers never call MPI, so
/// `Funneled` is enough. A program that has initialized MPI itself has chosen its level, and only
/// gets a warning.
pub(crate) fn check_thread_level(provided: Threading, chosen_by_program: bool) -> Result<()> {
    match (provided, chosen_by_program) {
        (Threading::Single, false) => Err(Error::Init {
            message: "this MPI provides only MPI_THREAD_SINGLE, and a rank has several threads; \
                      use a build with MPI_THREAD_FUNNELED"
                .into(),
        }),
        (Threading::Single, true) => {
            warn(
                "MPI was initialized with MPI_THREAD_SINGLE, and a rank has several threads; \
                 ask for MPI_THREAD_FUNNELED",
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Warns if a store's threads would take turns on too few cores.
pub(crate) fn check_cores(rank: usize, threads: usize) {
    let cores = std::thread::available_parallelism().map_or(usize::MAX, usize::from);
    if threads > cores {
        warn(&format!(
            "rank {rank} has {threads} threads and may run on {cores} of the cores; mpirun binds \
             ranks unless it is given `--bind-to none` or `--map-by slot:PE={threads}`"
        ));
    }
}

/// One write, so that mpirun does not mix it with another rank's.
fn warn(message: &str) {
    let _ = std::io::stderr().write_all(format!("paceline-mpi: {message}\n").as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mpi_that_cannot_give_the_level_is_refused() {
        let refusal = check_thread_level(Threading::Single, false).unwrap_err();
        assert!(refusal.to_string().contains("MPI_THREAD_FUNNELED"));
        assert!(check_thread_level(Threading::Funneled, false).is_ok());
    }
}
