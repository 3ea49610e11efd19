//! One sample of everything, as columns that no longer change.

use std::sync::Arc;

use super::Metric;
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::table::Series;

/// The subjects of a section, none twice. Frames share the list while it is the same, if they can.
pub(super) type Subjects = Arc<[Arc<str>]>;

/// Every frame of one monitor has the same sections, with the same metrics, in the same order.
#[derive(Debug, Default)]
pub(super) struct Frame {
    pub(super) time: Time,
    pub(super) sections: Vec<FrameSection>,
}

/// The metrics of one kind of subject. NaN stands for "no value".
#[derive(Debug)]
pub(super) struct FrameSection {
    /// The kind of subject, as a label's name, or `None` for the run as a whole.
    pub(super) label: Option<&'static str>,
    pub(super) names: Subjects,
    pub(super) columns: Vec<(Metric, Series)>,
}

impl FrameSection {
    /// Metrics of the run as a whole.
    pub(super) fn whole(values: impl IntoIterator<Item = (Metric, f64)>) -> Self {
        let columns = values.into_iter().map(|(metric, value)| (metric, vec![value].into()));
        Self { label: None, names: [Arc::default()].into(), columns: columns.collect() }
    }

    /// Subjects with no column yet.
    pub(super) fn of(label: &'static str, names: Subjects) -> Self {
        Self { label: Some(label), names, columns: Vec::new() }
    }

    pub(super) fn with(mut self, metric: Metric, values: impl IntoIterator<Item = f64>) -> Self {
        self.columns.push((metric, values.into_iter().collect()));
        self
    }

    /// The subjects that a limit may leave out.
    fn optional(&self) -> usize {
        self.label.map_or(0, |_| self.names.len())
    }
}

impl Frame {
    pub(super) fn find(&self, metric: Metric) -> Option<(&FrameSection, &Series)> {
        self.sections.iter().find_map(|section| {
            let (_, series) = section.columns.iter().find(|(it, _)| *it == metric)?;
            Some((section, series))
        })
    }

    pub(super) fn require(&self, metric: Metric) -> Result<(&FrameSection, &Series)> {
        self.find(metric).ok_or_else(|| not_sampled(metric))
    }

    /// For each section, how many of its first subjects fit when all share room for `values`.
    /// Small sections are served whole, and the large ones split the rest evenly. The sections of
    /// the run as a whole take no part, and get 0.
    pub(super) fn share(&self, mut values: usize) -> Vec<usize> {
        let mut order: Vec<_> = self.sections.iter().enumerate().collect();
        order.sort_by_key(|(_, section)| section.optional() * section.columns.len());
        let mut kept = vec![0; order.len()];
        for (served, &(at, section)) in order.iter().enumerate() {
            let (fair, width) = (values / (order.len() - served), section.columns.len());
            kept[at] = section.optional().min(fair / width);
            values -= kept[at] * width;
        }
        kept
    }
}

pub(super) fn not_sampled(metric: Metric) -> Error {
    Error::setting("metric", metric, "one of something that the monitor was given to watch")
}

/// `part / whole`, or no value if there is no whole.
pub(super) fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { f64::NAN }
}
