//! Workers' departures, the sweep that notices silent ones, and stopping the run.

use std::sync::Arc;

use super::crew::Crew;
use super::failure::{Failure, FailureKind, Recovery};
use super::member::{Exit, Member};
use super::{PodError, Shared, Stage, WarningKind};
use crate::cluster::NodeStatus;
use crate::error::{Error, Result};
use crate::scheduler::DeviceStatus;
use crate::sync::Deadline;

impl Shared {
    pub(super) fn amend_crew(&self, change: impl Fn(&mut Crew)) {
        self.crew.update(|crew| {
            let mut crew = crew.clone();
            change(&mut crew);
            crew
        });
        self.crew_changed.notify();
    }

    /// A worker leaves in good order, unless it has gone already.
    pub(super) fn leave(&self, member: &Arc<Member>) {
        if self.vacate(member, Exit::Left) {
            self.amend_crew(|crew| crew.leave(member));
        }
    }

    /// Records a failure and recovers from it. Gives `false` if the worker had gone already.
    pub(super) fn fail(
        &self,
        member: &Arc<Member>,
        exit: Exit,
        kind: FailureKind,
        message: String,
    ) -> bool {
        if !self.vacate(member, exit) {
            // Its silence has been counted and recovered from, but the cause must not be lost.
            let dismissed = exit == Exit::Failed && member.dismiss();
            if dismissed {
                let warning = format!("silent worker {} then failed: {message}", member.place.rank);
                self.amend_crew(|crew| crew.warn(WarningKind::Worker, &warning));
            }
            return dismissed;
        }
        let goes_on = self.stage() == Stage::Running && !self.is_finished();
        let recovery = goes_on.then_some(self.settings.recoveries[kind as usize]);
        let (rank, version) = (member.place.rank, self.store.version());

        // Also if this failure ends the run: what is saved then should be a state that is trusted.
        let rolled_back =
            if recovery == Some(Recovery::Rollback) { self.rollback() } else { Ok(()) };
        let error = rolled_back.err().map(|it| PodError::Rollback { message: it.to_string() });
        let recovery = recovery.filter(|_| error.is_none());

        let time = self.dealer.clock.now();
        let failure = Failure { number: 0, rank, kind, message, version, time, recovery };
        self.amend_crew(|crew| {
            crew.leave(member);
            crew.fail(&failure, &self.settings, self.dealer.rules.workers);
            crew.error = crew.error.take().or_else(|| error.clone());
        });
        self.stop_on_error();
        true
    }

    /// Gives up everything that a worker holds, its rank last.
    fn vacate(&self, member: &Member, exit: Exit) -> bool {
        if !member.end(exit, self.dealer.clock.now()) {
            return false;
        }
        let (rank, failed) = (member.place.rank, exit != Exit::Left);
        if let Some(steps) = &self.steps {
            steps.release(|hold| hold.holder == member.place.id);
        }
        self.dealer.leave(&member.place, failed);
        self.devices
            .set_status(rank, if failed { DeviceStatus::Error } else { DeviceStatus::Offline });
        // Either fails only if the node or the seat is gone already.
        if failed {
            let _ = member.node.fail();
        } else {
            member.node.remove();
        }
        let _ = self.barriers.evict(rank);
        true
    }

    /// Waits, for the recovery timeout at most, until a worker's departure is on record.
    pub(super) fn await_record_of(&self, member: &Arc<Member>) {
        let gone = || self.crew.load().present().all(|it| !Arc::ptr_eq(it, member)).then_some(());
        self.crew_changed.wait(Deadline::after(self.settings.recovery_timeout), gone);
    }

    pub(super) fn sweep(&self) {
        let crew = self.crew.load_full();
        for member in crew.present().filter(|member| member.is_excused()) {
            // Either is refused only if the member has gone or its node fails below.
            let _ = member.node.heartbeat();
            if self.steps.is_none() {
                let _ = self.dealer.renew(&member.place, self.dealer.clock.now());
            }
        }
        self.cluster.sweep();
        for member in crew.present().filter(|member| member.node.status() == NodeStatus::Failed) {
            let message = "its node has failed, by silence or by hand".into();
            self.fail(member, Exit::Silent, FailureKind::Timeout, message);
        }
        let waits = !crew.vacancies.is_empty() || crew.deserted.is_some();
        if waits && self.stage() == Stage::Running && !self.is_finished() {
            let now = self.dealer.clock.now();
            self.amend_crew(|crew| crew.expire(now, self.settings.recovery_timeout));
            self.stop_on_error();
        }
        self.collect_save_failure();
    }

    /// Stops the run, and gives the first cause.
    pub(super) fn halt(&self, cause: PodError) -> Error {
        self.amend_crew(|crew| _ = crew.error.get_or_insert_with(|| cause.clone()));
        self.stop_on_error();
        self.check().err().unwrap_or(cause.into())
    }

    /// If there is an error on record, stops handing out batches and saves what there is.
    fn stop_on_error(&self) {
        if self.check().is_err()
            && self.advance(Stage::Draining)
            && let Err(error) = self.save_if_changed()
        {
            self.amend_crew(|crew| crew.warn(WarningKind::Save, &error));
        }
    }

    /// The error that stopped the run, if any has.
    pub(super) fn check(&self) -> Result<()> {
        self.crew.load().error.clone().map_or(Ok(()), |cause| Err(cause.into()))
    }
}
