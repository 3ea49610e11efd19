//! A server's settings.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use paceline::params::{Store, StoreBuilder};
use paceline::pod::{Mode, Pod};
use tonic::transport::{Identity, ServerTlsConfig};

use super::budget::Budget;
use super::handle::Server;
use super::issuer::Issuer;
use super::limits::Limits;
use super::model::{Build, Model};
use super::operations::{Occasion, Operations, Save};
use super::run::{Rules, Run};
use super::shared::Shared;
use crate::error::{ErrorKind, Result, require};
use crate::token::{Secret, Token};
use crate::wire::{FRAME, WINDOW};

/// The calls that one connection may have under way. gRPC clients queue the rest.
const STREAMS: u32 = 8;

/// The settings of a [`Server`]. [`start`](Self::start) checks all of them.
#[must_use]
pub struct ServerBuilder {
    source: Source,
    mode: Option<Mode>,
    lease_timeout: Option<Duration>,
    data_hash: Option<u64>,
    /// What the address resolved to.
    addresses: Result<Vec<SocketAddr>>,
    token: Option<Secret>,
    steering_token: Option<Secret>,
    save: Option<Save>,
    tls: Option<(Vec<u8>, Secret)>,
    insecure: bool,
    limits: Limits,
}

enum Source {
    Clients(Build),
    Store(Store),
    Pod(Pod),
}

impl Server {
    /// Begins a server. With no [`store`](ServerBuilder::store) or [`pod`](ServerBuilder::pod), its
    /// clients initialize it.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }
}

impl ServerBuilder {
    fn new() -> Self {
        Self {
            source: Source::Clients(Box::new(StoreBuilder::build)),
            mode: None,
            lease_timeout: None,
            data_hash: None,
            addresses: Ok(vec![(Ipv4Addr::LOCALHOST, 0).into()]),
            token: None,
            steering_token: None,
            save: None,
            tls: None,
            insecure: false,
            limits: Limits {
                token: None,
                steering_token: None,
                max_message_bytes: 4 << 20,
                max_bytes_in_flight: 4 << 30,
                max_pushes: 10,
                max_clients: 256,
                idle_timeout: Duration::from_secs(30),
            },
        }
    }

    /// Serves `store`, which your own threads can go on using. The first worker's
    /// [`Plan`](crate::Plan) starts a run on it.
    pub fn store(self, store: &Store) -> Self {
        Self { source: Source::Store(store.clone()), ..self }
    }

    /// Serves the store and the batches of `pod`. Remote workers take the lowest free ranks, and
    /// one that falls silent counts against the pod's failure limit.
    pub fn pod(self, pod: &Pod) -> Self {
        Self { source: Source::Pod(pod.clone()), ..self }
    }

    /// Serves the store that `build` makes of the first client's tensors: the place to choose an
    /// optimizer and to start saving. If it fails, that client gets the error and the next may try.
    pub fn on_initialize(
        self,
        build: impl FnMut(StoreBuilder) -> paceline::Result<Store> + Send + 'static,
    ) -> Self {
        Self { source: Source::Clients(Box::new(build)), ..self }
    }

    /// How committed gradients reach the store, in a run that a worker starts. The default is
    /// [`Mode::asynchronous`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode: Some(mode), ..self }
    }

    /// How long a worker may be silent before its batches pass to others, in a run that a worker
    /// starts. The default is 30 s.
    pub fn lease_timeout(self, timeout: Duration) -> Self {
        Self { lease_timeout: Some(timeout), ..self }
    }

    /// Refuses workers whose plan has another [hash of the data](crate::Plan::data_hash). By default
    /// the first worker that has one sets it.
    pub fn data_hash(self, hash: u64) -> Self {
        Self { data_hash: Some(hash), ..self }
    }

    /// Where it listens. The default is a free port of 127.0.0.1. An address that is not loopback
    /// needs a [`token`](Self::token) and [`tls`](Self::tls), or [`insecure`](Self::insecure).
    ///
    /// A host's name is looked up by this call. The server takes the first of its addresses that
    /// is free, and the rule holds for all of them.
    pub fn listen(self, address: impl ToSocketAddrs + fmt::Debug) -> Self {
        let refuse = |error| ErrorKind::Io.caused(format!("cannot listen on {address:?}"), &error);
        Self { addresses: address.to_socket_addrs().map(Vec::from_iter).map_err(refuse), ..self }
    }

    /// Refuses every call that lacks this token, except those of the health service.
    pub fn token(self, token: impl AsRef<str>) -> Self {
        Self { token: Some(Secret(token.as_ref().into())), ..self }
    }

    /// The token that [steering](crate::Steering) needs, in place of the workers'. Then a worker
    /// cannot change the settings or stop the run, and an operator cannot push.
    pub fn steering_token(self, token: impl AsRef<str>) -> Self {
        Self { steering_token: Some(Secret(token.as_ref().into())), ..self }
    }

    /// How it saves for an operator. Without this, it saves through its pod.
    pub(crate) fn on_save(
        self,
        save: impl Fn(&Store, Occasion) -> Result<Option<PathBuf>> + Send + Sync + 'static,
    ) -> Self {
        Self { save: Some(Box::new(save)), ..self }
    }

    /// Speaks TLS only, with this certificate chain and private key, both in PEM.
    pub fn tls(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { tls: Some((certificate.as_ref().into(), Secret(key.as_ref().into()))), ..self }
    }

    /// Allows any address without a token or TLS. Whoever reaches it can then read and change the
    /// model.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure, ..self }
    }

    /// The largest message that it accepts, at least 1 MiB. The default is 4 MiB. Tensors travel in
    /// chunks, so this does not limit them.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.limits.max_message_bytes = bytes;
        self
    }

    /// The most memory that all streams may hold together, from 1 MiB to 1 TiB. The default is
    /// 4 GiB. A push counts with its size. A pull of more than one chunk counts with the size of
    /// the model, since it keeps that version alive.
    pub fn max_bytes_in_flight(mut self, bytes: u64) -> Self {
        self.limits.max_bytes_in_flight = bytes;
        self
    }

    /// The pushes, commits and initializations that may be under way at once. The default is 10.
    pub fn max_pushes(mut self, pushes: usize) -> Self {
        self.limits.max_pushes = pushes;
        self
    }

    /// The most connections that may make calls, and the most remote workers. The default is 256.
    pub fn max_clients(mut self, clients: usize) -> Self {
        self.limits.max_clients = clients;
        self
    }

    /// A stream that moves less than 64 KiB in this time is ended, and so is a connection that has
    /// not made an accepted call by then. A stream waits a third of it for room under the other
    /// limits, before it is refused. A client whose host has vanished is dropped within it, or within
    /// 4 s if that is longer. The default is 30 s.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.limits.idle_timeout = timeout;
        self
    }

    /// Checks everything, and starts listening.
    pub fn start(self) -> Result<Server> {
        self.check()?;
        let Self { source, mode, lease_timeout, addresses, token, tls, limits, .. } = self;
        let [token, steering_token] =
            [token, self.steering_token].map(|it| it.as_ref().map(Token::new).transpose());
        let limits = Limits { token: token?, steering_token: steering_token?, ..limits };
        let rules = Rules::new(mode, lease_timeout)?;
        let (model, pod) = match source {
            Source::Clients(build) => (Model::awaited(build), None),
            Source::Store(store) => (Model::given(store), None),
            Source::Pod(pod) => (Model::given(pod.store().clone()), Some(pod)),
        };

        // With a window for every stream, one that waits for its turn holds up no other.
        let mut transport = tonic::transport::Server::builder()
            .max_concurrent_streams(STREAMS)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(STREAMS * WINDOW)
            .max_frame_size(FRAME);
        if let Some((certificate, Secret(key))) = tls {
            let config = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key));
            let unusable = "the TLS certificate or key cannot be used";
            let refuse = |error| ErrorKind::Setting.caused(unusable, &error);
            transport = transport.tls_config(config).map_err(refuse)?;
        }
        let shared = Shared {
            budget: Budget::new(&limits),
            run: Run::new(pod, rules, limits.max_clients, self.data_hash),
            issuer: Issuer::new(limits.max_clients),
            operations: Operations::new(self.save),
            counts: <_>::default(),
            spares: <_>::default(),
            limits,
            model,
        };
        Server::spawn(shared, transport, &addresses?)
    }

    fn check(&self) -> Result<()> {
        let Limits { max_message_bytes: message, max_bytes_in_flight: bytes, .. } = self.limits;
        require(message >= 1 << 20, "max_message_bytes", message, "at least 1 MiB")?;
        let valid = (1 << 20..=1 << 40).contains(&bytes);
        require(valid, "max_bytes_in_flight", bytes, "from 1 MiB to 1 TiB")?;
        let Limits { max_pushes, max_clients, idle_timeout: idle, .. } = self.limits;
        for (name, count) in [("max_pushes", max_pushes), ("max_clients", max_clients)] {
            require((1..=1 << 20).contains(&count), name, count, "from 1 to 1048576")?;
        }
        let valid = (Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&idle);
        require(valid, "idle_timeout", idle, "from 1 ms to a day")?;
        if let Source::Pod(_) = self.source {
            let expected = "it to be left alone, since a pod has its own";
            require(self.mode.is_none(), "mode", self.mode, expected)?;
            require(self.lease_timeout.is_none(), "lease_timeout", self.lease_timeout, expected)?;
        }
        let guarded = self.token.is_some() && self.tls.is_some();
        let expected = "loopback, unless there are both a token and TLS, or `insecure` is set";
        self.addresses.clone()?.into_iter().try_for_each(|address| {
            let valid = address.ip().is_loopback() || guarded || self.insecure;
            require(valid, "the address to listen on", address, expected)
        })
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Only the check runs, so no socket is opened.
    #[test]
    fn any_address_but_loopback_needs_a_token_and_tls_or_the_insecure_flag() {
        let at = |address: &str| Server::builder().listen(address);
        for address in ["127.0.0.1:1", "127.0.0.9:1", "[::1]:1"] {
            at(address).check().unwrap();
        }
        for address in ["0.0.0.0:1", "[::]:1", "192.0.2.1:1"] {
            for builder in [at(address), at(address).token("t"), at(address).tls("c", "k")] {
                assert_eq!(builder.check().unwrap_err().kind(), ErrorKind::Setting);
            }
            at(address).token("t").tls("c", "k").check().unwrap();
            at(address).insecure(true).check().unwrap();
        }
        let mixed = ["127.0.0.1:1", "0.0.0.0:1"].map(|it| it.parse::<SocketAddr>().unwrap());
        let refused = Server::builder().listen(&mixed[..]).check().unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Setting);
    }
}
