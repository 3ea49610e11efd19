//! A worker's connection, and the calls that read from the server.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use paceline::ValuesMut;
use paceline::params::Snapshot;

use super::identity::Identity;
use super::lease::Lease;
use super::link::{Link, Patience, Stub};
use super::stream::{download, reply, upload};
use super::weights::{Destinations, Weights};
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::Source;
use crate::wire::{REVISION, proto};
use crate::{Plan, ServerStats};

/// How long dropping a worker waits for the server.
const GOODBYE: Duration = Duration::from_secs(2);
/// How often it pulls while it waits for a server that cannot wait for it.
const REPULL: Duration = Duration::from_millis(20);

/// One thread's connection to a [`Server`](crate::Server), with its copy of the weights.
///
/// Every call blocks, has a timeout, and is retried if the connection or the server's limits are at
/// fault. Dropping it passes its batch on.
///
/// It starts a thread only to look up a host's name, and for the length of each call that is made
/// inside a tokio runtime. Such a call still blocks, so make it from `spawn_blocking`.
///
/// In a forked child it becomes a new client, with a connection of its own and no lease.
#[derive(Debug)]
pub struct Client {
    pub(super) link: Link<Stub>,
    identity: Identity,
    /// Of the protocol, as the server last gave it.
    revision: u32,
    /// The incarnation of the weights when that was last made sure of.
    revision_at: u64,
    pub(super) weights: Weights,
    pub(super) bf16: bool,
    plan: Option<Plan>,
    wait_timeout: Duration,
}

impl Client {
    pub(super) fn new(
        link: Link<Stub>,
        plan: Option<Plan>,
        wait_timeout: Duration,
        bf16: bool,
    ) -> Result<Self> {
        let (identity, weights) = (Identity::new(), Weights::new());
        let mut client =
            Self { link, identity, revision: 1, revision_at: 0, weights, bf16, plan, wait_timeout };
        client.heartbeat().map(|_| client)
    }

    /// Gives a server that has no model the tensors of `model`, and says whether this call did so.
    /// Frozen tensors stay frozen, and the optimizer is the server's.
    ///
    /// If the server has a model with the same names, shapes and types, nothing changes, so every
    /// trainer can call this. After a lost reply it gives `false` too.
    pub fn initialize(&mut self, model: &Snapshot) -> Result<bool> {
        let tensors = model.tensors().iter();
        let data = tensors.clone().map(|it| model.tensor_bytes(it.id()).map(Source::Bytes));
        let data = data.collect::<Result<Vec<_>, _>>()?;
        let header = proto::InitializeHeader { tensors: tensors.map(proto::Tensor::of).collect() };
        let call = async |stub: &mut Stub| upload(&header, &data, |it| stub.initialize(it)).await;
        Ok(self.link.call(call)?.created)
    }

    /// Every tensor at the newest version. Only those that have changed are sent.
    pub fn pull(&mut self) -> Result<&Weights> {
        self.pull_named(&[], Duration::ZERO)
    }

    /// As [`pull`](Self::pull), once the server has any other state than the one last pulled: for an
    /// evaluator or an actor that follows a run. After `timeout` it gives [`ErrorKind::Timeout`].
    pub fn pull_newer(&mut self, timeout: Duration) -> Result<&Weights> {
        let (start, before) = (Instant::now(), self.weights.stamp());
        while self.pull_named(&[], timeout.saturating_sub(start.elapsed()))?.stamp() == before {
            if start.elapsed() >= timeout {
                let message =
                    format!("no version came after {} in {timeout:?}", self.weights.version());
                return Err(ErrorKind::Timeout.because(message));
            }
            self.link.patience.pause(if self.revision < 2 { REPULL } else { Duration::ZERO })?;
        }
        Ok(&self.weights)
    }

    /// These tensors at the newest version. Only those that have changed are sent.
    pub fn pull_only(
        &mut self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<&Weights> {
        let mut names: Vec<String> = names.into_iter().map(|name| name.as_ref().into()).collect();
        let mut seen = HashSet::new();
        names.retain(|name| seen.insert(name.clone()));
        if names.is_empty() {
            return Err(ErrorKind::Invalid.because("`pull_only` was given no names"));
        }
        self.pull_named(&names, Duration::ZERO)
    }

    /// What it last pulled, or got with a lease.
    pub fn pulled(&self) -> &Weights {
        &self.weights
    }

    /// Leases its next batch, waiting for other workers if the mode requires it, and
    /// [pulls](Self::pulled) the weights to compute on. It gives `None` once the run is over.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        self.take_to(Destinations::new())
    }

    /// As [`take`](Self::take), but these tensors go straight to memory of yours, in its precision,
    /// and cannot be read from [`pulled`](Self::pulled). That spares a copy of each.
    ///
    /// A tensor that has not changed since the last take into the same memory is not sent again,
    /// so if you have written there since, call [`forget`](Self::forget) first. After an error the
    /// memory may hold parts of two versions.
    pub fn take_into<'a, V: Into<ValuesMut<'a>>>(
        &mut self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<Option<Lease>> {
        let mut destinations = Destinations::new();
        for (name, values) in tensors {
            if destinations.insert(name.as_ref().into(), values.into()).is_some() {
                let message = format!("tensor {:?} is given twice", name.as_ref());
                return Err(ErrorKind::Invalid.because(message));
            }
        }
        self.take_to(destinations)
    }

    /// Makes the next take or pull bring every tensor. Until then none can be read.
    pub fn forget(&mut self) {
        self.weights.invalidate();
    }

    fn take_to(&mut self, mut destinations: Destinations<'_>) -> Result<Option<Lease>> {
        let (start, plan, bf16) = (Instant::now(), self.plan.as_ref().map(|it| it.0), self.bf16);
        self.identity().joined = true;
        let Self { link, weights, identity, wait_timeout, .. } = self;
        let Identity { id: worker, joined, .. } = identity;
        loop {
            let wait_millis = wait_millis(link, wait_timeout.saturating_sub(start.elapsed()));
            let header = link.call(async |stub| {
                let since = weights.whole(&mut destinations);
                let request =
                    proto::TakeRequest { worker: *worker, plan, since, wait_millis, bf16 };
                let (mut header, data) = download(stub.take(request).await).await?;
                if let Some(pulled) = header.weights.take() {
                    weights.receive(&[], pulled, data, &mut destinations).await?;
                }
                Ok(header)
            })?;
            header.frozen.into_iter().for_each(|frozen| weights.set_frozen(&frozen.names));
            if header.lease.is_some() || header.finished {
                *joined = !header.finished;
                return Ok(header.lease.map(Lease));
            } else if start.elapsed() >= *wait_timeout {
                let message = format!("no batch came in {wait_timeout:?}: others hold the rest");
                return Err(ErrorKind::Timeout.because(message));
            }
            link.patience.check()?;
        }
    }

    /// Shows that it is alive and renews its lease, during work that outlasts the lease timeout.
    /// It gives `false` if it is not a live worker: it has taken no batch, or was silent too long.
    pub fn heartbeat(&mut self) -> Result<bool> {
        let (worker, wants_keys) = (self.identity().id, !self.identity.has_keys());
        let request = proto::HeartbeatRequest { worker, revision: REVISION, wants_keys };
        let answer = self.link.call(async |stub| reply(stub.heartbeat(request).await))?;
        self.revision = answer.revision;
        if wants_keys {
            self.identity.set_keys(answer.keys);
        }
        Ok(answer.live)
    }

    /// The server's statistics.
    pub fn stats(&mut self) -> Result<ServerStats> {
        self.link
            .call(async |stub| reply(stub.stats(proto::StatsRequest {}).await))
            .map(ServerStats::new)
    }

    /// The key for its next push. A heartbeat brings more once they are used up.
    pub(super) fn next_key(&mut self) -> Result<proto::Key> {
        loop {
            match self.identity().next_key() {
                Some(key) => return Ok(key),
                None => self.heartbeat()?,
            };
        }
    }

    pub(super) fn identity(&mut self) -> &mut Identity {
        if self.identity.process != std::process::id() {
            self.identity = Identity::new();
        }
        &mut self.identity
    }

    /// An older server would pass over the fields that it does not know, and apply the rest.
    pub(super) fn require_revision_2(&mut self) -> Result<()> {
        // A server that has restarted may be another build.
        if self.revision < 2 || self.revision_at != self.weights.incarnation() {
            self.heartbeat()?;
            self.revision_at = self.weights.incarnation();
        }
        let message = "the server is too old for increments, for byte assignments, and for a commit \
                       that assigns or lets a tensor sit out";
        if self.revision >= 2 { Ok(()) } else { Err(ErrorKind::Invalid.because(message)) }
    }

    /// It waits up to `wait` for a state that it has not pulled, if the server can.
    fn pull_named(&mut self, names: &[String], wait: Duration) -> Result<&Weights> {
        let Self { link, weights, revision, bf16, .. } = self;
        let (wait_millis, bf16) = (wait_millis(link, wait), *bf16);
        let newer_than = weights.stamp().filter(|_| !wait.is_zero());
        link.call(async |stub| {
            let pull = proto::PullRequest { names: names.into(), since: weights.oldest(names) };
            let answer = if *revision >= 2 && (bf16 || newer_than.is_some()) {
                stub.fetch(proto::FetchRequest { pull: Some(pull), newer_than, wait_millis, bf16 })
                    .await
            } else {
                stub.pull(pull).await
            };
            let (header, data) = download(answer).await?;
            weights.receive(names, header, data, &mut Destinations::new()).await
        })?;
        Ok(weights)
    }
}

/// The part of `wait` that the server may spend on one attempt.
fn wait_millis(link: &Link<Stub>, wait: Duration) -> u32 {
    wait.min(link.patience.timeout / 4).as_millis().try_into().unwrap_or(u32::MAX)
}

impl Drop for Client {
    fn drop(&mut self) {
        // If the call fails, the lease expires.
        if self.identity().joined {
            let request = proto::LeaveRequest { worker: self.identity.id };
            let timeout = self.link.patience.timeout.min(GOODBYE);
            self.link.patience = Patience { timeout, retries: 0, interrupt: None };
            let _ = self.link.call(async |stub| reply(stub.leave(request).await));
        }
    }
}
