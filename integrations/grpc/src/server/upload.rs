//! Receiving a stream of tensors. Nothing reaches the store until all of it has arrived.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Streaming};

use super::budget::Share;
use super::received::{Received, end_of, lay_out};
use super::shared::Shared;
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::Cursor;
use crate::wire::{Part, proto, require_distinct};

/// The bytes that restart the idle timeout. Any fewer would let a trickle hold its place for ever.
const PROGRESS: usize = 64 << 10;

/// A stream whose header has been read.
pub(super) struct Upload<'a, M> {
    shared: &'a Shared,
    stream: Streaming<M>,
    first: Bytes,
    deadline: Instant,
    /// Passes to what is received.
    turn: Option<Share>,
}

impl<'a, M: Part> Upload<'a, M> {
    pub(super) async fn open(
        shared: &'a Shared,
        stream: Streaming<M>,
    ) -> Result<(M::Header, Self)> {
        let turn = shared.budget.push().await?;
        let deadline = Instant::now() + shared.limits.idle_timeout;
        let mut upload = Self { shared, stream, first: Bytes::new(), deadline, turn: Some(turn) };
        match upload.next().await? {
            Some((Some(header), first)) => Ok((header, Self { first, ..upload })),
            _ => Err(ErrorKind::Invalid.because("the stream does not begin with a header")),
        }
    }

    /// Reads the rest of the stream, which must be exactly the bytes of `tensors`.
    pub(super) async fn receive(
        self,
        tensors: impl IntoIterator<Item = &proto::Tensor> + Clone,
    ) -> Result<Received<'a>> {
        self.receive_diverting(tensors, 0, |_, _, _| Ok(())).await
    }

    /// As [`receive`](Self::receive), but the `first` tensors are not kept. Each piece of them goes
    /// to `divert`, with its tensor and its offset there.
    pub(super) async fn receive_diverting(
        mut self,
        tensors: impl IntoIterator<Item = &proto::Tensor> + Clone,
        first: usize,
        mut divert: impl FnMut(usize, usize, &[u8]) -> Result<()>,
    ) -> Result<Received<'a>> {
        let Shared { budget, limits, counts, spares, .. } = self.shared;
        require_distinct(tensors.clone().into_iter().map(|tensor| &tensor.name))?;
        let lens = tensors.into_iter().map(proto::Tensor::bytes).collect::<Result<Vec<_>>>()?;
        let room = budget.incoming(end_of(&lay_out(lens.iter().copied()))).await?;
        let kept = lens.iter().enumerate().map(|(at, &len)| if at < first { 0 } else { len });
        let turn = self.turn.take().expect("a stream is received once");
        let mut received = Received::new(spares, lay_out(kept), [turn, room])?;

        let mut cursor = Cursor::new(lens);
        let (total, mut data, mut unseen) =
            (cursor.left(), std::mem::take(&mut self.first), PROGRESS);
        loop {
            cursor.scatter(&data, |at, offset, piece| {
                if at < first {
                    return divert(at, offset, piece);
                }
                received.bytes_mut(at)[offset..][..piece.len()].copy_from_slice(piece);
                Ok(())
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
        Ok(received)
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
