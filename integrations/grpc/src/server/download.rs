//! Sending the tensors of a snapshot.
//!
//! A stream is not polled while its client does not read, so it cannot time itself. What it holds
//! is therefore shared with a watchdog, which takes it away from a stream that stands still.

use std::ops::Range;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use paceline::params::{Snapshot, TensorId, TensorInfo};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_stream::Stream;
use tonic::Status;

use super::blocking::lock;
use super::budget::Share;
use super::model::size;
use super::shared::Shared;
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::{CHUNK, Cursor, Source};
use crate::wire::{Part, proto, require_distinct};

/// Tensors that are yet to be sent.
pub(super) struct Payload {
    snapshot: Snapshot,
    /// Each with whether it is sent as bf16.
    ids: Vec<(TensorId, bool)>,
    cursor: Cursor,
}

/// A payload of more than one chunk.
struct Remainder {
    payload: Payload,
    moved: Instant,
    _room: Share,
}

pub(super) struct Download<M> {
    first: Option<M>,
    rest: Option<Watched>,
}

struct Watched {
    shared: Arc<Shared>,
    /// `None` once the watchdog has struck.
    rest: Arc<Mutex<Option<Remainder>>>,
    watchdog: AbortHandle,
}

/// Part of a tensor, which is encoded straight from the store's buffer.
struct Piece(Snapshot, TensorId, Range<usize>);

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &bytes_of(&self.0, self.1)[self.2.clone()]
    }
}

fn bytes_of(snapshot: &Snapshot, id: TensorId) -> &[u8] {
    snapshot.tensor_bytes(id).expect("the id is from this snapshot")
}

fn source_of(snapshot: &Snapshot, (id, as_bf16): (TensorId, bool)) -> Source<'_> {
    let bytes = bytes_of(snapshot, id);
    if as_bf16 { Source::AsBf16(bytemuck::cast_slice(bytes)) } else { Source::Bytes(bytes) }
}

impl Payload {
    /// The tensors named, or all, without those that a client which is at `since` has already.
    /// With `bf16`, those that are trained are rounded.
    pub(super) fn select(
        snapshot: Snapshot,
        names: &[String],
        since: Option<proto::Stamp>,
        bf16: bool,
    ) -> Result<(proto::PullHeader, Self)> {
        require_distinct(names)?;
        let stamp = proto::Stamp::of(&snapshot);
        let since = since.filter(|it| it.incarnation == stamp.incarnation);
        let since = since.map(|it| it.version).filter(|&version| version <= stamp.version);
        let mut wanted: Vec<&TensorInfo> = match names {
            [] => snapshot.tensors().iter().collect(),
            _ => names.iter().map(|name| snapshot.info(name)).collect::<Result<_, _>>()?,
        };
        wanted.retain(|it| snapshot.changed_at(it.id()).ok() > since);

        let ids: Vec<_> = wanted.iter().map(|it| (it.id(), bf16 && !it.is_frozen())).collect();
        let mut tensors: Vec<_> = wanted.into_iter().map(proto::Tensor::of).collect();
        for (tensor, _) in tensors.iter_mut().zip(&ids).filter(|(_, (_, as_bf16))| *as_bf16) {
            tensor.set_data_type(proto::DataType::Bf16);
        }
        let header =
            proto::PullHeader { stamp: Some(stamp), tensors, incremental: since.is_some() };
        let cursor = Cursor::new(ids.iter().map(|&id| source_of(&snapshot, id).len()).collect());
        Ok((header, Self { snapshot, ids, cursor }))
    }

    /// Whether it outlives the first message, and so needs room under the limit.
    pub(super) fn is_large(&self) -> bool {
        self.cursor.left() > CHUNK
    }

    fn next(&mut self, shared: &Shared) -> Bytes {
        let Self { snapshot, ids, cursor } = self;
        let chunk = match cursor.whole_chunk(|at| !ids[at].1) {
            Some((at, range)) => Bytes::from_owner(Piece(snapshot.clone(), ids[at].0, range)),
            None => cursor.gather(|at| source_of(snapshot, ids[at])),
        };
        // Relaxed: a statistic.
        shared.counts.sent_bytes.fetch_add(chunk.len() as u64, Relaxed);
        chunk
    }
}

impl Download<proto::PullResponse> {
    /// The reply to a pull of what `newest` gives.
    pub(super) async fn pull(
        shared: &Arc<Shared>,
        newest: impl Fn() -> Snapshot,
        proto::PullRequest { names, since }: proto::PullRequest,
        bf16: bool,
    ) -> Result<Self> {
        let select = || Payload::select(newest(), &names, since, bf16);
        let (header, payload) = select()?;
        if !payload.is_large() {
            return Ok(Self::new(shared, header, payload, None));
        }
        // No version is held while waiting for room, and the one that is sent is the newest.
        let bytes = size(&payload.snapshot);
        drop(payload);
        let room = shared.budget.bytes(bytes).await?;
        let (header, payload) = select()?;
        Ok(Self::new(shared, header, payload, Some(room)))
    }
}

impl<M: Part> Download<M> {
    /// A header with no tensors.
    pub(super) fn empty(header: M::Header) -> Self {
        Self { first: Some(M::new(Some(header), Bytes::new())), rest: None }
    }

    /// `room` is needed if the payload [is large](Payload::is_large).
    pub(super) fn new(
        shared: &Arc<Shared>,
        header: M::Header,
        mut payload: Payload,
        room: Option<Share>,
    ) -> Self {
        // Relaxed: a statistic.
        shared.counts.pulls.fetch_add(1, Relaxed);
        // The first message is a copy, since the watchdog cannot take it away.
        let Some(_room) = room else {
            let data = Bytes::copy_from_slice(&payload.next(shared));
            return Self { first: Some(M::new(Some(header), data)), rest: None };
        };
        let rest = Arc::new(Mutex::new(Some(Remainder { payload, moved: Instant::now(), _room })));
        let watchdog = tokio::spawn(watch(Arc::downgrade(&rest), shared.clone())).abort_handle();
        Self {
            rest: Some(Watched { shared: shared.clone(), rest, watchdog }),
            ..Self::empty(header)
        }
    }
}

async fn watch(rest: Weak<Mutex<Option<Remainder>>>, shared: Arc<Shared>) {
    let idle = shared.limits.idle_timeout;
    let due = || {
        let rest = rest.upgrade()?;
        let mut rest = lock(&rest);
        if rest.take_if(|rest| rest.moved.elapsed() >= idle).is_some() {
            // Relaxed: a statistic.
            shared.counts.refusals.fetch_add(1, Relaxed);
        }
        rest.as_ref().map(|rest| rest.moved + idle)
    };
    while let Some(due) = due() {
        tokio::time::sleep_until(due).await;
    }
}

impl Watched {
    /// The next chunk, and whether another follows.
    fn next(&self) -> Result<(Bytes, bool)> {
        let mut rest = lock(&self.rest);
        let Some(Remainder { payload, moved, .. }) = &mut *rest else {
            let idle = self.shared.limits.idle_timeout;
            return Err(ErrorKind::Timeout.because(format!("the stream was not read for {idle:?}")));
        };
        *moved = Instant::now();
        Ok((payload.next(&self.shared), payload.cursor.left() > 0))
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.watchdog.abort();
    }
}

impl<M: Part + Unpin> Stream for Download<M> {
    type Item = Result<M, Status>;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(self.first.take().map(Ok).or_else(|| {
            let watched = self.rest.take()?;
            Some(watched.next().map_err(crate::Error::into_status).map(|(chunk, more)| {
                self.rest = more.then_some(watched);
                M::new(None, chunk)
            }))
        }))
    }
}
