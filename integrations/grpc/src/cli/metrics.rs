//! The Prometheus page.

use std::net::SocketAddr;
use std::sync::Arc;

use paceline::monitor::{self, Monitor};

use super::output::warn;
use crate::{Server, ServerStats};

type Count = fn(&ServerStats) -> u64;

/// The server's own counts, with their names and help texts, beside the metrics of its store.
const COUNTS: [(&str, &str, Count); 11] = [
    ("server_clients", "Connections that have made a call and are open", |it| it.clients),
    ("server_in_flight_bytes", "The memory that streams hold", |it| it.bytes_in_flight),
    ("server_received_bytes_total", "The bytes of tensors that have arrived", |it| {
        it.received_bytes
    }),
    ("server_sent_bytes_total", "The bytes of tensors that have been sent", |it| it.sent_bytes),
    ("server_pulls_total", "Pulls, and takes that gave a batch", |it| it.pulls),
    ("server_refusals_total", "Calls that were refused", |it| it.refusals),
    ("server_batches", "The batches of all epochs", |it| it.batches),
    ("server_batches_done", "The batches that are in the weights, or were skipped", |it| {
        it.batches_done
    }),
    ("server_samples_total", "The samples that commits have put in the weights", |it| it.samples),
    ("server_workers", "The workers that are live", |it| it.workers),
    ("server_worker_failures_total", "Workers that have failed", |it| it.failures),
];

/// The metrics of a server, and those of its store and its run once it has them.
pub struct Page {
    served: monitor::Server,
    sources: Sources,
}

/// Whether the server has a store, and whether it has a run.
type Sources = (bool, bool);

fn sources(server: &Server) -> Sources {
    (server.store().is_some(), server.pod().is_some())
}

impl Page {
    pub fn new(server: &Arc<Server>, address: SocketAddr) -> paceline::Result<Self> {
        let sources = sources(server);
        let mut monitor = match (server.pod(), server.store()) {
            (Some(pod), _) => Monitor::builder().pod(pod),
            (None, Some(store)) => Monitor::builder().store(store),
            (None, None) => Monitor::builder(),
        };
        for (name, help, count) in COUNTS {
            let server = server.clone();
            monitor = monitor.custom(name, help, move || count(&server.stats()) as f64);
        }
        Ok(Self { served: monitor.build()?.serve(address)?, sources })
    }

    pub fn address(&self) -> SocketAddr {
        self.served.address()
    }

    /// A monitor's sources are fixed, so a store or a run that a client brings needs a new page.
    pub fn follow(self, server: &Arc<Server>) -> Option<Self> {
        if self.sources == sources(server) {
            return Some(self);
        }
        let address = self.address();
        drop(self);
        Self::new(server, address).inspect_err(|error| warn(format_args!("warning: {error}"))).ok()
    }
}
