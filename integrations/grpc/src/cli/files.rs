//! Where the model comes from, and where it goes.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use paceline::checkpoint::{self, Checkpoint, Export, Folder, FolderLock, Saver};
use paceline::params::{Store, StoreBuilder};

use super::flags::Flags;
use super::output::{Result, say, warn};
use crate::Server;

/// The key of a checkpoint's metadata that holds the hash of the workers' data.
const DATA_HASH: &str = "server.data_hash";

/// The run's destinations, which are checked before it starts.
pub struct Files {
    /// No other process can save there while the lock is held.
    folder: Option<(Folder, FolderLock)>,
    export: Option<Export>,
    exports_averages: bool,
    /// The run's end and an operator's stop take turns under it, so the newer weights are the last.
    exporting: Mutex<()>,
    /// Of the run's data, as a checkpoint or a worker has given it. Every later save holds it.
    data_hash: Arc<OnceLock<u64>>,
}

impl Files {
    pub fn new(flags: &Flags) -> Result<Self> {
        let (export, exports_averages) = (flags.export.export()?, flags.export.averaged());
        let folder = flags.folder().map(|folder| folder.lock().map(|lock| (folder, lock)));
        Ok(Self {
            export,
            exports_averages,
            exporting: Mutex::new(()),
            folder: folder.transpose()?,
            data_hash: Arc::default(),
        })
    }

    /// The newest checkpoint, or else the model.
    pub fn load(&self, flags: &Flags) -> Result<Option<StoreBuilder>> {
        let resumed = self.folder.as_ref().map(|(folder, _)| newest(folder, "resuming from"));
        if let Some(mut saved) = resumed.transpose()?.flatten() {
            if let Ok(hash) = saved.take_metadata(DATA_HASH) {
                let hash =
                    hash.parse().map_err(|_| format!("{DATA_HASH} is {hash:?}, no number"))?;
                self.data_hash.get_or_init(|| hash);
            }
            return Ok(Some(saved.take_store()?));
        }
        let Some(path) = &flags.model else { return Ok(None) };
        let model = match checkpoint::load(path) {
            Err(error) if path.is_dir() => {
                newest(&Folder::new(path), "loading")?.ok_or(error)?.take_store()?
            }
            model => model?,
        };
        Ok(Some(if flags.new_stage { model.new_stage() } else { model }))
    }

    pub fn data_hash(&self) -> Option<u64> {
        self.data_hash.get().copied()
    }

    pub fn note_data_hash(&self, server: &Server) {
        if let Some(hash) = server.data_hash() {
            self.data_hash.get_or_init(|| hash);
        }
    }

    /// Starts the background saves of `store`. One that `is_new` is in no file yet, and would be
    /// lost in an early crash, so it is saved at once.
    pub fn begin(&self, store: &Store, is_new: bool) -> paceline::Result<Option<Saver>> {
        self.export.iter().try_for_each(|export| export.check(&store.snapshot()))?;
        let Some((folder, _)) = &self.folder else { return Ok(None) };
        is_new.then(|| folder.save(&Checkpoint::new().store(store))).transpose()?;
        let hash = self.data_hash.clone();
        folder.start_saver_with(store, move |checkpoint| Ok(with_hash(checkpoint, &hash))).map(Some)
    }

    /// Writes the checkpoint and the export. Neither is skipped because the other fails.
    pub fn write(&self, store: &Store) -> Result<Option<PathBuf>> {
        match (self.save(store), self.export(store)) {
            (Err(first), Err(second)) => Err(format!("{first}; and {second}").into()),
            (saved, exported) => exported.and(saved),
        }
    }

    /// Writes the checkpoint, if there is a folder, and gives its file.
    pub fn save(&self, store: &Store) -> Result<Option<PathBuf>> {
        let Some((folder, _)) = &self.folder else { return Ok(None) };
        let path =
            folder.save_if_changed(&with_hash(Checkpoint::new().store(store), &self.data_hash))?;
        say(format_args!("saved {}", path.display()));
        Ok(Some(path))
    }

    fn export(&self, store: &Store) -> Result<()> {
        let Some(export) = &self.export else { return Ok(()) };
        let _turn = self.exporting.lock().unwrap_or_else(PoisonError::into_inner);
        let snapshot = store.snapshot();
        export.write(&if self.exports_averages {
            snapshot.averaged()
        } else {
            snapshot.clone()
        })?;
        say(format_args!("exported version {}", snapshot.version()));
        Ok(())
    }
}

fn with_hash<'a>(checkpoint: Checkpoint<'a>, hash: &OnceLock<u64>) -> Checkpoint<'a> {
    hash.get().into_iter().fold(checkpoint, |it, hash| it.metadata(DATA_HASH, hash.to_string()))
}

fn newest(folder: &Folder, doing: &str) -> Result<Option<Checkpoint<'static>>> {
    let Some(resumed) = folder.resume()? else { return Ok(None) };
    resumed.skipped.iter().for_each(|error| warn(format_args!("warning: skipped {error}")));
    say(format_args!("{doing} {}", resumed.path.display()));
    Ok(Some(resumed.checkpoint))
}
