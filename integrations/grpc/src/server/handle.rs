//! A running server: its threads, from the start to the shutdown.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use paceline::params::Store;
use paceline::pod::Pod;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tonic_health::ServingStatus::{NotServing, Serving};

use super::shared::Shared;
use super::{connection, gate};
use crate::error::{ErrorKind, Result};
use crate::stats::ServerStats;
use crate::wire::proto::parameter_server_server::SERVICE_NAME;

/// How long a shutdown waits for the calls under way.
const GRACE: Duration = Duration::from_secs(5);
/// How long it then leaves their replies to be written.
const LINGER: Duration = Duration::from_millis(50);

/// A parameter server that is running, on threads of its own. Dropping it
/// [shuts it down](Self::shutdown).
///
/// A forked child has none of those threads. It serves nothing, and dropping its copy leaves the
/// parent's server running.
#[must_use = "dropping a server stops it"]
pub struct Server {
    shared: Arc<Shared>,
    address: SocketAddr,
    /// The process that has the thread.
    process: u32,
    /// Dropping the sender stops the thread.
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    /// The address that it listens on, with the port that it was given.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The store that it serves, once it has one.
    pub fn store(&self) -> Option<&Store> {
        self.shared.model.store().ok()
    }

    /// The pod that deals out its batches, once a run has started: for its warnings and its metrics.
    pub fn pod(&self) -> Option<&Pod> {
        self.shared.run.pod()
    }

    /// The [hash of the run's data](crate::Plan::data_hash), once it has one. Keep it with your
    /// checkpoints, and [give it](crate::ServerBuilder::data_hash) to the server that resumes.
    pub fn data_hash(&self) -> Option<u64> {
        self.shared.run.data_hash()
    }

    /// Whether an operator has [stopped](crate::Steering::stop) the run, and the workers have left.
    /// It goes on serving until it is dropped.
    pub fn is_stopped(&self) -> bool {
        self.shared.operations.has_stopped()
    }

    /// Its statistics.
    pub fn stats(&self) -> ServerStats {
        ServerStats::new(Shared::stats(&self.shared))
    }

    /// Stops listening, gives the calls under way 5 s to end, and takes its workers out of the run.
    /// After that no client changes the store, so it is the time for a last save.
    pub fn shutdown(self) {}

    pub(super) fn spawn(
        shared: Shared,
        transport: tonic::transport::Server,
        addresses: &[SocketAddr],
    ) -> Result<Self> {
        let listen =
            |error| ErrorKind::Io.caused(format!("cannot listen on {addresses:?}"), &error);
        let start = |error| ErrorKind::Io.caused("cannot start the server's threads", &error);
        let listener = std::net::TcpListener::bind(addresses).map_err(listen)?;
        listener.set_nonblocking(true).map_err(listen)?;
        let address = listener.local_addr().map_err(listen)?;

        // The runtime lives and dies on this thread, so the caller may be inside another.
        let (shared, (stop, stopped)) = (Arc::new(shared), oneshot::channel());
        let (theirs, (ready, readiness)) = (shared.clone(), std::sync::mpsc::channel());
        let serve = move || match runtime(listener) {
            Ok((runtime, listener)) => {
                let _ = ready.send(Ok(()));
                runtime.block_on(serve(&theirs, transport, listener, stopped));
                drop(runtime);
                theirs.run.close();
            }
            Err(error) => _ = ready.send(Err(error)),
        };
        let thread = std::thread::Builder::new().name("paceline-grpc".into()).spawn(serve);
        let running = Some((stop, thread.map_err(start)?));
        let server = Self { shared, address, process: std::process::id(), running };
        let ready = readiness.recv().unwrap_or_else(|gone| Err(std::io::Error::other(gone)));
        ready.map(|()| server).map_err(start)
    }
}

fn runtime(listener: std::net::TcpListener) -> std::io::Result<(Runtime, tokio::net::TcpListener)> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.enable_all().thread_name("paceline-grpc").build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    Ok((runtime, listener))
}

async fn serve(
    shared: &Arc<Shared>,
    transport: tonic::transport::Server,
    listener: tokio::net::TcpListener,
    stopped: oneshot::Receiver<()>,
) {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status(SERVICE_NAME, Serving).await;
    let (gate, (drain, draining)) = (gate::Gate::new(shared, health), oneshot::channel());
    let incoming = connection::accept(listener, &shared.limits);
    let draining = async { _ = draining.await };
    // On a worker thread, like the connections that it starts.
    let serving = tokio::spawn(transport.serve_with_incoming_shutdown(gate, incoming, draining));
    tokio::select! {
        _ = stopped => {}
        () = shared.run.reap(shared.limits.idle_timeout) => {}
    }
    for service in ["", SERVICE_NAME] {
        reporter.set_service_status(service, NotServing).await;
    }
    let _ = drain.send(());
    // A client that is between calls does not answer the goodbye, so its connection would linger.
    let quiet = async {
        while shared.counts.calls.load(Relaxed) > 0 || shared.budget.bytes_in_flight() > 0 {
            tokio::time::sleep(LINGER / 10).await;
        }
        tokio::time::sleep(LINGER).await;
    };
    tokio::select! {
        _ = serving => {}
        _ = tokio::time::timeout(GRACE, quiet) => {}
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // The sender would wake the parent's poller, and the thread cannot be joined.
            std::mem::forget(self.running.take());
        } else if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // A panic there has been printed, and nothing is left to stop.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
