//! Where in a run the hook is due: a pure function of the ledger.

use super::mode::{Mode, Preset};
use crate::error::{Result, require};
use crate::ledger::Ledger;
use crate::shards::{BatchPlan, Limit};

/// How often a pod's [hook](super::PodBuilder::hook) runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Every {
    /// At the end of each epoch.
    Epoch,
    /// After every so many steps, counted from the start of the run. In `bulk(n)` a step stands for
    /// n batches, since a worker that has to wait pushes fewer.
    Steps(u64),
}

/// A run's *position* counts batches: those before the first that is not done for a hook at each
/// epoch, and all that are done for a hook every few steps. The hook is due at each *boundary*.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cadence {
    pub(super) every: Every,
    mode: Mode,
}

impl Cadence {
    pub(super) fn new(every: Every, mode: Mode) -> Result<Self> {
        require(every != Every::Steps(0), "the steps between hooks", 0, "at least 1")?;
        Ok(Self { every, mode })
    }

    pub(super) fn position(self, plan: &BatchPlan, ledger: &Ledger) -> u64 {
        match self.every {
            Every::Epoch => plan.floor(ledger),
            Every::Steps(_) => plan.done(ledger),
        }
    }

    /// The first boundary beyond `position`. It may be beyond the run's end.
    pub(super) fn after(self, plan: &BatchPlan, position: u64) -> u64 {
        let next_multiple = |value: u64, unit: u64| (value - value % unit).saturating_add(unit);
        let (steps, size) = match (self.every, self.mode.0) {
            (Every::Epoch, _) => return next_multiple(position, plan.per_epoch),
            (Every::Steps(steps), Preset::Sync(size)) => {
                // No step of `sync` crosses the end of an epoch.
                let (batches, size) = (plan.per_epoch, size as u64);
                let an_epoch = batches.div_ceil(size);
                let step = position / batches * an_epoch + position % batches / size;
                let step = next_multiple(step, steps);
                return (step / an_epoch)
                    .saturating_mul(batches)
                    .saturating_add(step % an_epoch * size);
            }
            (Every::Steps(steps), Preset::Quorum(size) | Preset::Bulk(size)) => {
                (steps, size as u64)
            }
            (Every::Steps(steps), Preset::Async | Preset::Stale(_)) => (steps, 1),
        };
        let boundary = next_multiple(position, steps.saturating_mul(size));
        // The run's last step may be short of batches.
        let is_last_step = position < plan.total && boundary.saturating_sub(plan.total) < size;
        if is_last_step { boundary.min(plan.total) } else { boundary }
    }

    /// The limit that lets a run reach `boundary` and go no further.
    pub(super) fn limit(self, boundary: u64) -> Limit {
        match self.every {
            Every::Epoch => Limit::Below(boundary),
            Every::Steps(_) => Limit::Count(boundary),
        }
    }
}
