//! Saving into a folder in the background.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::folder::{Duplicate, Folder};
use super::lock::FolderLock;
use super::sections::Checkpoint;
use super::warning::warn;
use crate::error::{BoxError, Error, Result};
use crate::params::Store;
use crate::sync::{Background, Deadline, Signal};

/// How often the thread looks at the clock and the version. Being woken by each push instead would
/// cost every pusher a system call.
const LOOK_EVERY: Duration = Duration::from_millis(25);

const NAME: &str = "the saver";

/// Saves a checkpoint unless it has nothing new, and gives the file that holds it.
pub(crate) type WriteFn<'a> = &'a dyn Fn(&Checkpoint<'_>) -> Result<PathBuf>;
type Save = dyn Fn(WriteFn<'_>) -> Result<PathBuf> + Send + Sync;

/// A thread that saves a store into a [`Folder`], from [`Folder::start_saver`].
///
/// It holds the folder's [lock](Folder::lock). A save that has [nothing
/// new](Folder::save_if_changed) adds no file, and gives the newest. A forked child gets
/// [`Error::Forked`].
///
/// After a failed save it tries again when the next one is due, and keeps the error for
/// [`check`](Self::check), [`wait`](Self::wait) or [`finish`](Self::finish). Dropping the saver
/// stops the thread without a last save, and prints an error that nobody took to standard error.
#[must_use = "dropping a saver stops it"]
pub struct Saver {
    // This field drops first, so that the thread has ended before `SaverTask` looks for an
    // unreported failure.
    thread: Background,
    job: Arc<SaverTask>,
}

struct SaverTask {
    folder: Folder,
    store: Store,
    save: Box<Save>,
    _lock: FolderLock,
    /// Locked only to move a result in or out, and never by a pusher.
    news: Mutex<News>,
    ended: Signal,
}

/// What has happened that the owner has not been told.
#[derive(Default)]
struct News {
    saved: Option<PathBuf>,
    /// The first failure: later ones mostly follow from it.
    failure: Option<Error>,
}

impl Folder {
    /// Starts saving `store` in the background, as often as [`every`](Self::every) and
    /// [`every_versions`](Self::every_versions) say.
    pub fn start_saver(&self, store: &Store) -> Result<Saver> {
        self.start_saver_with(store, Ok)
    }

    /// As [`start_saver`](Self::start_saver), with `extend` adding sections to each checkpoint.
    /// If it fails, so does that save, and no file is written.
    pub fn start_saver_with(
        &self,
        store: &Store,
        extend: impl Fn(Checkpoint<'static>) -> Result<Checkpoint<'static>, BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Result<Saver> {
        let theirs = store.clone();
        self.start_saver_by(store, move |write| {
            let extended = extend(Checkpoint::new().store(&theirs));
            write(&extended.map_err(|source| Error::Callback { source })?)
        })
    }

    /// Starts a saver whose checkpoints `save` makes, in the folder's turn, and hands to its
    /// argument.
    pub(crate) fn start_saver_by(
        &self,
        store: &Store,
        save: impl Fn(WriteFn<'_>) -> Result<PathBuf> + Send + Sync + 'static,
    ) -> Result<Saver> {
        let (_lock, folder, store, save) =
            (self.lock()?, self.clone(), store.clone(), Box::new(save));
        let (mut since, mut version) = (folder.clock.now(), store.version());
        let (news, ended) = (Mutex::default(), Signal::new());
        let job = Arc::new(SaverTask { folder, store, save, _lock, news, ended });
        let theirs = job.clone();
        let thread = Background::spawn("saver", move |control| {
            let SaverTask { folder, store, ended, .. } = &*theirs;
            loop {
                control.wait(Deadline::after(LOOK_EVERY.min(folder.interval)), || None::<()>);
                if control.stopping() {
                    return;
                }
                // A restore can take the version back, and the count then runs from there.
                let current = store.version();
                version = version.min(current);
                if current - version >= folder.versions
                    || folder.clock.now() >= since + folder.interval
                {
                    let result = theirs.save();
                    (since, version) = (folder.clock.now(), current);
                    let mut news = theirs.news();
                    match result {
                        Ok(path) => news.saved = Some(path),
                        Err(error) => _ = news.failure.get_or_insert(error),
                    }
                    drop(news);
                    ended.notify();
                }
            }
        })?;
        Ok(Saver { thread, job })
    }
}

impl Saver {
    /// Gives the error of a background save that has failed since the last call, if any has.
    pub fn check(&self) -> Result<()> {
        self.thread.process().require(NAME)?;
        self.job.check()
    }

    /// Waits for a background save that has not been waited for, and gives its file or its error.
    pub fn wait(&self, timeout: Duration) -> Result<PathBuf> {
        self.thread.process().require(NAME)?;
        let news = || {
            let mut news = self.job.news();
            news.failure.take().map(Err).or_else(|| news.saved.take().map(Ok))
        };
        let result = self.job.ended.wait(Deadline::after(timeout), news);
        result.unwrap_or_else(|| Err(Error::timeout("a background save", timeout)))
    }

    /// Stops the thread, saves once more and gives that file. If that succeeds but an earlier save
    /// failed unreported, the file is there and that failure is the result.
    pub fn finish(self) -> Result<PathBuf> {
        self.thread.process().require(NAME)?;
        let Self { thread, job } = self;
        drop(thread);
        let path = job.save()?;
        job.check().map(|()| path)
    }

    /// Stops the thread with no last save, and gives any unreported failure.
    pub(crate) fn stop(self) -> Result<()> {
        self.thread.process().require(NAME)?;
        drop(self.thread);
        self.job.check()
    }
}

impl SaverTask {
    fn save(&self) -> Result<PathBuf> {
        // The version is taken in the folder's turn, so that a later file never holds an earlier
        // one.
        let save = || (self.save)(&|checkpoint| self.folder.write(checkpoint, Duplicate::Skip));
        let saved = catch_unwind(AssertUnwindSafe(|| self.folder.in_turn(save)));
        saved.unwrap_or_else(|panic| Err(Error::panicked(&*panic)))
    }

    fn check(&self) -> Result<()> {
        self.news().failure.take().map_or(Ok(()), Err)
    }

    fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for SaverTask {
    fn drop(&mut self) {
        if let Err(error) = self.check() {
            // Nobody is left to return it to.
            warn(format_args!("a background save failed: {error}"));
        }
    }
}

impl fmt::Debug for Saver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saver").field("folder", &self.job.folder).finish_non_exhaustive()
    }
}
