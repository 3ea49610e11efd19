//! The connection, with its timeouts and retries, and streams of tensors over it.
//!
//! The caller's own thread drives the connection, and only during a call, so a call pays for no
//! hand-over between threads. A connection that fails is thrown away with its runtime, which
//! closes the socket whatever state it is in.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status, Streaming};

use super::broken;
use crate::error::{Error, ErrorKind, Result};
use crate::token::{AUTHORIZATION, Token};
use crate::wire::proto::parameter_server_client::ParameterServerClient;
use crate::wire::{Cursor, Part, random};

/// The least pause before the first retry, and how often it doubles.
const PAUSE: Duration = Duration::from_millis(100);
const DOUBLINGS: u32 = 5;
/// A header that lists a million tensors fits.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

pub(super) type Stub = ParameterServerClient<InterceptedService<Channel, Credentials>>;

#[derive(Clone)]
pub(super) struct Credentials(Option<Token>);

pub(super) struct Link {
    endpoint: Endpoint,
    credentials: Credentials,
    pub(super) timeout: Duration,
    pub(super) retries: u32,
    open: Option<(Stub, Runtime)>,
    /// The process that `open` belongs to.
    process: u32,
}

impl Link {
    pub(super) fn new(
        endpoint: Endpoint,
        token: Option<Token>,
        timeout: Duration,
        retries: u32,
    ) -> Self {
        let (credentials, process) = (Credentials(token), std::process::id());
        Self { endpoint, credentials, timeout, retries, open: None, process }
    }

    /// Makes `call`, which must be safe to repeat, until it is answered or the retries are spent.
    pub(super) fn call<T: Send>(
        &mut self,
        call: impl AsyncFnMut(&mut Stub) -> Result<T> + Send,
    ) -> Result<T> {
        self.forget_if_forked();
        if Handle::try_current().is_err() {
            return self.repeat(call);
        }
        // Tokio panics if an async task drives a second runtime, and does not tell such a task from
        // a thread of `spawn_blocking`.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || self.repeat(call));
            let thread = thread.map_err(|it| ErrorKind::Io.caused("cannot start a thread", &it))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn repeat<T>(&mut self, mut call: impl AsyncFnMut(&mut Stub) -> Result<T>) -> Result<T> {
        // The last failure after which the call may have had an effect. `Busy` must not hide it.
        let (mut retry, mut doubt) = (0, None);
        loop {
            let error = match self.attempt(&mut call) {
                Err(error) if error.is_passing() => error,
                answer => return answer,
            };
            if error.kind() != ErrorKind::Busy {
                self.close();
                doubt = Some(error.clone());
            }
            if retry == self.retries {
                let error = doubt.unwrap_or(error);
                let server = self.endpoint.uri().authority().map_or("", |it| it.as_str());
                let message = format!("a call to {server} failed after {retry} retries: {error}");
                return Err(error.kind().because(message));
            }
            // At random, so that clients which were refused together do not return together.
            let spread = 1.0 + (random() % 1024) as f64 / 1024.0;
            std::thread::sleep((PAUSE * (1 << retry.min(DOUBLINGS))).mul_f64(spread));
            retry += 1;
        }
    }

    fn attempt<T>(&mut self, call: &mut impl AsyncFnMut(&mut Stub) -> Result<T>) -> Result<T> {
        let (timeout, open) = (self.timeout, self.open.take().map_or_else(|| self.connect(), Ok)?);
        let (stub, runtime) = self.open.insert(open);
        let answer = runtime.block_on(async { tokio::time::timeout(timeout, call(stub)).await });
        answer.map_err(|_| ErrorKind::Timeout.because(format!("no answer in {timeout:?}")))?
    }

    fn connect(&self) -> Result<(Stub, Runtime)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|it| ErrorKind::Io.caused("cannot start a runtime", &it))?;
        let channel = runtime.block_on(async { self.endpoint.connect_lazy() });
        let stub = ParameterServerClient::with_interceptor(channel, self.credentials.clone());
        Ok((stub.max_decoding_message_size(MAX_MESSAGE_BYTES), runtime))
    }

    /// A forked child shares the socket and the poller with its parent. Even dropping them would
    /// take the socket out of the parent's poller.
    fn forget_if_forked(&mut self) {
        if std::mem::replace(&mut self.process, std::process::id()) != self.process {
            std::mem::forget(self.open.take());
        }
    }

    fn close(&mut self) {
        self.forget_if_forked();
        // It does not wait for a look-up of the host's name that hangs.
        self.open.take().into_iter().for_each(|(_, runtime)| runtime.shutdown_background());
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.endpoint.uri().fmt(f)
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(Token(token)) = &self.0 {
            request.metadata_mut().insert(AUTHORIZATION, token.clone());
        }
        Ok(request)
    }
}

pub(super) fn reply<T>(answer: Result<Response<T>, Status>) -> Result<T> {
    answer.map(Response::into_inner).map_err(Error::from_status)
}

/// Makes `call` with a stream of `header` and `tensors`, which are copied a chunk at a time.
pub(super) async fn upload<M: Part, T, F: Future<Output = Result<Response<T>, Status>>>(
    header: &M::Header,
    tensors: &[&[u8]],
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
