//! The section of a `State`.

use serde::{Deserialize, Serialize};

use super::columns::{self, LoadingColumns};
use super::header::{Format, OURS};
use super::optimizer::OptimizerRecord;
use super::reader::Reader;
use super::records::ClipRecord;
use super::writer::Writer;
use crate::error::Result;
use crate::optim::{Packing, State, TensorState, WeightFormat};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StateRecord {
    len: usize,
    steps: u64,
    optimizer: OptimizerRecord,
    clip: Option<ClipRecord>,
    scale: f64,
    #[serde(rename = "strained")]
    extreme: bool,
}

fn column_name(section: &str) -> impl Fn(&str) -> String {
    move |column| format!("{OURS}state.{column}.{section}")
}

pub(super) fn write<'a>(name: &str, state: &'a State, writer: &mut Writer<'a>) -> StateRecord {
    let TensorState { packing, columns, .. } = &state.tensor;
    columns::write(writer, column_name(name), &[packing.len], packing, columns);
    let (optimizer, clip) =
        (OptimizerRecord::new(&packing.optimizer), state.clip.map(ClipRecord::new));
    if optimizer.needs_format_2() || clip.is_some_and(ClipRecord::needs_format_2) {
        writer.format = Format::Two;
    }
    let (steps, extreme) = (state.steps(), state.tensor.is_extreme());
    StateRecord { len: packing.len, steps, optimizer, clip, scale: state.scale, extreme }
}

impl StateRecord {
    pub(super) fn claim(&self, reader: &mut Reader<'_>, name: &str) -> Result<LoadingColumns> {
        let optimizer = self.optimizer.decode().map_err(|error| reader.malformed(error))?;
        let packing = Packing { optimizer, len: self.len, weights: WeightFormat::F32 };
        LoadingColumns::new(reader, column_name(name), &[self.len], packing)
    }

    /// `columns` are those [claimed](Self::claim), once they are read.
    pub(super) fn finish(&self, columns: LoadingColumns) -> Result<State> {
        let tensor = TensorState::loaded(columns.packing, columns.buffer, self.steps, self.extreme);
        let mut state = State::with_tensor(tensor);
        state.set_clip(self.clip.map(ClipRecord::decode).transpose()?)?;
        state.set_gradient_scale(self.scale).map(|()| state)
    }
}
