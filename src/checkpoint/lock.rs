//! Keeping other processes from saving in a folder.
//!
//! The lock is the kernel's, on the folder itself: it leaves no file, and ends with its process.
//! All holders within a process share one, through a list of the folders that it has locked.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::error::{CheckpointError, Error, Result};
use crate::sync::{CloseOnFork, ForkGuard, Process};

/// Taken only under a [`ForkGuard`].
static LOCKED: Mutex<Vec<LockedFolder>> = Mutex::new(Vec::new());

struct LockedFolder {
    process: Process,
    path: PathBuf,
    /// More than one if the folder at `path` has been replaced.
    folders: Vec<Opened>,
    /// Shared with each `FolderLock`, and so counts them.
    turn: Arc<Mutex<()>>,
}

/// A folder, with its device and inode.
type Opened = ((u64, u64), CloseOnFork<File>);

/// Keeps other processes from saving in a [`Folder`](super::Folder), until it is dropped or this
/// process ends. A forked child does not inherit it.
#[derive(Debug)]
#[must_use = "the folder is unlocked when this is dropped"]
pub struct FolderLock {
    /// It is `None` only during the drop.
    turn: Option<Arc<Mutex<()>>>,
}

impl FolderLock {
    /// `path` is absolute.
    pub(super) fn new(path: &Path) -> Result<Self> {
        let opened = open(path).map_err(|it| Error::io(format!("lock {}", path.display()), it))?;
        let guard = ForkGuard::new();
        let (mut locked, process) = (list(&guard), Process::current());
        let has_it = |entry: &LockedFolder| {
            opened.iter().any(|(identity, _)| entry.folders.iter().any(|it| it.0 == *identity))
        };
        if let Some(entry) = locked.iter().find(|it| it.process == process && has_it(it)) {
            return Ok(Self { turn: Some(entry.turn.clone()) });
        }
        // Any other error is that of a file system with no locks, where saving must still work.
        if opened.iter().any(|(_, it)| matches!(it.try_lock(), Err(TryLockError::WouldBlock))) {
            return Err(CheckpointError::InUse.at(path));
        }
        let at = locked.iter().position(|it| it.process == process && it.path == path);
        let at = at.unwrap_or_else(|| {
            let (path, folders, turn) = (path.into(), Vec::new(), Arc::default());
            locked.push(LockedFolder { process, path, folders, turn });
            locked.len() - 1
        });
        locked[at].folders.extend(opened);
        Ok(Self { turn: Some(locked[at].turn.clone()) })
    }

    /// Waits until no other thread of this process is saving in the folder.
    pub(super) fn take_turn(&self) -> MutexGuard<'_, ()> {
        let turn = self.turn.as_ref().expect("it has not been dropped");
        turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for FolderLock {
    fn drop(&mut self) {
        let guard = ForkGuard::new();
        self.turn = None;
        let unused = |entry: &mut LockedFolder| Arc::strong_count(&entry.turn) == 1;
        let unused: Vec<_> = list(&guard).extract_if(.., unused).collect();
        let own = unused.iter().filter(|entry| entry.process.is_current());
        // Closing is not enough: a program that is being started has a copy until its `exec`.
        own.flat_map(|entry| &entry.folders).for_each(|(_, folder)| _ = folder.unlock());
        drop(guard);
    }
}

fn list(_proof: &ForkGuard) -> MutexGuard<'static, Vec<LockedFolder>> {
    LOCKED.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(unix)]
fn open(path: &Path) -> std::io::Result<Option<Opened>> {
    use std::os::unix::fs::MetadataExt;
    let folder = CloseOnFork::open(|| File::open(path))?;
    folder.metadata().map(|it| Some(((it.dev(), it.ino()), folder)))
}

/// Other systems cannot lock a folder.
#[cfg(not(unix))]
fn open(_: &Path) -> std::io::Result<Option<Opened>> {
    Ok(None)
}
