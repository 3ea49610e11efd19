//! The generated messages, and what both ends know about them.

pub(crate) mod chunks;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use bytes::Bytes;
use paceline::params::{DataType, Snapshot, TensorInfo};
use paceline::pod::Commit;

use crate::error::{ErrorKind, Result};

#[cfg(target_endian = "big")]
compile_error!("tensors are sent as they lie in memory, which must be little-endian");

pub(crate) mod proto {
    tonic::include_proto!("paceline.v1");
}

/// The revision of the protocol that this crate speaks.
pub(crate) const REVISION: u32 = 2;
/// The largest HTTP/2 frame, and the bytes that one stream may send ahead of its reader.
pub(crate) const FRAME: u32 = 1 << 19;
pub(crate) const WINDOW: u32 = 2 << 20;

const TYPES: [(DataType, proto::DataType); 10] = [
    (DataType::F32, proto::DataType::F32),
    (DataType::Bool, proto::DataType::Bool),
    (DataType::U8, proto::DataType::U8),
    (DataType::I8, proto::DataType::I8),
    (DataType::U16, proto::DataType::U16),
    (DataType::I16, proto::DataType::I16),
    (DataType::U32, proto::DataType::U32),
    (DataType::I32, proto::DataType::I32),
    (DataType::U64, proto::DataType::U64),
    (DataType::I64, proto::DataType::I64),
];

pub(crate) const COMMITS: [(Commit, proto::CommitOutcome); 6] = [
    (Commit::Applied, proto::CommitOutcome::Applied),
    (Commit::Held, proto::CommitOutcome::Held),
    (Commit::Duplicate, proto::CommitOutcome::Duplicate),
    (Commit::Redo, proto::CommitOutcome::Redo),
    (Commit::Refused, proto::CommitOutcome::Refused),
    (Commit::Skipped, proto::CommitOutcome::Skipped),
];

/// Refuses a request that names a tensor twice.
pub(crate) fn require_distinct<'a>(names: impl IntoIterator<Item = &'a String>) -> Result<()> {
    let mut seen = HashSet::new();
    let twice = names.into_iter().find(|&name| !seen.insert(name));
    twice.map_or(Ok(()), |name| {
        Err(ErrorKind::Invalid.because(format!("tensor {name:?} is given twice")))
    })
}

/// A number that no other process is likely to draw.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

impl proto::Stamp {
    pub(crate) fn of(snapshot: &Snapshot) -> Self {
        Self { incarnation: snapshot.incarnation(), version: snapshot.version() }
    }
}

impl proto::Tensor {
    pub(crate) fn of(tensor: &TensorInfo) -> Self {
        let data_type = TYPES.into_iter().find(|it| it.0 == tensor.data_type());
        Self {
            name: tensor.name().into(),
            data_type: data_type.map_or(proto::DataType::Unspecified, |it| it.1).into(),
            shape: tensor.shape().iter().map(|&size| size as u64).collect(),
            frozen: tensor.is_frozen(),
        }
    }

    /// The type that a store holds it in, in whichever form it travels.
    pub(crate) fn widened_type(&self) -> Result<DataType> {
        match self.data_type() {
            proto::DataType::Bf16 | proto::DataType::F16 => Ok(DataType::F32),
            _ => self.stored_type(),
        }
    }

    /// Its type, which must be one that a store holds.
    pub(crate) fn stored_type(&self) -> Result<DataType> {
        let found = TYPES.into_iter().find(|it| it.1 == self.data_type());
        found.map(|it| it.0).ok_or_else(|| self.wrong_type("F32, an integer or BOOL"))
    }

    pub(crate) fn wrong_type(&self, expected: &str) -> crate::Error {
        let (name, given) = (&self.name, self.data_type().as_str_name());
        ErrorKind::Invalid.because(format!("{name:?} is given as {given}, expected {expected}"))
    }

    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.shape.iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect()
    }

    /// The product of its shape, saturating.
    pub(crate) fn elements(&self) -> usize {
        let product = self.shape.iter().fold(1u64, |product, &size| product.saturating_mul(size));
        product.try_into().unwrap_or(usize::MAX)
    }

    /// Its bytes in a stream, saturating.
    pub(crate) fn bytes(&self) -> Result<usize> {
        let each = match self.data_type() {
            proto::DataType::Bf16 | proto::DataType::F16 => 2,
            _ => self.stored_type()?.bytes(),
        };
        Ok(self.elements().saturating_mul(each))
    }
}

/// A message of a stream of tensors.
pub(crate) trait Part: Send + 'static {
    type Header: Clone + Send;

    fn new(header: Option<Self::Header>, data: Bytes) -> Self;
    fn split(self) -> (Option<Self::Header>, Bytes);
}

macro_rules! parts {
    ($($message:ident $header:ident),*) => {$(
        impl Part for proto::$message {
            type Header = proto::$header;

            fn new(header: Option<Self::Header>, data: Bytes) -> Self {
                Self { header, data }
            }

            fn split(self) -> (Option<Self::Header>, Bytes) {
                (self.header, self.data)
            }
        }
    )*};
}

parts!(
    InitializeRequest InitializeHeader, PushRequest PushHeader, CommitRequest CommitHeader,
    PullResponse PullHeader, TakeResponse TakeHeader
);

/// Room for `bytes`, aligned for any element, or `None` if the system has none.
pub(crate) fn zeroed(bytes: usize) -> Option<Vec<u64>> {
    bytemuck::try_zeroed_vec(bytes.div_ceil(8)).ok()
}
