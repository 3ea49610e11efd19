//! What an inbox carries beside gradients: a request, and then its answer in the same place.

use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::PublishError;
use crate::error::{Error, Result};
use crate::params::{Outcome, Receipt};

/// The room for a message: its length as a `u32`, and then JSON.
pub(super) const MESSAGE_BYTES: usize = 64 << 10;
/// With this many keys a message still fits.
pub(super) const MAX_KEYS: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub(super) incarnation: u64,
    pub(super) version: u64,
    pub(super) max_staleness: Option<u64>,
    pub(super) scale: f64,
    pub(super) keys: Vec<(u64, u64)>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Answer {
    /// The norm goes as its bits, since JSON has no infinity.
    Applied {
        version: u64,
        norm_bits: u64,
        staleness: Option<u64>,
    },
    Duplicate,
    NonFinite(String),
    Overflow(String),
    Frozen(String),
    Stale {
        computed_on: u64,
        version: u64,
        limit: u64,
    },
    Incarnation,
    KeyConflict(Vec<(u64, u64)>),
    LedgerFull {
        source: u64,
        limit: usize,
    },
    Other(String),
}

impl From<Result<Outcome>> for Answer {
    fn from(result: Result<Outcome>) -> Self {
        // Short enough to fit even if every character is escaped.
        let short = |text: String| text.chars().take(MESSAGE_BYTES / 8).collect();
        match result.map(Outcome::receipt) {
            Ok(Some(receipt)) => Self::Applied {
                version: receipt.version(),
                norm_bits: receipt.grad_norm().to_bits(),
                staleness: receipt.staleness(),
            },
            Ok(None) => Self::Duplicate,
            Err(Error::NonFinite { what }) => Self::NonFinite(short(what)),
            Err(Error::Overflow { what }) => Self::Overflow(short(what)),
            Err(Error::Frozen { tensor }) => Self::Frozen(short(tensor)),
            Err(Error::Stale { computed_on, version, limit }) => {
                Self::Stale { computed_on, version, limit }
            }
            Err(Error::Incarnation) => Self::Incarnation,
            Err(Error::KeyConflict { done }) => Self::KeyConflict(done),
            Err(Error::LedgerFull { source, limit }) => Self::LedgerFull { source, limit },
            Err(other) => Self::Other(short(other.to_string())),
        }
    }
}

impl Answer {
    pub(super) fn into_result(self, segment: &Path) -> Result<Outcome> {
        Err(match self {
            Self::Applied { version, norm_bits, staleness } => {
                let receipt = Receipt::new(version, f64::from_bits(norm_bits), staleness);
                return Ok(Outcome::Applied(receipt));
            }
            Self::Duplicate => return Ok(Outcome::Duplicate),
            Self::NonFinite(what) => Error::NonFinite { what },
            Self::Overflow(what) => Error::Overflow { what },
            Self::Frozen(tensor) => Error::Frozen { tensor },
            Self::Stale { computed_on, version, limit } => {
                Error::Stale { computed_on, version, limit }
            }
            Self::Incarnation => Error::Incarnation,
            Self::KeyConflict(done) => Error::KeyConflict { done },
            Self::LedgerFull { source, limit } => Error::LedgerFull { source, limit },
            Self::Other(message) => PublishError::Refused { message }.at(segment),
        })
    }
}

/// Writes `message` at the start of `inbox`. One that does not fit cannot be read.
pub(super) fn write(inbox: &mut [u8], message: &impl Serialize) {
    let (len, room) = inbox[..MESSAGE_BYTES].split_at_mut(4);
    let mut cursor = std::io::Cursor::new(room);
    let written = serde_json::to_writer(&mut cursor, message).map_or(0, |()| cursor.position());
    len.copy_from_slice(&(written as u32).to_le_bytes());
}

pub(super) fn read<T: DeserializeOwned>(inbox: &[u8]) -> Result<T, PublishError> {
    let (len, room) = inbox[..MESSAGE_BYTES].split_at(4);
    let text = room.get(..bytemuck::pod_read_unaligned::<u32>(len) as usize).unwrap_or_default();
    serde_json::from_slice(text).map_err(|it| PublishError::damaged(format!("a message: {it}")))
}
