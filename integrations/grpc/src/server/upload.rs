//! Receiving a stream of tensors. Nothing reaches the store until all of it has arrived.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use paceline::Values;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Streaming};

use super::budget::Share;
use super::{Shared, lock};
use crate::error::{ErrorKind, Result};
use crate::wire::{CHUNK, Cursor, Part, proto, require_distinct, zeroed};

/// The bytes that restart the idle timeout. Any fewer would let a trickle hold its place for ever.
const PROGRESS: usize = 64 << 10;
/// Each tensor starts at a multiple of this.
const ALIGN: usize = 8;
/// The most large buffers that are kept, to spare the next streams the page faults.
const SPARES: usize = 2;

#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Vec<u64>>>);

/// A stream whose header has been read.
pub(super) struct Upload<'a, M> {
    shared: &'a Shared,
    stream: Streaming<M>,
    first: Bytes,
    deadline: Instant,
    turn: Share,
}

/// The tensors of a whole stream. It holds their share of the limits.
pub(super) struct Received<'a> {
    spares: &'a Spares,
    buffer: Vec<u64>,
    ranges: Vec<Range<usize>>,
    _shares: [Share; 2],
}

impl<'a, M: Part> Upload<'a, M> {
    pub(super) async fn open(
        shared: &'a Shared,
        stream: Streaming<M>,
    ) -> Result<(M::Header, Self)> {
        let turn = shared.budget.push().await?;
        let deadline = Instant::now() + shared.limits.idle_timeout;
        let mut upload = Self { shared, stream, first: Bytes::new(), deadline, turn };
        match upload.next().await? {
            Some((Some(header), first)) => Ok((header, Self { first, ..upload })),
            _ => Err(ErrorKind::Invalid.because("the stream does not begin with a header")),
        }
    }

    /// Reads the rest of the stream, which must be exactly the bytes of `tensors`.
    pub(super) async fn receive(
        mut self,
        tensors: impl IntoIterator<Item = &proto::Tensor> + Clone,
    ) -> Result<Received<'a>> {
        let Shared { budget, limits, counts, spares, .. } = self.shared;
        require_distinct(tensors.clone().into_iter().map(|tensor| &tensor.name))?;
        let (mut ranges, mut end) = (Vec::new(), 0usize);
        for tensor in tensors {
            let start = end.checked_next_multiple_of(ALIGN).unwrap_or(usize::MAX);
            end = start.saturating_add(tensor.bytes()?);
            ranges.push(start..end);
        }
        let room = budget.incoming(end).await?;
        let mut buffer = spares.take(end)?;

        let mut cursor = Cursor::new(ranges.iter().map(Range::len).collect());
        let (total, mut data, mut unseen) =
            (cursor.left(), std::mem::take(&mut self.first), PROGRESS);
        loop {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut buffer);
            cursor.scatter(&data, |at, range, piece| {
                bytes[ranges[at].start..][range].copy_from_slice(piece);
            })?;
            // Relaxed: a statistic.
            counts.received_bytes.fetch_add(data.len() as u64, Relaxed);
            unseen += std::mem::take(&mut data).len();
            if unseen >= PROGRESS {
                (self.deadline, unseen) = (Instant::now() + limits.idle_timeout, 0);
            }
            data = match self.next().await? {
                Some((None, data)) => data,
                Some(_) => return Err(ErrorKind::Invalid.because("the stream has a second header")),
                None if cursor.left() == 0 => break,
                None => {
                    let came = total - cursor.left();
                    let message = format!("the stream ended after {came} of its {total} bytes");
                    return Err(ErrorKind::Invalid.because(message));
                }
            };
        }
        Ok(Received { spares, buffer, ranges, _shares: [self.turn, room] })
    }

    async fn next(&mut self) -> Result<Option<(Option<M::Header>, Bytes)>> {
        let limits = &self.shared.limits;
        // A timeout alone would never fire while empty messages keep coming.
        let in_time = Instant::now() < self.deadline;
        match timeout_at(self.deadline, self.stream.message()).await {
            Ok(Ok(message)) if in_time => Ok(message.map(M::split)),
            Ok(Err(status)) if status.code() == Code::OutOfRange => {
                let most = limits.max_message_bytes;
                let message = format!("a message is over the server's limit of {most} bytes");
                Err(ErrorKind::TooLarge.because(message))
            }
            Ok(Err(status)) => Err(ErrorKind::Invalid.because(status.message())),
            _ => Err(ErrorKind::Timeout
                .because(format!("the stream was idle for {:?}", limits.idle_timeout))),
        }
    }
}

impl Received<'_> {
    pub(super) fn len(&self) -> usize {
        self.ranges.last().map_or(0, |range| range.end)
    }

    pub(super) fn bytes(&self, at: usize) -> &[u8] {
        &bytemuck::cast_slice(&self.buffer)[self.ranges[at].clone()]
    }

    /// The floats of `tensor`, which is at `at` and has been checked to hold floats.
    pub(super) fn values(&self, at: usize, tensor: &proto::Tensor) -> Values<'_> {
        match tensor.data_type() {
            proto::DataType::Bf16 => Values::Bf16(bytemuck::cast_slice(self.bytes(at))),
            proto::DataType::F16 => Values::F16(bytemuck::cast_slice(self.bytes(at))),
            _ => Values::F32(bytemuck::cast_slice(self.bytes(at))),
        }
    }

    /// Writes the same floats to `to`, which is as long.
    pub(super) fn widen(&self, at: usize, tensor: &proto::Tensor, to: &mut [f32]) {
        match self.values(at, tensor) {
            Values::Bf16(bits) => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(to),
            Values::F16(bits) => bits.reinterpret_cast::<f16>().convert_to_f32_slice(to),
            _ => to.copy_from_slice(bytemuck::cast_slice(self.bytes(at))),
        }
    }
}

impl Drop for Received<'_> {
    fn drop(&mut self) {
        if self.len() > CHUNK {
            let mut spares = lock(&self.spares.0);
            spares.push(std::mem::take(&mut self.buffer));
            let _oldest = (spares.len() > SPARES).then(|| spares.remove(0));
            drop(spares);
        }
    }
}

impl Spares {
    /// A buffer for `bytes`, with any contents.
    fn take(&self, bytes: usize) -> Result<Vec<u64>> {
        let reused = (bytes > CHUNK).then(|| {
            let mut spares = lock(&self.0);
            let at = spares.iter().position(|spare| spare.len() == bytes.div_ceil(8))?;
            Some(spares.remove(at))
        });
        let lack =
            || ErrorKind::Busy.because(format!("the server has no memory for {bytes} bytes"));
        reused.flatten().or_else(|| zeroed(bytes)).ok_or_else(lack)
    }
}
