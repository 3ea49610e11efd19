//! Streams tensors into a safetensors file, or into any stream.

use std::collections::BTreeMap;
use std::io::{BufWriter, Seek, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::compress::{Coding, EXTENSION};
use super::header::{Format, Header};
use super::reader::{PIECE_BYTES, Reader, STREAM, require_little_endian};
use super::replace::Replacement;
use crate::error::{Error, Result};

/// Takes the next bytes of a tensor.
pub(super) type Emit<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
type TensorSource<'a> = Box<dyn Fn(Emit<'_>) -> Result<()> + 'a>;

/// The contents of a file to be. It holds no tensor's data, only where to get it.
#[derive(Default)]
pub(super) struct Writer<'a> {
    tensors: Vec<(String, TensorInfo)>,
    sources: Vec<TensorSource<'a>>,
    pub(super) metadata: BTreeMap<String, String>,
    /// Raised by each section that writes what an earlier format does not have.
    pub(super) format: Format,
}

impl<'a> Writer<'a> {
    /// Adds a tensor whose bytes `source` emits, in pieces of any size.
    pub(super) fn stream(
        &mut self,
        name: String,
        dtype: Dtype,
        shape: &[usize],
        source: impl Fn(Emit<'_>) -> Result<()> + 'a,
    ) {
        self.tensors
            .push((name, TensorInfo { dtype, shape: shape.to_vec(), data_offsets: (0, 0) }));
        self.sources.push(Box::new(source));
    }

    pub(super) fn bytes(&mut self, name: String, dtype: Dtype, shape: &[usize], bytes: &'a [u8]) {
        self.stream(name, dtype, shape, move |emit| bytes.chunks(PIECE_BYTES).try_for_each(emit));
    }

    pub(super) fn floats(&mut self, name: String, shape: &[usize], values: &'a [f32]) {
        self.bytes(name, Dtype::F32, shape, bytemuck::cast_slice(values));
    }

    /// Writes the file, and puts it in place only when all of it is on the disk.
    pub(super) fn write(self, path: &Path) -> Result<()> {
        self.lay_out()?.write(path)
    }

    /// Gives each tensor its place in the file.
    pub(super) fn lay_out(mut self) -> Result<Contents<'a>> {
        // Wider elements first, so that every tensor is aligned for those who map the file.
        let mut order: Vec<usize> = (0..self.tensors.len()).collect();
        order.sort_by_key(|&index| std::cmp::Reverse(self.tensors[index].1.dtype.bitsize()));
        let mut end = 0;
        for &index in &order {
            let (name, info) = &mut self.tensors[index];
            let bits =
                info.shape.iter().try_fold(info.dtype.bitsize(), |n, &size| n.checked_mul(size));
            // Only an empty tensor can have such a shape, and no reader would accept it.
            let expected = "sizes whose product fits a usize, in bits, before any zero among them";
            let bits =
                bits.ok_or_else(|| Error::setting("a shape", (name, &info.shape), expected))?;
            info.data_offsets = (end, end + bits / 8);
            end += bits / 8;
        }
        let Self { tensors, sources, metadata, format } = self;
        Ok(Contents {
            header: Header { format, tensors, metadata, checksum: None },
            sources,
            order,
        })
    }
}

/// A file to be, whose header lacks only its checksum.
pub(super) struct Contents<'a> {
    header: Header,
    sources: Vec<TensorSource<'a>>,
    /// The indices of the sources, in the order of the data.
    order: Vec<usize>,
}

impl Contents<'_> {
    /// As [`Writer::write`].
    pub(super) fn write(self, path: &Path) -> Result<()> {
        self.stage(path)?.commit().map_err(|source| write_error(path, source))
    }

    /// Writes all of the file to the disk, beside `path`.
    pub(super) fn stage(mut self, path: &Path) -> Result<Replacement> {
        let coding = coding(path)?;
        let encode = |header: &Header| header.encode().map_err(|cause| cause.at(path));
        let unsealed = encode(&self.header)?;

        let failed = |source| write_error(path, source);
        let mut replacement = Replacement::begin(path).map_err(failed)?;
        coding.write_header(&replacement.file, &unsealed).map_err(failed)?;
        let mut checksum = crc32fast::Hasher::new();
        let data = |file: &mut dyn Write| {
            self.emit(&mut |bytes| {
                checksum.update(bytes);
                file.write_all(bytes).map_err(failed)
            })
        };
        coding.write_data(&replacement.file, data, failed)?;
        self.header.checksum = Some(checksum.finalize());
        replacement.file.rewind().map_err(failed)?;
        coding.write_header(&replacement.file, &encode(&self.header)?).map_err(failed)?;
        replacement.sync().map_err(failed)?;
        Ok(replacement)
    }

    /// Writes the bytes of a plain file to `output`. The header has the data's checksum, and a
    /// stream cannot go back to it, so each source is read twice and must give the same bytes.
    pub(super) fn write_to(mut self, output: impl Write) -> Result<()> {
        let path = Path::new(STREAM);
        require_little_endian(path)?;
        let mut checksum = crc32fast::Hasher::new();
        self.emit(&mut |bytes| {
            checksum.update(bytes);
            Ok(())
        })?;
        self.header.checksum = Some(checksum.finalize());
        let header = self.header.encode().map_err(|cause| cause.at(path))?;

        let failed = |source| write_error(path, source);
        let mut output = BufWriter::with_capacity(64 << 10, output);
        output.write_all(&header).map_err(failed)?;
        self.emit(&mut |bytes| output.write_all(bytes).map_err(failed))?;
        output.flush().map_err(failed)
    }

    /// Whether the file at `path` is intact, and holds exactly this. It reads no further than the
    /// first difference, which is nearly always in the header.
    pub(super) fn matches(&mut self, path: &Path) -> bool {
        let Ok(mut reader) = Reader::open(path) else { return false };
        self.header.checksum = reader.header().checksum;
        let encoded = self.header.encode().ok().filter(|_| reader.is_ours());
        if encoded.is_none() || encoded != reader.header().encode().ok() {
            return false;
        }
        let mut theirs = Vec::new();
        let compared = self.emit(&mut |ours| {
            theirs.resize(ours.len(), 0);
            reader.read(&mut theirs)?;
            if theirs == ours { Ok(()) } else { Err(reader.malformed("its data differs")) }
        });
        compared.and_then(|()| reader.finish()).is_ok()
    }

    fn emit(&self, emit: Emit<'_>) -> Result<()> {
        self.order.iter().try_for_each(|&index| self.sources[index](emit))
    }
}

/// Refuses a `path` that this process cannot write a file to, and leaves nothing there.
pub(super) fn check_writable(path: &Path) -> Result<()> {
    coding(path)?;
    Replacement::begin(path).map(drop).map_err(|source| write_error(path, source))
}

pub(super) fn write_error(path: &Path, source: std::io::Error) -> Error {
    Error::io(format!("write {}", path.display()), source)
}

fn coding(path: &Path) -> Result<Coding> {
    require_little_endian(path)?;
    Coding::new(path.extension().is_some_and(|it| it == EXTENSION), path)
}
