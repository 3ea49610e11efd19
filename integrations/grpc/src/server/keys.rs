//! The limits on what a push may add to the ledger, which each later push copies.

use std::collections::HashSet;

use paceline::ledger::Ledger;

use crate::error::{ErrorKind, Result};
use crate::wire::proto::PushHeader;

/// The protocol states these three.
const MAX_KEYS: usize = 4096;
const MAX_FLOORS: usize = 16;
const MAX_SOURCES: usize = 65_536;

/// Refuses a push that has too many keys or floors, or that brings a source too many.
pub(super) fn require_room(ledger: &Ledger, header: &PushHeader) -> Result<()> {
    let PushHeader { keys, floors, .. } = header;
    require_at_most(keys.len(), MAX_KEYS, "keys in a push")?;
    require_at_most(floors.len(), MAX_FLOORS, "floors in a push")?;
    let sources = keys.iter().chain(floors).map(|key| key.source);
    let new: HashSet<_> = sources.filter(|&source| ledger.runs(source).next().is_none()).collect();
    if new.is_empty() {
        return Ok(());
    }
    require_at_most(ledger.sources().count() + new.len(), MAX_SOURCES, "sources in the ledger")
}

/// Whether the push has keys, and all are done. Its own floors have no say in that.
pub(super) fn are_done(ledger: &Ledger, PushHeader { keys, .. }: &PushHeader) -> bool {
    !keys.is_empty() && keys.iter().all(|key| ledger.contains((key.source, key.number)))
}

fn require_at_most(count: usize, most: usize, what: &str) -> Result<()> {
    let refusal =
        || ErrorKind::TooLarge.because(format!("{count} {what} are over the limit of {most}"));
    (count <= most).then_some(()).ok_or_else(refusal)
}
