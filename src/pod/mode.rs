//! How gradients reach the store.

use crate::error::{Result, require};

/// How the workers' gradients reach the store. In every mode each batch counts exactly once.
///
/// The default is [`asynchronous`](Self::asynchronous).
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Mode(pub(super) Preset);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Preset {
    Sync(usize),
    Quorum(usize),
    Bulk(usize),
    #[default]
    Async,
    Stale(usize),
}

impl Mode {
    /// Each step is the mean gradient of the next `slots` batches of the epoch, all computed on one
    /// snapshot. The weights do not depend on the workers, of which at most `slots` are busy.
    pub fn sync(slots: usize) -> Self {
        Self(Preset::Sync(slots))
    }

    /// Each step is the mean of the first `gradients` to arrive, all computed on one snapshot. The
    /// batches that come too late for it are done again in the next.
    pub fn quorum(gradients: usize) -> Self {
        Self(Preset::Quorum(gradients))
    }

    /// Each worker computes `batches` on one snapshot, and pushes their mean.
    pub fn bulk(batches: usize) -> Self {
        Self(Preset::Bulk(batches))
    }

    /// Each batch is pushed at once.
    pub fn asynchronous() -> Self {
        Self(Preset::Async)
    }

    /// Each batch is pushed at once, and no worker finishes more than `lead` batches beyond the
    /// slowest live one.
    pub fn stale(lead: usize) -> Self {
        Self(Preset::Stale(lead))
    }

    /// The optimizer steps of a run, for sizing a schedule. It is exact for `sync`, `quorum`,
    /// `asynchronous` and `stale`; in `bulk` a worker that runs out of batches pushes fewer. A hook
    /// at the end of each epoch cuts that epoch's last `quorum` short, as if in `sync`.
    pub fn steps(self, batches_an_epoch: u64, epochs: u64) -> u64 {
        let batches = batches_an_epoch.saturating_mul(epochs);
        let over = |batches: u64, size: usize| batches.div_ceil(size.max(1) as u64);
        match self.0 {
            Preset::Sync(slots) => over(batches_an_epoch, slots).saturating_mul(epochs),
            Preset::Quorum(size) | Preset::Bulk(size) => over(batches, size),
            Preset::Async | Preset::Stale(_) => batches,
        }
    }

    pub(super) fn check(self) -> Result<()> {
        let (name, count) = match self.0 {
            Preset::Sync(slots) => ("the slots of `sync`", slots),
            Preset::Quorum(gradients) => ("the gradients of `quorum`", gradients),
            Preset::Bulk(batches) => ("the batches of `bulk`", batches),
            Preset::Stale(lead) => {
                return require(lead > 0, "the lead of `stale`", 0, "at least 1");
            }
            Preset::Async => return Ok(()),
        };
        require((1..=1024).contains(&count), name, count, "from 1 to 1024")
    }
}
