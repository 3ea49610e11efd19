//! What every call works on.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tonic::{Response, Status};

use super::budget::Budget;
use super::issuer::Issuer;
use super::limits::Limits;
use super::model::Model;
use super::operations::Operations;
use super::received::Spares;
use super::run::{Run, is_live};
use crate::error::{Error, Result};
use crate::wire::proto;

pub(super) type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Shared {
    pub(super) limits: Limits,
    pub(super) budget: Budget,
    pub(super) model: Model,
    pub(super) run: Run,
    pub(super) issuer: Issuer,
    pub(super) operations: Operations,
    pub(super) counts: Counts,
    pub(super) spares: Spares,
}

/// Relaxed throughout: these are statistics.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) calls: AtomicU64,
    pub(super) refusals: AtomicU64,
    pub(super) pulls: AtomicU64,
    pub(super) received_bytes: AtomicU64,
    pub(super) sent_bytes: AtomicU64,
}

impl Shared {
    /// Counts a refusal, and gives its form on the wire.
    pub(super) fn refuse(&self, error: Error) -> Status {
        self.counts.refusals.fetch_add(1, Relaxed);
        error.into_status()
    }

    pub(super) fn reply<T>(&self, result: Result<T>) -> Reply<T> {
        result.map(Response::new).map_err(|error| self.refuse(error))
    }

    pub(super) fn stats(&self) -> proto::StatsResponse {
        let mut stats = proto::StatsResponse {
            refusals: self.counts.refusals.load(Relaxed),
            pulls: self.counts.pulls.load(Relaxed),
            received_bytes: self.counts.received_bytes.load(Relaxed),
            sent_bytes: self.counts.sent_bytes.load(Relaxed),
            clients: self.budget.clients() as u64,
            bytes_in_flight: self.budget.bytes_in_flight(),
            ..<_>::default()
        };
        if let Ok(store) = self.model.store() {
            let own = store.stats();
            stats.stamp = Some(proto::Stamp::of(&store.snapshot()));
            (stats.tensors, stats.parameters) = (own.tensors as u64, own.parameters as u64);
            (stats.pushes, stats.duplicates) = (own.pushes, own.duplicates);
            (stats.mean_staleness, stats.max_staleness) = (own.mean_staleness, own.max_staleness);
        }
        if let Some(pod) = self.run.pod() {
            (stats.batches, stats.batches_done) = (pod.batches(), pod.batches_done());
            stats.failures = pod.failure_count() as u64;
            for paceline::pod::Figure { name, mean, samples, recent, .. } in pod.figures() {
                stats.figures.push(proto::Figure { name, mean, samples, recent });
            }
            for worker in pod.workers() {
                stats.samples += worker.shard.samples;
                stats.workers += u64::from(is_live(worker.shard.status));
            }
        }
        stats
    }
}
