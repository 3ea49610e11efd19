//! An operator's connection.

use std::path::PathBuf;

use paceline::params::Snapshot;

use super::link::{Link, SteeringStub};
use super::stream::{broken, download, reply};
use super::weights::{Destinations, Weights};
use crate::error::Result;
use crate::wire::proto;
use crate::{Change, ServerStatus};

/// Watches and steers a running [`Server`](crate::Server). From
/// [`ClientBuilder::steer`](crate::ClientBuilder::steer).
///
/// Its calls block, and are retried as a [`Client`](crate::Client)'s are. A save or a stop takes as
/// long as the server needs, so give it a [`timeout`](crate::ClientBuilder::timeout) to match.
#[derive(Debug)]
pub struct Steering(Link<SteeringStub>);

impl Steering {
    pub(super) fn new(link: Link<SteeringStub>) -> Result<Self> {
        let mut steering = Self(link);
        steering.status().map(|_| steering)
    }

    /// The server's progress, figures and settings.
    pub fn status(&mut self) -> Result<ServerStatus> {
        let request = proto::StatusRequest {};
        self.0.call(async |stub| reply(stub.status(request).await)).map(ServerStatus::new)
    }

    /// Makes `change`, and gives the status after it. If any part is refused, nothing changes.
    pub fn configure(&mut self, change: &Change) -> Result<ServerStatus> {
        self.0
            .call(async |stub| reply(stub.configure(change.0.clone()).await))
            .map(ServerStatus::new)
    }

    /// Saves a checkpoint, and gives its file on the server's machine. The workers go on.
    pub fn save(&mut self) -> Result<PathBuf> {
        let answer = self.0.call(async |stub| reply(stub.save(proto::SaveRequest {}).await))?;
        answer.checkpoint.map(PathBuf::from).ok_or_else(|| broken("no file"))
    }

    /// The newest weights, or with `averaged` their moving averages, to write with an
    /// [`Export`](paceline::checkpoint::Export). It is a [copy](Weights::to_snapshot).
    pub fn export(&mut self, averaged: bool) -> Result<Snapshot> {
        let mut weights = Weights::new();
        self.0.call(async |stub| {
            let (header, data) =
                download(stub.export(proto::ExportRequest { averaged }).await).await?;
            weights.receive(&[], header, data, &mut Destinations::new()).await
        })?;
        weights.to_snapshot()
    }

    /// Ends the run: batches in flight still count, and each worker's next take gives `None`. It
    /// returns once the workers have left, or after 10 minutes, and the server has saved. It gives
    /// that checkpoint, if the server keeps any. `paceline-server` then exits.
    pub fn stop(&mut self) -> Result<Option<PathBuf>> {
        let answer = self.0.call(async |stub| reply(stub.stop(proto::StopRequest {}).await))?;
        Ok(answer.checkpoint.map(PathBuf::from))
    }
}
