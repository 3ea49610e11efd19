//! A client's copy of the weights, which each pull brings up to date in place.

use std::collections::HashMap;
use std::fmt;

use paceline::params::DataType;

use super::broken;
use super::link::{Chunks, cut_short};
use crate::error::{ErrorKind, Result};
use crate::wire::proto::{self, Stamp};
use crate::wire::{Cursor, Part, zeroed};

/// The tensors that a client has pulled, all at one version.
///
/// A tensor that is not known to be at that version cannot be read: one that the last pull did not
/// ask for, or one that a failed pull has begun to overwrite.
pub struct Weights {
    stamp: Option<Stamp>,
    /// The last state at which every tensor of the server was here.
    whole: Option<Stamp>,
    tensors: Vec<Tensor>,
    index: HashMap<String, usize>,
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
    data_type: DataType,
    is_frozen: bool,
    buffer: Vec<u64>,
    len: usize,
    /// The state that the bytes are known to be of.
    at: Option<Stamp>,
}

impl Weights {
    pub(super) fn new() -> Self {
        Self { stamp: None, whole: None, tensors: Vec::new(), index: HashMap::new() }
    }

    /// The version, or 0 before the first pull.
    pub fn version(&self) -> u64 {
        self.stamp.map_or(0, |stamp| stamp.version)
    }

    /// Changes when the server restarts or goes back to a checkpoint. Versions compare only within
    /// an incarnation.
    pub fn incarnation(&self) -> u64 {
        self.stamp.map_or(0, |stamp| stamp.incarnation)
    }

    /// The tensors that can be read, in the order that they first came.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().filter(|it| self.is_current(it)).map(|it| &*it.name)
    }

    /// A tensor's values, in row-major order.
    pub fn get(&self, name: &str) -> Result<&[f32]> {
        if self.data_type(name)? != DataType::F32 {
            return Err(ErrorKind::Invalid.because(format!("tensor {name:?} does not hold floats")));
        }
        self.tensor_bytes(name).map(bytemuck::cast_slice)
    }

    /// The bytes of a tensor of any [type](Self::data_type).
    pub fn tensor_bytes(&self, name: &str) -> Result<&[u8]> {
        self.find(name).map(|it| &bytemuck::cast_slice(&it.buffer)[..it.len])
    }

    /// The type of a tensor's elements.
    pub fn data_type(&self, name: &str) -> Result<DataType> {
        self.find(name).map(|it| it.data_type)
    }

    /// A tensor's shape.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        self.find(name).map(|it| &*it.shape)
    }

    /// How many tensors were not frozen when they last came.
    pub(super) fn trained(&self) -> usize {
        self.tensors.iter().filter(|it| !it.is_frozen).count()
    }

    pub(super) fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    /// The state that all tensors are at, if there is one.
    pub(super) fn whole(&self) -> Option<Stamp> {
        self.whole.filter(|&whole| self.tensors.iter().all(|it| it.at == Some(whole)))
    }

    /// A state that none of the tensors named, or of all, is behind.
    pub(super) fn oldest(&self, names: &[String]) -> Option<Stamp> {
        let stamps: Option<Vec<Stamp>> = match names {
            [] => self.tensors.iter().map(|it| it.at).chain([self.whole]).collect(),
            _ => names.iter().map(|name| self.tensors[*self.index.get(name)?].at).collect(),
        };
        let stamps = stamps?;
        let oldest = stamps.iter().min_by_key(|it| it.version).copied();
        oldest.filter(|oldest| stamps.iter().all(|it| it.incarnation == oldest.incarnation))
    }

    /// Takes in the reply to a pull of `names`, or of all tensors.
    pub(super) async fn receive<M: Part>(
        &mut self,
        names: &[String],
        header: proto::PullHeader,
        mut chunks: Chunks<M>,
    ) -> Result<()> {
        let stamp = Some(header.stamp.ok_or_else(|| broken("no version"))?);
        let places = header.tensors.iter().map(|it| self.clear(it)).collect::<Result<Vec<_>>>()?;
        let lens = header.tensors.iter().map(proto::Tensor::bytes).collect::<Result<Vec<_>>>()?;
        if places.iter().zip(&lens).any(|(&at, &len)| self.tensors[at].len != len) {
            return Err(broken("a tensor twice"));
        }
        let mut cursor = Cursor::new(lens);
        while let Some(data) = chunks.next().await? {
            let written = cursor.scatter(&data, |at, range, piece| {
                let bytes: &mut [u8] =
                    bytemuck::cast_slice_mut(&mut self.tensors[places[at]].buffer);
                bytes[range].copy_from_slice(piece);
            });
            written.map_err(|_| broken("more bytes than its header lists"))?;
        }
        if cursor.left() > 0 {
            return Err(cut_short());
        }

        places.iter().for_each(|&at| self.tensors[at].at = stamp);
        let confirm = |tensor: &mut Tensor| tensor.at = tensor.at.and(stamp);
        match (names, header.incremental) {
            ([], true) => self.tensors.iter_mut().for_each(confirm),
            ([], false) => self.keep_only(stamp),
            (_, true) => {
                let wanted = names.iter().filter_map(|name| self.index.get(name));
                wanted.for_each(|&at| confirm(&mut self.tensors[at]));
            }
            (_, false) => {}
        }
        self.stamp = stamp;
        if names.is_empty() {
            self.whole = stamp;
        }
        Ok(())
    }

    /// Makes room for a tensor that is about to be written, and gives its place.
    fn clear(&mut self, described: &proto::Tensor) -> Result<usize> {
        let data_type = described.stored_type().map_err(|_| broken("an unknown type"))?;
        let (name, len) = (&described.name, described.bytes()?);
        let at = self.index.get(name).copied().unwrap_or_else(|| {
            self.index.insert(name.clone(), self.tensors.len());
            let (name, shape, buffer) = (name.clone(), Vec::new(), Vec::new());
            self.tensors.push(Tensor {
                name,
                shape,
                data_type,
                is_frozen: false,
                buffer,
                len: 0,
                at: None,
            });
            self.tensors.len() - 1
        });
        let tensor = &mut self.tensors[at];
        tensor.at = None;
        if tensor.len != len {
            let lack =
                || ErrorKind::Io.because(format!("no memory for the {len} bytes of {name:?}"));
            (tensor.buffer, tensor.len) = (zeroed(len).ok_or_else(lack)?, len);
        }
        (tensor.shape, tensor.data_type) = (described.sizes(), data_type);
        tensor.is_frozen = described.frozen;
        Ok(at)
    }

    /// Forgets the tensors that the server no longer has.
    fn keep_only(&mut self, stamp: Option<Stamp>) {
        self.tensors.retain(|tensor| tensor.at == stamp);
        if self.tensors.len() != self.index.len() {
            self.index = self.tensors.iter().map(|it| it.name.clone()).zip(0..).collect();
        }
    }

    fn is_current(&self, tensor: &Tensor) -> bool {
        tensor.at.is_some() && tensor.at == self.stamp
    }

    fn find(&self, name: &str) -> Result<&Tensor> {
        let found = self.index.get(name).map(|&at| &self.tensors[at]);
        let absent = || ErrorKind::Invalid.because(format!("the last pull has no tensor {name:?}"));
        found.filter(|it| self.is_current(it)).ok_or_else(absent)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights({} tensors at version {})", self.names().count(), self.version())
    }
}
