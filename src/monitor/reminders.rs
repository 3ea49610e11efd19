//! What an Alertmanager must hear again: the alerts that are firing, and for a while those that
//! have been resolved. It keeps alerts only in memory, and a post may be lost.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use super::Alert;
use crate::clock::Time;

/// How often what is still firing is repeated. An Alertmanager takes an alert as resolved after
/// five minutes without news.
const FIRING_EVERY: Duration = Duration::from_secs(30);
/// How often a resolution is repeated, and for how long. By then it has timed out there anyway.
const RESOLVED_EVERY: Duration = Duration::from_secs(90);
const RESOLVED_FOR: Duration = Duration::from_secs(300);
/// Further resolutions are posted only once.
const MAX_RESOLVED: usize = 4096;

/// An alert on its way to a sink.
#[derive(Clone)]
#[cfg_attr(not(feature = "alertmanager"), allow(dead_code, reason = "only a post has dates"))]
pub(super) struct Notification {
    pub(super) alert: Alert,
    pub(super) fired_at: SystemTime,
    /// When it was first raised as it is: for a resolution, the alert's end.
    pub(super) raised_at: SystemTime,
    pub(super) is_reminder: bool,
}

impl Notification {
    pub(super) fn new(alert: Alert) -> Self {
        let now = SystemTime::now();
        Self { alert, fired_at: now, raised_at: now, is_reminder: false }
    }
}

/// A rule and a subject.
type Key = (String, String);

fn key(alert: &Alert) -> Key {
    (alert.rule.clone(), alert.subject.clone())
}

struct Resolution {
    notice: Notification,
    first_sent: Time,
    last_sent: Time,
}

pub(super) struct Reminders {
    fired_at: HashMap<Key, SystemTime>,
    resolved: BTreeMap<Key, Resolution>,
    /// When the last round of firing alerts was due.
    reminded: Time,
    /// How many alerts of an unfinished round have been given out.
    round: Option<usize>,
}

impl Reminders {
    pub(super) fn new(now: Time) -> Self {
        Self { fired_at: HashMap::new(), resolved: BTreeMap::new(), reminded: now, round: None }
    }

    /// Takes note of an alert that has just fired or been resolved, and dates its start.
    pub(super) fn note(&mut self, notice: &mut Notification, now: Time) {
        let key = key(&notice.alert);
        if !notice.alert.resolved {
            // The old resolution must not end the new alert.
            self.resolved.remove(&key);
            self.fired_at.insert(key, notice.fired_at);
            return;
        }
        // The system's clock may have been set back, and an end before the start is refused.
        let fired_at = self.fired_at.remove(&key).unwrap_or(notice.raised_at);
        notice.fired_at = fired_at.min(notice.raised_at);
        if self.resolved.len() < MAX_RESOLVED {
            let notice = Notification { is_reminder: true, ..notice.clone() };
            self.resolved.insert(key, Resolution { notice, first_sent: now, last_sent: now });
        }
    }

    /// Up to `room` reminders that are due. The rest come with later calls.
    pub(super) fn due(
        &mut self,
        now: Time,
        room: usize,
        firing: impl FnOnce() -> Vec<Alert>,
    ) -> Vec<Notification> {
        if now.since(self.reminded) >= FIRING_EVERY {
            (self.reminded, self.round) = (now, self.round.or(Some(0)));
        }
        let mut due = Vec::new();
        if let Some(from) = self.round {
            let mut rest = firing().into_iter().skip(from);
            due.extend(rest.by_ref().take(room).map(|alert| {
                let notice = Notification { is_reminder: true, ..Notification::new(alert) };
                let fired_at = self.fired_at.get(&key(&notice.alert));
                Notification { fired_at: fired_at.copied().unwrap_or(notice.fired_at), ..notice }
            }));
            self.round = rest.next().map(|_| from + room);
        }
        self.resolved.retain(|_, it| now.since(it.first_sent) <= RESOLVED_FOR);
        let overdue =
            self.resolved.values_mut().filter(|it| now.since(it.last_sent) >= RESOLVED_EVERY);
        for resolution in overdue.take(room - due.len()) {
            resolution.last_sent = now;
            due.push(resolution.notice.clone());
        }
        due
    }
}
