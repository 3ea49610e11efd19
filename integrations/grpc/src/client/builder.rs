//! A client's settings.

use std::net::IpAddr;
use std::time::Duration;

use tonic::codegen::http::uri::Authority;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use super::link::Link;
use super::{Client, Identity, Weights};
use crate::Plan;
use crate::error::{ErrorKind, Result, require};
use crate::token::{Secret, Token};
use crate::wire::{FRAME, WINDOW};

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    address: String,
    token: Option<Secret>,
    authority: Option<Vec<u8>>,
    insecure: bool,
    timeout: Duration,
    retries: u32,
    plan: Option<Plan>,
    wait_timeout: Duration,
}

impl ClientBuilder {
    pub(super) fn new(address: String) -> Self {
        Self {
            address,
            token: None,
            authority: None,
            insecure: false,
            timeout: Duration::from_secs(30),
            retries: 3,
            plan: None,
            wait_timeout: Duration::from_secs(600),
        }
    }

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
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How often a call is tried again after a timeout, a broken connection or a busy server. The
    /// default is 3. The pauses start at 0.1 to 0.2 s, and double up to 3.2 to 6.4 s.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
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
        let token = self.token.as_ref().map(Token::new).transpose()?;
        let mut client = Client {
            link: Link::new(self.endpoint()?, token, self.timeout, self.retries),
            identity: Identity::new(),
            revision: 1,
            revision_at: 0,
            weights: Weights::new(),
            plan: self.plan,
            wait_timeout: self.wait_timeout,
        };
        client.heartbeat()?;
        Ok(client)
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let Self { address, token, authority, timeout, .. } = self;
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
