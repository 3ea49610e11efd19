//! The secret that a server and its clients share.

use std::fmt;

use subtle::ConstantTimeEq;
use tonic::metadata::AsciiMetadataValue;

use crate::error::{ErrorKind, Result};

/// The metadata key that carries it.
pub(crate) const AUTHORIZATION: &str = "authorization";

/// Text that `Debug` does not show.
#[derive(Clone)]
pub(crate) struct Secret(pub(crate) Vec<u8>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// A token, as it is sent.
#[derive(Clone, Debug)]
pub(crate) struct Token(pub(crate) AsciiMetadataValue);

impl Token {
    pub(crate) fn new(Secret(text): &Secret) -> Result<Self> {
        let valid = (1..=1024).contains(&text.len()) && text.iter().all(u8::is_ascii_graphic);
        let value = AsciiMetadataValue::try_from([b"Bearer ", &text[..]].concat()).ok();
        let message = "the token must be 1 to 1024 visible ASCII characters, with no space";
        let mut value = value.filter(|_| valid).ok_or(ErrorKind::Setting.because(message))?;
        value.set_sensitive(true);
        Ok(Self(value))
    }

    /// Takes the same time wherever the two differ.
    pub(crate) fn matches(&self, given: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(given).into()
    }
}
