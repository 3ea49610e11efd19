//! A folder that keeps a run's last few checkpoints.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::compress::EXTENSION;
use super::lock::FolderLock;
use super::reader::{Reader, read_error};
use super::replace::sync_parent;
use super::sections::Checkpoint;
use super::writer::check_writable;
use crate::clock::Clock;
use crate::error::{CheckpointError, Error, Result, require};
use crate::sync::Swap;

/// The checkpoints of one run, as numbered files. Other files in the folder are left alone.
///
/// Saves within a process take turns. While a run has [locked](Self::lock) the folder, another
/// process can read it and cannot save in it.
///
/// ```
/// use paceline::checkpoint::Folder;
/// use paceline::params::Store;
///
/// # let temporary = tempfile::tempdir().unwrap();
/// # let path = temporary.path();
/// let folder = Folder::new(path).keep(2).every_versions(1_000);
/// let _lock = folder.lock()?; // before resuming, so that no other run saves in between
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
    /// Absolute.
    path: PathBuf,
    as_given: PathBuf,
    keep: usize,
    compress: bool,
    /// The files that `resume` found damaged.
    damaged: Arc<Swap<HashSet<PathBuf>>>,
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

/// What a save does if the newest file holds the same.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duplicate {
    Write,
    Skip,
}

impl Folder {
    /// The folder at `path`, wherever the working directory moves afterwards. It is created when it
    /// is first locked or saved in.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let as_given = path.into();
        Self {
            // A path that has no absolute form is refused when it is used.
            path: std::path::absolute(&as_given).unwrap_or_else(|_| as_given.clone()),
            as_given,
            keep: 3,
            compress: false,
            damaged: Arc::new(Swap::new(HashSet::new())),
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

    /// Takes the folder for a run: checks the settings, creates the folder, tries writing in it,
    /// and keeps other processes from saving there until the result is dropped. If another has it,
    /// the cause is [`CheckpointError::InUse`].
    ///
    /// A [`Saver`](super::Saver) and a pod hold such a lock themselves, and so does each save while
    /// it writes. Locks within one process do not exclude each other.
    pub fn lock(&self) -> Result<FolderLock> {
        let lock = self.prepare()?;
        check_writable(&self.path.join("checkpoint")).map(|()| lock)
    }

    /// Saves `checkpoint` as the newest file and gives its path. Only then are old ones removed.
    pub fn save(&self, checkpoint: &Checkpoint<'_>) -> Result<PathBuf> {
        self.in_turn(|| self.write(checkpoint, Duplicate::Write))
    }

    /// As [`save`](Self::save), but if the newest file holds exactly `checkpoint`, it gives that
    /// file and writes nothing. So copies of one state never push earlier states out.
    pub fn save_if_changed(&self, checkpoint: &Checkpoint<'_>) -> Result<PathBuf> {
        self.in_turn(|| self.write(checkpoint, Duplicate::Skip))
    }

    /// Where the folder is, whatever the working directory.
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Runs `save` while no other thread or process saves in the folder.
    pub(super) fn in_turn(&self, save: impl FnOnce() -> Result<PathBuf>) -> Result<PathBuf> {
        let lock = self.prepare()?;
        let _turn = lock.take_turn();
        save()
    }

    /// Writes the next file. The caller is [in its turn](Self::in_turn).
    pub(super) fn write(
        &self,
        checkpoint: &Checkpoint<'_>,
        duplicate: Duplicate,
    ) -> Result<PathBuf> {
        let mut contents = checkpoint.writer().lay_out()?;
        let files = self.files()?;
        if let Some((_, newest)) = files.first()
            && duplicate == Duplicate::Skip
            && contents.matches(newest)
        {
            return Ok(self.spell(newest));
        }
        let number = files.first().map_or(1, |(number, _)| u128::from(*number) + 1);
        require(number <= u64::MAX.into(), "the next checkpoint's number", number, "a u64")?;
        let extension = if self.compress { format!(".{EXTENSION}") } else { String::new() };
        let path = self.path.join(format!("checkpoint-{number:08}.safetensors{extension}"));
        contents.write(&path)?;
        let (mut kept, damaged) = (1, self.damaged.load_full());
        for (_, old) in &files {
            if kept < self.keep {
                kept += usize::from(!damaged.contains(old));
            } else if !is_foreign(old)
                && let Some(source) = fs::remove_file(old).err().filter(|it| !is_absent(it))
            {
                return Err(Error::io(format!("remove {} after saving", old.display()), source));
            }
        }
        Ok(self.spell(&path))
    }

    /// Loads the newest intact checkpoint, or gives `None` if the folder has none at all.
    ///
    /// Damaged files are skipped and reported. If all are damaged that is an error, and so is a
    /// file that the system or this build cannot read: going on from an older state would lose
    /// work.
    pub fn resume(&self) -> Result<Option<Resumed>> {
        let mut skipped = Vec::new();
        for (_, path) in self.files()? {
            let loaded = Reader::open(&path).and_then(|reader| match reader.is_ours() {
                true => Checkpoint::read(reader),
                false => Err(reader.malformed("it has no checksum, so paceline did not write it")),
            });
            match loaded {
                Ok(checkpoint) => {
                    return Ok(Some(Resumed { checkpoint, path: self.spell(&path), skipped }));
                }
                Err(error) if is_damage(&error) => skipped.push(error),
                Err(error) => return Err(error),
            }
            self.damaged.update(|known| known.iter().chain([&path]).cloned().collect());
        }
        if skipped.is_empty() {
            Ok(None)
        } else {
            Err(CheckpointError::NoneIntact { skipped }.at(&self.path))
        }
    }

    /// The path of `file` as the caller spelled the folder's, while that still leads to it.
    fn spell(&self, file: &Path) -> PathBuf {
        let holds = std::path::absolute(&self.as_given).is_ok_and(|it| it == self.path);
        file.file_name().filter(|_| holds).map_or(file.into(), |name| self.as_given.join(name))
    }

    /// Checks the settings, makes the folder and locks it.
    fn prepare(&self) -> Result<FolderLock> {
        require(self.keep > 0, "keep", self.keep, "at least 1")?;
        require(self.versions > 0, "every_versions", self.versions, "at least 1")?;
        require(!self.interval.is_zero(), "every", self.interval, "a time above zero")?;
        if !self.path.is_dir() {
            fs::create_dir_all(&self.path)
                .and_then(|()| sync_parent(&std::path::absolute(&self.path)?))
                .map_err(|source| Error::io(format!("create {}", self.path.display()), source))?;
        }
        FolderLock::new(&self.path)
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

/// Whether the file is another tool's model that has the name of a checkpoint.
fn is_foreign(path: &Path) -> bool {
    Reader::open(path).is_ok_and(|it| !it.is_ours() && !it.header().tensors.is_empty())
}

fn is_absent(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
}
