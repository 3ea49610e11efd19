//! The hook at the end of each epoch: it measures the accuracy, keeps the best and stops early.

use paceline::pod::{Boundary, Pod};

use crate::Result;
use crate::data::Samples;
use crate::model::{self, Mlp};

// The hook remembers in the pod's metadata, which a resumed run gets back.
const ACCURACY: &str = "accuracy";
const BEST_ACCURACY: &str = "best.accuracy";
const BEST_EPOCH: &str = "best.epoch";

/// What the hook does besides measuring.
#[derive(Clone, Copy)]
pub struct Validation {
    /// Whether there is a folder to keep the best checkpoint in.
    pub keep_best: bool,
    /// The epochs without a new best after which the run stops.
    pub patience: Option<u64>,
}

impl Validation {
    pub fn run(self, at: &Boundary<'_>, held_out: &Samples) -> Result<()> {
        let accuracy = Mlp::default().accuracy(model::weights(at.snapshot())?, held_out);
        at.set_metadata(ACCURACY, accuracy.to_string())?;
        let best: f64 = at.metadata(BEST_ACCURACY).map_or(Ok(-1.0), |it| it.parse())?;
        let best_epoch: u64 = at.metadata(BEST_EPOCH).map_or(Ok(0), |it| it.parse())?;
        if accuracy > best {
            at.set_metadata(BEST_ACCURACY, accuracy.to_string())?;
            at.set_metadata(BEST_EPOCH, at.epoch().to_string())?;
            // An error from a hook would end the run, which a full disk is no reason for.
            if let Some(Err(error)) = self.keep_best.then(|| at.keep_as_best()) {
                eprintln!("warning: {error}");
            }
        } else if self.patience.is_some_and(|it| at.epoch().saturating_sub(best_epoch) >= it) {
            eprintln!("stopping: no epoch has been better than epoch {best_epoch}");
            at.stop();
        }
        Ok(())
    }
}

/// The accuracy at the end of the last epoch that was validated.
pub fn accuracy(pod: &Pod) -> Option<f64> {
    pod.metadata(ACCURACY)?.parse().ok()
}
