//! The parts of a pod, and the few changes that involve several of them.

use std::sync::Arc;
use std::time::Duration;

use super::control::{Control, Stage};
use super::jobs::Devices;
use super::mechanism::Mechanism;
use super::member::Excuse;
use super::refusal::{Commit, OnRefusal, RefusalCounts};
use super::saves::Saves;
use super::settings::Settings;
use super::state::RunState;
use super::unused::UnusedTensors;
use crate::checkpoint::Folder;
use crate::cluster::Cluster;
use crate::collective::Barriers;
use crate::error::pod::PodError;
use crate::error::{Error, Result};
use crate::params::Snapshot;
use crate::shards::Dealer;
use crate::sync::Ordering::{Relaxed, SeqCst};
use crate::sync::{Deadline, Process, Statistic};

/// Settling a lease does not always wake a drain, which spares each commit that cost.
const DRAIN_NAP: Duration = Duration::from_millis(2);

pub(super) struct PodInner {
    pub(super) settings: Settings,
    /// The one that built the pod. A forked child has none of its threads.
    pub(super) process: Process,
    pub(super) state: Arc<RunState>,
    pub(super) dealer: Arc<Dealer>,
    pub(super) mechanism: Mechanism,
    pub(super) control: Arc<Control>,
    pub(super) refusals: RefusalCounts,
    pub(super) unused: UnusedTensors,
    pub(super) cluster: Cluster,
    pub(super) barriers: Barriers,
    pub(super) devices: Devices,
    pub(super) saves: Option<Saves>,
    /// The last incarnation whose finished run has been saved, or 0.
    pub(super) saved_at_end: Statistic,
}

impl PodInner {
    /// Refuses a call in a forked child, where it could wait for ever or harm the parent's files.
    #[inline]
    pub(super) fn require_process(&self) -> Result<()> {
        self.process.require("the pod")
    }

    pub(super) fn saves(&self) -> Result<&Saves> {
        self.require_process()?;
        Ok(self.saves.as_ref().ok_or(PodError::NoCheckpoint)?)
    }

    /// Whether there is training left, and it has not been stopped.
    pub(super) fn goes_on(&self) -> bool {
        self.control.is_running() && !self.state.is_finished()
    }

    /// Says whether this call was the one to reach `stage`.
    pub(super) fn advance(&self, stage: Stage) -> bool {
        let first = self.control.advance(stage);
        self.dealer.signal.notify();
        first
    }

    /// Waits, for the lease timeout at most, until no batch is in flight.
    pub(super) fn drain(&self) {
        let (control, deadline) = (&self.control, Deadline::after(self.dealer.rules.lease_timeout));
        // SeqCst: pairs with the changes of `held` in `Worker::try_take` and `Claim::drop`.
        let idle = || control.crew.load().present().all(|member| member.held.load(SeqCst) == 0);
        let over =
            || (control.stage() == Stage::ShutDown || idle() || deadline.passed()).then_some(());
        while self.dealer.signal.wait(Deadline::after(DRAIN_NAP), over).is_none() {}
    }

    /// Stops the run, and gives the first cause.
    pub(super) fn halt(&self, cause: PodError) -> Error {
        self.control.amend(|crew| _ = crew.error.get_or_insert_with(|| cause.clone()));
        self.stop_on_error();
        self.control.check().err().unwrap_or(cause.into())
    }

    /// If there is an error on record, stops handing out batches and saves what there is.
    pub(super) fn stop_on_error(&self) {
        if self.control.check().is_err() && self.advance(Stage::Draining) {
            self.control.warn_of_save(self.save_if_changed());
        }
    }

    /// Stops the run if its hook has outlasted the take timeout.
    pub(super) fn check_hook(&self) -> Result<()> {
        let timeout = self.dealer.rules.take_timeout;
        let call = self.state.pause().and_then(|pause| pause.call.clone());
        let Some(call) = call.filter(|call| self.dealer.clock.now().since(call.since) > timeout)
        else {
            return Ok(());
        };
        // Without its excuse the hook's worker is failed for silence, and `run` leaves its thread
        // behind.
        call.member.set_excuse(Excuse::None);
        self.control.check()?;
        let message = format!("it has not returned within the `take_timeout` of {timeout:?}");
        Err(self.halt(PodError::Hook { message }))
    }

    /// Saves, unless there is no folder or the newest file would be the same.
    pub(super) fn save_if_changed(&self) -> Result<()> {
        self.saves.as_ref().map_or(Ok(()), |saves| saves.save(Folder::save_if_changed).map(drop))
    }

    /// Saves if the run has finished and that has not been done yet.
    pub(super) fn save_at_end(&self) {
        if self.saves.is_some() && self.control.is_running() && self.state.is_finished() {
            let incarnation = self.state.store.snapshot().incarnation();
            // Relaxed: the swap only elects who saves.
            if self.saved_at_end.swap(incarnation, Relaxed) != incarnation {
                self.control.warn_of_save(self.save_if_changed());
            }
        }
    }

    pub(super) fn roll_back(&self) -> Result<()> {
        self.saves()?.roll_back()?;
        self.refusals.clear();
        self.dealer.signal.notify();
        Ok(())
    }

    /// Counts a refusal of batch `number`, computed on `basis`. `Skipped` tells the caller to skip
    /// it.
    pub(super) fn refuse(&self, number: u64, basis: &Snapshot, cause: &Error) -> Result<Commit> {
        let (now, plan) = (self.state.store.snapshot(), &self.dealer.plan);
        if now.incarnation() != basis.incarnation() {
            return Ok(Commit::Redo);
        } else if now.ledger().contains(plan.key(number)) {
            return Ok(Commit::Duplicate);
        }
        let attempts = self.refusals.count(number, plan, now.ledger());
        match self.settings.refusal {
            _ if attempts <= self.settings.retries.into() => Ok(Commit::Refused),
            OnRefusal::Skip => Ok(Commit::Skipped),
            OnRefusal::Stop => {
                let message = cause.to_string();
                Err(self.halt(PodError::BatchRefused { batch: number, attempts, message }))
            }
        }
    }
}
