//! Serves one store over gRPC until SIGTERM or Ctrl-C, and then saves it.

mod flags;
mod metrics;
mod training;

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use clap::Parser;
use paceline::checkpoint::{self, Checkpoint, Folder, Saver};
use paceline::params::{Store, StoreBuilder};
use paceline_grpc::{Server, ServerBuilder};

use flags::Flags;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// How often the main thread looks for a new store, and for saves that have failed.
const TICK: Duration = Duration::from_millis(100);

fn main() -> ExitCode {
    match run(Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            warn(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run(flags: Flags) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let stop = runtime.block_on(async { stop_signal() })?;
    let builder = configure(&flags)?;
    let (settings, folder) = (flags.training.settings()?, flags.folder());
    if let Some(folder) = &folder {
        // A folder that cannot be used is refused now, and not when the first client comes.
        drop(folder.start_saver(&Store::builder().build()?)?);
    }

    let (started, savers) = mpsc::channel();
    let saved = load(folder.as_ref(), flags.model.as_deref())?;
    let mut awaited = saved.is_none();
    let open = move |tensors: StoreBuilder| {
        let store = settings.apply(tensors).build()?;
        if let Some(folder) = &folder {
            // A model that a client brought would otherwise be lost in an early crash.
            awaited.then(|| folder.save(&Checkpoint::new().store(&store))).transpose()?;
            let _ = started.send(folder.start_saver(&store)?);
        }
        Ok(store)
    };
    let server = match saved {
        Some(tensors) => builder.store(&open(tensors)?),
        None => builder.on_initialize(open),
    };
    let server = Arc::new(server.start()?);
    let mut page = flags.metrics.map(|address| metrics::serve(&server, address)).transpose()?;
    page.iter().for_each(|page| say(format_args!("metrics on http://{}/metrics", page.address())));
    say(format_args!("listening on {}", server.address()));

    let (mut saver, mut stop): (Option<Saver>, _) = (None, std::pin::pin!(stop));
    while runtime.block_on(async { tokio::time::timeout(TICK, &mut stop).await }).is_err() {
        saver = saver.or_else(|| savers.try_recv().ok());
        if let Some(Err(error)) = saver.as_ref().map(Saver::check) {
            warn(format_args!("warning: a background save failed: {error}"));
        }
        // A monitor's sources are fixed, so a store that a client brings needs a new one.
        if awaited && server.store().is_some() {
            awaited = false;
            let address = page.take().map(|page| page.address());
            let again = address.map(|address| metrics::serve(&server, address)).transpose();
            page =
                again.inspect_err(|error| warn(format_args!("warning: {error}"))).unwrap_or(None);
        }
    }

    // The page holds the server's other references.
    drop((page, server));
    if let Some(saver) = saver.or_else(|| savers.try_recv().ok()) {
        say(format_args!("saved {}", saver.finish()?.display()));
    }
    Ok(())
}

fn configure(flags: &Flags) -> Result<ServerBuilder> {
    if let Some(address) = flags.metrics.filter(|it| !it.ip().is_loopback() && !flags.insecure) {
        return Err(format!("--metrics is {address}, expected loopback or --insecure").into());
    }
    let mut builder = Server::builder()
        .listen(flags.listen)
        .insecure(flags.insecure)
        .mode(flags.training.mode()?)
        .lease_timeout(flags.lease_timeout)
        .max_message_bytes(flags.max_message_bytes.try_into()?)
        .max_bytes_in_flight(flags.max_bytes_in_flight)
        .max_pushes(flags.max_pushes)
        .max_clients(flags.max_clients)
        .idle_timeout(flags.idle_timeout);
    if let Some(file) = &flags.token_file {
        builder = builder.token(read(file)?.trim());
    }
    if let (Some(certificate), Some(key)) = (&flags.tls_certificate, &flags.tls_key) {
        builder = builder.tls(read(certificate)?, read(key)?);
    }
    Ok(builder)
}

/// The newest checkpoint, or else the model's file.
fn load(folder: Option<&Folder>, model: Option<&Path>) -> Result<Option<StoreBuilder>> {
    let Some(mut resumed) = folder.map(Folder::resume).transpose()?.flatten() else {
        return Ok(model.map(checkpoint::load).transpose()?);
    };
    resumed.skipped.iter().for_each(|error| warn(format_args!("warning: skipped {error}")));
    say(format_args!("resuming from {}", resumed.path.display()));
    Ok(Some(resumed.checkpoint.take_store()?))
}

fn read(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file);
    Ok(text.map_err(|error| format!("cannot read {}: {error}", file.display()))?)
}

/// The handlers are in place when this returns, so no signal is missed during the start.
#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut term, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

// Unlike `println!`, these survive a reader that has gone: the last save must still be made.
fn say(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn warn(line: std::fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr(), "{line}");
}
