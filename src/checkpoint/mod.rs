//! Checkpoints and model files, as safetensors.
//!
//! Saving stops no push, and replaces the file atomically: after a crash it is the old checkpoint
//! or the new one. Training that resumes from it gives the same bits as if it had never stopped.
//!
//! ```
//! use paceline::checkpoint;
//! use paceline::optim::AdamW;
//! use paceline::params::Store;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("run.safetensors");
//! let store = Store::builder().tensor("w", [2], [1.0, 2.0]).optimizer(AdamW::new(0.1)).build()?;
//! store.push([("w", &[0.5, -0.5])])?;
//! checkpoint::save(&store, &path)?;
//!
//! let resumed = checkpoint::load(&path)?.build()?;
//! store.push([("w", &[0.1, 0.2])])?;
//! resumed.push([("w", &[0.1, 0.2])])?;
//! assert_eq!(resumed.snapshot().get("w")?, store.snapshot().get("w")?);
//! # Ok::<(), paceline::Error>(())
//! ```

mod columns;
mod compress;
mod convert;
mod embedding;
mod export;
mod folder;
mod header;
mod index;
mod lock;
mod manifest;
mod model;
mod model_state;
mod optimizer;
mod reader;
mod records;
mod replace;
mod saver;
mod sections;
mod settings;
mod state;
mod store;
mod warning;
mod writer;

use std::path::Path;

pub use crate::error::CheckpointError;
pub use export::{Export, Precision, export, export_as};
pub use folder::{Folder, Resumed};
pub use lock::FolderLock;
pub use saver::Saver;
pub(crate) use saver::WriteFn;
pub use sections::Checkpoint;

use crate::error::Result;
use crate::params::{Store, StoreBuilder};

/// Saves one version of `store` whole: weights, moments, step counts, settings and ledger.
pub fn save(store: &Store, path: impl AsRef<Path>) -> Result<()> {
    Checkpoint::new().store(store).save(path)
}

/// Loads the store of a checkpoint, or the tensors of anyone's model: see [`Checkpoint::load`].
pub fn load(path: impl AsRef<Path>) -> Result<StoreBuilder> {
    Checkpoint::load(path)?.take_store()
}
