//! The section of a `ModelState`. Format 2.

use serde::{Deserialize, Serialize};

use super::columns::{self, LoadingColumns};
use super::header::{Format, OURS};
use super::optimizer::OptimizerRecord;
use super::reader::Reader;
use super::records::ClipRecord;
use super::writer::Writer;
use crate::error::Result;
use crate::optim::{ModelState, Packing, TensorState, WeightFormat};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ModelStateRecord {
    groups: Vec<OptimizerRecord>,
    tensors: Vec<TensorRecord>,
    clip: Option<ClipRecord>,
    scale: f64,
    guarded: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct TensorRecord {
    name: String,
    len: usize,
    #[serde(with = "WeightsRecord")]
    weights: WeightFormat,
    group: usize,
    steps: u64,
    #[serde(rename = "strained")]
    extreme: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "WeightFormat", rename_all = "snake_case")]
enum WeightsRecord {
    F32,
    Bf16,
    Bf16WithMaster,
    F16WithMaster,
}

/// By the tensor's position: two names with dots in them could be joined in more than one way.
fn column_name(section: &str, tensor: usize) -> impl Fn(&str) -> String {
    move |column| format!("{OURS}model_state.{tensor}.{column}.{section}")
}

pub(super) fn write<'a>(
    name: &str,
    state: &'a ModelState,
    writer: &mut Writer<'a>,
) -> ModelStateRecord {
    writer.format = Format::Two;
    let tensors = state.tensors.iter().enumerate().map(|(at, tensor)| {
        let TensorState { packing, columns, .. } = &tensor.state;
        columns::write(writer, column_name(name, at), &[packing.len], packing, columns);
        TensorRecord {
            name: tensor.name.clone(),
            len: packing.len,
            weights: packing.weights,
            group: tensor.group,
            steps: tensor.state.steps(),
            extreme: tensor.state.is_extreme(),
        }
    });
    ModelStateRecord {
        groups: state.groups().iter().map(OptimizerRecord::new).collect(),
        tensors: tensors.collect(),
        clip: state.clip().map(ClipRecord::new),
        scale: state.gradient_scale(),
        guarded: state.is_guarded(),
    }
}

impl ModelStateRecord {
    pub(super) fn claim(&self, reader: &mut Reader<'_>, name: &str) -> Result<Vec<LoadingColumns>> {
        let claim = |(at, tensor): (usize, &TensorRecord)| {
            let TensorRecord { len, weights, group, .. } = *tensor;
            let unknown =
                || reader.malformed(format!("tensor {:?} has no valid group", tensor.name));
            let optimizer = self.groups.get(group).ok_or_else(unknown)?.decode();
            let optimizer = optimizer.map_err(|error| reader.malformed(error))?;
            LoadingColumns::new(
                reader,
                column_name(name, at),
                &[len],
                Packing { optimizer, len, weights },
            )
        };
        self.tensors.iter().enumerate().map(claim).collect()
    }

    /// `columns` are those [claimed](Self::claim), once they are read.
    pub(super) fn finish(self, columns: Vec<LoadingColumns>) -> Result<ModelState> {
        let mut state = ModelState::new();
        for group in self.groups {
            state.add_group(group.decode()?)?;
        }
        for (tensor, LoadingColumns { packing, buffer, .. }) in
            self.tensors.into_iter().zip(columns)
        {
            let loaded = TensorState::loaded(packing, buffer, tensor.steps, tensor.extreme);
            state.insert(tensor.name, tensor.group, loaded)?;
        }
        state.set_clip(self.clip.map(ClipRecord::decode).transpose()?)?;
        state.set_guarded(self.guarded);
        state.set_gradient_scale(self.scale).map(|()| state)
    }
}
