//! What a rule raises.

use std::fmt;

use serde::Serialize;

use super::Metric;
use super::history::seconds;
use crate::clock::Time;

/// How bad something is, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// Worth knowing.
    Info,
    /// Worth a look.
    Warning,
    /// The run suffers.
    Error,
    /// The run is in danger.
    Critical,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Error => "error",
            Self::Critical => "critical",
        })
    }
}

/// A [`Rule`](super::Rule) that fired for one subject, or stopped firing. It displays as one line,
/// whatever its names hold.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Alert {
    /// The rule's name.
    pub rule: String,
    /// The rule's severity.
    pub severity: Severity,
    /// The rule's metric.
    pub metric: Metric,
    /// The node, device, link or worker. It is empty for a metric of the whole run.
    pub subject: String,
    /// The last value, or rate, that met the condition.
    pub value: f64,
    /// When the condition began to hold. It is serialised as the seconds since the clock's start.
    #[serde(serialize_with = "seconds")]
    pub since: Time,
    /// Whether the condition has ceased to hold, or the subject has gone.
    pub resolved: bool,
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rule, severity, metric, subject, value, resolved, .. } = self;
        let (state, verb) = if *resolved { ("resolved", "was") } else { ("firing", "is") };
        // Names are quoted and escaped, so that none can add a line or a terminal command.
        write!(f, "{severity} {rule:?} {state}: {metric}")?;
        if !subject.is_empty() {
            write!(f, " of {subject:?}")?;
        }
        write!(f, " {verb} {value}")
    }
}
