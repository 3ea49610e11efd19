//! The handle through which a monitor is queried, and the taking of one sample.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Metric;
use super::alert::Alert;
use super::archive::Archive;
use super::frame::{Frame, FrameSection};
use super::history::{History, Reading};
use super::report::Report;
use super::rule::Watch;
use super::sink::Outlets;
use super::sources::Sources;
use crate::clock::{Clock, Time};
use crate::error::Result;
use crate::sync::{Background, Process, Swap};

/// Samples a run, keeps its history and raises alerts. Clones share it.
///
/// Its threads stop with the last clone, which first gives the sinks up to two seconds to deliver
/// what is queued. Until then it keeps what it watches alive.
///
/// A forked child has none of its threads. There, a monitor with an interval or a sink takes no
/// sample, has an empty report, and answers the rest with [`Error::Forked`](crate::Error::Forked).
#[derive(Clone)]
pub struct Monitor {
    /// First, so that sampling ends before the sinks do.
    pub(super) _sampler: Option<Arc<Background>>,
    pub(super) shared: Arc<MonitorInner>,
}

pub(super) struct MonitorInner {
    /// The process that has its threads, if it has any.
    pub(super) process: Option<Process>,
    pub(super) clock: Clock,
    /// The least time between two frames that a rule compares.
    pub(super) min_span: Duration,
    #[cfg(feature = "prometheus")]
    pub(super) export: super::export::ExportSettings,
    /// Outside the lock, so that a scrape holds up no sample.
    pub(super) latest: Swap<Frame>,
    /// Only samples and queries take this lock, and never the threads that are watched.
    pub(super) state: Mutex<SamplerState>,
    pub(super) outlets: Outlets,
}

pub(super) struct SamplerState {
    pub(super) sources: Sources,
    pub(super) archive: Archive,
    pub(super) watches: Vec<Watch>,
    /// The frame that rules compare the next with.
    pub(super) baseline: Option<Arc<Frame>>,
}

impl Monitor {
    /// Takes a sample now, and judges the rules on it. The monitor's thread does this at every
    /// [interval](super::MonitorBuilder::interval). Rules that compare two samples pass over one
    /// that comes less than an interval after the last that they judged.
    pub fn sample(&self) {
        match self.shared.require_process() {
            Ok(()) => self.shared.sample(),
            Err(error) => log::warn!(target: "paceline::monitor", "no sample: {error}"),
        }
    }

    /// The latest sample of `metric`: a reading for each subject that has a value.
    pub fn latest(&self, metric: Metric) -> Result<Vec<Reading>> {
        self.shared.require_process()?;
        let frame = self.shared.latest.load_full();
        let (section, series) = frame.require(metric)?;
        let pairs = section.names.iter().zip(series.values()).filter(|(_, it)| !it.is_nan());
        let time = frame.time;
        Ok(pairs.map(|(name, &value)| Reading { subject: name.to_string(), value, time }).collect())
    }

    /// The samples of `metric` in `range`, each summed up over all its subjects.
    pub fn history(&self, metric: Metric, range: impl RangeBounds<Time>) -> Result<History> {
        self.shared.require_process()?;
        self.shared.state().archive.query(metric, None, &range)
    }

    /// The samples of `metric` in `range` for one subject, such as a node. There are none from
    /// when it did not exist, or [had no room](super::MonitorBuilder::max_history_bytes).
    pub fn history_of(
        &self,
        metric: Metric,
        subject: &str,
        range: impl RangeBounds<Time>,
    ) -> Result<History> {
        self.shared.require_process()?;
        self.shared.state().archive.query(metric, Some(subject), &range)
    }

    /// Where the time went and which alerts are firing, as of the latest sample.
    pub fn report(&self) -> Report {
        if let Err(error) = self.shared.require_process() {
            log::warn!(target: "paceline::monitor", "no report: {error}");
            return Report { overall: None, recent: None, alerts: Vec::new(), dropped_alerts: 0 };
        }
        let state = self.shared.state();
        Report {
            overall: state.sources.window.overall().diagnose(),
            recent: state.sources.window.recent().diagnose(),
            alerts: state.firing().collect(),
            dropped_alerts: self.shared.outlets.dropped(),
        }
    }

    /// Waits until every sink has delivered or dropped the alerts raised so far.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.shared.require_process()?;
        self.shared.outlets.flush(timeout)
    }

    /// The clock that samples are dated by.
    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }
}

impl MonitorInner {
    /// In a forked child, the state may be locked for good.
    pub(super) fn require_process(&self) -> Result<()> {
        self.process.map_or(Ok(()), |process| process.require("the monitor"))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, SamplerState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn sample(&self) {
        let mut state = self.state();
        let mut frame = state.sources.read(self.clock.now());
        let firing = state.watches.iter().map(Watch::firing_count).sum();
        let untracked = state.watches.iter().map(Watch::untracked).sum();
        let (dropped, bytes) = (self.outlets.dropped(), state.archive.bytes());
        frame.sections.push(own_section(firing, untracked, dropped, bytes));
        self.record(&mut state, frame);
    }

    pub(super) fn record(&self, state: &mut SamplerState, frame: Frame) {
        let (before, frame) = (self.latest.load_full(), Arc::new(frame));
        // The lock admits one writer, so the swap succeeds.
        self.latest.compare_and_swap(&before, frame.clone());
        state.archive.add(&frame);
        let baseline = state.baseline.take_if(|it| frame.time.since(it.time) >= self.min_span);
        state.baseline.get_or_insert_with(|| frame.clone());
        for watch in &mut state.watches {
            watch.judge(baseline.as_deref(), &frame, |alert| self.outlets.send(&alert, frame.time));
        }
        self.outlets.remind(frame.time, || state.firing().collect());
    }
}

impl SamplerState {
    fn firing(&self) -> impl Iterator<Item = Alert> {
        self.watches.iter().flat_map(Watch::firing)
    }
}

/// What the monitor says of itself.
pub(super) fn own_section(
    firing: usize,
    untracked: usize,
    dropped: u64,
    history_bytes: usize,
) -> FrameSection {
    FrameSection::whole([
        (Metric::FiringAlerts, firing as f64),
        (Metric::UntrackedAlerts, untracked as f64),
        (Metric::DroppedAlerts, dropped as f64),
        (Metric::HistoryBytes, history_bytes as f64),
    ])
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sampled = self.shared.latest.load().time;
        f.debug_struct("Monitor").field("sampled", &sampled).finish_non_exhaustive()
    }
}
