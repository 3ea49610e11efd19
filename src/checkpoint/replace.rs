//! Replacing a file atomically and durably.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

const PREFIX: &str = ".paceline-";
const SUFFIX: &str = ".tmp";

/// A temporary file beside its destination, removed unless it is committed.
pub(super) struct Replacement {
    pub(super) file: File,
    temporary: PathBuf,
    destination: PathBuf,
}

impl Replacement {
    pub(super) fn begin(path: &Path) -> io::Result<Self> {
        // A link stays a link: the file that it names is replaced.
        let destination = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let old = fs::metadata(&destination).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
        }
        destination.parent().into_iter().for_each(remove_abandoned);
        let this = loop {
            let name = format!("{PREFIX}{:016x}{SUFFIX}", RandomState::new().hash_one(path));
            let (temporary, destination) = (destination.with_file_name(name), destination.clone());
            let this = Self { file: File::create_new(&temporary)?, temporary, destination };
            // The lock tells `remove_abandoned` that the writer lives; another save may have got
            // there first. Where the file system has no locks, nothing is ever removed.
            let taken = matches!(this.file.try_lock(), Err(TryLockError::WouldBlock));
            if !taken && this.temporary.try_exists()? {
                break this;
            }
        };
        if let Some(old) = old {
            this.file.set_permissions(old.permissions())?;
        }
        Ok(this)
    }

    pub(super) fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.temporary, &self.destination)?;
        sync_parent(&self.destination)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // After a commit it is gone already.
        let _ = fs::remove_file(&self.temporary);
    }
}

/// Makes the entry of `path` in its folder durable, where the system has a way to.
pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    let Some(folder) = path.parent().filter(|_| cfg!(unix)) else { return Ok(()) };
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        result => result,
    }
}

/// Removes the temporary files that killed writers have left in `folder`, as far as it can.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let ours = name.to_str().is_some_and(|it| it.starts_with(PREFIX) && it.ends_with(SUFFIX));
        if ours
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
