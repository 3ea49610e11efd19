//! The connection, with its timeouts and retries.
//!
//! The caller's own thread drives the connection, and only during a call, so a call pays for no
//! hand-over between threads. A connection that fails is thrown away with its runtime, which
//! closes the socket whatever state it is in.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::{Handle, Runtime};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::error::{Error, ErrorKind, Result};
use crate::token::{AUTHORIZATION, Token};
use crate::wire::proto::parameter_server_client::ParameterServerClient;
use crate::wire::proto::steering_client::SteeringClient;
use crate::wire::random;

/// The least pause before the first retry, and how often it doubles.
const PAUSE: Duration = Duration::from_millis(100);
const DOUBLINGS: u32 = 5;
/// A header that lists a million tensors fits.
const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// How often a call or a pause asks whether it is interrupted.
const POLL: Duration = Duration::from_millis(50);

type Transport = InterceptedService<Channel, Credentials>;
pub(super) type Stub = ParameterServerClient<Transport>;
pub(super) type SteeringStub = SteeringClient<Transport>;

/// The generated client of one service.
pub(super) trait Service: Send {
    fn over(transport: Transport) -> Self;
}

impl Service for Stub {
    fn over(transport: Transport) -> Self {
        Self::new(transport).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

impl Service for SteeringStub {
    fn over(transport: Transport) -> Self {
        Self::new(transport).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[derive(Clone)]
pub(super) struct Credentials(Option<Token>);

/// Says whether the call under way is to end.
#[derive(Clone)]
pub(super) struct Interrupt(pub(super) Arc<dyn Fn() -> bool + Send + Sync + RefUnwindSafe>);

/// How long a link tries.
#[derive(Clone, Debug)]
pub(super) struct Patience {
    pub(super) timeout: Duration,
    pub(super) retries: u32,
    pub(super) interrupt: Option<Interrupt>,
}

pub(super) struct Link<S: Service> {
    endpoint: Endpoint,
    credentials: Credentials,
    pub(super) patience: Patience,
    open: Option<(S, Runtime)>,
    /// The process that `open` belongs to.
    process: u32,
}

impl Patience {
    pub(super) fn check(&self) -> Result<()> {
        match &self.interrupt {
            Some(Interrupt(is_due)) if is_due() => {
                Err(ErrorKind::Interrupted.because("the call was interrupted"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn pause(&self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = time.checked_sub(start.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(POLL));
        }
        Ok(())
    }

    /// Ends when an attempt has to be given up.
    async fn end(&self) -> Error {
        let interrupted = async {
            while self.interrupt.is_some() {
                tokio::time::sleep(POLL).await;
                if let Err(error) = self.check() {
                    return error;
                }
            }
            std::future::pending().await
        };
        let late = |_| ErrorKind::Timeout.because(format!("no answer in {:?}", self.timeout));
        tokio::time::timeout(self.timeout, interrupted).await.unwrap_or_else(late)
    }
}

impl<S: Service> Link<S> {
    pub(super) fn new(endpoint: Endpoint, token: Option<Token>, patience: Patience) -> Self {
        let (credentials, process) = (Credentials(token), std::process::id());
        Self { endpoint, credentials, patience, open: None, process }
    }

    /// Makes `call`, which must be safe to repeat, until it is answered or the retries are spent.
    pub(super) fn call<T: Send>(
        &mut self,
        call: impl AsyncFnMut(&mut S) -> Result<T> + Send,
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

    fn repeat<T>(&mut self, mut call: impl AsyncFnMut(&mut S) -> Result<T>) -> Result<T> {
        // The last failure after which the call may have had an effect. `Busy` must not hide it.
        let (mut retry, mut doubt) = (0, None);
        loop {
            let error = match self.attempt(&mut call) {
                Err(error) if error.is_passing() => error,
                Err(error)
                    if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Interrupted) =>
                {
                    self.close();
                    return Err(error);
                }
                answer => return answer,
            };
            if error.kind() != ErrorKind::Busy {
                self.close();
                doubt = Some(error.clone());
            }
            if retry == self.patience.retries {
                let error = doubt.unwrap_or(error);
                let server = self.endpoint.uri().authority().map_or("", |it| it.as_str());
                let message = format!("a call to {server} failed after {retry} retries: {error}");
                return Err(error.kind().because(message));
            }
            // At random, so that clients which were refused together do not return together.
            let spread = 1.0 + (random() % 1024) as f64 / 1024.0;
            self.patience.pause((PAUSE * (1 << retry.min(DOUBLINGS))).mul_f64(spread))?;
            retry += 1;
        }
    }

    fn attempt<T>(&mut self, call: &mut impl AsyncFnMut(&mut S) -> Result<T>) -> Result<T> {
        let open = self.open.take().map_or_else(|| self.connect(), Ok)?;
        let (stub, runtime) = self.open.insert(open);
        runtime.block_on(async {
            tokio::select! {
                biased;
                answer = call(stub) => answer,
                error = self.patience.end() => Err(error),
            }
        })
    }

    fn connect(&self) -> Result<(S, Runtime)> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|it| ErrorKind::Io.caused("cannot start a runtime", &it))?;
        let channel = runtime.block_on(async { self.endpoint.connect_lazy() });
        Ok((S::over(InterceptedService::new(channel, self.credentials.clone())), runtime))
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

impl<S: Service> Drop for Link<S> {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl<S: Service> fmt::Debug for Link<S> {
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
