//! The section of an embedding table.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::header::OURS;
use super::optimizer::OptimizerRecord;
use super::reader::{Destination, PIECE_BYTES, Reader, TensorClaim};
use super::writer::{Emit, Writer};
use crate::error::{Error, Result};
use crate::optim::Optimizer;
use crate::params::Embedding;
use crate::simd::Buffer;
use crate::sync::AtomicF32;
use crate::sync::Ordering::Relaxed;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EmbeddingRecord {
    rows: usize,
    width: usize,
    optimizer: OptimizerRecord,
}

/// The name and shape of the weights, and then of the accumulators if the rule has them.
fn tensors(
    section: &str,
    [rows, width]: [usize; 2],
    optimizer: &Optimizer,
) -> impl Iterator<Item = (String, Vec<usize>)> {
    let parts = [("weights", vec![rows, width]), ("accumulators", vec![rows])];
    let parts = parts.into_iter().take(1 + optimizer.moments());
    parts.map(move |(part, shape)| (format!("{OURS}embedding.{part}.{section}"), shape))
}

pub(super) fn write<'a>(
    name: &str,
    table: &'a Embedding,
    writer: &mut Writer<'a>,
) -> EmbeddingRecord {
    let (rows, width, optimizer) = (table.rows(), table.width(), table.optimizer());
    for ((name, shape), cells) in tensors(name, [rows, width], &optimizer).zip(table.cells()) {
        writer.stream(name, Dtype::F32, &shape, move |emit| emit_cells(cells, emit));
    }
    EmbeddingRecord { rows, width, optimizer: OptimizerRecord::new(&optimizer) }
}

/// Reads each cell once, into a piece that no push can change between its checksum and its write.
fn emit_cells(cells: &[AtomicF32], emit: Emit<'_>) -> Result<()> {
    let mut piece = Vec::<f32>::new();
    cells.chunks(PIECE_BYTES / size_of::<f32>()).try_for_each(|cells| {
        piece.clear();
        // Relaxed: a cell publishes nothing else.
        piece.extend(cells.iter().map(|cell| cell.load(Relaxed)));
        emit(bytemuck::cast_slice(&piece))
    })
}

/// A table whose tensors are claimed and allocated, and still to be read.
pub(super) struct LoadingEmbedding {
    width: usize,
    optimizer: Optimizer,
    claims: Vec<TensorClaim>,
    /// For the weights and the accumulators. They become the table's own memory.
    buffers: [Buffer; 2],
}

impl LoadingEmbedding {
    pub(super) fn new(
        reader: &mut Reader<'_>,
        name: &str,
        record: &EmbeddingRecord,
    ) -> Result<Self> {
        let &EmbeddingRecord { rows, width, optimizer } = record;
        let optimizer = optimizer
            .decode()
            .and_then(|it| Embedding::check_settings(width, &it).map(|()| it))
            .map_err(|error| malformed(reader, name, error))?;
        let claims: Vec<TensorClaim> = tensors(name, [rows, width], &optimizer)
            .map(|(name, shape)| reader.claim_floats(&name, &shape))
            .collect::<Result<_>>()?;
        let buffer = |part: usize| Buffer::zeroed(claims.get(part).map_or(0, |it| it.elements));
        let buffers = [buffer(0)?, buffer(1)?];
        Ok(Self { width, optimizer, claims, buffers })
    }

    pub(super) fn destinations(&mut self) -> impl Iterator<Item = Destination<'_>> {
        self.claims.iter().zip(self.buffers.iter_mut().map(|buffer| &mut **buffer))
    }

    pub(super) fn finish(self, reader: &Reader<'_>, name: &str) -> Result<Embedding> {
        let [weights, accumulators] = self.buffers;
        Embedding::assemble(self.width, self.optimizer, weights, accumulators)
            .map_err(|error| malformed(reader, name, error))
    }
}

fn malformed(reader: &Reader<'_>, name: &str, error: Error) -> Error {
    reader.malformed(format_args!("in embedding {name:?}, {error}"))
}
