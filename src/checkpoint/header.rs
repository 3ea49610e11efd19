//! The safetensors header, with paceline's format marker and checksums in its metadata.
//!
//! A header that we write starts with [`SEAL`] and then two CRC-32s in hexadecimal: that of all the
//! header after it, and that of the data. Every later format keeps this, so that a damaged file is
//! never mistaken for a newer one. Two metadata keys mark a file as ours, so that no single flipped
//! bit can pass it off as someone else's, which has no checksum.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::error::CheckpointError;

/// The latest format that this release reads.
const LATEST: u64 = Format::Two as u64;
/// The `safetensors` library's own limit.
pub(super) const MAX_BYTES: u64 = 100_000_000;
pub(super) const MAX_TENSORS: usize = 1_000_000;
const MAX_DIMENSIONS: usize = 64;

/// Every name of ours, of a tensor or of a metadata key, starts with this.
pub(super) const OURS: &str = "paceline.";
pub(super) const METADATA: &str = "__metadata__";
const FORMAT_KEY: &str = "paceline.format";
const CHECKSUM_KEY: &str = "paceline.checksum";
const SEAL: &str = r#"{"__metadata__":{"paceline.checksum":""#;

type Result<T> = std::result::Result<T, CheckpointError>;

/// A file is written in the first format that can hold it, so that older releases read all they
/// can.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Format {
    #[default]
    One = 1,
    Two = 2,
}

#[derive(Debug, Default)]
pub(super) struct Header {
    /// One reader takes both formats.
    pub(super) format: Format,
    /// In the order of the header, which need not be that of the data.
    pub(super) tensors: Vec<(String, TensorInfo)>,
    /// Without the marker and the checksums.
    pub(super) metadata: BTreeMap<String, String>,
    /// The data's checksum, in a file of ours.
    pub(super) checksum: Option<u32>,
}

/// The name under which a user's `name` is stored: itself, unless it could be taken for ours.
pub(super) fn escape(name: &str) -> String {
    if name.starts_with(OURS) || name == METADATA {
        format!("{OURS}user.{name}")
    } else {
        name.into()
    }
}

/// The user's name that is stored as `name`, or none if that is one of ours.
pub(super) fn unescape(name: &str) -> Option<&str> {
    name.strip_prefix(OURS).map_or(Some(name), |rest| rest.strip_prefix("user."))
}

impl Header {
    /// The start of the file: the length, and the header padded to align the data. Its size does
    /// not depend on the checksum.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        fn json(value: impl serde::Serialize) -> String {
            serde_json::to_string(&value).expect("strings and integers serialize")
        }
        let (checksum, format) = (self.checksum.unwrap_or(0), self.format as u64);
        let mut rest = format!(r#"{checksum:08x}","{FORMAT_KEY}":"{format}""#);
        rest.extend(
            self.metadata.iter().map(|(key, value)| format!(",{}:{}", json(key), json(value))),
        );
        rest.push('}');
        rest.extend(
            self.tensors.iter().map(|(name, info)| format!(",{}:{}", json(name), json(info))),
        );
        rest.push('}');
        let len = (SEAL.len() + 8 + rest.len()).next_multiple_of(8);
        rest.extend(std::iter::repeat_n(' ', len - SEAL.len() - 8 - rest.len()));
        check_len(len as u64)?;
        self.check_limits()?;
        let header = format!("{SEAL}{:08x}{rest}", crc32fast::hash(rest.as_bytes()));
        Ok([&(len as u64).to_le_bytes(), header.as_bytes()].concat())
    }

    /// Parses and checks a header, without its length.
    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = CheckpointError::Checksum { part: "header" };
        let sealed = bytes.strip_prefix(SEAL.as_bytes()).and_then(|it| it.split_at_checked(8));
        let checksum = match sealed {
            None => None,
            Some((sum, rest)) if *sum == *format!("{:08x}", crc32fast::hash(rest)).as_bytes() => {
                let digits = rest.get(..8).and_then(|digits| str::from_utf8(digits).ok());
                digits.and_then(|digits| u32::from_str_radix(digits, 16).ok())
            }
            Some(_) => return Err(damaged),
        };

        let mut header = Self { checksum, ..Self::default() };
        let mut json = serde_json::Deserializer::from_slice(bytes);
        let parsed = json.deserialize_map(&mut header).and_then(|()| json.end());
        header.check_limits()?;
        // The marker comes first, so it has been read even if a newer format's entries have not.
        let marks = [FORMAT_KEY, CHECKSUM_KEY].map(|key| header.metadata.remove(key));
        match (checksum, marks[0].as_deref().map(str::parse)) {
            (None, _) if marks.iter().any(Option::is_some) => return Err(damaged),
            (None, _) | (_, Some(Ok(1))) => {}
            (_, Some(Ok(LATEST))) => header.format = Format::Two,
            (_, Some(Ok(found))) if found > LATEST => {
                return Err(CheckpointError::NewerFormat { found, supported: LATEST });
            }
            _ => return Err(CheckpointError::malformed("its format marker is no format number")),
        }
        parsed.map_err(|error| {
            CheckpointError::malformed(format!("its header is invalid: {error}"))
        })?;
        header.check_offsets()?;
        Ok(header)
    }

    /// The length of the data.
    pub(super) fn data_bytes(&self) -> u64 {
        self.tensors.iter().map(|(_, info)| info.data_offsets.1 as u64).max().unwrap_or(0)
    }

    fn check_limits(&self) -> Result<()> {
        if self.tensors.iter().any(|(_, info)| info.shape.len() > MAX_DIMENSIONS) {
            let (what, limit) = ("dimensions in a tensor", MAX_DIMENSIONS as u64);
            return Err(CheckpointError::TooLarge { what, limit });
        }
        check_count(self.tensors.len())
    }

    /// Each tensor must have the bytes that its shape needs, with no gap or overlap between them.
    fn check_offsets(&self) -> Result<()> {
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in &self.tensors {
            let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
            if bits.is_none() || bits.map(|bits| bits.div_ceil(8)) != end.checked_sub(*start) {
                return Err(CheckpointError::malformed(format!(
                    "tensor {name:?} is {dtype} {shape:?}, which does not fill bytes {start} to {end}"
                )));
            }
        }
        let mut sorted = self.tensors.clone();
        sorted.sort_by_key(|(_, info)| info.data_offsets);
        Metadata::new(None, sorted).map(drop).map_err(CheckpointError::malformed)
    }
}

pub(super) fn check_len(bytes: u64) -> Result<()> {
    let too_large = CheckpointError::TooLarge { what: "bytes of header", limit: MAX_BYTES };
    if bytes <= MAX_BYTES { Ok(()) } else { Err(too_large) }
}

pub(super) fn check_count(tensors: usize) -> Result<()> {
    let too_large = CheckpointError::TooLarge { what: "tensors", limit: MAX_TENSORS as u64 };
    if tensors <= MAX_TENSORS { Ok(()) } else { Err(too_large) }
}

/// Unlike the library's own parser, this keeps the order, and refuses a name that comes twice.
impl<'de> Visitor<'de> for &mut Header {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
        let mut seen = HashSet::new();
        while let Some(name) = map.next_key::<String>()? {
            if !seen.insert(name.clone()) {
                return Err(de::Error::custom(format!("{name:?} is named twice")));
            }
            let named = |error: A::Error| de::Error::custom(format!("{name:?}: {error}"));
            if name == METADATA {
                self.metadata = map.next_value::<Option<_>>().map_err(named)?.unwrap_or_default();
            } else {
                let info = map.next_value().map_err(named)?;
                self.tensors.push((name, info));
                check_count(self.tensors.len()).map_err(de::Error::custom)?;
            }
        }
        Ok(())
    }
}
