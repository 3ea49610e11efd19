//! The limits on what a push may add to the ledger, which each later push copies.

use std::collections::HashSet;

use paceline::ledger::{Ledger, RESERVED_SOURCES};
use paceline::pod::Pod;

use super::issuer::{is_expired, is_issued};
use crate::error::{ErrorKind, Result};
use crate::wire::proto::PushHeader;

/// The protocol states these three.
const MAX_KEYS: usize = 4096;
const MAX_FLOORS: usize = 16;
const MAX_SOURCES: usize = 65_536;

/// Refuses a push that has too many keys or floors, or that brings a source too many. Issued
/// sources are counted apart, so that those which clients have drawn never keep new clients out.
pub(super) fn require_room(ledger: &Ledger, header: &PushHeader) -> Result<()> {
    let PushHeader { keys, floors, .. } = header;
    require_at_most(keys.len(), MAX_KEYS, "keys in a push")?;
    require_at_most(floors.len(), MAX_FLOORS, "floors in a push")?;
    let sources = keys.iter().chain(floors).map(|key| key.source);
    let new: HashSet<_> = sources.filter(|&source| ledger.runs(source).next().is_none()).collect();
    [false, true].into_iter().try_for_each(|issued| {
        let is_alike = |source: &u64| is_issued(*source) == issued;
        match new.iter().copied().filter(is_alike).count() {
            0 => Ok(()),
            new => {
                let count = ledger.sources().filter(is_alike).count() + new;
                require_at_most(count, MAX_SOURCES, "sources in the ledger")
            }
        }
    })
}

/// Refuses a push that the ledger has called a duplicate only since its source has a new owner.
pub(super) fn refuse_expired(ledger: &Ledger, header: &PushHeader) -> Result<()> {
    match header.keys.iter().find(|key| is_expired(ledger, key)) {
        Some(key) => Err(ErrorKind::Expired.because(format!(
            "the push's keys have expired: source {:#x} was idle, and has been issued again",
            key.source
        ))),
        None => Ok(()),
    }
}

/// Refuses a reserved source, unless it is one of this run's. The next run would take it for the
/// batches of other data, and refuse the store and every checkpoint of it.
pub(super) fn refuse_reserved(
    ledger: &Ledger,
    pod: Option<&Pod>,
    header: &PushHeader,
) -> Result<()> {
    let is_the_runs = |source: u64| {
        ledger.runs(source).next().is_some()
            || pod.and_then(|pod| pod.batch(0)).is_some_and(|batch| batch.key().0 == source)
    };
    let mut sources = header.keys.iter().chain(&header.floors).map(|key| key.source);
    match sources.find(|source| RESERVED_SOURCES.contains(source) && !is_the_runs(*source)) {
        Some(source) => Err(ErrorKind::Invalid.because(format!(
            "source {source:#x} is reserved for the batches of runs: choose one outside {RESERVED_SOURCES:#x?}"
        ))),
        None => Ok(()),
    }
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
