//! Who has a name, and who has a seat: locks that the kernel ends when their process dies.
//!
//! Process ids are reused, and differ between containers, so nothing goes by them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{PublishError, system};
use crate::error::{Error, Result, require};
use crate::sync::CloseOnFork;

/// The file of the segment with this name.
pub(super) fn path(folder: &Path, name: &str) -> Result<PathBuf> {
    let valid = (1..=200).contains(&name.len()) && !name.contains(['/', '\0']);
    require(valid, "a publisher's name", name, "1 to 200 bytes, with no slash")?;
    let failed = |source| Error::io(format!("use the folder {}", folder.display()), source);
    let folder = std::path::absolute(folder).map_err(failed)?;
    Ok(folder.join(format!("paceline-{}-{name}", system::user())))
}

/// What a lock stands for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    /// The right to remove or to fill the file.
    Name,
    /// Being its publisher.
    Publisher,
    Seat(usize),
    Inbox(usize),
}

impl Role {
    fn byte(self) -> usize {
        match self {
            Self::Name => 0,
            Self::Publisher => 1,
            Self::Seat(index) => 2 + 2 * index,
            Self::Inbox(index) => 3 + 2 * index,
        }
    }
}

/// One opening of a segment's file, to hold locks. It is never mapped, since a mapping would keep
/// the locks alive in a forked child. Such a child must not use it.
pub(super) struct Locks {
    pub(super) file: CloseOnFork<File>,
    pub(super) path: PathBuf,
}

impl Locks {
    /// Opens the file at `path`, if there is one.
    pub(super) fn open(path: &Path) -> Result<Option<Self>> {
        match CloseOnFork::open(|| system::open(path, false)) {
            Ok(file) => Ok(Some(Self { file, path: path.into() })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(failure("open", path, error)),
        }
    }

    /// Takes the name for a new publisher, with an empty file under it. Each round but the last
    /// removes a dead publisher's file, or has seen another process do so. `mark_ended` is given
    /// such a file just before it is removed.
    pub(super) fn claim(path: &Path, mark_ended: fn(&File)) -> Result<Self> {
        loop {
            let file = CloseOnFork::open(|| system::open(path, true));
            let file = file.map_err(|it| failure("create", path, it))?;
            let this = Self { file, path: path.into() };
            let locked = this.try_lock(Role::Name)?;
            if !system::is_at(&this.file, path) {
                continue;
            }
            if !locked {
                return Err(PublishError::InUse.at(path));
            }
            if this.file.metadata().map_err(|it| failure("read", path, it))?.len() == 0 {
                return Ok(this);
            }
            // Mark the file first, so that its followers look for a successor even if this process
            // dies now.
            mark_ended(&this.file);
            fs::remove_file(path).map_err(|it| failure("remove", path, it))?;
        }
    }

    /// Removes the file that this has [claimed](Self::claim).
    pub(super) fn remove(&self) {
        if system::is_at(&self.file, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }

    pub(super) fn try_lock(&self, role: Role) -> Result<bool> {
        system::try_lock(&self.file, role.byte()).map_err(|it| failure("lock", &self.path, it))
    }

    /// Closing is not enough: a program that is being started has a copy until its `exec`.
    pub(super) fn unlock(&self, role: Role) {
        system::unlock(&self.file, role.byte());
    }

    /// Whether another has `role`.
    pub(super) fn is_locked(&self, role: Role) -> bool {
        system::is_locked(&self.file, role.byte())
    }
}

/// An error of the system, in `action` on the segment at `path`.
pub(super) fn failure(action: &str, path: &Path, source: io::Error) -> Error {
    Error::io(format!("{action} {}", path.display()), source)
}
