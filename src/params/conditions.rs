//! What decides whether a push may be the next version.

use super::root::Weights;
use crate::error::{Error, Result};
use crate::ledger::Ledger;

#[derive(Clone, Debug, Default)]
pub(super) struct Conditions {
    /// Sorted, and none twice, once the push is committed.
    pub(super) keys: Vec<(u64, u64)>,
    /// Sources, each with the last number of those that are all to count as done.
    pub(super) floors: Vec<(u64, u64)>,
    /// The incarnation and version that the gradients were computed on.
    pub(super) basis: Option<(u64, u64)>,
    pub(super) max_staleness: Option<u64>,
}

impl Conditions {
    /// How far the store, at `version`, has moved on from the gradients' snapshot.
    #[inline]
    pub(super) fn staleness(&self, version: u64) -> Option<u64> {
        self.basis.map(|(_, computed_on)| version.saturating_sub(computed_on))
    }

    /// Decides whether the push may follow `version`, whose ledger is `done`. That version is
    /// `published` or is being built on it. Gives the ledger after the push, or none for a
    /// duplicate.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        published: &Weights,
        version: u64,
        done: &Ledger,
    ) -> Result<Option<Ledger>> {
        let (incarnation, computed_on) =
            self.basis.unwrap_or((published.incarnation, published.version));
        if incarnation != published.incarnation || computed_on > published.version {
            return Err(Error::Incarnation);
        }
        // Check the keys before the staleness, so that a late retry of an applied push learns that
        // it was applied.
        let Some(mut ledger) = done.with(&self.keys)? else { return Ok(None) };
        self.floors.iter().for_each(|&(source, last)| ledger.insert(source, 0..=last));
        match self.max_staleness {
            Some(limit) if version - computed_on > limit => {
                Err(Error::Stale { computed_on, version, limit })
            }
            _ => Ok(Some(ledger)),
        }
    }
}
