//! Other tools' models: a single file, or shards with an index.

use std::path::{Path, PathBuf};

use super::index::{Index, is_index};
use super::reader::{Reader, read_error};
use super::store::LoadingStore;
use crate::error::{CheckpointError, Result};
use crate::params::{SavedStore, StoreBuilder};

pub(super) const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub(super) enum Location {
    File(PathBuf),
    Index(PathBuf),
}

/// What to open for `path`, which may be a model's folder.
pub(super) fn locate(path: &Path) -> Result<Location> {
    let file = if path.is_dir() { find_in(path)? } else { path.to_owned() };
    Ok(if is_index(&file) { Location::Index(file) } else { Location::File(file) })
}

/// As in the `transformers` library, a single file comes before an index, unless it is a shard.
fn find_in(folder: &Path) -> Result<PathBuf> {
    let (single, index) = (folder.join(SINGLE_FILE), folder.join(INDEX));
    if single.exists() && !Index::read(&index).is_ok_and(|it| it.names_shard(SINGLE_FILE.as_ref()))
    {
        return Ok(single);
    }
    if index.exists() {
        return Ok(index);
    }
    let entries = folder.read_dir().map_err(|source| read_error(folder, source))?.flatten();
    let ours = entries.filter(|it| it.file_name().to_string_lossy().contains(".safetensors."));
    let mut indices: Vec<_> = ours.map(|it| it.path()).filter(|it| is_index(it)).collect();
    let found = match indices.len() {
        0 => "a folder with no model.safetensors and no model.safetensors.index.json",
        1 => return Ok(indices.remove(0)),
        _ => "a folder with the indices of several variants: name one of them",
    };
    Err(CheckpointError::NotSafetensors { found }.at(folder))
}

/// Every tensor of a file, as a model.
pub(super) fn read(mut reader: Reader<'_>) -> Result<StoreBuilder> {
    let mut model = LoadingStore::model(&mut reader)?;
    reader.fill(model.destinations().collect())?;
    Ok(model.finish())
}

/// The tensors that the index at `path` lists, each from the file that it gives.
pub(super) fn load_shards(path: &Path) -> Result<StoreBuilder> {
    let mut tensors = Vec::new();
    let add = |shard| read(shard).map(|model| tensors.extend(model.tensors));
    Index::read(path)?.for_each_shard(path, add)?;
    Ok(StoreBuilder::from_parts(tensors, SavedStore::default()))
}
