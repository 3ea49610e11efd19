//! Exports, and folders of checkpoints.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use paceline::checkpoint::{self, Checkpoint, Export, FolderLock, Precision};
use pyo3::prelude::*;

use crate::error::{Result, choose, duration};
use crate::store::{Snapshot, Store};

#[pyfunction]
pub(crate) fn export(
    py: Python<'_>,
    snapshot: &Snapshot,
    path: PathBuf,
    precision: Option<&str>,
    like: Option<PathBuf>,
    ties: Vec<(String, String)>,
) -> Result<()> {
    let precisions = [("f32", Precision::F32), ("bf16", Precision::Bf16), ("f16", Precision::F16)];
    py.detach(|| {
        let mut export = Export::new(path)?;
        if let Some(name) = precision {
            export = export.precision(choose("precision", name, &precisions)?);
        }
        if let Some(model) = like {
            export = export.like(model)?;
        }
        let export = ties.into_iter().fold(export, |it, (alias, tensor)| it.tie(alias, tensor));
        Ok(export.write(&snapshot.0)?)
    })
}

#[pyclass(frozen, module = "paceline._native")]
pub(crate) struct Folder {
    pub(crate) folder: checkpoint::Folder,
    lock: Mutex<Option<FolderLock>>,
}

#[pymethods]
impl Folder {
    #[new]
    fn new(path: PathBuf, keep: usize, every: f64) -> Result<Self> {
        let folder = checkpoint::Folder::new(path).keep(keep).every(duration("every", every)?);
        Ok(Self { folder, lock: Mutex::new(None) })
    }

    fn set_locked(&self, py: Python<'_>, locked: bool) -> Result<()> {
        let lock = py.detach(|| locked.then(|| self.folder.lock())).transpose()?;
        *self.lock.lock().unwrap_or_else(PoisonError::into_inner) = lock;
        Ok(())
    }

    fn save(&self, py: Python<'_>, store: &Store) -> Result<PathBuf> {
        Ok(py.detach(|| self.folder.save_if_changed(&Checkpoint::new().store(&store.0)))?)
    }

    /// Gives the file that `store` now continues, and what to warn of.
    fn resume(&self, py: Python<'_>, store: &Store) -> Result<Option<(PathBuf, Vec<String>)>> {
        py.detach(|| {
            let Some(mut resumed) = self.folder.resume()? else { return Ok(None) };
            let differences = store.0.resume(resumed.checkpoint.take_store()?)?;
            let skipped = resumed.skipped.iter().map(|error| format!("skipped {error}"));
            let warnings = skipped.chain(differences.iter().map(ToString::to_string)).collect();
            Ok(Some((resumed.path, warnings)))
        })
    }
}
