//! The server: a runtime of its own, which serves one store and one run.

mod budget;
mod builder;
mod changes;
mod connection;
mod download;
mod gate;
mod keys;
mod model;
mod run;
mod service;
mod upload;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use paceline::params::Store;
use paceline::pod::Pod;
use paceline::shards::WorkerStatus;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tonic_health::ServingStatus::{NotServing, Serving};

pub use builder::ServerBuilder;

use crate::error::{Error, ErrorKind, Result};
use crate::stats::ServerStats;
use crate::wire::proto::parameter_server_server::SERVICE_NAME;
use crate::wire::{CHUNK, proto};
use budget::Budget;
use builder::Limits;
use model::Model;
use run::Run;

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

/// What every call works on.
struct Shared {
    limits: Limits,
    budget: Budget,
    model: Model,
    run: Run,
    counts: Counts,
    spares: upload::Spares,
}

/// Relaxed throughout: these are statistics.
#[derive(Default)]
struct Counts {
    calls: AtomicU64,
    refusals: AtomicU64,
    pulls: AtomicU64,
    received_bytes: AtomicU64,
    sent_bytes: AtomicU64,
}

impl Server {
    /// Begins a server. With no [`store`](ServerBuilder::store) or [`pod`](ServerBuilder::pod), its
    /// clients initialize it.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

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
    /// checkpoints, and [give it](ServerBuilder::data_hash) to the server that resumes.
    pub fn data_hash(&self) -> Option<u64> {
        self.shared.run.data_hash()
    }

    /// Its statistics.
    pub fn stats(&self) -> ServerStats {
        ServerStats::new(Shared::stats(&self.shared))
    }

    /// Stops listening, gives the calls under way 5 s to end, and takes its workers out of the run.
    /// After that no client changes the store, so it is the time for a last save.
    pub fn shutdown(self) {}

    fn spawn(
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

impl Shared {
    /// Counts a refusal, and gives its form on the wire.
    fn refuse(&self, error: Error) -> tonic::Status {
        self.counts.refusals.fetch_add(1, Relaxed);
        error.into_status()
    }

    fn stats(&self) -> proto::StatsResponse {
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

fn is_live(status: WorkerStatus) -> bool {
    matches!(status, WorkerStatus::Active | WorkerStatus::Slow)
}

/// Does `work` on so many `bytes`. If they are many, the thread first hands its other calls on.
fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    if bytes > CHUNK { tokio::task::block_in_place(work) } else { work() }
}

/// No holder of the server's locks leaves their contents half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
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
