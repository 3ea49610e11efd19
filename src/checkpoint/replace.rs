//! Replacing a file atomically and durably.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::sync::{CloseOnFork, random};

const PREFIX: &str = ".paceline-";
const SUFFIX: &str = ".tmp";

/// A temporary file beside its destination, removed unless it is committed.
pub(super) struct Replacement {
    pub(super) file: CloseOnFork<File>,
    temporary: PathBuf,
    destination: PathBuf,
}

impl Replacement {
    /// Dropping the result at once is a test of whether `path` can be written.
    pub(super) fn begin(path: &Path) -> io::Result<Self> {
        let destination = follow_links(std::path::absolute(path)?)?;
        let old = match fs::symlink_metadata(&destination) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            old => Some(old?).filter(|old| !old.is_symlink()),
        };
        let names_a_folder =
            path.to_string_lossy().ends_with(std::path::is_separator) || path.file_name().is_none();
        if names_a_folder || old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file"));
        }
        destination.parent().into_iter().for_each(remove_abandoned);
        let this = loop {
            let temporary =
                destination.with_file_name(format!("{PREFIX}{:016x}{SUFFIX}", random()));
            let file = CloseOnFork::open(|| File::create_new(&temporary))?;
            let this = Self { file, temporary, destination: destination.clone() };
            // The lock tells `remove_abandoned` that the writer lives; another save may have got
            // there first. Where the file system has no locks, nothing is ever removed.
            let taken = matches!(this.file.try_lock(), Err(TryLockError::WouldBlock));
            if !taken && this.temporary.try_exists()? {
                break this;
            }
        };
        if let Some(old) = old {
            if_supported(this.file.set_permissions(old.permissions()))?;
        }
        Ok(this)
    }

    /// Waits until what has been written is on the disk.
    pub(super) fn sync(&self) -> io::Result<()> {
        sync(&self.file)
    }

    /// Puts the file, which has been [synced](Self::sync), in its place.
    pub(super) fn commit(self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.destination)?;
        sync_parent(&self.destination)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // After a commit the temporary file is gone already.
        let _ = fs::remove_file(&self.temporary);
    }
}

/// The entry that a save to `path` replaces. A link stays a link, and the file that it names is
/// replaced, unless there is none or it is a blob of a model cache.
fn follow_links(mut path: PathBuf) -> io::Result<PathBuf> {
    // This is false for a circle of links too.
    while path.is_symlink() && path.exists() {
        let target = path.with_file_name("").join(fs::read_link(&path)?);
        if is_blob(&target) {
            break;
        }
        path = target;
    }
    Ok(path)
}

/// Hugging Face's cache keeps each content once, in `blobs`, and links to it from every revision in
/// `snapshots` that has it.
fn is_blob(path: &Path) -> bool {
    let is_store = |it: &Path| it.ends_with("blobs") && it.with_file_name("snapshots").is_dir();
    path.parent().is_some_and(is_store)
}

/// Makes the entry of `path` in its folder durable, where the system has a way to.
pub(super) fn sync_parent(path: &Path) -> io::Result<()> {
    path.parent().filter(|_| cfg!(unix)).map_or(Ok(()), |folder| sync(&File::open(folder)?))
}

/// Syncs as far as the file system can. Some network ones cannot sync a folder, and on macOS some
/// refuse the full sync that the standard library asks for.
fn sync(file: &File) -> io::Result<()> {
    match file.sync_all() {
        Err(error) if is_unsupported(&error) => if_supported(plain_sync(file)),
        result => result,
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn plain_sync(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call takes no pointer.
    match unsafe { libc::fsync(std::os::fd::AsRawFd::as_raw_fd(file)) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(not(unix))]
fn plain_sync(_: &File) -> io::Result<()> {
    Ok(())
}

fn if_supported(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if is_unsupported(&error) { Ok(()) } else { Err(error) })
}

fn is_unsupported(error: &io::Error) -> bool {
    #[cfg(unix)]
    if matches!(error.raw_os_error(), Some(libc::ENOTSUP | libc::ENOTTY)) {
        return true;
    }
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported)
}

/// Removes the temporary files that killed writers have left in `folder`, as far as it can.
fn remove_abandoned(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let ours = name.to_str().is_some_and(|it| it.starts_with(PREFIX) && it.ends_with(SUFFIX));
        // A shared lock, since on NFS an exclusive one needs a file that is open for writing.
        if ours
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::open(entry.path())
            && file.try_lock_shared().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}
