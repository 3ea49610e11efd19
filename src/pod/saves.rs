//! A pod's checkpoints.
//!
//! The store's ledger is the position in the data, so a checkpoint needs no worker to pause. Saves
//! and rollbacks take turns under a lock that training never waits for, with the background saver
//! stopped, so the newest file always holds the newest state.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use super::crew::Crew;
use super::{PodError, Shared, WarningKind};
use crate::checkpoint::{Checkpoint, Folder, Saver};
use crate::error::{Error, Result};
use crate::ledger::Ledger;
use crate::params::{Snapshot, Store};
use crate::shards::{Dealer, Progress};

/// The metadata key of the workers' counts and states.
const WORKERS: &str = "pod.workers";

pub(super) struct Saves {
    folder: Folder,
    store: Store,
    dealer: Arc<Dealer>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    saver: Option<Saver>,
    /// The incarnation and version that the newest file is known to hold, with its workers.
    saved: Option<((u64, u64), Progress)>,
}

impl Saves {
    /// Resumes if there is a checkpoint. If not, and one is `needed` to roll back to, saves one.
    pub(super) fn open(
        folder: Folder,
        store: &Store,
        dealer: &Arc<Dealer>,
        needed: bool,
        crew: &mut Crew,
    ) -> Result<Self> {
        let (store, dealer) = (store.clone(), dealer.clone());
        let saves = Self { folder, store, dealer, state: Mutex::default() };
        // The saver checks the folder's settings, which must come before the store is changed.
        drop(saves.start_saver()?);
        let mut state = State::default();
        match saves.restore(&mut state)? {
            Some(skipped) => skipped.iter().for_each(|it| crew.warn(WarningKind::Checkpoint, it)),
            None => {
                saves.dealer.plan.check(saves.store.snapshot().ledger(), &Progress::default())?;
                needed.then(|| saves.save(&mut state)).transpose()?;
            }
        }
        state.saver = Some(saves.start_saver()?);
        Ok(Self { state: Mutex::new(state), ..saves })
    }

    fn start_saver(&self) -> Result<Saver> {
        let dealer = self.dealer.clone();
        let extend =
            move |it: Checkpoint<'static>| Ok(it.metadata(WORKERS, workers(&dealer).to_string()));
        self.folder.start_saver_with(&self.store, extend)
    }

    fn current(&self) -> ((u64, u64), Progress) {
        let identify = |snapshot: Snapshot| (snapshot.incarnation(), snapshot.version());
        (identify(self.store.snapshot()), workers(&self.dealer))
    }

    fn save(&self, state: &mut State) -> Result<PathBuf> {
        // Read first, so that it never claims more than the file holds.
        let current = self.current();
        let checkpoint = Checkpoint::new().store(&self.store);
        let path = self.folder.save(&checkpoint.metadata(WORKERS, current.1.to_string()))?;
        state.saved = Some(current);
        Ok(path)
    }

    /// Goes back to the newest intact checkpoint, if there is any, and gives the files skipped.
    fn restore(&self, state: &mut State) -> Result<Option<Vec<Error>>> {
        let Some(mut resumed) = self.folder.resume()? else { return Ok(None) };
        let saved = resumed.checkpoint.take_store()?;
        let workers = resumed.checkpoint.take_metadata(WORKERS).ok().map(|text| text.parse());
        let workers = workers.transpose()?.unwrap_or_default();
        self.dealer.plan.check(&saved.saved.ledger, &workers)?;
        let version = saved.saved.version;
        self.store.restore(saved)?;
        self.dealer.restore(&workers);
        state.saved = Some(((self.store.snapshot().incarnation(), version), workers));
        Ok(Some(resumed.skipped))
    }
}

/// The ledger is left out, since the store has it.
fn workers(dealer: &Dealer) -> Progress {
    dealer.save(Ledger::new())
}

impl Shared {
    pub(super) fn save(&self) -> Result<PathBuf> {
        self.in_turn(Saves::save)
    }

    /// Saves, unless there is no folder or the newest file would be the same.
    pub(super) fn save_if_changed(&self) -> Result<()> {
        if self.saves.is_none() {
            return Ok(());
        }
        self.in_turn(|saves, state| {
            let changed = state.saved != Some(saves.current());
            changed.then(|| saves.save(state)).transpose().map(drop)
        })
    }

    pub(super) fn rollback(&self) -> Result<()> {
        let skipped = self.in_turn(Saves::restore)?.ok_or(PodError::NoCheckpoint)?;
        self.refusals.update(|_| Default::default());
        self.amend_crew(|crew| {
            skipped.iter().for_each(|it| crew.warn(WarningKind::Checkpoint, it))
        });
        self.dealer.signal.notify();
        Ok(())
    }

    /// Turns the failure of a background save into a warning. It waits for no save.
    pub(super) fn collect_save_failure(&self) {
        if let Some(Ok(state)) = self.saves.as_ref().map(|saves| saves.state.try_lock()) {
            self.warn_of(state.saver.as_ref().map_or(Ok(()), Saver::check));
        }
    }

    fn in_turn<T>(&self, work: impl FnOnce(&Saves, &mut State) -> Result<T>) -> Result<T> {
        let saves = self.saves.as_ref().ok_or(PodError::NoCheckpoint)?;
        let mut state = saves.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.warn_of(state.saver.take().map_or(Ok(()), Saver::stop));
        let result = work(saves, &mut state);
        if !self.is_shut_down() {
            self.warn_of(saves.start_saver().map(|saver| state.saver = Some(saver)));
        }
        result
    }

    fn warn_of(&self, result: Result<()>) {
        if let Err(error) = result {
            self.amend_crew(|crew| crew.warn(WarningKind::Save, &error));
        }
    }
}
