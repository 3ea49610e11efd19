//! A contender that runs in another process, one turn at a time.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::Result;

pub struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Process {
    /// Starts a program that takes the orders that `peers.py` describes.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe from the child")?).lines();
        Ok(Self { child, output })
    }

    /// Starts `peers.py`, with no work yet.
    pub fn python() -> Result<Self> {
        Self::python_at(&std::env::var_os("PEERS_PYTHON").unwrap_or("python3".into()))
    }

    /// `python`, for a peer that needs an interpreter of its own.
    pub fn python_at(python: &OsStr) -> Result<Self> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/peers.py");
        Self::spawn(Command::new(python).arg(script).env("THP_MEM_ALLOC_ENABLE", "1"))
    }

    /// Starts `peers.py` with the work `name`.
    pub fn start(name: &str, threads: usize, argument: impl Display) -> Result<Self> {
        let mut peer = Self::python()?;
        peer.set(name, threads, argument).map(|()| peer)
    }

    /// Replaces its work, and waits until that is set up.
    pub fn set(&mut self, name: &str, threads: usize, argument: impl Display) -> Result {
        self.order(format_args!("{name} {threads} {argument}")).map(drop)
    }

    /// The seconds that `count` repeats of its work take.
    pub fn run(&mut self, count: u64) -> Result<f64> {
        self.order(count)
    }

    pub fn turns(&mut self) -> impl FnMut(u64) -> f64 {
        |count| self.run(count).expect("the peer's process failed")
    }

    pub fn contender(mut self) -> impl FnMut(u64) -> f64 {
        move |count| self.turns()(count)
    }

    fn order(&mut self, order: impl Display) -> Result<f64> {
        writeln!(self.child.stdin.as_ref().ok_or("no pipe to the child")?, "{order}")?;
        for line in &mut self.output {
            if let Some(seconds) = line?.strip_prefix('=') {
                return Ok(seconds.parse()?);
            }
        }
        Err("the peer's process stopped; `benches/peers/run` installs what it needs".into())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.child.wait();
    }
}
