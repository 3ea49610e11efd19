//! What a process meets in operation: rivals for its folder, forks, odd file systems, and a cap on
//! its memory.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod file_systems;
mod folders;
mod fork;
mod memory;
mod pod;
#[cfg(feature = "publish")]
mod publish;
mod warnings;

use std::io::{PipeReader, PipeWriter, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use paceline::checkpoint::Checkpoint;
use paceline::optim::Sgd;
use paceline::params::Store;

/// Long enough for any machine. It only turns a hang into a failure.
const HANG: Duration = Duration::from_secs(60);

/// Runs the calling test again in a process of its own, in an empty working directory. There this
/// runs `body`; here it gives what that process wrote to standard error.
fn alone(body: impl FnOnce()) -> Option<String> {
    if std::env::var_os("PACELINE_TEST_ALONE").is_some() {
        body();
        return None;
    }
    let scratch = tempfile::tempdir().unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env("PACELINE_TEST_ALONE", "1")
        .current_dir(&scratch)
        .output()
        .unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success() && out.contains("1 passed"), "{}\n{errors}", output.status);
    Some(errors)
}

/// A forked process.
#[must_use]
struct Child(libc::pid_t);

/// Runs `body` in a forked child.
fn fork(body: impl FnOnce()) -> Child {
    // SAFETY: only tests that are `alone` fork, and the child never returns to the harness.
    unsafe {
        let pid = libc::fork();
        assert!(pid >= 0);
        if pid == 0 {
            libc::alarm(HANG.as_secs() as u32);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        Child(pid)
    }
}

impl Child {
    fn status(self) -> i32 {
        let mut status = 0;
        // SAFETY: it writes only to `status`.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        status
    }

    #[track_caller]
    fn passes(self) {
        assert_eq!(self.status(), 0, "the child failed or hung");
    }

    fn kill(self) {
        // SAFETY: it takes no pointer, and the child has not been waited for.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        assert_eq!(self.status(), libc::SIGKILL);
    }
}

/// Carries numbers between forked processes.
struct Pipe(PipeReader, PipeWriter);

impl Pipe {
    fn new() -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        Self(reader, writer)
    }

    fn send(&self, number: u64) {
        (&self.1).write_all(&number.to_le_bytes()).unwrap();
    }

    fn receive(&self) -> u64 {
        let fd = std::os::fd::AsRawFd::as_raw_fd(&self.0);
        let mut wanted = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        // SAFETY: it writes only to `wanted`.
        assert_eq!(unsafe { libc::poll(&mut wanted, 1, HANG.as_millis() as i32) }, 1);
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).unwrap();
        u64::from_le_bytes(bytes)
    }
}

/// One weight, "w", which each push of 1 lowers by 1.
fn store() -> Store {
    Store::builder().tensor("w", [1], [0.0]).optimizer(Sgd::new(1.0)).build().unwrap()
}

fn checkpoint() -> Checkpoint<'static> {
    Checkpoint::new().store(&store())
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|it| it.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}
