//! The protocol, as a client in another language sees it.

use std::process::Command;

use crate::process::Process;

#[test]
#[ignore = "needs PACELINE_PYTHON: an interpreter with tests/python/requirements.txt installed"]
fn a_python_client_drives_the_server() {
    let python = std::env::var("PACELINE_PYTHON").expect("PACELINE_PYTHON names an interpreter");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("token"), "sesame").unwrap();
    let flags = "--token-file token --optimizer sgd --learning-rate 1";
    let mut server = Process::server(folder.path(), flags);
    let mut command = Command::new(python);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/python/client.py"));
    let client = Process::spawn(command.args([&server.address().to_string(), "sesame"]));
    assert_eq!(client.succeed(), "passed\n");
}
