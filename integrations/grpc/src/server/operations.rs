//! What operators have under way, and how the server saves for them.

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};

use paceline::params::Store;
use paceline::pod::{Pod, PodError};

use crate::error::{ErrorKind, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Request,
    /// The run has been stopped, so this is its last state.
    Stop,
}

/// Gives the checkpoint's file, or `None` if the server keeps no checkpoints.
pub(super) type Save = Box<dyn Fn(&Store, Occasion) -> Result<Option<PathBuf>> + Send + Sync>;

pub(super) struct Operations {
    save: Option<Save>,
    /// Changes of settings take turns under it, since each is tried before it is made.
    pub(super) configuring: Mutex<()>,
    /// What came of the last save, once a stop is complete.
    pub(super) stopped: OnceLock<Result<Option<PathBuf>>>,
}

impl Operations {
    pub(super) fn new(save: Option<Save>) -> Self {
        Self { save, configuring: Mutex::new(()), stopped: OnceLock::new() }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stopped.get().is_some()
    }

    pub(super) fn save(
        &self,
        store: &Store,
        pod: Option<&Pod>,
        occasion: Occasion,
    ) -> Result<Option<PathBuf>> {
        if let Some(save) = &self.save {
            return save(store, occasion);
        }
        match pod.map(Pod::save).transpose() {
            Err(paceline::Error::Pod(PodError::NoCheckpoint)) => Ok(None),
            saved => saved.map_err(|error| ErrorKind::Internal.because(error)),
        }
    }
}
