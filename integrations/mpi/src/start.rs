//! Copying rank 0's store to every rank, as the bytes of a checkpoint.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use paceline::checkpoint;
use paceline::params::{Store, StoreBuilder};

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
) -> Result<Store> {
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
    Ok(agree(world, built.map(|store| (store, 0)).map_err(BoxError::from))?.0)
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
        Err(error) => {
            message = error.to_string().into_bytes();
            (entry.failed, entry.len) = (1, message.len().min(CHUNK) as u64);
        }
    }
    let mut roll = Roll(Vec::new());
    world.call_roll(entry, &mut roll)?;
    match (roll.0.iter().position(|entry| entry.failed != 0), result) {
        (None, Ok((value, _))) => Ok((value, roll.0[0].len)),
        (failed, _) => {
            let rank = failed.unwrap_or(world.rank());
            message.resize(roll.0[rank].len as usize, 0);
            world.broadcast(rank, &mut message);
            Err(Error::Start { rank, message: String::from_utf8_lossy(&message).into() })
        }
    }
}
