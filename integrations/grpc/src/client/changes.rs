//! What a push and a commit both carry, as it is gathered for the wire.

use paceline::Values;

use crate::wire::proto::{self, DataType};

/// Tensors, each with its bytes.
#[derive(Default)]
pub(super) struct Tensors<'a>(Vec<(proto::Tensor, &'a [u8])>);

#[derive(Default)]
pub(super) struct Changes<'a> {
    pub(super) gradients: Tensors<'a>,
    pub(super) assignments: Tensors<'a>,
    pub(super) byte_assignments: Tensors<'a>,
    pub(super) increments: Vec<proto::Increment>,
}

impl<'a> Tensors<'a> {
    pub(super) fn add_floats<V: Into<Values<'a>>>(
        &mut self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) {
        for (name, values) in tensors {
            let (data_type, len, bytes) = match values.into() {
                Values::F32(values) => (DataType::F32, values.len(), bytemuck::cast_slice(values)),
                Values::Bf16(bits) => (DataType::Bf16, bits.len(), bytemuck::cast_slice(bits)),
                Values::F16(bits) => (DataType::F16, bits.len(), bytemuck::cast_slice(bits)),
                // The server refuses it by name.
                _ => (DataType::Unspecified, 0, &[][..]),
            };
            self.add(name.as_ref(), data_type, len, bytes);
        }
    }

    pub(super) fn add_bytes<B: AsRef<[u8]> + ?Sized + 'a>(
        &mut self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, &'a B)>,
    ) {
        for (name, bytes) in tensors {
            self.add(name.as_ref(), DataType::U8, bytes.as_ref().len(), bytes.as_ref());
        }
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn add(&mut self, name: &str, data_type: DataType, len: usize, bytes: &'a [u8]) {
        let (name, data_type, shape) = (name.into(), data_type.into(), vec![len as u64]);
        self.0.push((proto::Tensor { name, data_type, shape, frozen: false }, bytes));
    }

    /// Appends the bytes to a stream's `data`, and gives the list for its header.
    pub(super) fn into_stream(self, data: &mut Vec<&'a [u8]>) -> Vec<proto::Tensor> {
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
