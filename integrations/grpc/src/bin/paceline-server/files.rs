//! Where the model comes from, and where it goes.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use clap::{Args, ValueEnum};
use paceline::checkpoint::{self, Checkpoint, Export, Folder, FolderLock, Precision, Saver};
use paceline::optim::Optimizer;
use paceline::params::{Store, StoreBuilder};
use paceline_grpc::Server;

use crate::flags::Flags;
use crate::{Result, say, warn};

/// The key of a checkpoint's metadata that holds the hash of the workers' data.
const DATA_HASH: &str = "server.data_hash";

#[derive(Debug, Args)]
pub struct ExportFlags {
    /// Write the weights alone to this file or folder, when the run finishes and at exit
    #[arg(long, value_name = "PATH")]
    export: Option<PathBuf>,

    /// Export in the types, and to a folder in the shards, of this model
    #[arg(long, value_name = "PATH", requires = "export")]
    export_like: Option<PathBuf>,

    /// Export every float in this type [default: as --export-like has it, or f32]
    #[arg(long, value_name = "TYPE", value_enum, requires = "export")]
    export_precision: Option<FloatType>,

    /// Export a tensor under a second name too, as a tied head needs. It may be given several times
    #[arg(long, num_args = 2, value_names = ["ALIAS", "TENSOR"], requires = "export")]
    export_tie: Vec<String>,

    /// Export the moving averages that --average-decay keeps, in place of the weights
    #[arg(long, requires = "export")]
    export_averaged: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FloatType {
    F32,
    Bf16,
    F16,
}

impl ExportFlags {
    /// Refuses to export averages that none of `optimizers` keeps.
    pub fn check(&self, optimizers: impl IntoIterator<Item = Optimizer>) -> Result<()> {
        let is_kept = optimizers.into_iter().any(|it| it.average_decay().is_some());
        if self.export_averaged && !is_kept {
            return Err(
                "--export-averaged needs --average-decay, or a checkpoint that has it".into()
            );
        }
        Ok(())
    }

    fn export(&self) -> paceline::Result<Option<Export>> {
        let Some(path) = &self.export else { return Ok(None) };
        let export = self.export_like.iter().try_fold(Export::new(path)?, Export::like)?;
        let export =
            self.export_tie.chunks_exact(2).fold(export, |it, tie| it.tie(&tie[0], &tie[1]));
        Ok(Some(match self.export_precision {
            None => export,
            Some(FloatType::F32) => export.precision(Precision::F32),
            Some(FloatType::Bf16) => export.precision(Precision::Bf16),
            Some(FloatType::F16) => export.precision(Precision::F16),
        }))
    }
}

/// The run's destinations, which are checked before it starts.
pub struct Files {
    /// No other process can save there while the lock is held.
    folder: Option<(Folder, FolderLock)>,
    export: Option<Export>,
    exports_averages: bool,
    /// Of the run's data, as a checkpoint or a worker has given it. Every later save holds it.
    data_hash: Arc<OnceLock<u64>>,
}

impl Files {
    pub fn new(flags: &Flags) -> Result<Self> {
        let (export, exports_averages) = (flags.export.export()?, flags.export.export_averaged);
        let folder = flags.folder().map(|folder| folder.lock().map(|lock| (folder, lock)));
        Ok(Self {
            export,
            exports_averages,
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
    pub fn write(&self, store: &Store) -> Result<()> {
        let saved = self.folder.iter().try_for_each(|(folder, _)| {
            let checkpoint = with_hash(Checkpoint::new().store(store), &self.data_hash);
            folder
                .save_if_changed(&checkpoint)
                .map(|path| say(format_args!("saved {}", path.display())))
        });
        let exported = self.export.iter().try_for_each(|export| {
            let snapshot = store.snapshot();
            let snapshot = if self.exports_averages { snapshot.averaged() } else { snapshot };
            export
                .write(&snapshot)
                .map(|()| say(format_args!("exported version {}", snapshot.version())))
        });
        match (saved, exported) {
            (Err(first), Err(second)) => Err(format!("{first}; and {second}").into()),
            (saved, exported) => Ok(saved.and(exported)?),
        }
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
