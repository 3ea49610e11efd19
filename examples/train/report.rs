//! What the user sees: a progress bar, the metrics, and the result.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use paceline::monitor::Monitor;
use paceline::pod::Pod;

use crate::summary::Summary;
use crate::{Result, model};

const TICK: Duration = Duration::from_millis(25);

/// Runs `train` while another thread shows a bar with the newest test accuracy, and tells of
/// failures and warnings. `evaluate` gives a version with its accuracy.
pub fn follow<T>(
    pod: &Pod,
    visible: bool,
    evaluate: impl Fn() -> Result<(u64, f64)> + Send,
    train: impl FnOnce() -> T,
) -> T {
    let template = "{bar:30} {pos}/{len} batches, {eta} left  {msg}";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = if visible { ProgressBar::new(pod.batches()) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_position(pod.batches_done());
    if visible && pod.batches_done() > 0 {
        eprintln!("resuming with {} of {} batches done", pod.batches_done(), pod.batches());
    }
    let (running, stopped) = channel::<()>();
    let show = move || {
        let (mut due, mut told) = (Instant::now(), (0, 0));
        loop {
            let over = stopped.recv_timeout(TICK) != Err(RecvTimeoutError::Timeout);
            let (failures, warnings) = (pod.failures(), pod.warnings());
            let news = failures.iter().filter(|it| it.number >= told.0).map(ToString::to_string);
            for line in news.chain(warnings[told.1..].iter().map(ToString::to_string)) {
                bar.suspend(|| eprintln!("warning: {line}"));
            }
            told = (failures.last().map_or(0, |it| it.number + 1), warnings.len());
            if over {
                return bar.finish_and_clear();
            }
            bar.set_position(pod.batches_done());
            let start = Instant::now();
            if start >= due {
                bar.set_message(match evaluate() {
                    Ok((version, accuracy)) => {
                        format!("{:.1}% at version {version}", 100.0 * accuracy)
                    }
                    Err(error) => error.to_string(),
                });
                // A twentieth of a core at most, however large the test set.
                due = start + 20 * start.elapsed();
            }
        }
    };
    std::thread::scope(|scope| {
        let _running = running;
        scope.spawn(show);
        train()
    })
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
pub fn summary(pod: &Pod, accuracy: f64, seconds: f64, samples_before: u64) -> Result<Summary> {
    Ok(Summary {
        accuracy,
        seconds,
        samples: samples(pod) - samples_before,
        version: pod.store().version(),
        checksum: model::checksum(model::weights(&pod.store().snapshot())?),
        failures: pod.failure_count(),
        finished: pod.batches_done() == pod.batches(),
    })
}
