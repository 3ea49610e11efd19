//! Which tensors a store has, and how they are named.

use std::collections::HashMap;
use std::sync::Arc;

use super::settings::Tracked;
use crate::error::{Error, Result};

/// A tensor's place in its store: lookups by id hash nothing. It stays valid for the store's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId {
    pub(super) store: u64,
    pub(super) index: usize,
}

/// The type of a tensor's elements. Only `F32` is trained; the others can be assigned to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its Rust type")]
pub enum DataType {
    F32,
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

impl DataType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::U64 | Self::I64 => 8,
        }
    }
}

/// What freezing and unfreezing while training have made of a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Freezing {
    /// It is frozen, but has a group and keeps its optimizer state.
    pub(crate) paused: bool,
    /// It is frozen and was first given as trained, or the reverse.
    pub(crate) toggled: bool,
}

impl Freezing {
    /// Whether a tensor of `group` is frozen.
    pub(super) fn tracked(self, group: Option<usize>) -> Tracked<bool> {
        let current = group.is_none() || self.paused;
        Tracked { initial: current != self.toggled, current }
    }
}

/// A tensor's name, shape and kind.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    pub(super) id: TensorId,
    pub(super) name: Arc<str>,
    pub(super) shape: Arc<[usize]>,
    pub(super) len: usize,
    pub(super) data_type: DataType,
    /// Its parameter group, or none if it was built frozen. A group is never left.
    pub(super) group: Option<usize>,
    pub(super) freezing: Freezing,
}

impl TensorInfo {
    /// Its id.
    pub fn id(&self) -> TensorId {
        self.id
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its shape: empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its number of elements.
    pub fn elements(&self) -> usize {
        self.len
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// Whether no gradient changes it, at this version. A frozen tensor can still be assigned to.
    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.group.is_none() || self.freezing.paused
    }

    /// A tensor with no group joins the default one when it is unfrozen.
    pub(super) fn set_frozen(&mut self, frozen: bool) {
        self.freezing.toggled ^= frozen != self.is_frozen();
        self.group = self.group.or((!frozen).then_some(0));
        self.freezing.paused = frozen && self.group.is_some();
    }

    #[inline]
    pub(super) fn require_floats(&self) -> Result<&Self> {
        match self.data_type {
            DataType::F32 => Ok(self),
            _ => Err(Error::NotFloat { tensor: self.name.to_string() }),
        }
    }

    pub(crate) fn require_integers(&self) -> Result<&Self> {
        match self.data_type {
            DataType::F32 | DataType::Bool => {
                Err(Error::NotInteger { tensor: self.name.to_string() })
            }
            _ => Ok(self),
        }
    }

    /// Refuses a tensor that a push may have no gradient for.
    #[inline]
    pub(super) fn require_trained(&self) -> Result<&Self> {
        self.require_group().map(|_| self)
    }

    #[inline]
    pub(super) fn require_group(&self) -> Result<usize> {
        self.group.ok_or_else(|| self.untrained())
    }

    #[cold]
    fn untrained(&self) -> Error {
        let frozen = || Error::Frozen { tensor: self.name.to_string() };
        self.require_floats().err().unwrap_or_else(frozen)
    }

    /// `gradient for "fc.bias"`, say.
    pub(super) fn describe(&self, what: &str) -> String {
        format!("{what} for {:?}", self.name)
    }
}

/// The tensors of a store, in the order that they were added. None is ever removed.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) store: u64,
    pub(super) tensors: Vec<TensorInfo>,
    pub(super) names: HashMap<Arc<str>, usize>,
}

impl Layout {
    #[inline]
    pub(super) fn find(&self, key: impl TensorKey) -> Result<&TensorInfo> {
        match key.lookup() {
            Lookup::Id(id) => match self.tensors.get(id.index) {
                Some(tensor) if id.store == self.store => Ok(tensor),
                _ => Err(Error::ForeignId),
            },
            Lookup::Name(name) => match self.names.get(name) {
                Some(&index) => Ok(&self.tensors[index]),
                None => Err(Error::UnknownTensor { name: name.to_owned() }),
            },
        }
    }
}

/// Names a tensor: a string or a [`TensorId`], or a reference to one.
pub trait TensorKey: Sealed {}

impl<T: Sealed + ?Sized> TensorKey for T {}

// Public but unnameable, so that only this crate implements `TensorKey`.
pub trait Sealed {
    fn lookup(&self) -> Lookup<'_>;
}

#[derive(Debug)]
pub enum Lookup<'a> {
    Name(&'a str),
    Id(TensorId),
}

impl Sealed for TensorId {
    #[inline]
    fn lookup(&self) -> Lookup<'_> {
        Lookup::Id(*self)
    }
}

impl Sealed for str {
    #[inline]
    fn lookup(&self) -> Lookup<'_> {
        Lookup::Name(self)
    }
}

impl Sealed for String {
    #[inline]
    fn lookup(&self) -> Lookup<'_> {
        Lookup::Name(self)
    }
}

impl<T: Sealed + ?Sized> Sealed for &T {
    #[inline]
    fn lookup(&self) -> Lookup<'_> {
        (**self).lookup()
    }
}
