//! Copying rank 0's store to every rank, as the bytes of a checkpoint.

use std::io::{self, Cursor, Read, Write};

use paceline::checkpoint::Checkpoint;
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
    let write = || -> Result<_, BoxError> {
        let mut bytes = FallibleVec(Vec::new());
        if world.rank() == 0 {
            Checkpoint::new().store(&first()?).write_to(&mut bytes)?;
        }
        let len = bytes.0.len() as u64;
        Ok((bytes.0, len))
    };
    let (bytes, len) = agree(world, write())?;
    let mut stream = Broadcast { world, bytes, len, sent: 0, chunk: Cursor::default() };
    let loaded = Checkpoint::read_from(&mut stream);
    stream.finish();
    let built = loaded.and_then(|mut checkpoint| adjust(checkpoint.take_store()?).build());
    // Nothing that can fail may follow the last agreement.
    let built = built.and_then(|store| store.new_gradients().map(|gradients| (store, gradients)));
    Ok(agree(world, built.map(|both| (both, 0)).map_err(BoxError::from))?.0)
}

/// Bytes in memory. Running out of memory is an error to tell the other ranks, and not an abort.
struct FallibleVec(Vec<u8>);

impl Write for FallibleVec {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_reserve(bytes.len()).or_else(|_| self.0.try_reserve_exact(bytes.len()))?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Rank 0's bytes, as a stream on every rank. Reading it is collective, a chunk at a time.
struct Broadcast<'w> {
    world: &'w World,
    /// Empty on the other ranks.
    bytes: Vec<u8>,
    len: u64,
    sent: u64,
    chunk: Cursor<Vec<u8>>,
}

impl Broadcast<'_> {
    fn next_chunk(&mut self) {
        let (len, chunk) =
            ((self.len - self.sent).min(CHUNK as u64) as usize, self.chunk.get_mut());
        chunk.resize(len, 0);
        if self.world.rank() == 0 {
            chunk.copy_from_slice(&self.bytes[self.sent as usize..][..len]);
        }
        self.world.broadcast(0, chunk);
        self.sent += len as u64;
        self.chunk.set_position(0);
    }

    /// Takes part in the broadcasts that are left, as a rank that has failed to read them must.
    fn finish(mut self) {
        while self.sent < self.len {
            self.next_chunk();
        }
    }
}

impl Read for Broadcast<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 && self.sent < self.len {
            self.next_chunk();
        }
        self.chunk.read(into)
    }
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
