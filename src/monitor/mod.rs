//! What a run is doing: history, bottlenecks, alerts and Prometheus.
//!
//! A [`Monitor`] samples a store, a pod, nodes, devices and links from a thread of its own. It
//! reads what they publish anyway, so their hot paths gain no lock and no allocation.
//!
//! ```
//! use std::time::Duration;
//! use paceline::clock::ManualClock;
//! use paceline::monitor::{Metric, Monitor, Rule, Sink};
//! use paceline::params::Store;
//!
//! let (time, minute) = (ManualClock::new(), Duration::from_secs(60));
//! let store = Store::builder().tensor("w", [2], [0.0; 2]).build()?;
//! let monitor = Monitor::builder()
//!     .store(&store)
//!     .rule(Rule::unchanged("stalled", Metric::Version).hold(minute))
//!     .sink(Sink::log())
//!     .clock(time.clock())
//!     .interval(None) // no thread: this example samples by hand
//!     .build()?;
//!
//! store.push([("w", &[3.0, 4.0])])?;
//! monitor.sample();
//! assert_eq!(monitor.history(Metric::GradNorm, ..)?.max(), Some(5.0));
//!
//! time.advance(minute);
//! monitor.sample();
//! assert_eq!(monitor.report().alerts[0].rule, "stalled");
//! # Ok::<(), paceline::Error>(())
//! ```

mod alert;
#[cfg(feature = "alertmanager")]
mod alertmanager;
mod archive;
mod builder;
mod diagnosis;
#[cfg(feature = "prometheus")]
mod export;
mod frame;
mod history;
mod metric;
mod reminders;
mod report;
mod rule;
#[cfg(feature = "prometheus")]
mod server;
mod sink;
mod sources;
mod window;

use std::fmt;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use alert::{Alert, Severity};
pub use builder::MonitorBuilder;
pub use diagnosis::{Bottleneck, Diagnosis, Straggler};
pub use history::{History, Point, Reading};
pub use metric::Metric;
pub use report::Report;
pub use rule::Rule;
#[cfg(feature = "prometheus")]
pub use server::Server;
pub use sink::Sink;

use crate::clock::{Clock, Time};
use crate::error::Result;
use crate::sync::{Background, Process, Swap};
use archive::Archive;
use frame::{Frame, Section};
use rule::Watch;
use sink::Outlets;
use sources::Sources;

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
    _sampler: Option<Arc<Background>>,
    shared: Arc<Shared>,
}

struct Shared {
    /// The process that has its threads, if it has any.
    process: Option<Process>,
    clock: Clock,
    /// The least time between two frames that a rule compares.
    min_span: Duration,
    #[cfg(feature = "prometheus")]
    export: export::Settings,
    /// Outside the lock, so that a scrape holds up no sample.
    latest: Swap<Frame>,
    /// Only samples and queries take this lock, and never the threads that are watched.
    state: Mutex<State>,
    outlets: Outlets,
}

struct State {
    sources: Sources,
    archive: Archive,
    watches: Vec<Watch>,
    /// The frame that rules compare the next with.
    baseline: Option<Arc<Frame>>,
}

impl Monitor {
    /// Begins a monitor that watches nothing yet.
    pub fn builder() -> MonitorBuilder {
        MonitorBuilder::default()
    }

    /// Takes a sample now, and judges the rules on it. The monitor's thread does this at every
    /// [interval](MonitorBuilder::interval). Rules that compare two samples pass over one that
    /// comes less than an interval after the last that they judged.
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
    /// when it did not exist, or [had no room](MonitorBuilder::max_history_bytes).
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

impl Shared {
    /// In a forked child, the state may be locked for good.
    fn require_process(&self) -> Result<()> {
        self.process.map_or(Ok(()), |process| process.require("the monitor"))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn sample(&self) {
        let mut state = self.state();
        let mut frame = state.sources.read(self.clock.now());
        let firing = state.watches.iter().map(Watch::firing_count).sum();
        let untracked = state.watches.iter().map(Watch::untracked).sum();
        let (dropped, bytes) = (self.outlets.dropped(), state.archive.bytes());
        frame.sections.push(own_section(firing, untracked, dropped, bytes));
        self.record(&mut state, frame);
    }

    fn record(&self, state: &mut State, frame: Frame) {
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

impl State {
    fn firing(&self) -> impl Iterator<Item = Alert> {
        self.watches.iter().flat_map(Watch::firing)
    }
}

/// What the monitor says of itself.
fn own_section(firing: usize, untracked: usize, dropped: u64, history_bytes: usize) -> Section {
    Section::whole([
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

/// Runs the snippets of this page as tests.
#[cfg(all(doctest, feature = "prometheus", feature = "alertmanager"))]
#[doc = include_str!("../../docs/monitor.md")]
struct Page;
