//! Replies, and streams of tensors in both directions.

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use crate::error::{Error, ErrorKind, Result};
use crate::wire::Part;
use crate::wire::chunks::{Cursor, Source};

pub(super) fn reply<T>(answer: Result<Response<T>, Status>) -> Result<T> {
    answer.map(Response::into_inner).map_err(Error::from_status)
}

/// Makes `call` with a stream of `header` and `tensors`, which are copied a chunk at a time.
pub(super) async fn upload<M: Part, T, F: Future<Output = Result<Response<T>, Status>>>(
    header: &M::Header,
    tensors: &[Source<'_>],
    call: impl FnOnce(ReceiverStream<M>) -> F,
) -> Result<T> {
    let mut cursor = Cursor::new(tensors.iter().map(|tensor| tensor.len()).collect());
    let (sender, receiver) = mpsc::channel(1);
    let feed = async move {
        let mut header = Some(header.clone());
        while let Ok(slot) = sender.reserve().await {
            slot.send(M::new(header.take(), cursor.gather(|at| tensors[at])));
            if cursor.left() == 0 {
                break;
            }
        }
        drop(sender);
        std::future::pending().await
    };
    // The feed goes first, so that a small request is whole before any of it is written.
    tokio::select! {
        biased;
        never = feed => never,
        answer = call(receiver.into()) => reply(answer),
    }
}

/// The tensors that follow a header.
pub(super) struct Chunks<M> {
    first: Option<Bytes>,
    stream: Streaming<M>,
}

pub(super) async fn download<M: Part>(
    answer: Result<Response<Streaming<M>>, Status>,
) -> Result<(M::Header, Chunks<M>)> {
    let mut stream = reply(answer)?;
    match stream.message().await.map_err(Error::from_status)?.map(M::split) {
        Some((Some(header), first)) => Ok((header, Chunks { first: Some(first), stream })),
        Some(_) => Err(broken("no header")),
        None => Err(cut_short()),
    }
}

impl<M: Part> Chunks<M> {
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        Ok(self.stream.message().await.map_err(Error::from_status)?.map(|it| it.split().1))
    }
}

pub(super) fn cut_short() -> Error {
    ErrorKind::Unreachable.because("the reply was cut short")
}

pub(super) fn broken(what: &str) -> Error {
    ErrorKind::Internal.because(format!("the server's reply has {what}"))
}
