//! Who is in the pod, what has failed and what is being done about it: a value, and pure functions
//! that change it.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use super::failure::{Failure, FailureKind, Recovery};
use super::member::Member;
use super::settings::Settings;
use super::warning::{Warning, WarningKind};
use crate::clock::Time;
use crate::error::pod::PodError;

/// The most warnings that are kept. The first ones mostly explain the rest.
const MAX_WARNINGS: usize = 64;
/// The most failures that are kept. Each change of the crew copies them.
const MAX_FAILURES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(super) struct Crew {
    /// The latest worker of each rank.
    pub(super) ranks: BTreeMap<usize, Rank>,
    pub(super) failures: VecDeque<Failure>,
    /// The first of all failures, in words. It often explains the rest.
    first_message: String,
    /// The ranks that a recovery waits for, each with the number and time of its failure.
    pub(super) vacancies: BTreeMap<usize, (usize, Time)>,
    /// The spare ranks that have been called on or found taken.
    spares_used: usize,
    /// When a failure left no worker, unless one has joined since.
    pub(super) deserted: Option<Time>,
    /// Why the run stopped. The first cause stays.
    pub(super) error: Option<PodError>,
    pub(super) warnings: Vec<Warning>,
}

#[derive(Clone, Debug)]
pub(super) struct Rank {
    pub(super) member: Arc<Member>,
    /// It stays set until the worker's departure is on record, with any recovery.
    pub(super) present: bool,
}

impl Crew {
    pub(super) fn present(&self) -> impl Iterator<Item = &Arc<Member>> {
        self.ranks.values().filter(|rank| rank.present).map(|rank| &rank.member)
    }

    pub(super) fn is_present(&self, rank: usize) -> bool {
        self.ranks.get(&rank).is_some_and(|rank| rank.present)
    }

    pub(super) fn join(&mut self, member: &Arc<Member>) {
        self.ranks.insert(member.place.rank, Rank { member: member.clone(), present: true });
        self.vacancies.remove(&member.place.rank);
        self.deserted = None;
    }

    pub(super) fn leave(&mut self, member: &Arc<Member>) {
        let rank = self.ranks.get_mut(&member.place.rank);
        if let Some(rank) = rank.filter(|rank| Arc::ptr_eq(&rank.member, member)) {
            rank.present = false;
        }
    }

    pub(super) fn failure_count(&self) -> usize {
        self.failures.back().map_or(0, |last| last.number + 1)
    }

    /// Numbers and records the failure of a worker that has left, and the recovery if the run is to
    /// go on.
    pub(super) fn fail(&mut self, failure: &Failure, settings: &Settings, workers: usize) {
        let (number, limit) = (self.failure_count(), settings.failure_limit);
        let mut failure = Failure { number, ..failure.clone() };
        if number == 0 {
            self.first_message = failure.to_string();
        }
        if failure.recovery.is_some() && number >= limit {
            failure.recovery = None;
            let (first_message, last_message) = (self.first_message.clone(), failure.to_string());
            self.error.get_or_insert(PodError::TooManyFailures {
                limit,
                first_message,
                last_message,
            });
        }
        let vacancy = match failure.recovery {
            Some(Recovery::Restart | Recovery::Rollback) => Some(failure.rank),
            Some(Recovery::Spare) => self.next_spare(workers..workers + settings.spares),
            Some(Recovery::Reassign) | None => None,
        };
        match vacancy {
            Some(rank) if !self.is_present(rank) => {
                _ = self.vacancies.insert(rank, (number, failure.time))
            }
            Some(_) => {}
            None => failure.recovery = failure.recovery.and(Some(Recovery::Reassign)),
        }
        if failure.recovery.is_some() && self.present().next().is_none() {
            self.deserted = Some(failure.time);
            // `run` starts threads only for vacancies, so waiting would only delay the error.
            let of_run = self.ranks.get(&failure.rank).is_some_and(|rank| rank.member.run != 0);
            if failure.kind == FailureKind::Memory && of_run && self.vacancies.is_empty() {
                failure.recovery = None;
                let (first_message, last_message) =
                    (self.first_message.clone(), failure.to_string());
                self.error.get_or_insert(PodError::OutOfMemory { first_message, last_message });
            }
        }
        if self.failures.len() == MAX_FAILURES {
            self.failures.pop_front();
        }
        self.failures.push_back(failure);
    }

    fn next_spare(&mut self, spares: std::ops::Range<usize>) -> Option<usize> {
        let rank = spares.clone().skip(self.spares_used).find(|it| !self.ranks.contains_key(it))?;
        self.spares_used = rank + 1 - spares.start;
        Some(rank)
    }

    /// Gives up on the recoveries that have taken longer than `timeout`.
    pub(super) fn expire(&mut self, now: Time, timeout: Duration) {
        let Self { vacancies, failures, .. } = self;
        vacancies.retain(|_, &mut (number, time)| {
            let late = now.since(time) > timeout;
            if late
                && let Some(failure) = failures.iter_mut().rfind(|it| it.number == number)
                && failure.recovery != Some(Recovery::Rollback)
            {
                failure.recovery = Some(Recovery::Reassign);
            }
            !late
        });
        if self.deserted.is_some_and(|since| now.since(since) > timeout) {
            self.error.get_or_insert(PodError::NoWorkers {
                after: timeout,
                first_message: self.first_message.clone(),
                last_message: self.failures.back().map(Failure::to_string).unwrap_or_default(),
            });
        }
    }

    pub(super) fn warn(&mut self, kind: WarningKind, message: impl Display) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(Warning { kind, message: message.to_string() });
        }
    }
}
