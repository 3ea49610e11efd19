//! A store's section, and the tensors of a model file, which load as one.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::columns::{self, LoadingColumns};
use super::header::{Format, OURS, escape};
use super::optimizer::OptimizerRecord;
use super::reader::{Destination, Reader, TensorClaim};
use super::records::{ClipRecord, LedgerRecord, ScheduleRecord};
use super::settings::{self, Encoded, HistoryRecord};
use super::writer::Writer;
use crate::error::{CheckpointError, Result, require};
use crate::optim::{Optimizer, Packing};
use crate::params::{DataType, Freezing, SavedStore, Settings, StoreBuilder, TensorDraft, Trained};
use crate::simd::Buffer;
use crate::sync::Arc;

const TYPES: [(DataType, Dtype); 10] = [
    (DataType::F32, Dtype::F32),
    (DataType::Bool, Dtype::BOOL),
    (DataType::U8, Dtype::U8),
    (DataType::I8, Dtype::I8),
    (DataType::U16, Dtype::U16),
    (DataType::I16, Dtype::I16),
    (DataType::U32, Dtype::U32),
    (DataType::I32, Dtype::I32),
    (DataType::U64, Dtype::U64),
    (DataType::I64, Dtype::I64),
];

pub(super) fn dtype(data_type: DataType) -> Dtype {
    TYPES.iter().find(|pair| pair.0 == data_type).expect("every type is listed").1
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StoreRecord {
    version: u64,
    groups: Vec<OptimizerRecord>,
    rate: Option<f64>,
    clip: Option<ClipRecord>,
    schedule: ScheduleRecord,
    ledger: LedgerRecord,
    /// Each tensor's name, its group if it has one, and its steps if it has optimizer state.
    tensors: Vec<(String, Option<usize>, Option<u64>)>,
    /// The positions of the tensors that are frozen although they have a group. Format 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    frozen: Vec<usize>,
    /// The positions of the tensors that have averaged weights. Format 2.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    averaged: Vec<usize>,
}

const AVERAGE: &str = "average";

fn column_name(tensor: &str) -> impl Fn(&str) -> String {
    move |column| format!("{OURS}{column}.{tensor}")
}

pub(super) fn write<'a>(store: &'a StoreBuilder, writer: &mut Writer<'a>) -> StoreRecord {
    let (mut tensors, mut averaged) = (Vec::with_capacity(store.tensors.len()), Vec::new());
    for tensor @ TensorDraft { name, shape, trained, .. } in &store.tensors {
        writer.bytes(escape(name), dtype(tensor.data_type), shape, tensor.bytes());
        if let Some(Trained { optimizer, moments: Some(moments), .. }) = trained {
            let packing = Packing::without_average(optimizer, tensor.elements());
            columns::write(writer, column_name(name), shape, &packing, moments);
        }
        if let Some(Trained { average: Some(average), .. }) = trained {
            writer.floats(column_name(name)(AVERAGE), shape, average);
            averaged.push(tensors.len());
        }
        tensors.push((name.to_string(), tensor.group, trained.as_ref().map(|it| it.steps)));
    }
    let SavedStore { version, ledger, settings: Settings { clip, schedule, .. }, .. } =
        &store.saved;
    let Encoded { groups, rate, history } = settings::encode(&store.saved, &store.tensors);
    writer.metadata.extend(history.map(|history| (settings::KEY.into(), history)));
    let record = StoreRecord {
        version: *version,
        groups,
        rate,
        clip: clip.current.map(ClipRecord::new),
        schedule: ScheduleRecord::new(&schedule.current),
        ledger: LedgerRecord::new(ledger),
        frozen: (0..tensors.len()).filter(|&at| store.tensors[at].freezing.paused).collect(),
        averaged,
        tensors,
    };
    if record.needs_format_2() {
        writer.format = Format::Two;
    }
    record
}

/// A store whose tensors are claimed and allocated, and still to be read.
pub(super) struct LoadingStore {
    tensors: Vec<LoadingTensor>,
    saved: SavedStore,
}

struct LoadingTensor {
    name: String,
    claim: TensorClaim,
    data_type: DataType,
    values: Buffer,
    group: Option<usize>,
    freezing: Freezing,
    trained: Option<(Optimizer, u64, LoadingColumns)>,
    average: Option<(TensorClaim, Buffer)>,
}

impl LoadingStore {
    /// All tensors of a model file. Floats are in the default group, and the rest are frozen.
    pub(super) fn model(reader: &mut Reader<'_>) -> Result<Self> {
        let names = reader.names().into_iter();
        let tensors = names.map(|name| LoadingTensor::new(reader, &name.clone(), name));
        Ok(Self { tensors: tensors.collect::<Result<_>>()?, saved: SavedStore::default() })
    }

    /// `history` is the value of [`settings::KEY`], if the file has one.
    pub(super) fn new(
        reader: &mut Reader<'_>,
        record: StoreRecord,
        history: Option<String>,
    ) -> Result<Self> {
        let history = history.map(|it| serde_json::from_str::<HistoryRecord>(&it)).transpose();
        let history = history.map_err(|error| reader.malformed(error))?.unwrap_or_default();
        let saved = record.saved(&history).map_err(|error| reader.malformed(error))?;
        let mut tensors = Vec::with_capacity(record.tensors.len());
        for (name, group, steps) in record.tensors {
            let mut tensor = LoadingTensor::new(reader, &escape(&name), name)?;
            let optimizer = group.and_then(|group| saved.settings.groups.get(group));
            let optimizer = optimizer.map(|group| &group.optimizer.current);
            let Some(&optimizer) = optimizer.filter(|_| tensor.data_type == DataType::F32) else {
                if group.is_some() || steps.is_some() {
                    return Err(
                        reader.malformed(format!("tensor {:?} has no valid group", tensor.name))
                    );
                }
                tensors.push(LoadingTensor { group, ..tensor });
                continue;
            };
            if let Some(steps) = steps {
                let (name, shape) = (column_name(&tensor.name), &tensor.claim.shape);
                let packing = Packing::without_average(&optimizer, tensor.claim.elements);
                let moments = LoadingColumns::new(reader, name, shape, packing)?;
                tensor.trained = Some((optimizer, steps, moments));
            }
            tensors.push(LoadingTensor { group, ..tensor });
        }
        for at in record.averaged {
            let unknown = || reader.malformed("it lists an averaged tensor that it does not have");
            let tensor =
                tensors.get_mut(at).filter(|it| it.trained.is_some()).ok_or_else(unknown)?;
            let claim =
                reader.claim_floats(&column_name(&tensor.name)(AVERAGE), &tensor.claim.shape)?;
            tensor.average = Some((claim, Buffer::zeroed(tensor.claim.elements)?));
        }
        let unknown = || reader.malformed("it lists a frozen tensor that it does not have");
        for at in record.frozen {
            let tensor = tensors.get_mut(at).filter(|it| it.group.is_some());
            tensor.ok_or_else(unknown)?.freezing.paused = true;
        }
        for at in history.toggled {
            let tensor = tensors.get_mut(at).filter(|it| it.group.is_some());
            tensor.ok_or_else(unknown)?.freezing.toggled = true;
        }
        Ok(Self { tensors, saved })
    }

    pub(super) fn destinations(&mut self) -> impl Iterator<Item = Destination<'_>> {
        self.tensors.iter_mut().flat_map(
            |LoadingTensor { claim, values, trained, average, .. }| {
                let moments = trained.iter_mut().flat_map(|(.., moments)| moments.destinations());
                let average = average.iter_mut().map(|(claim, values)| (&*claim, &mut **values));
                [(&*claim, &mut **values)].into_iter().chain(moments).chain(average)
            },
        )
    }

    pub(super) fn finish(self) -> StoreBuilder {
        let shared = |buffer: Buffer| Arc::new(buffer.into());
        let tensors = self.tensors.into_iter().map(|tensor| TensorDraft {
            name: tensor.name.into(),
            shape: tensor.claim.shape.into(),
            data_type: tensor.data_type,
            values: shared(tensor.values),
            group: tensor.group,
            freezing: tensor.freezing,
            trained: tensor.trained.map(|(optimizer, steps, moments)| {
                let moments = (optimizer.moments() > 0).then(|| shared(moments.buffer));
                let average = tensor.average.map(|(_, values)| shared(values));
                Trained { optimizer, moments, average, steps }
            }),
        });
        StoreBuilder::from_parts(tensors.collect(), self.saved)
    }
}

impl LoadingTensor {
    fn new(reader: &mut Reader<'_>, stored_as: &str, name: String) -> Result<Self> {
        let claim = reader.claim(stored_as)?;
        let data_type = match TYPES.iter().find(|pair| pair.1 == claim.dtype) {
            Some(&(data_type, _)) => data_type,
            None if matches!(claim.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F64) => DataType::F32,
            None => {
                let detail = format!("tensor {name:?} is {}, which cannot be loaded", claim.dtype);
                return Err(reader.error(CheckpointError::Unsupported { detail }));
            }
        };
        let values =
            Buffer::zeroed((claim.elements * data_type.bytes()).div_ceil(size_of::<f32>()))?;
        let group = (data_type == DataType::F32).then_some(0);
        Ok(Self {
            name,
            claim,
            data_type,
            values,
            group,
            freezing: Freezing::default(),
            trained: None,
            average: None,
        })
    }
}

impl StoreRecord {
    fn needs_format_2(&self) -> bool {
        self.schedule.needs_format_2()
            || self.clip.is_some_and(ClipRecord::needs_format_2)
            || self.groups.iter().any(OptimizerRecord::needs_format_2)
            || !(self.frozen.is_empty() && self.averaged.is_empty())
    }

    fn saved(&self, history: &HistoryRecord) -> Result<SavedStore> {
        require(self.version < 1 << 63, "the version", self.version, "room to count on")?;
        require(!self.groups.is_empty(), "the count of groups", 0, "at least the default one")?;
        let groups = self.groups.iter().map(|group| group.decode()).collect::<Result<Vec<_>>>()?;
        let clip = self.clip.map(ClipRecord::decode).transpose()?;
        let mut settings = Settings::new(&groups, clip, self.schedule.decode()?);
        self.rate.map_or(Ok(()), |rate| settings.set_learning_rate(rate))?;
        history.complete(&mut settings)?;
        let most_steps = self.tensors.iter().filter_map(|(.., steps)| *steps).max();
        Ok(SavedStore {
            version: self.version,
            global_step: history.global_step.or(most_steps).unwrap_or(0),
            ledger: self.ledger.decode()?,
            settings,
            is_model: false,
        })
    }
}
