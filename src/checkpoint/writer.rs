//! Streams tensors into a safetensors file.

use std::collections::BTreeMap;
use std::io::{Seek, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;

use super::compress::{Coding, EXTENSION};
use super::header::{Format, Header};
use super::reader::{PIECE_BYTES, require_little_endian};
use super::replace::Replacement;
use crate::error::{Error, Result};

/// Takes the next bytes of a tensor.
pub(super) type Emit<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;
type Source<'a> = Box<dyn Fn(Emit<'_>) -> Result<()> + 'a>;

/// The contents of a file to be. It holds no tensor's data, only where to get it.
#[derive(Default)]
pub(super) struct Writer<'a> {
    tensors: Vec<(String, TensorInfo)>,
    sources: Vec<Source<'a>>,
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
    pub(super) fn write(mut self, path: &Path) -> Result<()> {
        require_little_endian(path)?;
        let coding = Coding::new(path.extension().is_some_and(|it| it == EXTENSION), path)?;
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
        let mut header = Header { format, tensors, metadata, checksum: None };
        let encode = |header: &Header| header.encode().map_err(|cause| cause.at(path));
        let unsealed = encode(&header)?;

        let failed = |source| Error::io(format!("write {}", path.display()), source);
        let mut replacement = Replacement::begin(path).map_err(failed)?;
        coding.write_header(&replacement.file, &unsealed).map_err(failed)?;
        let mut checksum = crc32fast::Hasher::new();
        let data = |file: &mut dyn Write| {
            let mut emit = |bytes: &[u8]| {
                checksum.update(bytes);
                file.write_all(bytes).map_err(failed)
            };
            order.iter().try_for_each(|&index| sources[index](&mut emit))
        };
        coding.write_data(&replacement.file, data, failed)?;
        header.checksum = Some(checksum.finalize());
        replacement.file.rewind().map_err(failed)?;
        coding.write_header(&replacement.file, &encode(&header)?).map_err(failed)?;
        replacement.commit().map_err(failed)
    }
}
