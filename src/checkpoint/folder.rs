//! A folder that keeps a run's last few checkpoints.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::compress::EXTENSION;
use super::reader::{Reader, read_error};
use super::replace::sync_parent;
use super::sections::Checkpoint;
use crate::clock::Clock;
use crate::error::{CheckpointError, Error, Result, require};

/// The checkpoints of one run, as numbered files. Other files in the folder are left alone.
///
/// Saves through one `Folder` and its clones take turns. Nothing else should save into the folder.
///
/// ```
/// use paceline::checkpoint::Folder;
/// use paceline::params::Store;
///
/// # let temporary = tempfile::tempdir().unwrap();
/// # let path = temporary.path();
/// let folder = Folder::new(path).keep(2).every_versions(1_000);
/// let store = match folder.resume()? {
///     Some(mut resumed) => resumed.checkpoint.take_store()?.build()?,
///     None => Store::builder().tensor("w", [1], [0.0]).build()?,
/// };
/// let saver = folder.start_saver(&store)?; // saves in the background
/// store.push([("w", &[1.0])])?;
/// saver.finish()?; // saves once more
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Folder {
    path: PathBuf,
    keep: usize,
    compress: bool,
    /// The files that `resume` found damaged. A save holds the lock throughout.
    damaged: Arc<Mutex<HashSet<PathBuf>>>,
    pub(super) interval: Duration,
    pub(super) versions: u64,
    pub(super) clock: Clock,
}

/// The newest intact checkpoint of a folder.
#[derive(Debug)]
#[non_exhaustive]
pub struct Resumed {
    /// Its contents.
    pub checkpoint: Checkpoint<'static>,
    /// Its file.
    pub path: PathBuf,
    /// Why each newer file was skipped, newest first. Each error names its file.
    pub skipped: Vec<Error>,
}

impl Folder {
    /// The folder at `path`. It is created when there is something to save.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            keep: 3,
            compress: false,
            damaged: Arc::default(),
            interval: Duration::from_secs(300),
            versions: u64::MAX,
            clock: Clock::system(),
        }
    }

    /// How many checkpoints to keep, apart from those found damaged. Default 3.
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// The time from the end of one background save to the next. Default 300 s.
    pub fn every(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Also saves in the background once the store has moved on by this many versions.
    pub fn every_versions(self, versions: u64) -> Self {
        Self { versions, ..self }
    }

    /// Compresses new checkpoints with zstd.
    #[cfg(feature = "zstd")]
    pub fn compress(self, compress: bool) -> Self {
        Self { compress, ..self }
    }

    /// The clock that [`every`](Self::every) goes by.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Saves `checkpoint` as the newest file and gives its path. Only then are old ones removed.
    pub fn save(&self, checkpoint: &Checkpoint<'_>) -> Result<PathBuf> {
        self.save_with(|path| checkpoint.save(path))
    }

    /// Lets `save` write the next file, in its turn.
    pub(super) fn save_with(&self, save: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let damaged = self.damaged();
        self.prepare()?;
        let files = self.files()?;
        let number = files.first().map_or(1, |(number, _)| u128::from(*number) + 1);
        require(number <= u64::MAX.into(), "the next checkpoint's number", number, "a u64")?;
        let extension = if self.compress { format!(".{EXTENSION}") } else { String::new() };
        let path = self.path.join(format!("checkpoint-{number:08}.safetensors{extension}"));
        save(&path)?;
        let mut kept = 1;
        for (_, old) in &files {
            if kept < self.keep {
                kept += usize::from(!damaged.contains(old));
            } else if let Some(source) = fs::remove_file(old).err().filter(|it| !is_absent(it)) {
                return Err(Error::io(format!("remove {} after saving", old.display()), source));
            }
        }
        Ok(path)
    }

    /// Loads the newest intact checkpoint, or gives `None` if the folder has none at all.
    ///
    /// Damaged files are skipped and reported. If all are damaged that is an error, and so is a
    /// file that the system or this build cannot read: going on from an older state would lose work.
    pub fn resume(&self) -> Result<Option<Resumed>> {
        let mut skipped = Vec::new();
        for (_, path) in self.files()? {
            let loaded = Reader::open(&path).and_then(|reader| match reader.is_ours() {
                true => Checkpoint::read(reader),
                false => Err(reader.malformed("it has no checksum, so paceline did not write it")),
            });
            match loaded {
                Ok(checkpoint) => return Ok(Some(Resumed { checkpoint, path, skipped })),
                Err(error) if is_damage(&error) => skipped.push(error),
                Err(error) => return Err(error),
            }
            self.damaged().insert(path);
        }
        if skipped.is_empty() {
            Ok(None)
        } else {
            Err(CheckpointError::NoneIntact { skipped }.at(&self.path))
        }
    }

    fn damaged(&self) -> MutexGuard<'_, HashSet<PathBuf>> {
        self.damaged.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Checks the settings, and makes the folder ready to save in.
    pub(super) fn prepare(&self) -> Result<()> {
        require(self.keep > 0, "keep", self.keep, "at least 1")?;
        require(self.versions > 0, "every_versions", self.versions, "at least 1")?;
        require(!self.interval.is_zero(), "every", self.interval, "a time above zero")?;
        if !self.path.is_dir() {
            fs::create_dir_all(&self.path)
                .and_then(|()| sync_parent(&std::path::absolute(&self.path)?))
                .map_err(|source| Error::io(format!("create {}", self.path.display()), source))?;
        }
        Ok(())
    }

    /// The checkpoints with their numbers, newest first. They are not numbered by version, since
    /// a restore takes that back.
    fn files(&self) -> Result<Vec<(u64, PathBuf)>> {
        let entries =
            match fs::read_dir(&self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>) {
                Err(source) if is_absent(&source) => Vec::new(),
                entries => entries.map_err(|source| read_error(&self.path, source))?,
            };
        let numbered = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (digits, kind) = name.strip_prefix("checkpoint-")?.split_once('.')?;
            let number = digits.parse().ok().filter(|number| format!("{number:08}") == digits)?;
            matches!(kind, "safetensors" | "safetensors.zst").then(|| (number, entry.path()))
        };
        let mut files: Vec<_> = entries.into_iter().filter_map(numbered).collect();
        files.sort_unstable_by(|a, b| b.cmp(a));
        Ok(files)
    }
}

/// Whether the fault lies in the file's contents, rather than in the system or this build.
fn is_damage(error: &Error) -> bool {
    use CheckpointError::{NewerFormat, Unsupported};
    match error {
        Error::Checkpoint { cause, .. } => {
            !matches!(cause, NewerFormat { .. } | Unsupported { .. })
        }
        // An error with no code is the decompressor's.
        Error::Io { source, .. } => source.raw_os_error().is_none() || is_absent(source),
        _ => false,
    }
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}
