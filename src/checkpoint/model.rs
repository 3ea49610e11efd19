//! Other tools' models: a single file, or shards with an index.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::header::{check_count, check_len};
use super::reader::{Reader, open_file, read_error, read_up_to};
use super::store::LoadingStore;
use crate::error::{CheckpointError, Result};
use crate::params::{Saved, StoreBuilder};

pub(super) enum Location {
    File(PathBuf),
    Index(PathBuf),
}

/// What to open for `path`, which may be a model's folder.
pub(super) fn locate(path: &Path) -> Result<Location> {
    let mut file = path.to_owned();
    if path.is_dir() {
        let names = ["model.safetensors", "model.safetensors.index.json"];
        let found = "a folder with no model.safetensors and no model.safetensors.index.json";
        let inside = names.into_iter().map(|name| path.join(name)).find(|file| file.exists());
        file = inside.ok_or_else(|| CheckpointError::NotSafetensors { found }.at(path))?;
    }
    let is_index = file.as_os_str().as_encoded_bytes().ends_with(b".index.json");
    Ok(if is_index { Location::Index(file) } else { Location::File(file) })
}

/// Every tensor of a file, as a model.
pub(super) fn read(mut reader: Reader) -> Result<StoreBuilder> {
    let mut model = LoadingStore::model(&mut reader)?;
    reader.fill(model.destinations().collect())?;
    Ok(model.finish())
}

#[derive(Deserialize)]
struct Index {
    /// Each tensor's file.
    weight_map: BTreeMap<String, PathBuf>,
}

pub(super) fn load_shards(path: &Path) -> Result<StoreBuilder> {
    let malformed = |detail: String| CheckpointError::malformed(detail).at(path);
    let (file, len) = open_file(path)?;
    check_len(len).map_err(|cause| cause.at(path))?;
    let text = read_up_to(file, len).map_err(|source| read_error(path, source))?;
    let Index { weight_map } = serde_json::from_slice(&text)
        .map_err(|error| malformed(format!("it is no index of shards: {error}")))?;

    // By the names alone, since model caches are folders of links.
    let inside = |shard: &Path| {
        shard.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
    };
    if let Some((name, shard)) = weight_map.iter().find(|(_, shard)| !inside(shard)) {
        return Err(malformed(format!(
            "tensor {name:?} is in {shard:?}, outside the index's folder"
        )));
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let shards: BTreeSet<_> = weight_map.values().map(|it| Path::new(".").join(it)).collect();

    let (mut tensors, mut names) = (Vec::new(), HashSet::new());
    for shard in shards {
        let reader = Reader::open(&folder.join(shard).components().collect::<PathBuf>())?;
        if let Some(name) = reader.names().into_iter().find(|name| !names.insert(name.clone())) {
            return Err(malformed(format!("tensor {name:?} is in two shards")));
        }
        check_count(names.len()).map_err(|cause| cause.at(path))?;
        tensors.extend(read(reader)?.tensors);
    }
    match weight_map.iter().find(|(name, _)| !names.contains(*name)) {
        Some((name, shard)) => Err(malformed(format!("tensor {name:?} is not in {shard:?}"))),
        None => Ok(StoreBuilder::from_parts(tensors, Saved::default())),
    }
}
