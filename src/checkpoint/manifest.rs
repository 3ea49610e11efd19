//! The manifest: everything in a checkpoint that is not a tensor, as JSON in the metadata.
//!
//! These types are the stored format. They are kept apart from those that they mirror, so that no
//! change in memory can change a file by accident.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::embedding::EmbeddingRecord;
use super::model_state::ModelStateRecord;
use super::records::LedgerRecord;
use super::state::StateRecord;
use super::store::StoreRecord;

pub(super) const KEY: &str = "paceline.manifest";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct Manifest {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) store: Option<StoreRecord>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) states: BTreeMap<String, StateRecord>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) model_states: BTreeMap<String, ModelStateRecord>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) embeddings: BTreeMap<String, EmbeddingRecord>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) ledgers: BTreeMap<String, LedgerRecord>,
}
