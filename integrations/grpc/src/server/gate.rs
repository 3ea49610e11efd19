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

use super::connection::Caller;
use super::run::LONGEST_WAIT;
use super::shared::Shared;
use crate::error::{ErrorKind, Result};
use crate::token::AUTHORIZATION;
use crate::wire::proto::parameter_server_server::ParameterServerServer;
use crate::wire::proto::steering_server::SteeringServer;

pub(super) struct Gate<H> {
    shared: Arc<Shared>,
    parameters: ParameterServerServer<Arc<Shared>>,
    steering: SteeringServer<Arc<Shared>>,
    health: HealthServer<H>,
}

/// Counts a call for as long as it is under way.
struct Call(Arc<Shared>);

impl<H: Health> Gate<H> {
    pub(super) fn new(shared: &Arc<Shared>, health: HealthServer<H>) -> Self {
        let most = shared.limits.max_message_bytes;
        Self {
            shared: shared.clone(),
            parameters: ParameterServerServer::new(shared.clone()).max_decoding_message_size(most),
            steering: SteeringServer::new(shared.clone()).max_decoding_message_size(most),
            // It needs no token, and a request is only a service's name.
            health: health.max_decoding_message_size(1024),
        }
    }

    /// Checks the token, seats the connection, and leaves its presence with the request.
    fn admit(&self, request: &mut Request<Body>, steers: bool) -> Result<()> {
        let Shared { limits, budget, .. } = &*self.shared;
        let own = limits.steering_token.as_ref().filter(|_| steers);
        if let Some(token) = own.or(limits.token.as_ref()) {
            let given = request.headers().get(AUTHORIZATION);
            if !given.is_some_and(|given| token.matches(given.as_bytes())) {
                let which = if own.is_some() { "steering token" } else { "token" };
                let fault = if given.is_some() { "wrong" } else { "missing" };
                return Err(ErrorKind::Unauthenticated.because(format!("the {which} is {fault}")));
            }
        }
        let extensions = request.extensions();
        let secure = || extensions.get::<TlsConnectInfo<Caller>>().map(TlsConnectInfo::get_ref);
        let Caller { seats, presence } = (extensions.get().or_else(secure).cloned())
            .ok_or_else(|| ErrorKind::Internal.because("the connection is unknown"))?;
        let seat = if steers { &seats.operator } else { &seats.client };
        if seat.get().is_none() {
            // A connection's requests come here one at a time.
            let _ = seat.set(if steers { budget.operator() } else { budget.client() }?);
        }
        request.extensions_mut().insert(presence);
        Ok(())
    }

    /// How long a call may take to its first reply. One that streams tensors in times itself, and
    /// one that saves takes as long as the disk does.
    fn allowance(&self, path: &str) -> Option<Duration> {
        let unlimited = ["/Push", "/Commit", "/Initialize", "/Save", "/Stop"];
        let is_limited = !unlimited.iter().any(|it| path.ends_with(it));
        is_limited.then(|| self.shared.limits.idle_timeout + LONGEST_WAIT)
    }
}

impl<H: Health> Service<Request<Body>> for Gate<H> {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let path = request.uri().path();
        let (steers, allowance) =
            (path.starts_with("/paceline.v1.Steering/"), self.allowance(path));
        if path.starts_with("/grpc.health.v1.Health/") {
            return self.health.call(request);
        } else if let Err(error) = self.admit(&mut request, steers) {
            return Box::pin(ready(Ok(self.shared.refuse(error).into_http())));
        }
        let call = Call::begin(&self.shared);
        let reply =
            if steers { self.steering.call(request) } else { self.parameters.call(request) };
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
        let Self { shared, parameters, steering, health } = self;
        let (parameters, steering, health) = (parameters.clone(), steering.clone(), health.clone());
        Self { shared: shared.clone(), parameters, steering, health }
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
