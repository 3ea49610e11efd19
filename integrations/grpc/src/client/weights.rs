//! A client's copy of the weights, which each pull brings up to date in place.

use std::collections::HashMap;
use std::fmt;

use paceline::ValuesMut;
use paceline::params::{DataType, Snapshot, Store};

use super::stream::{Chunks, broken, cut_short};
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::{Cursor, Decoder, Target, float_bytes, floats_mut, typed_bytes};
use crate::wire::proto::{self, Stamp};
use crate::wire::{Part, require_distinct, zeroed};

/// The caller's memory for some of the tensors, by name.
pub(super) type Destinations<'a> = HashMap<String, ValuesMut<'a>>;

/// The type, address and length in bytes of a destination.
type Location = (proto::DataType, usize, usize);

/// The tensors that a client has pulled, all at one version.
///
/// A tensor that is not known to be at that version cannot be read: one that the last pull did not
/// ask for, or one that a failed pull has begun to overwrite. One that was
/// [taken into](crate::Client::take_into) other memory has only its description here.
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
    /// The version that they came with.
    received_at: u64,
    /// Where they are, if not in `buffer`.
    elsewhere: Option<Location>,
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
        self.tensors
            .iter()
            .filter(|it| self.is_current(it) && it.elsewhere.is_none())
            .map(|it| &*it.name)
    }

    /// A tensor's values, in row-major order.
    pub fn get(&self, name: &str) -> Result<&[f32]> {
        if self.data_type(name)? != DataType::F32 {
            return Err(invalid(format!("tensor {name:?} does not hold floats")));
        }
        self.tensor_bytes(name).map(bytemuck::cast_slice)
    }

    /// The bytes of a tensor of any [type](Self::data_type).
    pub fn tensor_bytes(&self, name: &str) -> Result<&[u8]> {
        let tensor = self.find(name)?;
        if tensor.elsewhere.is_some() {
            return Err(invalid(format!("tensor {name:?} was taken into the caller's memory")));
        }
        Ok(&bytemuck::cast_slice(&tensor.buffer)[..tensor.len])
    }

    /// The type of a tensor's elements.
    pub fn data_type(&self, name: &str) -> Result<DataType> {
        self.find(name).map(|it| it.data_type)
    }

    /// A tensor's shape.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        self.find(name).map(|it| &*it.shape)
    }

    /// Whether a tensor is frozen, as of the last take or of when it last came.
    pub fn is_frozen(&self, name: &str) -> Result<bool> {
        self.find(name).map(|it| it.is_frozen)
    }

    /// The version that a tensor last came with. It has had the same values since, so a copy that
    /// was made at that version or later, in this incarnation, needs no refreshing.
    pub fn received_at(&self, name: &str) -> Result<u64> {
        self.find(name).map(|it| it.received_at)
    }

    /// A copy of the tensors that can be read, to keep or to export. It is the version 0 of a store
    /// of its own, in which all are frozen.
    pub fn to_snapshot(&self) -> Result<Snapshot> {
        let mut builder = Store::builder().freeze(self.names());
        for name in self.names() {
            let (shape, data_type) = (self.shape(name)?, self.data_type(name)?);
            builder = builder.tensor_bytes(name, shape, data_type, self.tensor_bytes(name)?);
        }
        Ok(builder.build()?.snapshot())
    }

    pub(super) fn invalidate(&mut self) {
        self.tensors.iter_mut().for_each(|it| it.at = None);
    }

    /// Takes the names of all floats that are frozen.
    pub(super) fn set_frozen(&mut self, names: &[String]) {
        self.tensors.iter_mut().for_each(|it| it.is_frozen = it.data_type != DataType::F32);
        for &at in names.iter().filter_map(|name| self.index.get(name)) {
            self.tensors[at].is_frozen = true;
        }
    }

    /// How many tensors are not frozen.
    pub(super) fn trained(&self) -> usize {
        self.tensors.iter().filter(|it| !it.is_frozen).count()
    }

    pub(super) fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    /// The state that all tensors are at, if there is one, and each is where it is now wanted.
    pub(super) fn whole(&self, destinations: &mut Destinations<'_>) -> Option<Stamp> {
        let is_known = destinations.keys().all(|name| self.index.contains_key(name));
        let mut tensors = self.tensors.iter();
        self.whole.filter(|&whole| {
            is_known
                && tensors.all(|it| {
                    it.at == Some(whole) && it.elsewhere == locate(destinations, &it.name)
                })
        })
    }

    /// A state that none of the tensors named, or of all, is behind.
    pub(super) fn oldest(&self, names: &[String]) -> Option<Stamp> {
        let here = |tensor: &Tensor| tensor.at.filter(|_| tensor.elsewhere.is_none());
        let stamps: Option<Vec<Stamp>> = match names {
            [] => self.tensors.iter().map(here).chain([self.whole]).collect(),
            _ => names.iter().map(|name| here(&self.tensors[*self.index.get(name)?])).collect(),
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
        destinations: &mut Destinations<'_>,
    ) -> Result<()> {
        let stamp = Some(header.stamp.ok_or_else(|| broken("no version"))?);
        require_distinct(header.tensors.iter().map(|it| &it.name))
            .map_err(|_| broken("a tensor twice"))?;
        let clear = |it: &proto::Tensor| self.clear(it, locate(destinations, &it.name));
        let places = header.tensors.iter().map(clear).collect::<Result<Vec<_>>>()?;
        if let Some(name) = destinations.keys().find(|&name| !self.index.contains_key(name)) {
            return Err(invalid(format!("the server has no tensor {name:?}")));
        }
        let lens = header.tensors.iter().map(proto::Tensor::bytes).collect::<Result<Vec<_>>>()?;
        let (mut cursor, mut decoder) = (Cursor::new(lens), Decoder::default());
        while let Some(data) = chunks.next().await? {
            let written = cursor.scatter(&data, |at, offset, piece| {
                let (sent, tensor) =
                    (header.tensors[at].data_type(), &mut self.tensors[places[at]]);
                let own: &mut [u8] =
                    &mut bytemuck::cast_slice_mut(&mut tensor.buffer)[..tensor.len];
                let target = match destinations.get_mut(&tensor.name).and_then(typed_bytes) {
                    Some((held, bytes)) => Target::Floats(sent, floats_mut(held, bytes)),
                    None if tensor.data_type != DataType::F32 => Target::Bytes(own),
                    None => Target::Floats(sent, floats_mut(proto::DataType::F32, own)),
                };
                decoder.write(target, offset, piece)
            });
            written.map_err(|_| broken("more bytes than its header lists"))?;
        }
        if cursor.left() > 0 {
            return Err(cut_short());
        }

        for &at in &places {
            let tensor = &mut self.tensors[at];
            (tensor.at, tensor.received_at) = (stamp, stamp.map_or(0, |it| it.version));
        }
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
    fn clear(&mut self, described: &proto::Tensor, elsewhere: Option<Location>) -> Result<usize> {
        let data_type = described.widened_type().map_err(|_| broken("an unknown type"))?;
        let (name, elements) = (&described.name, described.elements());
        let len = match elsewhere.map(|(held, _, bytes)| bytes / float_bytes(held)) {
            None => elements.saturating_mul(data_type.bytes()),
            Some(room) if room == elements && data_type == DataType::F32 => 0,
            Some(room) => {
                let has = format!("the tensor has {elements} of type {data_type:?}");
                return Err(invalid(format!("the memory for {name:?} holds {room} floats, {has}")));
            }
        };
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
                received_at: 0,
                elsewhere: None,
            });
            self.tensors.len() - 1
        });
        let tensor = &mut self.tensors[at];
        (tensor.at, tensor.elsewhere) = (None, elsewhere);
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
        let absent = || invalid(format!("the last pull has no tensor {name:?}"));
        found.filter(|it| self.is_current(it)).ok_or_else(absent)
    }
}

fn locate(destinations: &mut Destinations<'_>, name: &str) -> Option<Location> {
    let (data_type, bytes) = typed_bytes(destinations.get_mut(name)?)?;
    Some((data_type, bytes.as_ptr().addr(), bytes.len()))
}

fn invalid(message: String) -> crate::Error {
    ErrorKind::Invalid.because(message)
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights({} tensors at version {})", self.names().count(), self.version())
    }
}
