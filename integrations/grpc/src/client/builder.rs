//! A client's settings.

use std::net::IpAddr;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use tonic::codegen::http::uri::Authority;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::handle::Client;
use super::link::{Interrupt, Link, Patience, Service};
use super::steering::Steering;
use crate::Plan;
use crate::error::{ErrorKind, Result, require};
use crate::token::{Secret, Token};
use crate::wire::{FRAME, WINDOW};

/// The settings of a [`Client`], or of an operator's [`Steering`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    address: String,
    token: Option<Secret>,
    authority: Option<Vec<u8>>,
    insecure: bool,
    patience: Patience,
    bf16: bool,
    plan: Option<Plan>,
    wait_timeout: Duration,
}

impl Client {
    /// Begins a client of the server at `address`, which is `host:port`.
    pub fn builder(address: impl ToString) -> ClientBuilder {
        ClientBuilder {
            address: address.to_string(),
            token: None,
            authority: None,
            insecure: false,
            patience: Patience { timeout: Duration::from_secs(30), retries: 3, interrupt: None },
            bf16: false,
            plan: None,
            wait_timeout: Duration::from_secs(600),
        }
    }
}

impl ClientBuilder {
    /// The server's token. It goes to a host that is not loopback only with [`tls`](Self::tls), or
    /// with [`insecure`](Self::insecure).
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Self { token: Some(Secret(token.as_ref().into())), ..self }
    }

    /// Speaks TLS, and trusts only these certificates, in PEM: the server's own, or its signer's.
    /// The server's must name the host of the address.
    pub fn tls(self, authority: impl AsRef<[u8]>) -> Self {
        Self { authority: Some(authority.as_ref().into()), ..self }
    }

    /// Allows the token to go to any host without TLS, where others can read it.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// How long one attempt at a call may take, with all its tensors. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.patience.timeout = timeout;
        self
    }

    /// How often a call is tried again after a timeout, a broken connection or a busy server. The
    /// default is 3. The pauses start at 0.1 to 0.2 s, and double up to 3.2 to 6.4 s.
    pub fn retries(mut self, retries: u32) -> Self {
        self.patience.retries = retries;
        self
    }

    /// Asks `is_due` every 50 ms of a call, and ends that with [`ErrorKind::Interrupted`] if it says
    /// so: the way to answer Ctrl-C. The call may have had its effect, and the client can go on.
    pub fn interrupt(
        mut self,
        is_due: impl Fn() -> bool + Send + Sync + RefUnwindSafe + 'static,
    ) -> Self {
        self.patience.interrupt = Some(Interrupt(Arc::new(is_due)));
        self
    }

    /// Halves the bytes both ways: trained weights arrive rounded to bf16, and f32 gradients leave
    /// so. The server still holds and steps f32. Frozen tensors and assignments stay exact, and a
    /// server of the protocol's first revision sends f32 anyway.
    pub fn bf16(self, bf16: bool) -> Self {
        Self { bf16, ..self }
    }

    /// The run that it [takes](Client::take) batches from. Only a server that was given a
    /// [pod](crate::ServerBuilder::pod) does without.
    pub fn plan(self, plan: Plan) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// How long a take waits while other workers hold the batches. The default is 10 minutes.
    pub fn wait_timeout(self, timeout: Duration) -> Self {
        Self { wait_timeout: timeout, ..self }
    }

    /// Checks everything, connects, and makes one call, which shows a wrong token at once.
    pub fn connect(self) -> Result<Client> {
        Client::new(self.link()?, self.plan, self.wait_timeout, self.bf16)
    }

    /// Connects as an operator, with the server's steering token if it has one. As with
    /// [`connect`](Self::connect), one call shows a wrong token at once.
    pub fn steer(self) -> Result<Steering> {
        Steering::new(self.link()?)
    }

    fn link<S: Service>(&self) -> Result<Link<S>> {
        let token = self.token.as_ref().map(Token::new).transpose()?;
        Ok(Link::new(self.endpoint()?, token, self.patience.clone()))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let Self { address, token, authority, patience: Patience { timeout, .. }, .. } = self;
        require(!timeout.is_zero(), "timeout", timeout, "more than zero")?;
        let parsed = address.parse::<Authority>().ok().filter(|it| it.port().is_some());
        let host = parsed.as_ref().map_or("", Authority::host).trim_matches(['[', ']']);
        require(!host.is_empty() && !address.contains('@'), "the address", address, "host:port")?;
        let local = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let valid = token.is_none() || authority.is_some() || local || self.insecure;
        let expected = "loopback, since a token goes elsewhere only with TLS or `insecure`";
        require(valid, "the address", address, expected)?;

        let scheme = if authority.is_some() { "https" } else { "http" };
        let unusable = |error| ErrorKind::Setting.caused(format!("cannot use {address}"), &error);
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .map_err(unusable)?
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(2 * WINDOW)
            .max_frame_size(FRAME);
        let Some(pem) = authority else { return Ok(endpoint) };
        let valid = String::from_utf8_lossy(pem).contains("-----BEGIN CERTIFICATE-----");
        require(valid, "the TLS authority", format_args!("no certificate"), "one in PEM")?;
        let tls =
            ClientTlsConfig::new().domain_name(host).ca_certificate(Certificate::from_pem(pem));
        endpoint.tls_config(tls).map_err(unusable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the check runs, so no socket is opened.
    #[test]
    fn a_token_goes_in_the_clear_only_to_loopback() {
        for address in ["localhost:1", "127.0.0.2:1", "[::1]:1"] {
            Client::builder(address).token("t").endpoint().unwrap();
        }
        for address in ["192.0.2.1:1", "server.invalid:1"] {
            let builder = Client::builder(address);
            builder.endpoint().unwrap();
            assert_eq!(
                builder.clone().token("t").endpoint().unwrap_err().kind(),
                ErrorKind::Setting
            );
            builder.token("t").insecure(true).endpoint().unwrap();
        }
    }

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for address in ["", "localhost", ":1", "http://localhost:1", "me@localhost:1", "a b:1"] {
            let error = Client::builder(address).endpoint().unwrap_err();
            assert!(error.to_string().ends_with("expected host:port"), "{error}");
        }
    }
}
