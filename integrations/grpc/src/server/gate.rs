//! What every request passes before any of its messages is read.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::{BoxFuture, Service};
use tonic::transport::server::TlsConnectInfo;
use tonic_health::pb::health_server::{Health, HealthServer};

use super::Shared;
use super::connection::Seat;
use super::run::LONGEST_WAIT;
use crate::error::{ErrorKind, Result};
use crate::token::AUTHORIZATION;
use crate::wire::proto::parameter_server_server::ParameterServerServer;

pub(super) struct Gate<H> {
    shared: Arc<Shared>,
    parameters: ParameterServerServer<Arc<Shared>>,
    health: HealthServer<H>,
}

/// Counts a call for as long as it is under way.
struct Call(Arc<Shared>);

impl<H: Health> Gate<H> {
    pub(super) fn new(shared: &Arc<Shared>, health: HealthServer<H>) -> Self {
        let parameters = ParameterServerServer::new(shared.clone())
            .max_decoding_message_size(shared.limits.max_message_bytes);
        // It needs no token, and a request is only a service's name.
        Self { shared: shared.clone(), parameters, health: health.max_decoding_message_size(1024) }
    }

    fn admit(&self, request: &Request<Body>) -> Result<()> {
        if let Some(token) = &self.shared.limits.token {
            let given = request.headers().get(AUTHORIZATION);
            if !given.is_some_and(|given| token.matches(given.as_bytes())) {
                let fault = if given.is_some() { "wrong" } else { "missing" };
                return Err(ErrorKind::Unauthenticated.because(format!("the token is {fault}")));
            }
        }
        let extensions = request.extensions();
        let secure = || extensions.get::<TlsConnectInfo<Seat>>().map(TlsConnectInfo::get_ref);
        let Seat(seat) = (extensions.get().or_else(secure))
            .ok_or_else(|| ErrorKind::Internal.because("the connection is unknown"))?;
        if seat.get().is_none() {
            // A connection's requests come here one at a time.
            let _ = seat.set(self.shared.budget.client()?);
        }
        Ok(())
    }

    /// How long a call may take to its first reply. One that streams tensors in times itself.
    fn allowance(&self, path: &str) -> Option<Duration> {
        let streams_in = ["/Push", "/Commit", "/Initialize"].iter().any(|it| path.ends_with(it));
        (!streams_in).then(|| self.shared.limits.idle_timeout + LONGEST_WAIT)
    }
}

impl<H: Health> Service<Request<Body>> for Gate<H> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let path = request.uri().path();
        if path.starts_with("/grpc.health.v1.Health/") {
            return self.health.call(request);
        } else if let Err(error) = self.admit(&request) {
            return Box::pin(ready(Ok(self.shared.refuse(error).into_http())));
        }
        let (allowance, call) = (self.allowance(path), Call::begin(&self.shared));
        let reply = self.parameters.call(request);
        Box::pin(async move {
            let Call(shared) = &call;
            let Some(allowance) = allowance else { return reply.await };
            tokio::time::timeout(allowance, reply).await.unwrap_or_else(|_| {
                let message = format!("the request did not arrive within {allowance:?}");
                Ok(shared.refuse(ErrorKind::Timeout.because(message)).into_http())
            })
        })
    }
}

impl<H> Clone for Gate<H> {
    fn clone(&self) -> Self {
        let Self { shared, parameters, health } = self;
        Self { shared: shared.clone(), parameters: parameters.clone(), health: health.clone() }
    }
}

impl Call {
    fn begin(shared: &Arc<Shared>) -> Self {
        // Relaxed: a shutdown reads the count only to cut its wait short.
        shared.counts.calls.fetch_add(1, Relaxed);
        Self(shared.clone())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // Relaxed: as in `begin`.
        self.0.counts.calls.fetch_sub(1, Relaxed);
    }
}
