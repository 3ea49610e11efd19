//! Workers' departures, and the sweep that notices silent ones.

use std::sync::Arc;

use super::failure::{Failure, FailureKind, Recovery};
use super::member::{Excuse, Exit, Member};
use super::shared::PodInner;
use super::warning::WarningKind;
use crate::cluster::NodeStatus;
use crate::error::pod::PodError;
use crate::scheduler::DeviceStatus;
use crate::sync::Deadline;

/// A worker leaves in good order, unless it has gone already.
pub(super) fn leave(shared: &PodInner, member: &Arc<Member>) {
    if vacate(shared, member, Exit::Left) {
        shared.control.amend(|crew| crew.leave(member));
    }
}

/// Records a failure and recovers from it. Gives `false` if the worker had gone already.
pub(super) fn fail(
    shared: &PodInner,
    member: &Arc<Member>,
    exit: Exit,
    kind: FailureKind,
    message: String,
) -> bool {
    let PodInner { control, settings, dealer, .. } = shared;
    if !vacate(shared, member, exit) {
        // The worker's silence has been counted and recovered from, but this cause must not be
        // lost.
        let dismissed = exit == Exit::Failed && member.dismiss();
        if dismissed {
            let warning = format!("silent worker {} then failed: {message}", member.place.rank);
            control.warn(WarningKind::Worker, warning);
        }
        return dismissed;
    }
    let recovery = shared.goes_on().then_some(settings.recoveries[kind as usize]);
    let (rank, version) = (member.place.rank, shared.state.store.version());

    // Roll back even if this failure ends the run, so that the last save holds a trusted state.
    let rolled_back =
        if recovery == Some(Recovery::Rollback) { shared.roll_back() } else { Ok(()) };
    let failure =
        Failure { number: 0, rank, kind, message, version, time: dealer.clock.now(), recovery };
    let error = rolled_back
        .err()
        .map(|it| PodError::Rollback { message: format!("{it}; the cause: {failure}") });
    let failure = Failure { recovery: recovery.filter(|_| error.is_none()), ..failure };
    control.amend(|crew| {
        crew.leave(member);
        crew.fail(&failure, settings, dealer.rules.workers);
        crew.error = crew.error.take().or_else(|| error.clone());
    });
    shared.stop_on_error();
    true
}

/// Gives up everything that a worker holds, its rank last.
fn vacate(shared: &PodInner, member: &Member, exit: Exit) -> bool {
    if !member.end(exit, shared.dealer.clock.now()) {
        return false;
    }
    let (rank, failed) = (member.place.rank, exit != Exit::Left);
    if let Some(steps) = shared.mechanism.steps() {
        steps.release(|hold| hold.holder == member.place.id);
    }
    shared.dealer.leave(&member.place, failed);
    shared
        .devices
        .set_status(rank, if failed { DeviceStatus::Error } else { DeviceStatus::Offline });
    // The two calls below fail only if the node or the seat is gone already.
    if failed {
        let _ = member.node.fail();
    } else {
        member.node.remove();
    }
    let _ = shared.barriers.evict(rank);
    true
}

/// Waits, for the recovery timeout at most, until a worker's departure is on record.
pub(super) fn await_record_of(shared: &PodInner, member: &Arc<Member>) {
    let control = &shared.control;
    let gone = || control.crew.load().present().all(|it| !Arc::ptr_eq(it, member)).then_some(());
    control.changed.wait(Deadline::after(shared.settings.recovery_timeout), gone);
}

pub(super) fn sweep(shared: &PodInner) {
    let PodInner { control, dealer, .. } = shared;
    // The run keeps the error.
    let _ = shared.check_hook();
    let crew = control.crew.load_full();
    for member in crew.present() {
        // A heartbeat or a renewal is refused only if the member has gone or its node fails below.
        match member.excuse() {
            Excuse::Pod => {
                let _ = member.node.heartbeat();
                if shared.mechanism.steps().is_none() {
                    let _ = dealer.renew(&member.place, dealer.clock.now());
                }
            }
            Excuse::JobUntil(end) if dealer.clock.now() <= end => _ = member.node.heartbeat(),
            Excuse::JobUntil(_) | Excuse::None => {}
        }
    }
    shared.cluster.sweep();
    for member in crew.present().filter(|member| member.node.status() == NodeStatus::Failed) {
        let message = "its node has failed, by silence or by hand".into();
        fail(shared, member, Exit::Silent, FailureKind::Timeout, message);
    }
    let waits = !crew.vacancies.is_empty() || crew.deserted.is_some();
    if waits && shared.goes_on() {
        let now = dealer.clock.now();
        control.amend(|crew| crew.expire(now, shared.settings.recovery_timeout));
        shared.stop_on_error();
    }
    shared.save_at_end();
    shared.saves.iter().for_each(|saves| saves.collect_failure());
}
