//! The server and the trainer as processes, which end with their handles.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};

use paceline_grpc::{Client, Plan};

use crate::eventually;

pub const SERVER: &str = env!("CARGO_BIN_EXE_paceline-server");

pub struct Process {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = child.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// `paceline-server` in `folder`, on a free port unless `flags` name an address.
    pub fn server(folder: &Path, flags: &str) -> Self {
        let listen = if flags.contains("--listen") { "" } else { "--listen 127.0.0.1:0" };
        Self::command(folder, &format!("{listen} {flags}"))
    }

    /// What stands in single quotes is one argument.
    fn command(folder: &Path, flags: &str) -> Self {
        let mut command = Command::new(SERVER);
        for (at, part) in flags.split('\'').enumerate() {
            match at % 2 {
                0 => command.args(part.split_whitespace()),
                _ => command.arg(part),
            };
        }
        Self::spawn(command.current_dir(folder))
    }

    /// A subcommand of `paceline-server` in `folder`, for the server at `address`.
    pub fn steer(folder: &Path, address: SocketAddr, words: &str) -> Self {
        Self::command(folder, &format!("{words} --connect {address}"))
    }

    /// `train_grpc` in `folder`.
    pub fn trainer(folder: &Path, flags: &str) -> Self {
        let file = format!("examples/train_grpc{}", std::env::consts::EXE_SUFFIX);
        let path = Path::new(SERVER).with_file_name(file);
        assert!(path.exists(), "build it first: cargo build -p paceline-grpc --examples");
        Self::spawn(Command::new(path).current_dir(folder).args(flags.split_whitespace()))
    }

    /// What follows `prefix` in the next line of its output that has it.
    pub fn read(&mut self, prefix: &str) -> String {
        let mut lines = self.stdout.by_ref().lines().map(Result::unwrap);
        let found = lines.find_map(|line| Some(line.strip_prefix(prefix)?.to_owned()));
        found.unwrap_or_else(|| panic!("it never said {prefix:?}: {:?}", self.wait()))
    }

    /// Waits until the server listens.
    pub fn address(&mut self) -> SocketAddr {
        self.read("listening on ").parse().unwrap()
    }

    pub fn client(&mut self) -> Client {
        Client::builder(self.address()).connect().unwrap()
    }

    pub fn worker(&mut self, plan: Plan) -> Client {
        Client::builder(self.address()).plan(plan).connect().unwrap()
    }

    pub fn signal(&self, name: &str) {
        let script = format!("kill -s {name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
    }

    /// Its output, once it has ended well.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        let (status, output, errors) = self.wait();
        assert!(status.success(), "{status}: {output}{errors}");
        output
    }

    /// Ends it with SIGTERM, and gives the rest of its output, and then its warnings.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal("TERM");
        let (status, output, errors) = self.wait();
        assert!(status.success(), "{status}: {output}{errors}");
        output + &errors
    }

    /// Waits for a line of standard error that has `words`.
    pub fn await_warning(&mut self, words: &str) -> String {
        // A buffer of one byte takes nothing of the lines that follow.
        let lines = BufReader::with_capacity(1, self.child.stderr.as_mut().unwrap()).lines();
        let found = lines.map(Result::unwrap).find(|line| line.contains(words));
        found.unwrap_or_else(|| panic!("it never warned of {words:?}"))
    }

    #[track_caller]
    pub fn fail(mut self, words: &str) {
        let (status, _, errors) = self.wait();
        assert!(
            matches!(status.code(), Some(1 | 2)) && errors.contains(words),
            "{status}: {errors}"
        );
    }

    fn wait(&mut self) -> (ExitStatus, String, String) {
        eventually(|| self.child.try_wait().unwrap().is_some());
        let errors = std::io::read_to_string(self.child.stderr.take().unwrap()).unwrap();
        (self.child.wait().unwrap(), std::io::read_to_string(&mut self.stdout).unwrap(), errors)
    }
}

/// With SIGKILL.
impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
