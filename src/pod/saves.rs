//! A pod's folder of checkpoints.
//!
//! The store's ledger is the position in the data, so a checkpoint needs no worker to pause. Saves
//! and rollbacks take turns under a lock, with the background saver stopped, so the newest file
//! always holds the newest state. Training waits for that lock only at the end of a hook.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::control::{Control, Stage};
use super::gate::Closure;
use super::record::Metadata;
use super::state::{RunState, SavedRun};
use super::warning::WarningKind;
use crate::checkpoint::{Checkpoint, Folder, FolderLock, Saver, WriteFn};
use crate::error::pod::PodError;
use crate::error::{BoxError, Error, Result};
use crate::shards::Progress;

/// The file that a hook keeps as the best. Rotation leaves it alone.
const BEST: &str = "best.safetensors";

pub(super) type ResumeCheck = dyn Fn(&Metadata) -> Result<(), BoxError> + Send + Sync;

/// `Folder::save`, or `Folder::save_if_changed`.
type Method = fn(&Folder, &Checkpoint<'_>) -> Result<PathBuf>;

pub(super) struct Saves {
    folder: Folder,
    state: Arc<RunState>,
    control: Arc<Control>,
    turn: Mutex<SaveTurn>,
}

/// Both are given up at shutdown.
struct SaveTurn {
    saver: Option<Saver>,
    lock: Option<FolderLock>,
}

impl Saves {
    /// Locks the folder, and resumes if it has a checkpoint that `check` accepts. If it has none,
    /// and one is `needed` to roll back to, saves one.
    pub(super) fn open(
        folder: Folder,
        state: Arc<RunState>,
        control: Arc<Control>,
        check: Option<&ResumeCheck>,
        needed: bool,
    ) -> Result<Self> {
        let turn = Mutex::new(SaveTurn { saver: None, lock: Some(folder.lock()?) });
        let mut this = Self { folder, state, control, turn };
        let Self { folder, state, control, .. } = &this;
        if let Some(saved) = this.newest()? {
            let checked = check.map_or(Ok(()), |check| check(&saved.capture.metadata));
            let refused = |error: BoxError| PodError::ResumeRefused { message: error.to_string() };
            checked.map_err(refused)?;
            state.resume(&saved)?.iter().for_each(|it| control.warn(WarningKind::Setting, it));
        } else {
            state.dealer.plan.check(state.store.snapshot().ledger(), &Progress::default())?;
            state.store.resume(None)?;
            needed.then(|| save_by(state, &|it| folder.save(it))).transpose()?;
        }
        let saver = this.start_saver()?;
        this.turn.get_mut().unwrap_or_else(PoisonError::into_inner).saver = Some(saver);
        Ok(this)
    }

    pub(super) fn save(&self, method: Method) -> Result<PathBuf> {
        self.in_turn(|| save_by(&self.state, &|checkpoint| method(&self.folder, checkpoint)))
    }

    /// Saves what a hook has left, so that no rollback or resume goes back to before it. `go_on`
    /// ends the pause, once the run has been captured.
    pub(super) fn save_after_hook(&self, go_on: impl FnOnce()) -> Result<()> {
        self.in_turn(|| {
            let held = self.state.hold_tables(Closure::Saving);
            let checkpoint = self.state.checkpoint(&self.state.capture_live(false));
            go_on();
            held.and_then(|_held| self.folder.save_if_changed(&checkpoint)).map(drop)
        })
    }

    /// Only for a hook, during which nothing changes the weights or the tables.
    pub(super) fn save_as_best(&self) -> Result<PathBuf> {
        let path = self.folder.path().join(BEST);
        self.state.checkpoint(&self.state.capture_live(false)).save(&path).map(|()| path)
    }

    pub(super) fn roll_back(&self) -> Result<()> {
        let (pauses, timeout) = (self.state.pauses.as_ref(), self.state.dealer.rules.take_timeout);
        // Wait for the hook before taking the turn, which the end of a hook needs.
        let _suspension =
            pauses.map(|it| it.suspend(timeout, || self.control.check())).transpose()?;
        self.in_turn(|| self.state.roll_back(&self.newest()?.ok_or(PodError::NoCheckpoint)?))
    }

    /// Turns the failure of a background save into a warning. It waits for no save.
    pub(super) fn collect_failure(&self) {
        if let Ok(turn) = self.turn.try_lock() {
            self.control.warn_of_save(turn.saver.as_ref().map_or(Ok(()), Saver::check));
        }
    }

    /// The newest intact checkpoint, if there is any. It warns of each file that it skips.
    fn newest(&self) -> Result<Option<SavedRun<'_>>> {
        let Some(resumed) = self.folder.resume()? else { return Ok(None) };
        let warn = |skipped: &Error| self.control.warn(WarningKind::Checkpoint, skipped);
        resumed.skipped.iter().for_each(warn);
        self.state.load(resumed.checkpoint).map(Some)
    }

    fn start_saver(&self) -> Result<Saver> {
        let state = self.state.clone();
        self.folder.start_saver_by(&self.state.store, move |write| save_by(&state, write))
    }

    fn in_turn<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.control.warn_of_save(turn.saver.take().map_or(Ok(()), Saver::stop));
        let result = work();
        if self.control.stage() == Stage::ShutDown {
            turn.lock = None;
        } else {
            self.control.warn_of_save(self.start_saver().map(|saver| turn.saver = Some(saver)));
        }
        result
    }
}

fn save_by(state: &RunState, write: WriteFn<'_>) -> Result<PathBuf> {
    let _held = state.hold_tables(Closure::Saving)?;
    write(&state.checkpoint(&state.capture()))
}
