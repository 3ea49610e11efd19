//! Optional zstd compression. A compressed file is a plain zstd stream of the plain file.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use crate::error::{CheckpointError, Result};

pub(super) const EXTENSION: &str = "zst";
pub(super) const MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
/// A block takes at least 4 bytes, and stands for at most 128 KiB.
pub(super) const MAX_RATIO: u64 = 32 << 10;

/// How the bytes of a file are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Coding {
    Plain,
    #[cfg(feature = "zstd")]
    Zstd,
}

impl Coding {
    /// For the file at `path`.
    pub(super) fn new(compressed: bool, path: &Path) -> Result<Self> {
        #[cfg(feature = "zstd")]
        if compressed {
            return Ok(Self::Zstd);
        }
        let detail = "zstd compression needs paceline's feature \"zstd\"".into();
        if compressed {
            Err(CheckpointError::Unsupported { detail }.at(path))
        } else {
            Ok(Self::Plain)
        }
    }

    pub(super) fn reader<'a>(self, input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Plain => Box::new(BufReader::with_capacity(64 << 10, input)),
            #[cfg(feature = "zstd")]
            Self::Zstd => Box::new(zstd::Decoder::new(input)?),
        })
    }

    /// Writes the header, in a size that depends only on its length: it is written again, with the
    /// data's checksum, once the data is in place behind it.
    pub(super) fn write_header(self, mut file: &File, header: &[u8]) -> io::Result<()> {
        match self {
            Self::Plain => file.write_all(header),
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                // A frame of its own, of raw blocks (RFC 8878, 3.1.1): no flags, a 128 KiB window,
                // and before each block its size, its type 0 and whether it is the last.
                file.write_all(&[&MAGIC[..], &[0, 7 << 3]].concat())?;
                let mut blocks = header.chunks(128 << 10).peekable();
                while let Some(block) = blocks.next() {
                    let word = (block.len() as u32) << 3 | u32::from(blocks.peek().is_none());
                    file.write_all(&[&word.to_le_bytes()[..3], block].concat())?;
                }
                Ok(())
            }
        }
    }

    /// Lets `write` write the data. `failed` describes an error of the file.
    pub(super) fn write_data(
        self,
        file: &File,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
        failed: impl Fn(io::Error) -> crate::error::Error,
    ) -> Result<()> {
        match self {
            Self::Plain => {
                let mut buffered = BufWriter::with_capacity(64 << 10, file);
                write(&mut buffered)?;
                buffered.flush().map_err(failed)
            }
            #[cfg(feature = "zstd")]
            Self::Zstd => {
                // Higher levels gain almost nothing on floats.
                let mut encoder = zstd::Encoder::new(file, 1).map_err(&failed)?;
                write(&mut encoder)?;
                encoder.finish().map(drop).map_err(failed)
            }
        }
    }
}
