//! What every trainer prints at the end.

use std::fmt;

/// The result of a run.
#[derive(Debug)]
pub struct Summary {
    /// On the test set, from 0 to 1.
    pub accuracy: f64,
    /// Of training alone.
    pub seconds: f64,
    /// In the batches that this run pushed.
    pub samples: u64,
    pub version: u64,
    /// Of the final weights.
    pub checksum: u32,
    /// Of workers, in this run.
    pub failures: usize,
    /// False if it was stopped before its last epoch.
    pub finished: bool,
}

impl Summary {
    pub fn json(&self) -> String {
        let Self { accuracy, seconds, samples, version, checksum, failures, finished } = self;
        format!(
            "{{\"accuracy\":{accuracy},\"seconds\":{seconds},\"samples\":{samples},\
             \"version\":{version},\"checksum\":\"{checksum:08x}\",\
             \"failures\":{failures},\"finished\":{finished}}}"
        )
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { accuracy, seconds, samples, version, checksum, finished, .. } = self;
        if !finished {
            writeln!(f, "interrupted")?;
        }
        writeln!(f, "test accuracy {:.2}%", 100.0 * accuracy)?;
        write!(f, "{samples} samples in {seconds:.2} s; version {version}, checksum {checksum:08x}")
    }
}
