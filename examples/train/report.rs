//! What the user sees: a progress bar, the metrics, and the result.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use paceline::monitor::Monitor;
use paceline::pod::{Pod, Warning, WarningKind};

use crate::data::Samples;
use crate::model::{self, Mlp};
use crate::summary::Summary;
use crate::{Result, validation};

const TICK: Duration = Duration::from_millis(25);

/// Runs `train` while another thread shows a bar with the loss and the accuracy, and tells of
/// failures and warnings.
pub fn follow<T>(pod: &Pod, visible: bool, train: impl FnOnce() -> T) -> T {
    let template = "{bar:30} {pos}/{len} batches, {eta} left  {msg}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = if visible { ProgressBar::new(pod.batches()) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_position(pod.batches_done());
    if visible && pod.batches_done() > 0 {
        eprintln!("resuming with {} of {} batches done", pod.batches_done(), pod.batches());
    }
    let (running, stopped) = channel::<()>();
    let show = move || {
        let mut told = (0, 0);
        loop {
            let over = stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout);
            let (failures, warnings) = (pod.failures(), pod.warnings());
            let news = failures.iter().filter(|it| it.number >= told.0).map(ToString::to_string);
            for line in news.chain(warnings[told.1..].iter().map(explain)) {
                bar.suspend(|| eprintln!("warning: {line}"));
            }
            told = (failures.last().map_or(0, |it| it.number + 1), warnings.len());
            if over {
                return bar.finish_and_clear();
            }
            bar.set_position(pod.batches_done());
            bar.set_message(figures(pod));
        }
    };
    std::thread::scope(|scope| {
        let _running = running;
        scope.spawn(show);
        train()
    })
}

/// The mean loss of the epoch so far, and the accuracy at the end of the one before.
pub fn figures(pod: &Pod) -> String {
    let means = pod.figures().into_iter().map(|it| format!("{} {:.4}", it.name, it.mean));
    let accuracy = validation::accuracy(pod).map(|it| format!("accuracy {:.1}%", 100.0 * it));
    Vec::from_iter(means.chain(accuracy)).join(", ")
}

/// The library's advice names its own calls, so this adds the flags that make them.
fn explain(warning: &Warning) -> String {
    match warning.kind {
        WarningKind::NothingToTrain => format!("{warning} (here: --epochs, or --start-from)"),
        _ => warning.to_string(),
    }
}

/// Serves `/metrics` until the result is dropped.
#[cfg(feature = "prometheus")]
pub fn serve(monitor: &Monitor, address: &str) -> Result<paceline::monitor::Server> {
    let server = monitor.serve(address)?;
    eprintln!("serving http://{}/metrics", server.address());
    Ok(server)
}

#[cfg(not(feature = "prometheus"))]
pub fn serve(_: &Monitor, _: &str) -> Result<()> {
    Err("--metrics needs a build with `--features prometheus`".into())
}

/// The samples that have counted, in this run and those that it resumed.
pub fn samples(pod: &Pod) -> u64 {
    pod.workers().iter().map(|worker| worker.shard.samples).sum()
}

/// The result of a run that began with `samples_before` counted.
pub fn summary(pod: &Pod, test: &Samples, seconds: f64, samples_before: u64) -> Result<Summary> {
    let snapshot = pod.store().snapshot();
    let weights = model::weights(&snapshot)?;
    Ok(Summary {
        accuracy: Mlp::default().accuracy(weights, test),
        seconds,
        samples: samples(pod) - samples_before,
        version: snapshot.version(),
        checksum: model::checksum(weights),
        failures: pod.failure_count(),
        finished: pod.batches_done() == pod.batches(),
    })
}
