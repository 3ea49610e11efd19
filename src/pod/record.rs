//! What a pod's checkpoint holds besides the store and the tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::figures::FigureSums;
use super::tables::TableRates;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result, require};
use crate::params::StoreBuilder;
use crate::shards::Progress;

/// The start of the metadata keys that are the pod's own.
const OURS: &str = "pod.";
/// The key of the workers' counts and states.
const WORKERS: &str = "pod.workers";
/// The key of the `PodRecord`, which is left out if it is empty.
const RECORD: &str = "pod.record";

/// The caller's own text, by key.
pub(super) type Metadata = BTreeMap<String, String>;

pub(super) fn check_key(key: &str) -> Result<()> {
    require(!key.starts_with(OURS), "a metadata key", key, "one that does not start with `pod.`")
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct PodRecord {
    /// Whether the hook has still to run on these weights.
    pub(super) hook_due: bool,
    pub(super) tables: BTreeMap<String, TableRates>,
    pub(super) figures: Vec<FigureSums>,
}

/// A run at one moment, apart from the rows of its tables.
#[derive(Clone)]
pub(super) struct Capture {
    pub(super) store: StoreBuilder,
    /// Without a ledger, since the store has it.
    pub(super) workers: Progress,
    pub(super) record: PodRecord,
    pub(super) metadata: Metadata,
}

impl Capture {
    pub(super) fn checkpoint(&self) -> Checkpoint<'static> {
        let Self { store, workers, record, metadata } = self;
        let checkpoint = Checkpoint::new().with_store(store.clone());
        let checkpoint = checkpoint.metadata(WORKERS, workers.to_string());
        let checkpoint = metadata.iter().fold(checkpoint, |it, (key, text)| it.metadata(key, text));
        if !record.hook_due && record.tables.is_empty() && record.figures.is_empty() {
            return checkpoint;
        }
        let record = serde_json::to_string(record).expect("the record's keys are strings");
        // A release that knows no record would resume without the tables or the hook.
        checkpoint.metadata(RECORD, record).format_two()
    }

    /// Takes it out of `checkpoint`, and leaves the tables there.
    pub(super) fn take(checkpoint: &mut Checkpoint<'_>) -> Result<Self> {
        let (store, mut metadata) = (checkpoint.take_store()?, checkpoint.take_all_metadata());
        let workers = metadata.remove(WORKERS).map(|text| text.parse()).transpose()?;
        let record = metadata.remove(RECORD).map(|text| serde_json::from_str(&text)).transpose();
        let unreadable = |error: serde_json::Error| {
            let expected = "one that this release can read: upgrade paceline";
            Error::setting("the checkpoint's `pod.record`", error.to_string(), expected)
        };
        let record = record.map_err(unreadable)?.unwrap_or_default();
        Ok(Self { store, workers: workers.unwrap_or_default(), record, metadata })
    }
}
