//! The state of a run, for people and for serde.

use std::fmt;

use serde::Serialize;

use super::{Alert, Diagnosis};

/// The most alerts that the text lists.
const SHOWN: usize = 10;

/// Where the time went, and what is wrong. It displays as a few lines, and serialises in full.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Since the monitor was built. There is none if no worker was busy and memory was not short.
    pub overall: Option<Diagnosis>,
    /// The same for the [recent](super::MonitorBuilder::window) samples alone.
    pub recent: Option<Diagnosis>,
    /// The alerts that are firing, in order of rule and then of subject.
    pub alerts: Vec<Alert>,
    /// The alerts that a sink had no room for, or failed on, counted once for each such sink.
    pub dropped_alerts: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.overall {
            Some(overall) => write!(f, "{overall}")?,
            None => f.write_str("no work was measured")?,
        }
        let verdict =
            |it: &Diagnosis| (it.bottleneck, it.straggler.map(|straggler| straggler.rank));
        if let Some(recent) = &self.recent
            && self.overall.as_ref().map(verdict) != Some(verdict(recent))
        {
            write!(f, "\nrecently {recent}")?;
        }
        self.alerts.iter().take(SHOWN).try_for_each(|alert| write!(f, "\n{alert}"))?;
        if self.alerts.len() > SHOWN {
            write!(f, "\nand {} more alerts", self.alerts.len() - SHOWN)?;
        }
        if self.dropped_alerts > 0 {
            write!(f, "\n{} alerts were dropped", self.dropped_alerts)?;
        }
        Ok(())
    }
}
