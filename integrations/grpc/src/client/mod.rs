//! The client: a worker's verbs, for a plain thread.

mod builder;
mod changes;
mod link;
mod push;
mod update;
mod weights;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use paceline::Values;
use paceline::params::Snapshot;
use paceline::pod::Commit;

pub use builder::ClientBuilder;
pub use push::{Outcome, Push, Receipt};
pub use update::Update;
pub use weights::Weights;

use crate::error::{Error, ErrorKind, Result};
use crate::wire::{REVISION, proto, random};
use crate::{Plan, ServerStats};
use link::{Link, Stub, download, reply, upload};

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
    link: Link,
    identity: Identity,
    /// Of the protocol, as the server last gave it.
    revision: u32,
    /// The incarnation of the weights when that was last made sure of.
    revision_at: u64,
    weights: Weights,
    plan: Option<Plan>,
    wait_timeout: Duration,
}

/// Who a client is to the server. No two processes may share it.
#[derive(Debug)]
struct Identity {
    process: u32,
    /// Its id as a worker, and the source of its pushes' keys.
    id: u64,
    pushes: u64,
    joined: bool,
}

impl Identity {
    fn new() -> Self {
        // The top bit keeps the id apart from the reserved sources, and from small numbers.
        Self { process: std::process::id(), id: random() | 1 << 63, pushes: 0, joined: false }
    }
}

/// A worker's hold on a batch. If it is not committed before the next take, or expires, the batch
/// is issued again.
#[derive(Debug)]
#[must_use = "a batch counts only once its lease is committed"]
pub struct Lease(proto::Lease);

impl Lease {
    /// The batch to compute on.
    pub fn batch(&self) -> Batch<'_> {
        Batch(&self.0)
    }
}

/// One numbered batch of the server's run.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a>(&'a proto::Lease);

impl<'a> Batch<'a> {
    /// Its place in the whole run, from 0.
    pub fn number(self) -> u64 {
        self.0.batch
    }

    /// Its epoch, from 0.
    pub fn epoch(self) -> u64 {
        self.0.epoch
    }

    /// A seed of its own, for dropout and augmentation.
    pub fn seed(self) -> u64 {
        self.0.seed
    }

    /// The indices of its samples.
    pub fn samples(self) -> impl ExactSizeIterator<Item = usize> + use<'a> {
        self.0.samples.iter().map(|&index| index as usize)
    }
}

impl Client {
    /// Begins a client of the server at `address`, which is `host:port`.
    pub fn builder(address: impl ToString) -> ClientBuilder {
        ClientBuilder::new(address.to_string())
    }

    /// Gives a server that has no model the tensors of `model`, and says whether this call did so.
    /// Frozen tensors stay frozen, and the optimizer is the server's.
    ///
    /// If the server has a model with the same names, shapes and types, nothing changes, so every
    /// trainer can call this. After a lost reply it gives `false` too.
    pub fn initialize(&mut self, model: &Snapshot) -> Result<bool> {
        let tensors = model.tensors().iter();
        let data =
            tensors.clone().map(|it| model.tensor_bytes(it.id())).collect::<Result<Vec<_>, _>>()?;
        let header = proto::InitializeHeader { tensors: tensors.map(proto::Tensor::of).collect() };
        let call = async |stub: &mut Stub| upload(&header, &data, |it| stub.initialize(it)).await;
        Ok(self.link.call(call)?.created)
    }

    /// Every tensor at the newest version. Only those that have changed are sent.
    pub fn pull(&mut self) -> Result<&Weights> {
        self.pull_named(&[])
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
        self.pull_named(&names)
    }

    /// What it last pulled, or got with a lease.
    pub fn pulled(&self) -> &Weights {
        &self.weights
    }

    /// Takes one optimizer step on each tensor named, all or nothing, and at most once.
    ///
    /// It counts as computed on the last pull, if there was any, so it has a staleness, and is
    /// refused if the server has restarted since.
    pub fn push<'a, V: Into<Values<'a>>>(
        &mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<Outcome> {
        self.prepare().gradients(shorten(gradients)).commit()
    }

    /// Begins a push that can also carry assignments, a scale, keys and a bound on staleness.
    pub fn prepare(&mut self) -> Push<'_> {
        Push::new(self)
    }

    /// Leases its next batch, waiting for other workers if the mode requires it, and
    /// [pulls](Self::pulled) the weights to compute on. It gives `None` once the run is over.
    pub fn take(&mut self) -> Result<Option<Lease>> {
        let (start, plan) = (Instant::now(), self.plan.as_ref().map(|plan| plan.0));
        self.identity().joined = true;
        let Self { link, weights, identity, wait_timeout, .. } = self;
        let Identity { id: worker, joined, .. } = identity;
        loop {
            let wait = wait_timeout.saturating_sub(start.elapsed()).min(link.timeout / 4);
            let wait_millis = wait.as_millis().try_into().unwrap_or(u32::MAX);
            let header = link.call(async |stub| {
                let since = weights.whole();
                let request = proto::TakeRequest { worker: *worker, plan, since, wait_millis };
                let (mut header, data) = download(stub.take(request).await).await?;
                if let Some(pulled) = header.weights.take() {
                    weights.receive(&[], pulled, data).await?;
                }
                Ok(header)
            })?;
            if header.lease.is_some() || header.finished {
                *joined = !header.finished;
                return Ok(header.lease.map(Lease));
            } else if start.elapsed() >= *wait_timeout {
                let message = format!("no batch came in {wait_timeout:?}: others hold the rest");
                return Err(ErrorKind::Timeout.because(message));
            }
        }
    }

    /// Hands in the gradient of the batch's mean loss, as f32, bf16 or f16. A tensor that is not
    /// named has a gradient of zero, and so still decays: with [`update`](Self::update) it sits out.
    /// Whatever comes of it, the batch ends up counting once, so a loop can ignore the value.
    ///
    /// A server that no longer knows the lease, as after a restart, answers [`Commit::Redo`].
    pub fn commit<'a, V: Into<Values<'a>>>(
        &mut self,
        lease: Lease,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<Commit> {
        Update::new(self, lease, false).gradients(shorten(gradients)).commit()
    }

    /// Begins the commit of a batch that can also carry assignments, counters and figures, and in
    /// which a tensor with no gradient sits out.
    pub fn update(&mut self, lease: Lease) -> Update<'_> {
        Update::new(self, lease, true)
    }

    /// Shows that it is alive and renews its lease, during work that outlasts the lease timeout.
    /// It gives `false` if it is not a live worker: it has taken no batch, or was silent too long.
    pub fn heartbeat(&mut self) -> Result<bool> {
        let request = proto::HeartbeatRequest { worker: self.identity().id, revision: REVISION };
        let answer = self.link.call(async |stub| reply(stub.heartbeat(request).await))?;
        self.revision = answer.revision;
        Ok(answer.live)
    }

    /// The server's statistics.
    pub fn stats(&mut self) -> Result<ServerStats> {
        self.link
            .call(async |stub| reply(stub.stats(proto::StatsRequest {}).await))
            .map(ServerStats::new)
    }

    fn identity(&mut self) -> &mut Identity {
        if self.identity.process != std::process::id() {
            self.identity = Identity::new();
        }
        &mut self.identity
    }

    /// An older server would pass over the fields that it does not know, and apply the rest.
    fn require_revision_2(&mut self) -> Result<()> {
        // A server that has restarted may be another build.
        if self.revision < 2 || self.revision_at != self.weights.incarnation() {
            self.heartbeat()?;
            self.revision_at = self.weights.incarnation();
        }
        let message = "the server is too old for increments, for byte assignments, and for a commit \
                       that assigns or lets a tensor sit out";
        if self.revision >= 2 { Ok(()) } else { Err(ErrorKind::Invalid.because(message)) }
    }

    fn pull_named(&mut self, names: &[String]) -> Result<&Weights> {
        let Self { link, weights, .. } = self;
        link.call(async |stub| {
            let request = proto::PullRequest { names: names.into(), since: weights.oldest(names) };
            let (header, data) = download(stub.pull(request).await).await?;
            weights.receive(names, header, data).await
        })?;
        Ok(weights)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // If the call fails, the lease expires.
        if self.identity().joined {
            let request = proto::LeaveRequest { worker: self.identity.id };
            (self.link.retries, self.link.timeout) = (0, self.link.timeout.min(GOODBYE));
            let _ = self.link.call(async |stub| reply(stub.leave(request).await));
        }
    }
}

/// How long dropping a worker waits for the server.
const GOODBYE: Duration = Duration::from_secs(2);

/// Lets gradients that live long go into a builder that borrows the client only briefly.
fn shorten<'short, 'long: 'short, K, V: Into<Values<'long>>>(
    gradients: impl IntoIterator<Item = (K, V)>,
) -> impl Iterator<Item = (K, Values<'short>)> {
    gradients.into_iter().map(|(name, values)| -> (K, Values<'short>) { (name, values.into()) })
}

fn broken(what: &str) -> Error {
    ErrorKind::Internal.because(format!("the server's reply has {what}"))
}
