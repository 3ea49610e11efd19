//! The Prometheus page.

use std::net::SocketAddr;
use std::sync::Arc;

use paceline::monitor::{self, Monitor};
use paceline_grpc::{Server, ServerStats};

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

/// Serves the metrics of `server`, and those of its store if it has one by now.
pub fn serve(server: &Arc<Server>, address: SocketAddr) -> paceline::Result<monitor::Server> {
    let mut monitor =
        server.store().into_iter().fold(Monitor::builder(), |it, store| it.store(store));
    for (name, help, count) in COUNTS {
        let server = server.clone();
        monitor = monitor.custom(name, help, move || count(&server.stats()) as f64);
    }
    monitor.build()?.serve(address)
}
