//! Two local Open MPI ranks that time all-reduces on request. They are built at run time, so
//! that this package compiles without MPI.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs, io};

use crate::Result;

const NOBODY: u32 = 65_534;

/// The compiled program, in a directory that is removed on drop.
pub struct Program(PathBuf);

impl Program {
    pub fn build() -> Result<Self> {
        let directory = env::temp_dir().join(format!("paceline-mpi-{}", std::process::id()));
        fs::create_dir(&directory)?;
        let program = Self(directory);
        fs::write(program.0.join("all_reduce.c"), include_str!("all_reduce.c"))?;
        let mut compile = Command::new("mpicc");
        compile.current_dir(&program.0).args(["-O2", "-o", "all_reduce", "all_reduce.c"]);
        if !compile.status().map_err(|error| needs("mpicc", error))?.success() {
            return Err("mpicc could not compile all_reduce.c".into());
        }
        for path in [program.0.clone(), program.0.join("all_reduce")] {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
        }
        Ok(program)
    }

    /// Starts two ranks with `len` floats each, over shared memory only.
    pub fn start(&self, len: usize, in_place: bool) -> Result<Ranks> {
        let mut run = Command::new("mpirun");
        run.args(["-n", "2", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"])
            .args(["--mca", "oob_tcp_if_include", "lo", "./all_reduce"])
            .args([len, in_place.into()].map(|number| number.to_string()))
            .current_dir(&self.0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        if fs::metadata(&self.0)?.uid() == 0 {
            // Open MPI is not meant to run as root.
            run.uid(NOBODY).gid(NOBODY).env("HOME", &self.0);
        }
        let mut child = run.spawn().map_err(|error| needs("mpirun", error))?;
        let answers = BufReader::new(child.stdout.take().ok_or("mpirun has no output")?);
        let mut ranks = Ranks { child, answers };
        ranks.time(1)?;
        Ok(ranks)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn needs(tool: &str, error: io::Error) -> String {
    format!("cannot run {tool} ({error}); on Debian, install openmpi-bin and libopenmpi-dev")
}

/// Running ranks, which sleep between requests and exit on drop.
pub struct Ranks {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Ranks {
    /// The seconds that `count` all-reduces take.
    pub fn time(&mut self, count: u64) -> Result<f64> {
        writeln!(self.child.stdin.as_mut().ok_or("mpirun has no input")?, "{count}")?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        line.trim().parse().map_err(|_| format!("mpirun answered {line:?}, not a time").into())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // This closes their input first, which ends them.
        let _ = self.child.wait();
    }
}
