//! Which tensors a segment has, and where each lies in a slot and in an inbox.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};

use super::message::MESSAGE_BYTES;
use crate::error::{Error, Result, require_len};
use crate::params::DataType;
use crate::simd::{Values, ValuesMut};

/// Each tensor starts on a cache line. The first line of a slot is its label.
const ALIGN: usize = 64;

/// The type of a published tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its Rust type")]
pub enum ElementType {
    F32,
    Bf16,
    F16,
    F64,
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
}

impl ElementType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::Bf16 | Self::F16 | Self::U16 | Self::I16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F64 | Self::U64 | Self::I64 => 8,
        }
    }

    /// Whether it is one of the types of [`Values`].
    pub(super) fn has_values(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }
}

impl From<DataType> for ElementType {
    fn from(data_type: DataType) -> Self {
        match data_type {
            DataType::F32 => Self::F32,
            DataType::Bool => Self::Bool,
            DataType::U8 => Self::U8,
            DataType::I8 => Self::I8,
            DataType::U16 => Self::U16,
            DataType::I16 => Self::I16,
            DataType::U32 => Self::U32,
            DataType::I32 => Self::I32,
            DataType::U64 => Self::U64,
            DataType::I64 => Self::I64,
        }
    }
}

/// A tensor as a segment's header lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Declared {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    #[serde(rename = "type")]
    pub(super) element_type: ElementType,
}

/// A published tensor's name, shape, type and place.
#[derive(Clone, Debug)]
pub struct TensorLayout {
    pub(super) declared: Declared,
    pub(super) index: usize,
    elements: usize,
    pub(super) in_slot: Range<usize>,
    /// Its gradient, as `f32`. Empty unless it has [`Values`].
    pub(super) in_inbox: Range<usize>,
}

impl TensorLayout {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.declared.name
    }

    /// Its shape: empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.declared.shape
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.declared.element_type
    }

    /// Its number of elements.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// Where it starts in a [`SlotMemory`](super::SlotMemory): a multiple of 64 bytes.
    pub fn offset(&self) -> usize {
        self.in_slot.start
    }

    /// Refuses a slice of another length. `what` is "gradient", say.
    pub(super) fn require_len(&self, len: usize, what: &str) -> Result<()> {
        require_len(len, self.elements, || format!("{what} for {:?}", self.name()))
    }

    #[cold]
    pub(super) fn wrong_type(&self, expected: &'static str) -> Error {
        let value = format!("{:?} for {:?}", self.element_type(), self.name());
        Error::Setting { name: "the published type", value, expected }
    }

    pub(super) fn require_values(&self) -> Result<&Self> {
        let has_values = self.element_type().has_values();
        if has_values { Ok(self) } else { Err(self.wrong_type("F32, Bf16 or F16")) }
    }

    /// Its `bytes` as floats.
    pub(super) fn values<'a>(&self, bytes: &'a [u8]) -> Result<Values<'a>> {
        Ok(match self.require_values()?.element_type() {
            ElementType::F32 => Values::F32(cast_slice(bytes)),
            ElementType::Bf16 => Values::Bf16(cast_slice(bytes)),
            _ => Values::F16(cast_slice(bytes)),
        })
    }

    pub(super) fn values_mut<'a>(&self, bytes: &'a mut [u8]) -> Result<ValuesMut<'a>> {
        Ok(match self.require_values()?.element_type() {
            ElementType::F32 => ValuesMut::F32(cast_slice_mut(bytes)),
            ElementType::Bf16 => ValuesMut::Bf16(cast_slice_mut(bytes)),
            _ => ValuesMut::F16(cast_slice_mut(bytes)),
        })
    }
}

#[derive(Debug)]
pub(super) struct Layout {
    pub(super) tensors: Vec<TensorLayout>,
    names: HashMap<String, usize>,
    pub(super) slot_bytes: usize,
    pub(super) inbox_bytes: usize,
}

impl Layout {
    pub(super) fn new(declared: Vec<Declared>) -> Result<Self> {
        let (mut tensors, mut names) = (Vec::new(), HashMap::new());
        let (mut slot_bytes, mut inbox_bytes) = (ALIGN, MESSAGE_BYTES + declared.len());
        for (index, declared) in declared.into_iter().enumerate() {
            if names.insert(declared.name.clone(), index).is_some() {
                return Err(Error::DuplicateName { what: "tensor", name: declared.name });
            }
            let elements = declared.shape.iter().fold(1, |all: usize, &it| all.saturating_mul(it));
            let gradient_bytes = size_of::<f32>() * usize::from(declared.element_type.has_values());
            let in_slot = place(&mut slot_bytes, elements, declared.element_type.bytes())?;
            let in_inbox = place(&mut inbox_bytes, elements, gradient_bytes)?;
            tensors.push(TensorLayout { declared, index, elements, in_slot, in_inbox });
        }
        Ok(Self { tensors, names, slot_bytes, inbox_bytes })
    }

    #[inline]
    pub(super) fn find(&self, name: &str) -> Result<&TensorLayout> {
        let unknown = || Error::UnknownTensor { name: name.into() };
        self.names.get(name).map(|&index| &self.tensors[index]).ok_or_else(unknown)
    }

    /// The bytes of an inbox that say, one for each tensor, whether the push has its gradient.
    pub(super) fn flags(&self) -> Range<usize> {
        MESSAGE_BYTES..MESSAGE_BYTES + self.tensors.len()
    }

    /// The first way in which this differs from `old`.
    pub(super) fn difference(&self, old: &Self) -> Option<String> {
        let describe = |layout: &Self, index: usize| match layout.tensors.get(index) {
            Some(it) => {
                format!("{:?} ({:?}, shape {:?})", it.name(), it.element_type(), it.shape())
            }
            None => "absent".into(),
        };
        (0..self.tensors.len().max(old.tensors.len())).find_map(|index| {
            let (new, old) = (describe(self, index), describe(old, index));
            (new != old).then(|| format!("tensor {index} is {new}, and was {old}"))
        })
    }
}

/// Finds room for an array after `end`, and moves `end` past it.
fn place(end: &mut usize, elements: usize, size: usize) -> Result<Range<usize>> {
    let range = || {
        let start = end.checked_next_multiple_of(ALIGN)?;
        Some(start..start.checked_add(elements.checked_mul(size)?)?)
    };
    let range = range().ok_or(Error::OutOfMemory { bytes: usize::MAX })?;
    *end = range.end;
    Ok(range)
}
