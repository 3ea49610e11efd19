//! The Prometheus page.

use std::net::SocketAddr;
use std::sync::Arc;

use paceline::monitor::{self, Monitor};
use paceline_grpc::{Server, ServerStats};

type Count = fn(&ServerStats) -> u64;

/// The server's own counts, beside the metrics of its store.
const COUNTS: [(&str, Count); 11] = [
    ("server_clients", |it| it.clients),
    ("server_bytes_in_flight", |it| it.bytes_in_flight),
    ("server_received_bytes", |it| it.received_bytes),
    ("server_sent_bytes", |it| it.sent_bytes),
    ("server_pulls", |it| it.pulls),
    ("server_refusals", |it| it.refusals),
    ("server_batches", |it| it.batches),
    ("server_batches_done", |it| it.batches_done),
    ("server_samples", |it| it.samples),
    ("server_workers", |it| it.workers),
    ("server_failures", |it| it.failures),
];

/// Serves the metrics of `server`, and those of its store if it has one by now.
pub fn serve(server: &Arc<Server>, address: SocketAddr) -> paceline::Result<monitor::Server> {
    let mut monitor =
        server.store().into_iter().fold(Monitor::builder(), |it, store| it.store(store));
    for (name, count) in COUNTS {
        let server = server.clone();
        monitor = monitor.custom(name, move || count(&server.stats()) as f64);
    }
    monitor.build()?.serve(address)
}
