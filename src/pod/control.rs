//! Whether a run goes on, and the record of its crew, shared between threads.

use std::fmt::Display;

use super::crew::Crew;
use super::member::{Exit, Member, Phase};
use super::warning::WarningKind;
use crate::error::Result;
use crate::error::pod::PodError;
use crate::sync::Ordering::SeqCst;
use crate::sync::{AtomicU64, Signal, Swap};

/// What a pod is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PodStatus {
    /// Not all its workers have joined, and none has taken a batch.
    Initializing,
    /// No worker is busy.
    Ready,
    /// Some worker is computing a gradient, or running a job or the hook.
    Computing,
    /// None is, and some are combining gradients, updating, saving or waiting for others.
    Synchronizing,
    /// The run has stopped with an [error](super::Pod::check).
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

pub(super) struct Control {
    /// A `Stage`. It only rises.
    stage: AtomicU64,
    pub(super) crew: Swap<Crew>,
    /// For changes of the crew and of the stage.
    pub(super) changed: Signal,
}

impl Control {
    pub(super) fn new() -> Self {
        Self { stage: AtomicU64::new(0), crew: Swap::new(Crew::default()), changed: Signal::new() }
    }

    #[inline]
    pub(super) fn stage(&self) -> Stage {
        // SeqCst: pairs with `advance`; see `Worker::try_take`.
        [Stage::Running, Stage::Draining, Stage::ShutDown][self.stage.load(SeqCst) as usize]
    }

    #[inline]
    pub(super) fn is_running(&self) -> bool {
        self.stage() == Stage::Running
    }

    /// Says whether this call was the one to reach `stage`.
    pub(super) fn advance(&self, stage: Stage) -> bool {
        // SeqCst: pairs with `stage`.
        let first = self.stage.fetch_max(stage as u64, SeqCst) < stage as u64;
        self.changed.notify();
        first
    }

    pub(super) fn amend(&self, change: impl Fn(&mut Crew)) {
        self.crew.update(|crew| {
            let mut crew = crew.clone();
            change(&mut crew);
            crew
        });
        self.changed.notify();
    }

    pub(super) fn warn(&self, kind: WarningKind, message: impl Display) {
        self.amend(|crew| crew.warn(kind, &message));
    }

    /// Turns the failure of a save that nobody waits for into a warning.
    pub(super) fn warn_of_save(&self, result: Result<()>) {
        if let Err(error) = result {
            self.warn(WarningKind::Save, error);
        }
    }

    /// The error that stopped the run, if any has.
    pub(super) fn check(&self) -> Result<()> {
        self.crew.load().error.clone().map_or(Ok(()), |cause| Err(cause.into()))
    }

    /// Whether the gradients of `member` may still count.
    #[inline]
    pub(super) fn admit(&self, member: &Member) -> Result<()> {
        if member.exit() == Some(Exit::Failed) {
            Err(PodError::Dismissed { rank: member.place.rank }.into())
        } else if self.stage() == Stage::ShutDown {
            Err(PodError::ShutDown.into())
        } else {
            Ok(())
        }
    }

    /// The status of a pod that expects `workers`.
    pub(super) fn status(&self, workers: usize) -> PodStatus {
        let crew = self.crew.load_full();
        let any = |wanted: fn(Phase) -> bool| crew.present().any(|member| wanted(member.phase().0));
        let begun = || crew.ranks.values().any(|rank| rank.member.has_begun());
        if crew.error.is_some() {
            PodStatus::Error
        } else if self.stage() == Stage::ShutDown {
            PodStatus::ShutDown
        } else if any(|phase| matches!(phase, Phase::Forward | Phase::Backward | Phase::Job)) {
            PodStatus::Computing
        } else if any(|phase| phase != Phase::Idle) {
            PodStatus::Synchronizing
        } else if crew.ranks.len() < workers && !begun() {
            PodStatus::Initializing
        } else {
            PodStatus::Ready
        }
    }
}
