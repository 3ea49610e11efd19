//! Checkpoints that are written to and read from streams.

use std::io::{self, Read, Write};
use std::thread;

use paceline::Error;
use paceline::checkpoint::{Checkpoint, CheckpointError};
use paceline::optim::Adagrad;
use paceline::params::Embedding;

use crate::{Scratch, assert_resumes, embedding, file, trained};

fn checkpoint() -> Checkpoint<'static> {
    let table = embedding::trained(Adagrad::new(0.5), 7);
    Checkpoint::new().store(&trained(5)).embedding("users", &table).metadata("seed", "7")
}

fn bytes() -> Vec<u8> {
    let mut bytes = Vec::new();
    checkpoint().write_to(&mut bytes).unwrap();
    bytes
}

#[track_caller]
fn cause(input: impl Read) -> CheckpointError {
    match Checkpoint::read_from(input) {
        Err(Error::Checkpoint { path, cause, .. }) if path.as_os_str() == "<stream>" => cause,
        other => panic!("{other:?}"),
    }
}

/// Gives one byte a call.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(into)
    }
}

#[test]
fn a_stream_has_the_bytes_of_a_file_and_resumes_from_pieces_of_any_size() {
    let (scratch, bytes) = (Scratch::new(), bytes());
    checkpoint().save(scratch.path("a")).unwrap();
    assert_eq!(bytes, std::fs::read(scratch.path("a")).unwrap());
    let mut read = Checkpoint::read_from(Trickle(&bytes)).unwrap();
    assert_eq!(read.take_metadata("seed").unwrap(), "7");
    assert_resumes(read.take_store().unwrap().build().unwrap());
}

#[cfg(feature = "zstd")]
#[test]
fn a_compressed_file_reads_as_a_stream() {
    let scratch = Scratch::new();
    checkpoint().save(scratch.path("a.zst")).unwrap();
    let bytes = std::fs::read(scratch.path("a.zst")).unwrap();
    let mut read = Checkpoint::read_from(Trickle(&bytes)).unwrap();
    assert_resumes(read.take_store().unwrap().build().unwrap());
}

#[test]
fn a_stream_that_is_cut_changed_or_too_long_is_refused() {
    let mut bytes = bytes();
    for len in (8..bytes.len()).rev().step_by(13) {
        assert!(matches!(cause(&bytes[..len]), CheckpointError::Truncated { .. }), "{len}");
    }
    assert!(matches!(cause(io::empty()), CheckpointError::NotSafetensors { .. }));
    assert!(matches!(cause(bytes.chain(&[0][..])), CheckpointError::Malformed { .. }));
    *bytes.last_mut().unwrap() ^= 1;
    assert!(matches!(cause(&bytes[..]), CheckpointError::Checksum { part: "data", .. }));
}

#[test]
fn a_header_that_describes_more_than_any_memory_is_an_error() {
    let (len, end) = (1_u64 << 56, 1_u64 << 58);
    let header = format!(r#"{{"w":{{"dtype":"F32","shape":[{len}],"data_offsets":[0,{end}]}}}}"#);
    let read = Checkpoint::read_from(&file(&header, &[])[..]);
    assert!(matches!(read, Err(Error::OutOfMemory { .. })), "{read:?}");
}

#[test]
fn an_output_that_fails_even_at_its_last_byte_is_an_error() {
    let mut room = vec![0; bytes().len() - 1];
    assert!(matches!(checkpoint().write_to(&mut room[..]), Err(Error::Io { .. })));
}

/// Pushes to a table whenever it is written to.
struct Meddler<'a>(&'a Embedding, Vec<u8>);

impl Write for Meddler<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.push(&[self.0.rows() - 1], &[1.0]).unwrap();
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_table_that_changes_during_the_write_still_matches_its_checksum() {
    let table = Embedding::builder(200_000, 1).build().unwrap();
    let mut output = Meddler(&table, Vec::new());
    Checkpoint::new().embedding("t", &table).write_to(&mut output).unwrap();
    let read = Checkpoint::read_from(&output.1[..]).unwrap().take_embedding("t").unwrap();
    assert_eq!(read.rows(), table.rows());
}

#[test]
fn a_checkpoint_crosses_a_pipe() {
    let (reader, writer) = io::pipe().unwrap();
    let sender = thread::spawn(move || checkpoint().write_to(writer));
    assert_resumes(Checkpoint::read_from(reader).unwrap().take_store().unwrap().build().unwrap());
    sender.join().unwrap().unwrap();
}
