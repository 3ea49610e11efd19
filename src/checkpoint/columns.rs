//! The columns of a tensor's optimizer state, each as a tensor of the file.

use safetensors::Dtype;

use super::reader::{Destination, Reader, TensorClaim};
use super::writer::Writer;
use crate::error::Result;
use crate::optim::{Column, ColumnType, Packing, Role};
use crate::simd::Buffer;

/// The type and shape of a column of weights that have `shape`, and its part of a tensor's name.
fn describe(column: &Column, shape: &[usize]) -> (String, Dtype, Vec<usize>) {
    let dtype = match column.element_type() {
        ColumnType::F32 => Dtype::F32,
        ColumnType::U16 => Dtype::U16,
        ColumnType::U8 => Dtype::U8,
    };
    match column.role {
        Role::Moment(at) => (format!("moment{}", at + 1), dtype, shape.into()),
        Role::Scales(at) => (format!("scale{}", at + 1), dtype, vec![column.elements()]),
        Role::Product => (column.name().into(), dtype, vec![1]),
        Role::Master | Role::Average => (column.name().into(), dtype, shape.into()),
    }
}

/// `name` makes a tensor's name from the column's part of it.
pub(super) fn write<'a>(
    writer: &mut Writer<'a>,
    name: impl Fn(&str) -> String,
    shape: &[usize],
    packing: &Packing,
    buffer: &'a [f32],
) {
    for (column, bytes) in packing.split(buffer) {
        let (part, dtype, shape) = describe(&column, shape);
        writer.bytes(name(&part), dtype, &shape, bytes);
    }
}

/// Columns that are claimed and allocated, and still to be read.
pub(super) struct LoadingColumns {
    claims: Vec<TensorClaim>,
    pub(super) packing: Packing,
    pub(super) buffer: Buffer,
}

impl LoadingColumns {
    pub(super) fn new(
        reader: &mut Reader<'_>,
        name: impl Fn(&str) -> String,
        shape: &[usize],
        packing: Packing,
    ) -> Result<Self> {
        let claims = packing.columns().map(|(column, _)| {
            let (part, dtype, shape) = describe(&column, shape);
            reader.claim_as(&name(&part), dtype, &shape)
        });
        let claims = claims.collect::<Result<_>>()?;
        Ok(Self { claims, packing, buffer: Buffer::zeroed(packing.words())? })
    }

    pub(super) fn destinations(&mut self) -> impl Iterator<Item = Destination<'_>> {
        self.claims.iter().zip(self.packing.split_words(&mut self.buffer))
    }
}
