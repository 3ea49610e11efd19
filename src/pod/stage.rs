//! A pod's status, and its way to shutdown.

use std::time::Duration;

use super::member::Phase;
use super::{Pod, Shared};
use crate::error::Result;
use crate::sync::Deadline;
use crate::sync::Ordering::SeqCst;

/// Settling a lease does not always wake a drain, which spares each commit that cost.
const DRAIN_NAP: Duration = Duration::from_millis(2);

/// What a pod is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PodStatus {
    /// Not all its workers have joined, and none has taken a batch.
    Initializing,
    /// No worker is busy.
    Ready,
    /// Some worker is computing a gradient or running a job.
    Computing,
    /// None is, and some are combining gradients, updating, saving or waiting for others.
    Synchronizing,
    /// The run has stopped with an [error](Pod::check).
    Error,
    /// It has been shut down.
    ShutDown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Running,
    /// No batch is handed out, and those in flight still count.
    Draining,
    ShutDown,
}

impl Pod {
    /// What it is doing.
    pub fn status(&self) -> PodStatus {
        let crew = self.shared.crew.load_full();
        let any = |wanted: fn(Phase) -> bool| crew.present().any(|member| wanted(member.phase().0));
        let begun = || crew.ranks.values().any(|rank| rank.member.has_begun());
        if crew.error.is_some() {
            PodStatus::Error
        } else if self.shared.is_shut_down() {
            PodStatus::ShutDown
        } else if any(|phase| matches!(phase, Phase::Forward | Phase::Backward | Phase::Job)) {
            PodStatus::Computing
        } else if any(|phase| phase != Phase::Idle) {
            PodStatus::Synchronizing
        } else if crew.ranks.len() < self.shared.dealer.rules.workers && !begun() {
            PodStatus::Initializing
        } else {
            PodStatus::Ready
        }
    }

    /// Gives the error that stopped the run, if any has.
    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Stops handing out batches, and returns at once. Those in flight still count, and each
    /// worker's next take gives `None`.
    pub fn stop(&self) {
        self.shared.advance(Stage::Draining);
    }

    /// [Stops](Self::stop), waits up to the lease timeout for the batches in flight, cancels the
    /// jobs that wait, and saves a last checkpoint. Any threads may call it, any number of times.
    ///
    /// A step that is not full by then is not applied, and a resumed run does its batches again.
    pub fn shutdown(&self) -> Result<()> {
        self.stop();
        self.shared.drain();
        self.shared.advance(Stage::ShutDown);
        self.scheduler().close();
        self.shared.save_if_changed()
    }
}

impl Shared {
    #[inline]
    pub(super) fn stage(&self) -> Stage {
        // SeqCst: pairs with `advance`; see `Worker::try_take`.
        [Stage::Running, Stage::Draining, Stage::ShutDown][self.stage.load(SeqCst) as usize]
    }

    /// Says whether this call was the one to reach `stage`.
    pub(super) fn advance(&self, stage: Stage) -> bool {
        // SeqCst: pairs with `stage`.
        let first = self.stage.fetch_max(stage as u64, SeqCst) < stage as u64;
        self.dealer.signal.notify();
        self.crew_changed.notify();
        first
    }

    #[inline]
    pub(super) fn is_shut_down(&self) -> bool {
        self.stage() == Stage::ShutDown
    }

    pub(super) fn is_finished(&self) -> bool {
        self.dealer.plan.floor(self.store.snapshot().ledger()) == self.dealer.plan.total
    }

    fn drain(&self) {
        let deadline = Deadline::after(self.dealer.rules.lease_timeout);
        // SeqCst: pairs with the changes of `held` in `Worker::try_take` and `Claim::drop`.
        let idle = || self.crew.load().present().all(|member| member.held.load(SeqCst) == 0);
        let over = || (self.is_shut_down() || idle() || deadline.passed()).then_some(());
        while self.dealer.signal.wait(Deadline::after(DRAIN_NAP), over).is_none() {}
    }
}
