//! Copying rank 0's store to every rank, as the bytes of a checkpoint.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use paceline::checkpoint;
use paceline::params::{Gradients, Store, StoreBuilder};

use crate::error::{Error, Result};
use crate::roll::{Call, Entry, Roll};
use crate::world::World;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The bytes of one broadcast, and the most of an error's message.
const CHUNK: usize = 1 << 22;

/// Every rank builds from the same bytes, rank 0 too, so none has a setting that the others lack.
pub(crate) fn copy(
    world: &World,
    first: impl FnOnce() -> Result<Store, BoxError>,
    adjust: impl FnOnce(StoreBuilder) -> StoreBuilder,
) -> Result<(Store, Gradients)> {
    let opened = || -> Result<_, BoxError> {
        let folder = tempfile::Builder::new().prefix("paceline-mpi-").tempdir()?;
        let path = folder.path().join("store.safetensors");
        let file = if world.rank() == 0 {
            checkpoint::save(&first()?, &path)?;
            File::open(&path)?
        } else {
            File::create(&path)?
        };
        let len = file.metadata()?.len();
        Ok(((folder, path, file), len))
    };
    let ((_folder, path, file), len) = agree(world, opened())?;
    let moved = transfer(world, file, len).map_err(|error| describe(&path, &error));
    agree(world, moved.map(|()| ((), 0)))?;
    let built = checkpoint::load(&path).and_then(|builder| adjust(builder).build());
    // Nothing that can fail may follow the last agreement.
    let built = built.and_then(|store| store.new_gradients().map(|gradients| (store, gradients)));
    Ok(agree(world, built.map(|both| (both, 0)).map_err(BoxError::from))?.0)
}

fn describe(path: &Path, error: &io::Error) -> BoxError {
    format!("cannot pass the store through {}: {error}", path.display()).into()
}

/// Copies `len` bytes from rank 0's file to the others'. A rank that fails still takes part.
fn transfer(world: &World, mut file: File, len: u64) -> io::Result<()> {
    let (mut buffer, mut result) = (vec![0; len.min(CHUNK as u64) as usize], Ok(()));
    for start in (0..len).step_by(CHUNK) {
        let chunk = &mut buffer[..(len - start).min(CHUNK as u64) as usize];
        if world.rank() == 0 {
            result = result.and_then(|()| file.read_exact(chunk));
        }
        world.broadcast(0, chunk);
        if world.rank() != 0 {
            result = result.and_then(|()| file.write_all(chunk));
        }
    }
    result
}

/// Gives this rank's value with rank 0's number, or on all ranks the lowest rank's error.
fn agree<T>(world: &World, result: Result<(T, u64), BoxError>) -> Result<(T, u64)> {
    let mut entry = Entry::new(Call::Start);
    let mut message = Vec::new();
    match &result {
        Ok((_, number)) => entry.len = *number,
        Err(error) => message = fail(&mut entry, error.to_string()),
    }
    let mut roll = Roll(Vec::new());
    world.call_roll(entry, &mut roll)?;
    match (first_failure(world, &roll, message), result) {
        (None, Ok((value, _))) => Ok((value, roll.0[0].len)),
        (failure, _) => {
            let (rank, message) = failure.expect("this rank's failure is in the roll");
            Err(Error::Start { rank, message })
        }
    }
}

/// Marks `entry` as failed, and gives the bytes for `first_failure`.
pub(crate) fn fail(entry: &mut Entry, message: String) -> Vec<u8> {
    (entry.failed, entry.len) = (1, message.len().min(CHUNK) as u64);
    message.into_bytes()
}

/// Gives all ranks the lowest rank that the roll shows to have failed, with its message.
pub(crate) fn first_failure(
    world: &World,
    roll: &Roll,
    mut own: Vec<u8>,
) -> Option<(usize, String)> {
    let rank = roll.0.iter().position(|entry| entry.failed != 0)?;
    own.resize(roll.0[rank].len as usize, 0);
    world.broadcast(rank, &mut own);
    Some((rank, String::from_utf8_lossy(&own).into()))
}
