//! A peer that runs in Python, one turn at a time.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::Result;

pub struct Python {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Python {
    /// Starts the function `name` of `peers.py`, and waits until it is set up.
    pub fn start(name: &str, threads: usize, argument: impl Display) -> Result<Self> {
        let python = std::env::var_os("PEERS_PYTHON").unwrap_or("python3".into());
        Self::start_with(&python, name, threads, argument)
    }

    /// `start`, for a peer that needs an interpreter of its own.
    pub fn start_with(
        python: &OsStr,
        name: &str,
        threads: usize,
        argument: impl Display,
    ) -> Result<Self> {
        let mut child = Command::new(python)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers.py"))
            .args([name, &threads.to_string(), &argument.to_string()])
            .env("OMP_NUM_THREADS", threads.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe from Python")?).lines();
        let mut peer = Self { child, output };
        peer.run(0)?;
        Ok(peer)
    }

    /// The seconds that `count` repeats of its work take.
    pub fn run(&mut self, count: u64) -> Result<f64> {
        writeln!(self.child.stdin.as_ref().ok_or("no pipe to Python")?, "{count}")?;
        for line in &mut self.output {
            if let Some(seconds) = line?.strip_prefix('=') {
                return Ok(seconds.parse()?);
            }
        }
        Err("the Python peer stopped; `benches/peers/run` installs what it needs".into())
    }

    pub fn contender(mut self) -> impl FnMut(u64) -> f64 {
        move |count| self.run(count).expect("the Python peer failed")
    }
}

impl Drop for Python {
    fn drop(&mut self) {
        // Waiting closes its input, which ends it.
        let _ = self.child.wait();
    }
}
