//! Serves one store until SIGTERM, Ctrl-C or an operator's stop, and then saves it.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use paceline::checkpoint::Saver;
use paceline::params::ParamGroup;

use super::files::Files;
use super::flags::Flags;
use super::metrics;
use super::output::{Result, say, warn};
use super::text::read_text;
use super::watch::{Watch, warn_if_idle};
use crate::server::Occasion;
use crate::{ErrorKind, Server, ServerBuilder};

/// How often the main thread looks for a new store, for the run's end and for failed saves.
const TICK: Duration = Duration::from_millis(100);

pub fn serve(flags: Flags) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let stop = runtime.block_on(async { stop_signal() })?;
    let builder = configure(&flags)?;
    flags.training.check()?;
    let files = Arc::new(Files::new(&flags)?);

    let saving = files.clone();
    let builder = builder.on_save(move |store, occasion| {
        let saved =
            if occasion == Occasion::Stop { saving.write(store) } else { saving.save(store) };
        saved.map_err(|error| ErrorKind::Internal.because(error))
    });

    let (started, savers) = mpsc::channel();
    let server = match files.load(&flags)? {
        Some(saved) => {
            let store = flags.training.open(saved)?;
            flags.export.check(store.groups().iter().map(ParamGroup::optimizer))?;
            started.send(files.begin(&store, false)?)?;
            warn_if_idle(&store);
            files.data_hash().into_iter().fold(builder.store(&store), ServerBuilder::data_hash)
        }
        None => {
            let (training, files) = (flags.training.clone(), files.clone());
            flags.export.check(training.check_for_model()?)?;
            builder.on_initialize(move |tensors| {
                let store = training.begin(tensors)?;
                let _ = started.send(files.begin(&store, true)?);
                Ok(store)
            })
        }
    };
    let server = Arc::new(server.start()?);
    let mut page = flags.metrics.map(|address| metrics::Page::new(&server, address)).transpose()?;
    page.iter().for_each(|page| say(format_args!("metrics on http://{}/metrics", page.address())));
    say(format_args!("listening on {}", server.address()));

    let (mut saver, mut stop): (Option<Saver>, _) = (None, std::pin::pin!(stop));
    let mut watch = Watch::default();
    let mut is_signalled =
        || runtime.block_on(async { tokio::time::timeout(TICK, &mut stop).await }).is_ok();
    while !is_signalled() && !server.is_stopped() {
        saver = saver.or_else(|| savers.try_recv().ok().flatten());
        if let Some(Err(error)) = saver.as_ref().map(Saver::check) {
            warn(format_args!("warning: a background save failed: {error}"));
        }
        page = page.and_then(|page| page.follow(&server));
        watch.look(&server, &files);
    }

    // The page holds the server's other references.
    let store = server.store().cloned();
    files.note_data_hash(&server);
    drop((page, server, saver, savers));
    store.map_or(Ok(()), |store| files.write(&store).map(drop))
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
        builder = builder.token(read_text(file)?.trim());
    }
    if let Some(file) = &flags.steering_token_file {
        builder = builder.steering_token(read_text(file)?.trim());
    }
    if let (Some(certificate), Some(key)) = (&flags.tls_certificate, &flags.tls_key) {
        builder = builder.tls(read_text(certificate)?, read_text(key)?);
    }
    Ok(builder)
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
