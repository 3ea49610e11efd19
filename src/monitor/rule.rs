//! Conditions on metrics, and which subjects meet them.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::frame::{Frame, FrameSection};
use super::{Alert, Metric, Severity};
use crate::clock::Time;
use crate::error::{Result, require};
use crate::table::Series;

/// The most subjects that one rule follows at a time.
const MAX_SUBJECTS: usize = 1000;

/// A condition on a metric, judged for each of its subjects at every sample.
///
/// It raises one [`Alert`] when the condition has held long enough, and one more when that is
/// resolved. A subject with no value meets no condition but [`missing`](Self::missing).
#[derive(Clone, Debug)]
#[must_use]
pub struct Rule {
    pub(super) name: String,
    metric: Metric,
    condition: Condition,
    per_second: bool,
    subject: Option<String>,
    hold: Duration,
    severity: Severity,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    Above(f64),
    Below(f64),
    Unchanged,
    Missing,
}

impl Rule {
    /// The value is greater than `threshold`.
    pub fn above(name: impl Into<String>, metric: Metric, threshold: f64) -> Self {
        Self::new(name.into(), metric, Condition::Above(threshold))
    }

    /// The value is less than `threshold`.
    pub fn below(name: impl Into<String>, metric: Metric, threshold: f64) -> Self {
        Self::new(name.into(), metric, Condition::Below(threshold))
    }

    /// The value is the same as at the sample before, as a version that stopped advancing is.
    pub fn unchanged(name: impl Into<String>, metric: Metric) -> Self {
        Self::new(name.into(), metric, Condition::Unchanged)
    }

    /// The subject has no value, as a [custom](super::MonitorBuilder::custom) loss that has become
    /// NaN has none. A subject that has gone altogether does not meet it.
    pub fn missing(name: impl Into<String>, metric: Metric) -> Self {
        Self::new(name.into(), metric, Condition::Missing)
    }

    fn new(name: String, metric: Metric, condition: Condition) -> Self {
        let (hold, severity) = (Duration::ZERO, Severity::Warning);
        Self { name, metric, condition, per_second: false, subject: None, hold, severity }
    }

    /// Compares the threshold with the change a second since the sample before, as suits a counter.
    pub fn per_second(self) -> Self {
        Self { per_second: true, ..self }
    }

    /// Judges only the subject of this name. For [`Metric::Custom`] and [`Metric::TimeShare`],
    /// whose subjects are fixed, a name that is none of them is refused.
    pub fn subject(self, name: impl Into<String>) -> Self {
        Self { subject: Some(name.into()), ..self }
    }

    /// How long the condition must hold, at every sample, before it fires. The default is zero.
    pub fn hold(self, hold: Duration) -> Self {
        Self { hold, ..self }
    }

    /// The severity of its alerts. The default is [`Severity::Warning`].
    pub fn severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    pub(super) fn check(&self, frame: &Frame) -> Result<()> {
        let name = &self.name;
        require(!name.is_empty(), "a rule's name", name, "some text")?;
        match self.condition {
            Condition::Above(limit) | Condition::Below(limit) => {
                require(limit.is_finite(), "a rule's threshold", limit, "a finite number")?;
            }
            Condition::Unchanged | Condition::Missing => {
                require(!self.per_second, "a rule per second", name, "one with a threshold")?;
            }
        }
        let (section, _) = frame.require(self.metric)?;
        let Some(subject) = self.subject.as_deref() else { return Ok(()) };
        let expected = match self.metric {
            Metric::Custom => "the name of a custom metric",
            Metric::TimeShare => "compute, communication or synchronization",
            _ if section.label.is_none() => "none for a metric of the whole run",
            // A subject that is unknown now may appear later.
            _ => return Ok(()),
        };
        let known = section.names.iter().any(|name| **name == *subject);
        require(known, "a rule's subject", subject, expected)
    }
}

/// A rule, with the subjects that meet it.
pub(super) struct Watch {
    rule: Rule,
    cases: HashMap<Arc<str>, Case>,
    untracked: usize,
}

struct Case {
    since: Time,
    value: f64,
    firing: bool,
    /// Whether it meets the rule in the frame that is being judged.
    met: bool,
}

impl Watch {
    pub(super) fn new(rule: Rule) -> Self {
        Self { rule, cases: HashMap::new(), untracked: 0 }
    }

    pub(super) fn untracked(&self) -> usize {
        self.untracked
    }

    pub(super) fn firing_count(&self) -> usize {
        self.cases.values().filter(|case| case.firing).count()
    }

    /// In the order of their subjects' names.
    pub(super) fn firing(&self) -> Vec<Alert> {
        let firing = self.cases.iter().filter(|(_, case)| case.firing);
        sorted(firing.map(|(name, case)| case.alert(&self.rule, name, false)))
    }

    /// Moves on to `frame`, and raises what fires or is resolved. A rule that compares does
    /// nothing without a frame `before`.
    pub(super) fn judge(
        &mut self,
        before: Option<&Frame>,
        frame: &Frame,
        mut raise: impl FnMut(Alert),
    ) {
        let Self { rule, cases, untracked } = self;
        let Some((section, series)) = frame.find(rule.metric) else { return };
        let compares = rule.per_second || rule.condition == Condition::Unchanged;
        let (since, earlier) = match before.and_then(|it| Some((it.time, it.find(rule.metric)?))) {
            _ if !compares => (frame.time, Cow::default()),
            // A comparison speaks of all the time since the frame before.
            Some((time, (old, values))) => (time, align(old, values, section)),
            None => return,
        };
        let seconds = frame.time.since(since).as_secs_f64();
        if rule.per_second && seconds == 0.0 {
            return;
        }

        let mut newcomers = Vec::new();
        *untracked = 0;
        for (at, (name, &now)) in section.names.iter().zip(series.values()).enumerate() {
            let value = match rule.per_second {
                false => now,
                // A counter that fell has started again from zero.
                true if now < earlier[at] && rule.metric.is_counter(name) => now / seconds,
                true => (now - earlier[at]) / seconds,
            };
            let met = match rule.condition {
                Condition::Above(limit) => value > limit,
                Condition::Below(limit) => value < limit,
                Condition::Unchanged => value == earlier[at],
                Condition::Missing => value.is_nan(),
            };
            if !met || rule.subject.as_ref().is_some_and(|only| **only != **name) {
                continue;
            }
            match cases.get_mut(name) {
                Some(case) => (case.value, case.met) = (value, true),
                None if newcomers.len() < MAX_SUBJECTS => newcomers.push((name, value)),
                None => *untracked += 1,
            }
        }

        let ended = cases.extract_if(|_, case| !std::mem::take(&mut case.met));
        let resolved = ended.filter(|(_, case)| case.firing);
        sorted(resolved.map(|(name, case)| case.alert(rule, &name, true)))
            .into_iter()
            .for_each(&mut raise);

        let room = MAX_SUBJECTS - cases.len();
        *untracked += newcomers.len().saturating_sub(room);
        for (name, value) in newcomers.into_iter().take(room) {
            cases.insert(name.clone(), Case { since, value, firing: false, met: false });
        }
        let due = cases.iter_mut().filter_map(|(name, case)| {
            let due = !case.firing && frame.time.since(case.since) >= rule.hold;
            case.firing |= due;
            due.then(|| case.alert(rule, name, false))
        });
        sorted(due).into_iter().for_each(raise);
    }
}

impl Case {
    fn alert(&self, rule: &Rule, subject: &str, resolved: bool) -> Alert {
        Alert {
            rule: rule.name.clone(),
            severity: rule.severity,
            metric: rule.metric,
            subject: subject.to_owned(),
            value: self.value,
            since: self.since,
            resolved,
        }
    }
}

fn sorted(alerts: impl Iterator<Item = Alert>) -> Vec<Alert> {
    let mut alerts: Vec<_> = alerts.collect();
    alerts.sort_unstable_by(|a, b| a.subject.cmp(&b.subject));
    alerts
}

/// The `values` of the subjects of `old`, in the order of the subjects of `new`.
fn align<'a>(old: &FrameSection, values: &'a Series, new: &FrameSection) -> Cow<'a, [f64]> {
    if Arc::ptr_eq(&old.names, &new.names) || old.names == new.names {
        return values.values().into();
    }
    let by_name: HashMap<_, _> = old.names.iter().zip(values.values().iter().copied()).collect();
    new.names.iter().map(|name| by_name.get(name).copied().unwrap_or(f64::NAN)).collect()
}
