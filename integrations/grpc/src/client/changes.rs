//! What a push and a commit both carry, as it is gathered for the wire.

use bytemuck::cast_slice;
use paceline::Values;

use crate::wire::chunks::{Source, float_bytes};
use crate::wire::proto::{self, DataType};

/// Tensors, each with its bytes.
#[derive(Default)]
pub(super) struct Tensors<'a>(Vec<(proto::Tensor, Source<'a>)>);

#[derive(Default)]
pub(super) struct Changes<'a> {
    pub(super) gradients: Tensors<'a>,
    pub(super) assignments: Tensors<'a>,
    pub(super) byte_assignments: Tensors<'a>,
    pub(super) increments: Vec<proto::Increment>,
}

impl<'a> Tensors<'a> {
    /// With `as_bf16`, those that are f32 are rounded as they are sent.
    pub(super) fn add_floats<V: Into<Values<'a>>>(
        &mut self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, V)>,
        as_bf16: bool,
    ) {
        for (name, values) in tensors {
            let (data_type, source) = match values.into() {
                Values::F32(floats) if as_bf16 => (DataType::Bf16, Source::AsBf16(floats)),
                Values::F32(floats) => (DataType::F32, Source::Bytes(cast_slice(floats))),
                Values::Bf16(bits) => (DataType::Bf16, Source::Bytes(cast_slice(bits))),
                Values::F16(bits) => (DataType::F16, Source::Bytes(cast_slice(bits))),
                // The server refuses it by name.
                _ => (DataType::Unspecified, Source::Bytes(&[])),
            };
            self.add(name.as_ref(), data_type, source.len() / float_bytes(data_type), source);
        }
    }

    pub(super) fn add_bytes<B: AsRef<[u8]> + ?Sized + 'a>(
        &mut self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a B)>,
    ) {
        for (name, bytes) in tensors {
            self.add(
                name.as_ref(),
                DataType::U8,
                bytes.as_ref().len(),
                Source::Bytes(bytes.as_ref()),
            );
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn add(&mut self, name: &str, data_type: DataType, len: usize, bytes: Source<'a>) {
        let (name, data_type, shape) = (name.into(), data_type.into(), vec![len as u64]);
        self.0.push((proto::Tensor { name, data_type, shape, frozen: false }, bytes));
    }

    /// Appends the bytes to a stream's `data`, and gives the list for its header.
    pub(super) fn into_stream(self, data: &mut Vec<Source<'a>>) -> Vec<proto::Tensor> {
        data.extend(self.0.iter().map(|(_, bytes)| bytes));
        self.0.into_iter().map(|(tensor, _)| tensor).collect()
    }
}

impl Changes<'_> {
    pub(super) fn add_increments(
        &mut self,
        amounts: impl IntoIterator<Item = (impl AsRef<str>, i64)>,
    ) {
        let increment =
            |(name, amount): (&str, i64)| proto::Increment { name: name.into(), amount };
        self.increments.extend(amounts.into_iter().map(|it| increment((it.0.as_ref(), it.1))));
    }

    /// Whether a server of the first revision would pass over part of it in a push.
    pub(super) fn needs_revision_2(&self) -> bool {
        !(self.byte_assignments.0.is_empty() && self.increments.is_empty())
    }
}

/// Lets gradients that live long go into a builder that borrows the client only briefly.
pub(super) fn shorten<'short, 'long: 'short, K, V: Into<Values<'long>>>(
    gradients: impl IntoIterator<Item = (K, V)>,
) -> impl Iterator<Item = (K, Values<'short>)> {
    gradients.into_iter().map(|(name, values)| -> (K, Values<'short>) { (name, values.into()) })
}
