//! Weights alone, as other tools expect them.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use safetensors::Dtype;

use super::convert::{OnOverflow, emit_as};
use super::header::{METADATA, OURS};
use super::index::{Index, is_index, normal};
use super::model::{Location, SINGLE_FILE, locate};
use super::reader::Reader;
use super::store::dtype;
use super::writer::{Writer, check_writable, write_error};
use crate::error::{Error, Result, require};
use crate::params::{DataType, Snapshot, TensorInfo};

/// The type in which floats are exported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Single precision: exact.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE 754 half precision.
    F16,
}

/// Writes the weights alone, under their own names, as PyTorch's `load_state_dict` takes them.
pub fn export(snapshot: &Snapshot, path: impl AsRef<Path>) -> Result<()> {
    export_as(snapshot, path, Precision::F32)
}

/// As [`export`], with floats rounded to `precision`. Integers and booleans stay as they are.
///
/// A trained weight that is too large for the precision is an error. In a frozen tensor, such as an
/// attention mask, it becomes an infinity, and a warning on standard error names the tensor. An
/// [`Export`] refuses both.
pub fn export_as(snapshot: &Snapshot, path: impl AsRef<Path>, precision: Precision) -> Result<()> {
    let export = Export::unchecked(ExportTarget::File(path.as_ref().into())).precision(precision);
    Export { on_frozen_overflow: OnOverflow::Warn, ..export }.write(snapshot)
}

/// Where and how weights are exported. Make it before training, so that a bad destination is
/// refused then. A finite value that is too large for its type is an error.
///
/// ```
/// use paceline::checkpoint::{self, Export, Precision};
/// use paceline::params::Store;
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let (model, tuned) = (folder.path().join("model"), folder.path().join("tuned"));
/// # let store = Store::builder().tensor("wte.weight", [2], [1.0, 2.0]).build()?;
/// # Export::new(&model)?.precision(Precision::Bf16).write(&store.snapshot())?;
/// let store = checkpoint::load(&model)?.build()?;
/// let export = Export::new(&tuned)?.like(&model)?.tie("lm_head.weight", "wte.weight");
/// export.check(&store.snapshot())?;
/// // Train, and then:
/// export.write(&store.snapshot())?;
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Export {
    destination: ExportTarget,
    precision: Option<Precision>,
    original: Original,
    /// Each second name, with the tensor that it stands for.
    ties: BTreeMap<String, String>,
    on_frozen_overflow: OnOverflow,
}

#[derive(Clone, Debug)]
enum ExportTarget {
    File(PathBuf),
    Folder(PathBuf),
}

/// How the model came.
#[derive(Clone, Debug, Default)]
struct Original {
    /// Of its one file, or of its index.
    file_name: Option<PathBuf>,
    index: Option<Index>,
    types: HashMap<String, Dtype>,
    metadata: BTreeMap<String, String>,
}

/// A tensor to be written.
struct ExportEntry<'a> {
    name: &'a str,
    tensor: &'a TensorInfo,
    dtype: Dtype,
}

impl Export {
    /// An export to the file `path`, or into it if it is a folder. It is refused unless this
    /// process can write there now, and stays there wherever the working directory moves.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref();
        require(!is_index(given), "an export's path", given, "the index's folder, or a file")?;
        let path = std::path::absolute(given).map_err(|source| write_error(given, source))?;
        let destination =
            if path.is_dir() { ExportTarget::Folder(path) } else { ExportTarget::File(path) };
        let this = Self::unchecked(destination);
        check_writable(&this.main_file()).map(|()| this)
    }

    fn unchecked(destination: ExportTarget) -> Self {
        let (precision, original, ties) = Default::default();
        Self { destination, precision, original, ties, on_frozen_overflow: OnOverflow::Refuse }
    }

    /// Rounds every float to `precision`, whatever [`like`](Self::like) says. Default: `F32`.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision: Some(precision), ..self }
    }

    /// Gives each tensor the type that it has in `model`, a path that [`load`](super::load) takes,
    /// and keeps that model's metadata. A folder also gets the same file names, shards and index.
    /// A tensor that `model` lacks is `F32`, in the last shard.
    ///
    /// It reads the headers now, so `model` may be the destination itself.
    pub fn like(self, model: impl AsRef<Path>) -> Result<Self> {
        let mut original = Original::default();
        let mut add = |mut reader: Reader<'_>| {
            original.metadata.extend(reader.take_metadata());
            for name in reader.names() {
                let dtype = reader.claim(&name)?.dtype;
                original.types.insert(name, dtype);
            }
            Ok(())
        };
        let path = match locate(model.as_ref())? {
            Location::File(path) => add(Reader::open(&path)?).map(|()| path)?,
            Location::Index(path) => {
                let index = Index::read(&path)?;
                index.for_each_shard(&path, add)?;
                original.index = Some(index);
                path
            }
        };
        original.metadata.retain(|key, _| !key.starts_with(OURS));
        original.file_name = path.file_name().map(PathBuf::from);
        let this = Self { original, ..self };
        this.refuse_rival().map(|()| this)
    }

    /// Also writes `tensor` under the name `alias`. A file holds tied tensors, such as a language
    /// model's head and embedding, only once, and a strict `load_state_dict` wants both names.
    pub fn tie(mut self, alias: impl Into<String>, tensor: impl Into<String>) -> Self {
        self.ties.insert(alias.into(), tensor.into());
        self
    }

    /// Refuses ties and names that [`write`](Self::write) would refuse, and writes nothing.
    pub fn check(&self, snapshot: &Snapshot) -> Result<()> {
        self.entries(snapshot).map(drop)
    }

    /// Writes the weights of `snapshot`. No file is replaced until all are on the disk.
    pub fn write(&self, snapshot: &Snapshot) -> Result<()> {
        let (entries, main_file) = (self.entries(snapshot)?, self.main_file());
        let Some((folder, original)) = self.sharded() else {
            return self.writer(snapshot, &entries)?.write(&main_file);
        };
        self.refuse_rival()?;
        let (mut shards, mut weight_map, mut bytes) = (BTreeMap::new(), BTreeMap::new(), 0);
        let last = original.weight_map.values().map(|it| normal(it)).max();
        let last = last.unwrap_or(SINGLE_FILE.into());
        for entry in entries {
            let listed = |name| original.weight_map.get(name);
            let shard = listed(entry.name).or(listed(entry.tensor.name())).unwrap_or(&last);
            weight_map.insert(entry.name.to_owned(), shard.clone());
            bytes += entry.tensor.elements() * (entry.dtype.bitsize() / 8);
            shards.entry(folder.join(normal(shard))).or_insert_with(Vec::new).push(entry);
        }
        let mut metadata = original.metadata.as_object().cloned().unwrap_or_default();
        metadata.insert("total_size".into(), bytes.into());
        let index = Index { metadata: metadata.into(), weight_map };

        let mut staged = Vec::new();
        for (path, entries) in &shards {
            std::fs::create_dir_all(path.parent().unwrap_or(folder))
                .map_err(|source| write_error(path, source))?;
            staged.push((path, self.writer(snapshot, entries)?.lay_out()?.stage(path)?));
        }
        let index = index.stage(&main_file).map_err(|source| write_error(&main_file, source))?;
        staged.push((&main_file, index));
        staged
            .into_iter()
            .try_for_each(|(path, it)| it.commit().map_err(|it| write_error(path, it)))
    }

    /// The one file, or the index.
    fn main_file(&self) -> PathBuf {
        match &self.destination {
            ExportTarget::File(path) => path.clone(),
            ExportTarget::Folder(folder) => {
                folder.join(self.original.file_name.as_deref().unwrap_or(SINGLE_FILE.as_ref()))
            }
        }
    }

    fn sharded(&self) -> Option<(&Path, &Index)> {
        match &self.destination {
            ExportTarget::File(_) => None,
            ExportTarget::Folder(folder) => Some((folder, self.original.index.as_ref()?)),
        }
    }

    /// Refuses shards beside a single file, which loaders would open in their place.
    fn refuse_rival(&self) -> Result<()> {
        let Some((folder, index)) = self.sharded() else { return Ok(()) };
        let hidden = self.main_file().ends_with(format!("{SINGLE_FILE}.index.json"))
            && folder.join(SINGLE_FILE).exists()
            && !index.names_shard(SINGLE_FILE.as_ref());
        let expected =
            "one with no model.safetensors, which would be loaded in place of the shards";
        require(!hidden, "an export's folder", folder, expected)
    }

    fn entries<'a>(&'a self, snapshot: &'a Snapshot) -> Result<Vec<ExportEntry<'a>>> {
        let mut named: Vec<_> = snapshot.tensors().iter().map(|it| (it.name(), it)).collect();
        for (alias, tensor) in &self.ties {
            if snapshot.info(alias).is_ok() {
                return Err(Error::DuplicateName { what: "tied tensor", name: alias.clone() });
            }
            named.push((alias, snapshot.info(tensor)?));
        }
        let entry = |(name, tensor)| {
            let expected = "one that safetensors does not reserve";
            require(name != METADATA, "a tensor's name", name, expected)?;
            Ok(ExportEntry { name, tensor, dtype: self.dtype(name, tensor) })
        };
        named.into_iter().map(entry).collect()
    }

    fn dtype(&self, name: &str, tensor: &TensorInfo) -> Dtype {
        let types = &self.original.types;
        match (self.precision, types.get(name).or(types.get(tensor.name()))) {
            _ if tensor.data_type() != DataType::F32 => dtype(tensor.data_type()),
            (Some(Precision::Bf16), _) => Dtype::BF16,
            (Some(Precision::F16), _) => Dtype::F16,
            (None, Some(&original @ (Dtype::BF16 | Dtype::F16 | Dtype::F64))) => original,
            _ => Dtype::F32,
        }
    }

    fn writer<'a>(
        &self,
        snapshot: &'a Snapshot,
        entries: &[ExportEntry<'a>],
    ) -> Result<Writer<'a>> {
        let mut writer = Writer::default();
        writer.metadata = self.original.metadata.clone();
        // The `transformers` library looks for this.
        writer.metadata.entry("format".into()).or_insert("pt".into());
        for &ExportEntry { name, tensor, dtype: exported } in entries {
            if exported == dtype(tensor.data_type()) {
                let bytes = snapshot.tensor_bytes(tensor.id())?;
                writer.bytes(name.into(), exported, tensor.shape(), bytes);
            } else {
                let values = (name, snapshot.get(tensor.id())?);
                let on_overflow =
                    if tensor.is_frozen() { self.on_frozen_overflow } else { OnOverflow::Refuse };
                writer.stream(name.into(), exported, tensor.shape(), move |emit| {
                    emit_as(exported, values, on_overflow, emit)
                });
            }
        }
        Ok(writer)
    }
}
