//! Reading a token, a certificate or a key.

use std::io::Read;
use std::path::Path;

const MAX_BYTES: u64 = 1 << 20;

/// A small text file, in UTF-8 or in whatever its byte-order mark names.
pub fn read_text(file: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("{} is over the limit of 1 MiB", file.display()));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
