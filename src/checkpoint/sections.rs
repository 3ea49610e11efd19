//! The `Checkpoint` value: named sections, saved and loaded as one file.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::path::Path;

use super::embedding::{self, LoadingEmbedding};
use super::header::{Format, escape, unescape};
use super::manifest::{self, Manifest};
use super::model::{self, Location};
use super::reader::Reader;
use super::records::LedgerRecord;
use super::store::{self, LoadingStore};
use super::writer::Writer;
use super::{model_state, state};
use crate::error::{CheckpointError, Error, Result};
use crate::ledger::Ledger;
use crate::optim::{ModelState, State};
use crate::params::{Embedding, Store, StoreBuilder};

/// All that a run needs to resume, in sections. Adding one copies no tensor, and replaces any
/// section of the same kind and name.
///
/// ```
/// use paceline::checkpoint::Checkpoint;
/// use paceline::optim::{Adam, State};
/// use paceline::params::Store;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("run.safetensors");
/// let store = Store::builder().tensor("w", [1], [1.0]).build()?;
/// let head = State::new(Adam::new(0.1), 100)?;
/// Checkpoint::new().store(&store).state("head", &head).metadata("seed", "7").save(&path)?;
///
/// let mut loaded = Checkpoint::load(&path)?;
/// let (store, head) = (loaded.take_store()?.build()?, loaded.take_state("head")?);
/// assert_eq!(loaded.take_metadata("seed")?, "7");
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Checkpoint<'a> {
    store: Option<StoreBuilder>,
    states: BTreeMap<String, Section<'a, State>>,
    model_states: BTreeMap<String, Section<'a, ModelState>>,
    embeddings: BTreeMap<String, Embedding>,
    ledgers: BTreeMap<String, Ledger>,
    metadata: BTreeMap<String, String>,
    /// The earliest format that it may be written in.
    format: Format,
}

/// A section that is too large to clone.
#[derive(Debug)]
enum Section<'a, T> {
    Borrowed(&'a T),
    Loaded(T),
}

impl<T> Section<'_, T> {
    fn get(&self) -> &T {
        match self {
            Self::Borrowed(it) => it,
            Self::Loaded(it) => it,
        }
    }

    fn take(sections: &mut BTreeMap<String, Self>, kind: &str, name: &str) -> Result<T> {
        match sections.remove_entry(name) {
            Some((_, Self::Loaded(it))) => Ok(it),
            borrowed => {
                sections.extend(borrowed);
                Err(missing(kind, Some(name)))
            }
        }
    }
}

impl<'a> Checkpoint<'a> {
    /// One with no sections.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the current version of `store`, which this then keeps in memory. Pushes go on.
    pub fn store(self, store: &Store) -> Self {
        store.reserve_spares();
        self.with_store(store.to_builder())
    }

    /// Adds a version that has been captured already.
    pub(crate) fn with_store(self, store: StoreBuilder) -> Self {
        Self { store: Some(store), ..self }
    }

    /// Adds the moments, step count and settings of `state`. Its weights are yours to save.
    pub fn state(mut self, name: impl Into<String>, state: &'a State) -> Self {
        self.states.insert(name.into(), Section::Borrowed(state));
        self
    }

    /// Adds the moments, step counts and settings of all tensors of `state`. Their weights are
    /// yours to save.
    pub fn model_state(mut self, name: impl Into<String>, state: &'a ModelState) -> Self {
        self.model_states.insert(name.into(), Section::Borrowed(state));
        self
    }

    /// Adds the weights, accumulators and settings of `table`. They are read during
    /// [`save`](Self::save), while pushes go on, so the file may hold part of a push.
    pub fn embedding(mut self, name: impl Into<String>, table: &Embedding) -> Self {
        self.embeddings.insert(name.into(), table.clone());
        self
    }

    /// Adds progress that no store records. A store's own ledger is saved with it.
    pub fn ledger(mut self, name: impl Into<String>, ledger: &Ledger) -> Self {
        self.ledgers.insert(name.into(), ledger.clone());
        self
    }

    /// Adds text of your own, under any key.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Keeps a release that reads only format 1 from resuming it.
    pub(crate) fn format_two(self) -> Self {
        Self { format: Format::Two, ..self }
    }

    /// Writes the file atomically and durably: whatever happens, `path` is the old file or the
    /// whole new one. With the feature `zstd`, a name that ends in `.zst` is compressed.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.writer().write(path.as_ref())
    }

    /// Writes to `output` the bytes that [`save`](Self::save) would put in a plain file, and
    /// flushes it. Each embedding table is copied first, since the checksum goes ahead of the data.
    ///
    /// ```
    /// use paceline::checkpoint::Checkpoint;
    /// use paceline::params::Store;
    ///
    /// let store = Store::builder().tensor("w", [1], [1.0]).build()?;
    /// let mut bytes = Vec::new();
    /// Checkpoint::new().store(&store).write_to(&mut bytes)?;
    ///
    /// let copy = Checkpoint::read_from(&bytes[..])?.take_store()?.build()?;
    /// assert_eq!(copy.snapshot().get("w")?, [1.0]);
    /// # Ok::<(), paceline::Error>(())
    /// ```
    pub fn write_to(&self, output: impl Write) -> Result<()> {
        let copies = self.embeddings.iter().map(|(name, it)| Ok((name.clone(), it.deep_copy()?)));
        let copies = copies.collect::<Result<_>>()?;
        self.writer_with(&copies).lay_out()?.write_to(output)
    }

    pub(super) fn writer(&self) -> Writer<'_> {
        self.writer_with(&self.embeddings)
    }

    /// The contents, with `embeddings` in place of this checkpoint's own.
    fn writer_with<'w>(&'w self, embeddings: &'w BTreeMap<String, Embedding>) -> Writer<'w> {
        let (mut writer, mut manifest) = (Writer::default(), Manifest::default());
        writer.format = self.format;
        manifest.store = self.store.as_ref().map(|it| store::write(it, &mut writer));
        for (name, section) in &self.states {
            manifest.states.insert(name.clone(), state::write(name, section.get(), &mut writer));
        }
        for (name, section) in &self.model_states {
            let record = model_state::write(name, section.get(), &mut writer);
            manifest.model_states.insert(name.clone(), record);
        }
        for (name, table) in embeddings {
            manifest.embeddings.insert(name.clone(), embedding::write(name, table, &mut writer));
        }
        for (name, ledger) in &self.ledgers {
            manifest.ledgers.insert(name.clone(), LedgerRecord::new(ledger));
        }
        writer.metadata.extend(self.metadata.iter().map(|(key, it)| (escape(key), it.clone())));
        let manifest = serde_json::to_string(&manifest).expect("the manifest's keys are strings");
        writer.metadata.insert(manifest::KEY.into(), manifest);
        writer
    }

    /// Reads a checkpoint, or anyone's model as a store section.
    ///
    /// `path` is a safetensors file, an index of shards, or a folder that holds one index or a
    /// `model.safetensors`. Floats of any precision become `f32`; integers and booleans become
    /// frozen tensors. Non-finite values are refused later, by
    /// [`build`](StoreBuilder::build), so that their tensors can be frozen first.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        match model::locate(path.as_ref())? {
            Location::File(path) => Self::read(Reader::open(&path)?),
            Location::Index(path) => {
                Ok(Self { store: Some(model::load_shards(&path)?), ..Self::default() })
            }
        }
    }

    /// As [`load`](Self::load), for the bytes of one file. It reads `input` to its end, which must
    /// be the checkpoint's. Errors have `<stream>` for a path.
    ///
    /// A stream has no length to check the header against, so memory for the tensors that the
    /// header describes is reserved before their data arrives.
    pub fn read_from(input: impl Read) -> Result<Self> {
        Self::read(Reader::from_stream(input)?)
    }

    /// Takes the store out, to be given any new settings and built.
    pub fn take_store(&mut self) -> Result<StoreBuilder> {
        self.store.take().ok_or_else(|| missing("store", None))
    }

    /// Takes out a state that was loaded.
    pub fn take_state(&mut self, name: &str) -> Result<State> {
        Section::take(&mut self.states, "loaded state", name)
    }

    /// Takes out a model's state that was loaded.
    pub fn take_model_state(&mut self, name: &str) -> Result<ModelState> {
        Section::take(&mut self.model_states, "loaded model state", name)
    }

    /// Takes an embedding table out.
    pub fn take_embedding(&mut self, name: &str) -> Result<Embedding> {
        self.embeddings.remove(name).ok_or_else(|| missing("embedding", Some(name)))
    }

    /// Takes a ledger out.
    pub fn take_ledger(&mut self, name: &str) -> Result<Ledger> {
        self.ledgers.remove(name).ok_or_else(|| missing("ledger", Some(name)))
    }

    /// Takes a value of the metadata out. A model file's own metadata is here too.
    pub fn take_metadata(&mut self, key: &str) -> Result<String> {
        self.metadata.remove(key).ok_or_else(|| missing("metadata", Some(key)))
    }

    pub(crate) fn take_all_metadata(&mut self) -> BTreeMap<String, String> {
        std::mem::take(&mut self.metadata)
    }

    pub(super) fn read(mut reader: Reader<'_>) -> Result<Self> {
        let mut metadata = reader.take_metadata();
        let Some(manifest) = metadata.get(manifest::KEY).filter(|_| reader.is_ours()) else {
            return Ok(Self { store: Some(model::read(reader)?), metadata, ..Self::default() });
        };
        // The manifest has passed the header's checksum, so it is as some release wrote it.
        let manifest: Manifest = serde_json::from_str(manifest).map_err(|error| {
            let detail =
                format!("this release cannot read its manifest ({error}): upgrade paceline");
            reader.error(CheckpointError::Unsupported { detail })
        })?;
        let history = metadata.remove(super::settings::KEY);
        let mut this = Self { format: reader.header().format, ..Self::default() };
        while let Some((key, value)) = metadata.pop_first() {
            this.metadata.extend(unescape(&key).map(|key| (key.to_owned(), value)));
        }
        for (name, record) in manifest.ledgers {
            this.ledgers.insert(name, record.decode().map_err(|error| reader.malformed(error))?);
        }

        let store = manifest.store.map(|it| LoadingStore::new(&mut reader, it, history));
        let mut store = store.transpose()?;
        let mut states = Vec::new();
        for (name, record) in manifest.states {
            states.push((record.claim(&mut reader, &name)?, record, name));
        }
        let mut models = Vec::new();
        for (name, record) in manifest.model_states {
            models.push((record.claim(&mut reader, &name)?, record, name));
        }
        let mut tables = Vec::new();
        for (name, record) in manifest.embeddings {
            tables.push((LoadingEmbedding::new(&mut reader, &name, &record)?, name));
        }
        let mut destinations = Vec::new();
        destinations.extend(store.iter_mut().flat_map(LoadingStore::destinations));
        let columns = states.iter_mut().map(|it| &mut it.0);
        let columns = columns.chain(models.iter_mut().flat_map(|it| &mut it.0));
        destinations.extend(columns.flat_map(|it| it.destinations()));
        destinations.extend(tables.iter_mut().flat_map(|(table, _)| table.destinations()));
        reader.fill(destinations)?;

        this.store = store.map(LoadingStore::finish);
        for (columns, record, name) in states {
            let state = record.finish(columns).map_err(|error| reader.malformed(error))?;
            this.states.insert(name, Section::Loaded(state));
        }
        for (columns, record, name) in models {
            let state = record.finish(columns).map_err(|error| reader.malformed(error))?;
            this.model_states.insert(name, Section::Loaded(state));
        }
        for (table, name) in tables {
            let table = table.finish(&reader, &name)?;
            this.embeddings.insert(name, table);
        }
        Ok(this)
    }
}

fn missing(kind: &str, name: Option<&str>) -> Error {
    Error::MissingSection { section: name.map_or(kind.into(), |name| format!("{kind} {name:?}")) }
}
