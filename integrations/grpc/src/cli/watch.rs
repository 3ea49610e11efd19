//! What the server says and does as its run goes on.

use paceline::params::{Store, TensorInfo};
use paceline::pod::WarningKind;

use super::files::Files;
use super::output::warn;
use super::training::NEW_STAGE;
use crate::Server;

#[derive(Default)]
pub struct Watch {
    /// How many of the pod's warnings have been printed.
    warnings: usize,
    has_ended: bool,
}

impl Watch {
    /// Prints what is new, and writes the weights once the run has finished or failed.
    pub fn look(&mut self, server: &Server, files: &Files) {
        let Some(pod) = server.pod() else { return };
        let is_finished = pod.batches_done() == pod.batches();
        files.note_data_hash(server);
        for warning in pod.warnings().iter().skip(self.warnings) {
            self.warnings += 1;
            match warning.kind {
                WarningKind::NothingToTrain if is_finished => warn(format_args!(
                    "warning: nothing will train, since the checkpoint has done every batch of the \
                     workers' plan. Give them more epochs, or {NEW_STAGE}"
                )),
                // `warn_if_idle` has said it at the start.
                WarningKind::NothingToTrain => {}
                _ => warn(format_args!("warning: {warning}")),
            }
        }
        let failure = pod.check().err();
        if self.has_ended || !(is_finished || failure.is_some()) {
            return;
        }
        self.has_ended = true;
        failure.iter().for_each(|error| warn(format_args!("error: the run has stopped: {error}")));
        if let Err(error) = files.write(pod.store()) {
            warn(format_args!("warning: the run's last weights could not be written: {error}"));
        }
    }
}

pub fn warn_if_idle(store: &Store) {
    let is_idle =
        |it: &TensorInfo| store.effective_learning_rate(it.id()).is_ok_and(|it| it == 0.0);
    if store.snapshot().tensors().iter().all(is_idle) {
        warn(format_args!(
            "warning: nothing will train, since every tensor is frozen or at a learning rate of 0. \
             Give another rate or schedule, or {NEW_STAGE}"
        ));
    }
}
