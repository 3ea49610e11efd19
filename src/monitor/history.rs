//! The answers to queries.

use serde::{Serialize, Serializer};

use crate::clock::Time;

/// One subject's value of a metric, from [`Monitor::latest`](super::Monitor::latest).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Reading {
    /// The node, device, link or worker. It is empty for a metric of the whole run.
    pub subject: String,
    /// Its value.
    pub value: f64,
    /// When it was sampled. It is serialised as the seconds since the clock's start.
    #[serde(serialize_with = "seconds")]
    pub time: Time,
}

/// One sample of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Point {
    /// When it was taken. It is serialised as the seconds since the clock's start.
    #[serde(serialize_with = "seconds")]
    pub time: Time,
    /// The value, or the mean over the subjects if there are several.
    pub value: f64,
    /// The smallest of the subjects' values.
    pub min: f64,
    /// The largest of the subjects' values.
    pub max: f64,
}

/// The samples of one metric in a range of time. Those with no value are left out.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct History(pub(super) Vec<Point>);

impl History {
    /// The samples, oldest first.
    pub fn points(&self) -> &[Point] {
        &self.0
    }

    /// The mean of their values, if there are any.
    pub fn mean(&self) -> Option<f64> {
        let sum = self.0.iter().map(|point| point.value).reduce(|sum, value| sum + value)?;
        Some(sum / self.0.len() as f64)
    }

    /// The smallest value of any subject in any of them.
    pub fn min(&self) -> Option<f64> {
        self.0.iter().map(|point| point.min).reduce(f64::min)
    }

    /// The largest value of any subject in any of them.
    pub fn max(&self) -> Option<f64> {
        self.0.iter().map(|point| point.max).reduce(f64::max)
    }

    /// The `q` quantile of their values by nearest rank, if there are any and `q` is from 0 to 1.
    pub fn quantile(&self, q: f64) -> Option<f64> {
        if self.0.is_empty() || !(0.0..=1.0).contains(&q) {
            return None;
        }
        let mut values: Vec<_> = self.0.iter().map(|point| point.value).collect();
        let rank = ((values.len() as f64 * q).ceil() as usize).clamp(1, values.len());
        Some(*values.select_nth_unstable_by(rank - 1, f64::total_cmp).1)
    }
}

pub(super) fn seconds<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.since(Time::default()).as_secs_f64())
}
