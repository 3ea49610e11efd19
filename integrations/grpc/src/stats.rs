//! What a server has done.

use crate::wire::proto;

/// A server's statistics. Counts run from its start, except the version and the batches.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServerStats {
    /// The current version, or `None` until the server is initialized.
    pub version: Option<u64>,
    /// The [incarnation](crate::Weights::incarnation) of that version.
    pub incarnation: Option<u64>,
    /// The number of tensors.
    pub tensors: u64,
    /// The elements in all of them.
    pub parameters: u64,
    /// Pushes and steps that were applied.
    pub pushes: u64,
    /// Those that changed nothing, since their keys were done.
    pub duplicates: u64,
    /// Calls that were refused, for any reason.
    pub refusals: u64,
    /// Pulls, and takes that gave a batch.
    pub pulls: u64,
    /// The mean staleness of the applied pushes that have one, or 0.
    pub mean_staleness: f64,
    /// The largest of them.
    pub max_staleness: u64,
    /// Connections that have made a call, and are open now.
    pub clients: u64,
    /// The bytes that streams hold now, as [the limit](crate::ServerBuilder::max_bytes_in_flight)
    /// counts them.
    pub bytes_in_flight: u64,
    /// The bytes of tensors that have arrived.
    pub received_bytes: u64,
    /// The bytes of tensors that have been sent.
    pub sent_bytes: u64,
    /// The batches of all epochs, or 0 until a run has started.
    pub batches: u64,
    /// Those that are in the weights, or were skipped.
    pub batches_done: u64,
    /// The samples of the batches that workers' commits have put in the weights.
    pub samples: u64,
    /// The workers that are live now.
    pub workers: u64,
    /// Workers that have failed, by silence or otherwise.
    pub failures: u64,
    /// The means of what workers have [reported](crate::Update::figure), by name.
    pub figures: Vec<Figure>,
}

/// The means of one figure, as [the server's pod](paceline::pod::Figure) has them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figure {
    /// Its name.
    pub name: String,
    /// Its mean over the latest epoch in which it was reported, weighted by sample count.
    pub mean: f64,
    /// The samples in that mean so far.
    pub samples: u64,
    /// Its moving average over about the last 20 batches.
    pub recent: f64,
}

impl ServerStats {
    pub(crate) fn new(wire: proto::StatsResponse) -> Self {
        let figure =
            |proto::Figure { name, mean, samples, recent }| Figure { name, mean, samples, recent };
        Self {
            version: wire.stamp.map(|stamp| stamp.version),
            incarnation: wire.stamp.map(|stamp| stamp.incarnation),
            tensors: wire.tensors,
            parameters: wire.parameters,
            pushes: wire.pushes,
            duplicates: wire.duplicates,
            refusals: wire.refusals,
            pulls: wire.pulls,
            mean_staleness: wire.mean_staleness,
            max_staleness: wire.max_staleness,
            clients: wire.clients,
            bytes_in_flight: wire.bytes_in_flight,
            received_bytes: wire.received_bytes,
            sent_bytes: wire.sent_bytes,
            batches: wire.batches,
            batches_done: wire.batches_done,
            samples: wire.samples,
            workers: wire.workers,
            failures: wire.failures,
            figures: wire.figures.into_iter().map(figure).collect(),
        }
    }
}
