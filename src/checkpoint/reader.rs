//! Streams the tensors of a safetensors file, or of any stream of its bytes, into their buffers.
//!
//! Loading has two steps. Each section *claims* its tensors, which checks them against the header,
//! and only then allocates for them. Then [`Reader::fill`] reads the data once, front to back.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::compress::{Coding, MAGIC, MAX_RATIO};
use super::header::{Header, MAX_BYTES, check_len};
use super::warning::warn;
use crate::error::{CheckpointError, Error, Result};
use crate::simd::Values;

/// Bytes that are moved at once: few enough to be still in the cache for their checksum.
pub(super) const PIECE_BYTES: usize = 256 << 10;

/// What errors have in place of a path, for bytes that are not a file's.
pub(super) const STREAM: &str = "<stream>";

pub(super) struct Reader<'a> {
    path: PathBuf,
    input: Box<dyn Read + 'a>,
    header: Header,
    /// The positions in the header of the tensors that no section has claimed.
    unclaimed: HashMap<String, usize>,
    /// The length of the plain file, by its header.
    expected_bytes: u64,
    checksum: crc32fast::Hasher,
}

/// A tensor that is checked and still to be read.
pub(super) struct TensorClaim {
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) elements: usize,
    offsets: (usize, usize),
    /// Its position in the header.
    index: usize,
}

/// Memory that a claim is read into. Floats of any precision become `f32`; other types fill it
/// with their bytes.
pub(super) type Destination<'a> = (&'a TensorClaim, &'a mut [f32]);

impl<'a> Reader<'a> {
    /// Reads and checks the header of a file.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, size) = open_file(path)?;
        Self::new(file, size, path)
    }

    /// Reads and checks the header of a stream, whose length is not known.
    pub(super) fn from_stream(input: impl Read + 'a) -> Result<Self> {
        Self::new(input, u64::MAX, Path::new(STREAM))
    }

    /// Refuses a header that describes more data than `size` bytes of `input` can hold.
    fn new(mut input: impl Read + 'a, size: u64, path: &Path) -> Result<Self> {
        require_little_endian(path)?;
        let failed = |source| read_error(path, source);
        let magic = read_up_to(&mut input, 4).map_err(failed)?;
        let compressed = magic == MAGIC;
        let input = Cursor::new(magic).chain(input);
        let mut input = Coding::new(compressed, path)?.reader(input).map_err(failed)?;
        // Compressed data does not tell its length, but it cannot expand by more than this.
        let most = size.saturating_mul(if compressed { MAX_RATIO } else { 1 });

        let start = read_up_to(&mut input, 8).map_err(failed)?;
        let len = start[..].try_into().map_or(u64::MAX, u64::from_le_bytes);
        if let Some(found) = recognise(&start).filter(|_| len > MAX_BYTES) {
            return Err(CheckpointError::NotSafetensors { found }.at(path));
        }
        check_len(len).map_err(|cause| cause.at(path))?;
        let cut = |expected_bytes| CheckpointError::Truncated { expected_bytes }.at(path);
        let text = read_up_to(&mut input, if 8 + len <= most { len } else { 0 }).map_err(failed)?;
        if (text.len() as u64) < len {
            return Err(cut(8 + len));
        }
        let header = Header::decode(&text).map_err(|cause| cause.at(path))?;
        let expected_bytes = header.data_bytes().saturating_add(8 + len);
        if most < expected_bytes {
            return Err(cut(expected_bytes));
        }
        let names = header.tensors.iter().map(|(name, _)| name.clone());
        let (unclaimed, checksum) = (names.zip(0..).collect(), crc32fast::Hasher::new());
        Ok(Self { path: path.into(), input, header, unclaimed, expected_bytes, checksum })
    }

    /// Whether paceline wrote the file.
    pub(super) fn is_ours(&self) -> bool {
        self.header.checksum.is_some()
    }

    pub(super) fn header(&self) -> &Header {
        &self.header
    }

    pub(super) fn take_metadata(&mut self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.header.metadata)
    }

    /// The unclaimed tensors, in the order of the header.
    pub(super) fn names(&self) -> Vec<String> {
        let names = self.header.tensors.iter().map(|(name, _)| name);
        names.filter(|name| self.unclaimed.contains_key(*name)).cloned().collect()
    }

    /// Passes over the tensors that are not `wanted`, as if the file did not have them.
    pub(super) fn keep_only(&mut self, wanted: impl Fn(&str) -> bool) {
        self.unclaimed.retain(|name, _| wanted(name));
    }

    pub(super) fn error(&self, cause: CheckpointError) -> Error {
        cause.at(&self.path)
    }

    pub(super) fn malformed(&self, detail: impl Display) -> Error {
        self.error(CheckpointError::malformed(detail))
    }

    pub(super) fn claim(&mut self, name: &str) -> Result<TensorClaim> {
        let Some(index) = self.unclaimed.remove(name) else {
            return Err(self.malformed(format!("tensor {name:?} is missing, or is listed twice")));
        };
        let TensorInfo { dtype, shape, data_offsets } = self.header.tensors[index].1.clone();
        Ok(TensorClaim {
            dtype,
            elements: shape.iter().product(),
            shape,
            offsets: data_offsets,
            index,
        })
    }

    /// Claims a tensor that must be `F32` of this shape.
    pub(super) fn claim_floats(&mut self, name: &str, shape: &[usize]) -> Result<TensorClaim> {
        self.claim_as(name, Dtype::F32, shape)
    }

    /// Claims a tensor that must be of this type and shape.
    pub(super) fn claim_as(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
    ) -> Result<TensorClaim> {
        let claim = self.claim(name)?;
        if claim.dtype != dtype || claim.shape != shape {
            return Err(self.malformed(format!("tensor {name:?} is not {dtype} {shape:?}")));
        }
        Ok(claim)
    }

    /// Reads all the data. Every tensor must have been claimed, and have its destination here.
    pub(super) fn fill(&mut self, mut destinations: Vec<Destination<'_>>) -> Result<()> {
        if let Some(name) = self.unclaimed.keys().min() {
            return Err(self.malformed(format!("tensor {name:?} belongs to no section")));
        }
        destinations.sort_by_key(|(claim, _)| claim.offsets);
        let (mut stage, mut position) = (Vec::new(), 0);
        for (claim, values) in destinations {
            self.skip(claim.offsets.0 - position)?;
            position = claim.offsets.1;
            if matches!(claim.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F64) {
                self.convert(claim, values, &mut stage)?;
            } else {
                let bytes =
                    &mut bytemuck::cast_slice_mut(values)[..claim.offsets.1 - claim.offsets.0];
                bytes.chunks_mut(PIECE_BYTES).try_for_each(|piece| self.read(piece))?;
            }
        }
        self.skip(self.header.data_bytes() as usize - position)?;
        self.finish()
    }

    /// Checks that the file ends here, and that its data was intact.
    pub(super) fn finish(&mut self) -> Result<()> {
        if !read_up_to(&mut self.input, 1).map_err(|it| read_error(&self.path, it))?.is_empty() {
            let expected = self.expected_bytes;
            return Err(
                self.malformed(format!("it goes on past the {expected} bytes of its header"))
            );
        }
        if self.header.checksum.is_some_and(|sum| sum != self.checksum.clone().finalize()) {
            return Err(self.error(CheckpointError::Checksum { part: "data" }));
        }
        Ok(())
    }

    fn skip(&mut self, bytes: usize) -> Result<()> {
        let mut piece = vec![0; bytes.min(PIECE_BYTES)];
        let mut starts = (0..bytes).step_by(PIECE_BYTES);
        starts.try_for_each(|start| self.read(&mut piece[..(bytes - start).min(PIECE_BYTES)]))
    }

    fn convert(
        &mut self,
        claim: &TensorClaim,
        values: &mut [f32],
        stage: &mut Vec<f64>,
    ) -> Result<()> {
        let (dtype, mut too_large) = (claim.dtype, None);
        stage.resize(PIECE_BYTES / size_of::<f64>(), 0.0);
        for values in values.chunks_mut(stage.len()) {
            let bytes = &mut bytemuck::cast_slice_mut(stage)[..values.len() * dtype.bitsize() / 8];
            self.read(bytes)?;
            match dtype {
                Dtype::F16 => Values::F16(bytemuck::cast_slice(bytes)).widen(values),
                Dtype::BF16 => Values::Bf16(bytemuck::cast_slice(bytes)).widen(values),
                _ => {
                    values.iter_mut().zip(&*stage).for_each(|(value, &wide)| *value = wide as f32);
                    let lost =
                        |(value, wide): &(&f32, &f64)| wide.is_finite() && !value.is_finite();
                    too_large =
                        too_large.or_else(|| Some(*values.iter().zip(&*stage).find(lost)?.1));
                }
            }
        }
        if let Some(value) = too_large {
            let (path, name) = (self.path.display(), &self.header.tensors[claim.index].0);
            warn(format_args!(
                "{path}: tensor {name:?} holds {value:e}, which is too large for an f32 and is \
                 loaded as an infinity"
            ));
        }
        Ok(())
    }

    /// Reads the next bytes of the data.
    pub(super) fn read(&mut self, piece: &mut [u8]) -> Result<()> {
        self.input.read_exact(piece).map_err(|source| match source.kind() {
            io::ErrorKind::UnexpectedEof => {
                self.error(CheckpointError::Truncated { expected_bytes: self.expected_bytes })
            }
            _ => read_error(&self.path, source),
        })?;
        if self.is_ours() {
            self.checksum.update(piece);
        }
        Ok(())
    }
}

/// Opens a regular file, and gives its length. Opening a pipe could wait for ever.
pub(super) fn open_file(path: &Path) -> Result<(File, u64)> {
    let failed = |source| read_error(path, source);
    if !fs::metadata(path).map_err(failed)?.is_file() {
        return Err(CheckpointError::NotSafetensors { found: "not a regular file" }.at(path));
    }
    let file = File::open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    Ok((file, len))
}

pub(super) fn read_error(path: &Path, source: io::Error) -> Error {
    Error::io(format!("read {}", path.display()), source)
}

/// It allocates for what is there, not for `limit`.
pub(super) fn read_up_to(input: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(limit).read_to_end(&mut bytes).map(|_| bytes)
}

/// Tensors go between memory and the little-endian file as they are.
pub(super) fn require_little_endian(path: &Path) -> Result<()> {
    let detail = "safetensors files need a little-endian target".into();
    if cfg!(target_endian = "little") {
        Ok(())
    } else {
        Err(CheckpointError::Unsupported { detail }.at(path))
    }
}

/// What a file is, by its first eight bytes, when they are no header length.
fn recognise(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [] => "empty",
        b"version " => "a Git LFS pointer: fetch the real file with `git lfs pull`",
        [b'P', b'K', 3, 4, ..] => "a zip archive, such as a PyTorch .bin or .pt: convert it first",
        [0x80, 2..=5, ..] => "a Python pickle, such as an old PyTorch .bin: convert it first",
        [b'G', b'G', b'U', b'F', ..] => "a GGUF model",
        [0x89, b'H', b'D', b'F', ..] => "an HDF5 file",
        [0x93, b'N', b'U', b'M', ..] => "a NumPy array",
        [0x1F, 0x8B, ..] => "compressed with gzip",
        _ if start.len() < 8 => "shorter than any header",
        [b'<', ..] if !start.contains(&0) => "a web page or XML, perhaps from a failed download",
        _ if start.iter().all(|it| it.is_ascii_graphic() || it.is_ascii_whitespace()) => "text",
        _ => return None,
    })
}
