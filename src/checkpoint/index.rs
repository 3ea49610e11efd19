//! The index of a sharded model, which says which file each tensor is in.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::header::{check_count, check_len};
use super::reader::{Reader, open_file, read_error, read_up_to};
use super::replace::Replacement;
use crate::error::{CheckpointError, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Index {
    #[serde(default)]
    pub(super) metadata: Value,
    /// Each tensor's file.
    pub(super) weight_map: BTreeMap<String, PathBuf>,
}

/// As in `model.safetensors.index.json`, or `model.safetensors.index.fp16.json` for a variant.
pub(super) fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".index.") && name.ends_with(".json")
}

/// One spelling for `shard` and `./shard`.
pub(super) fn normal(shard: &Path) -> PathBuf {
    shard.components().filter(|part| *part != Component::CurDir).collect()
}

impl Index {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let malformed = |detail: String| CheckpointError::malformed(detail).at(path);
        let (file, len) = open_file(path)?;
        check_len(len).map_err(|cause| cause.at(path))?;
        let bytes = read_up_to(file, len).map_err(|source| read_error(path, source))?;
        let text = match &bytes[..] {
            [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
                return Err(malformed("it is in UTF-16: save it as UTF-8".into()));
            }
            [0xEF, 0xBB, 0xBF, text @ ..] | text => text,
        };
        let index: Self = serde_json::from_slice(text)
            .map_err(|error| malformed(format!("it is no index of shards: {error}")))?;
        check_count(index.weight_map.len()).map_err(|cause| cause.at(path))?;

        // By the names alone, since model caches are folders of links.
        let inside =
            |shard| normal(shard).components().all(|it| matches!(it, Component::Normal(_)));
        match index.weight_map.iter().find(|(_, shard)| !inside(shard)) {
            Some((name, shard)) => Err(malformed(format!(
                "tensor {name:?} is in {shard:?}, outside the index's folder"
            ))),
            None => Ok(index),
        }
    }

    pub(super) fn names_shard(&self, shard: &Path) -> bool {
        self.weight_map.values().any(|it| normal(it) == shard)
    }

    /// Gives `visit` each shard of the index at `path`, showing only the tensors listed for it.
    pub(super) fn for_each_shard(
        &self,
        path: &Path,
        mut visit: impl FnMut(Reader<'static>) -> Result<()>,
    ) -> Result<()> {
        let mut shards = BTreeMap::<PathBuf, Vec<&str>>::new();
        for (name, shard) in &self.weight_map {
            shards.entry(normal(shard)).or_default().push(name);
        }
        let mut earlier = HashSet::new();
        for (shard, listed) in shards {
            let mut reader = Reader::open(&path.with_file_name(shard))?;
            let held: HashSet<String> = reader.names().into_iter().collect();
            if let Some(&name) = listed.iter().find(|name| !held.contains(**name)) {
                let mut detail = format!("tensor {name:?} is not in {:?}", self.weight_map[name]);
                // Then the shards are most likely of two different splits of the model.
                if let Some(twice) = held.iter().filter(|it| earlier.contains(it.as_str())).min() {
                    detail += &format!(", and tensor {twice:?} is in two shards");
                }
                return Err(CheckpointError::malformed(detail).at(path));
            }
            reader.keep_only(|name| listed.binary_search(&name).is_ok());
            earlier.extend(listed);
            visit(reader)?;
        }
        Ok(())
    }

    /// Writes the index to the disk, beside `path`.
    pub(super) fn stage(&self, path: &Path) -> std::io::Result<Replacement> {
        let mut replacement = Replacement::begin(path)?;
        replacement.file.write_all((serde_json::to_string_pretty(self)? + "\n").as_bytes())?;
        replacement.sync().map(|()| replacement)
    }
}
