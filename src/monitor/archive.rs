//! The past samples, within a retention and a cap on memory.
//!
//! A record always holds each metric's summary over all its subjects, so its size does not depend
//! on their number. What is left of its share of the cap holds the values of single subjects.

use std::collections::VecDeque;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::time::Duration;

use super::frame::{Frame, not_sampled};
use super::{History, Metric, Point};
use crate::clock::Time;
use crate::error::{Result, require};

/// What a record takes beside its values. The queue may have room for twice its records.
const OVERHEAD: usize = 2 * size_of::<ArchivedFrame>();
/// One part in this many of the cap is set aside for the subjects' names.
const NAMES_PART: usize = 16;

/// For each section, the subjects whose values a record holds.
type Kept = Arc<[Box<[Arc<str>]>]>;

pub(super) struct Archive {
    retention: Duration,
    max_bytes: usize,
    /// The values of single subjects that a record has room for.
    room: usize,
    shapes: Vec<SectionShape>,
    records: VecDeque<ArchivedFrame>,
    bytes: usize,
}

/// What is the same in one section of every record.
struct SectionShape {
    metrics: Vec<Metric>,
    /// The values in a summary: the mean, and the extremes unless there is only ever one subject.
    summary: usize,
}

struct ArchivedFrame {
    time: Time,
    /// Shared with the neighbours that have the same, and counted once for all of them.
    kept: Kept,
    /// For each section and each of its metrics: the summary, and then the kept subjects' values.
    values: Box<[f64]>,
}

impl Archive {
    /// An empty archive for frames like `frame`, which come every `interval`.
    pub(super) fn new(
        frame: &Frame,
        interval: Duration,
        retention: Duration,
        max_bytes: usize,
    ) -> Result<Self> {
        let shapes = frame.sections.iter().map(|section| SectionShape {
            metrics: section.columns.iter().map(|(metric, _)| *metric).collect(),
            summary: if section.label.is_some() { 3 } else { 1 },
        });
        let shapes: Vec<_> = shapes.collect();
        let summaries: usize = shapes.iter().map(|it| it.metrics.len() * it.summary).sum();
        let least = OVERHEAD + summaries * size_of::<f64>();
        let samples = (retention.div_duration_f64(interval).ceil() as usize).saturating_add(1);
        let each = (max_bytes - max_bytes / NAMES_PART) / samples;
        require(
            each >= least,
            "max_history_bytes",
            format_args!("{max_bytes}, for {samples} samples of {least} bytes"),
            "more, or a shorter retention, or a longer interval",
        )?;
        let room = (each - least) / size_of::<f64>();
        Ok(Self { retention, max_bytes, room, shapes, records: VecDeque::new(), bytes: 0 })
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn add(&mut self, frame: &Frame) {
        let counts = frame.share(self.room);
        let names = || frame.sections.iter().zip(&counts).map(|(it, &count)| &it.names[..count]);
        let kept = match self.records.back() {
            Some(last) if last.kept.iter().map(|it| &**it).eq(names()) => last.kept.clone(),
            _ => {
                let kept: Kept = names().map(Box::from).collect();
                self.bytes += names_bytes(&kept);
                kept
            }
        };
        let mut values = Vec::with_capacity(self.offset(&kept, self.shapes.len()));
        for ((section, shape), &count) in frame.sections.iter().zip(&self.shapes).zip(&counts) {
            for (_, series) in &section.columns {
                let summary = [series.mean(), series.min(), series.max()];
                values.extend(summary[..shape.summary].iter().map(|it| it.unwrap_or(f64::NAN)));
                values.extend(&series.values()[..count]);
            }
        }
        self.bytes += OVERHEAD + size_of_val(&values[..]);
        self.records.push_back(ArchivedFrame { time: frame.time, kept, values: values.into() });
        self.forget(frame.time);
    }

    fn forget(&mut self, now: Time) {
        while let Some(oldest) = self.records.front()
            && (self.bytes > self.max_bytes || now.since(oldest.time) > self.retention)
        {
            self.bytes -= OVERHEAD + size_of_val(&*oldest.values);
            if !self.records.get(1).is_some_and(|next| Arc::ptr_eq(&next.kept, &oldest.kept)) {
                self.bytes -= names_bytes(&oldest.kept);
            }
            self.records.pop_front();
        }
    }

    /// Where the values of `section` begin in a record that has `kept`.
    fn offset(&self, kept: &Kept, section: usize) -> usize {
        let sections = self.shapes[..section].iter().zip(kept.iter());
        sections.map(|(shape, names)| shape.metrics.len() * (shape.summary + names.len())).sum()
    }

    pub(super) fn query(
        &self,
        metric: Metric,
        subject: Option<&str>,
        range: &impl RangeBounds<Time>,
    ) -> Result<History> {
        let find = |(section, shape): (usize, &SectionShape)| {
            Some((section, shape.metrics.iter().position(|it| *it == metric)?, shape.summary))
        };
        let found = self.shapes.iter().enumerate().find_map(find);
        let (section, column, summary) = found.ok_or_else(|| not_sampled(metric))?;
        // Where a record that has `kept` holds the value, the minimum and the maximum.
        let locate = |kept: &Kept| {
            let start = self.offset(kept, section) + column * (summary + kept[section].len());
            match subject {
                None | Some("") if summary == 1 => Some([start; 3]),
                None => Some([start, start + 1, start + 2]),
                Some(name) => {
                    let at = kept[section].iter().position(|it| **it == *name)?;
                    Some([start + summary + at; 3])
                }
            }
        };
        let (mut points, mut located, mut places) = (Vec::new(), None, None);
        for ArchivedFrame { time, kept, values } in &self.records {
            if !range.contains(time) {
                continue;
            }
            if !located.is_some_and(|it| Arc::ptr_eq(it, kept)) {
                (located, places) = (Some(kept), locate(kept));
            }
            if let Some([value, min, max]) = places.map(|places| places.map(|at| values[at]))
                && !value.is_nan()
            {
                points.push(Point { time: *time, value, min, max });
            }
        }
        Ok(History(points))
    }
}

/// Counts each name in full, since the history may outlive whatever else holds it.
fn names_bytes(kept: &Kept) -> usize {
    const COUNTS: usize = 2 * size_of::<usize>();
    let name = |name: &Arc<str>| size_of_val(name) + (COUNTS + name.len()).next_multiple_of(8);
    COUNTS + size_of_val(&**kept) + kept.iter().flatten().map(name).sum::<usize>()
}
