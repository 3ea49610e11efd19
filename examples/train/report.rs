//! What the user sees: a progress bar, and the result.

use std::fmt;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::Scope;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::Result;

/// A bar on the terminal, with the newest test accuracy.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(batches: u64, visible: bool) -> Self {
        let template = "{bar:30} {pos}/{len} batches, {eta} left  {msg}";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = if visible { ProgressBar::new(batches) } else { ProgressBar::hidden() };
        Self(bar.with_style(style))
    }

    /// Starts the evaluator thread, which runs until the result is dropped. `evaluate` gives a
    /// version with its accuracy.
    pub fn follow<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        batches_done: impl Fn() -> u64 + Send + 'scope,
        evaluate: impl Fn() -> Result<(u64, f64)> + Send + 'scope,
    ) -> Sender<()> {
        let (running, stopped) = channel();
        scope.spawn(move || {
            let mut due = Instant::now();
            let tick = Duration::from_millis(25);
            while stopped.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
                self.0.set_position(batches_done());
                let start = Instant::now();
                if start >= due {
                    self.0.set_message(match evaluate() {
                        Ok((version, accuracy)) => {
                            format!("{:.1}% at version {version}", 100.0 * accuracy)
                        }
                        Err(error) => error.to_string(),
                    });
                    // A twentieth of a core at most, however large the test set.
                    due = start + 20 * start.elapsed();
                }
            }
            self.0.finish_and_clear();
        });
        running
    }
}

/// The result of a run.
#[derive(Debug)]
pub struct Summary {
    /// On the test set, from 0 to 1.
    pub accuracy: f64,
    /// Of training alone.
    pub seconds: f64,
    /// In the batches that this run pushed.
    pub samples: usize,
    pub version: u64,
    /// Of the final weights.
    pub checksum: u32,
}

impl Summary {
    pub fn json(&self) -> String {
        let Self { accuracy, seconds, samples, version, checksum } = self;
        format!(
            "{{\"accuracy\":{accuracy},\"seconds\":{seconds},\"samples\":{samples},\
             \"version\":{version},\"checksum\":\"{checksum:08x}\"}}"
        )
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { accuracy, seconds, samples, version, checksum } = self;
        writeln!(f, "test accuracy {:.2}%", 100.0 * accuracy)?;
        write!(f, "{samples} samples in {seconds:.2} s; version {version}, checksum {checksum:08x}")
    }
}
