//! Where alerts go. Each sink has a queue and a thread of its own, so that none can hold up a
//! sample or another sink.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::alert::{Alert, Severity};
use super::metric::Labels;
use super::reminders::{Notification, Reminders};
use crate::clock::Time;
use crate::error::{Error, Result};
use crate::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{ArrayQueue, AtomicU64, Background, Deadline, Signal, Statistic};

/// The alerts that may wait for one sink.
const CAPACITY: usize = 4096;
/// The most alerts in one request to an Alertmanager.
const BATCH: usize = 256;
/// How long the sinks get to finish when the monitor is dropped.
const GRACE: Duration = Duration::from_secs(2);

/// A destination for alerts, which gets them in order.
///
/// Up to 4,096 alerts wait for a slow sink. Further ones are dropped, and counted in
/// [`Metric::DroppedAlerts`](super::Metric::DroppedAlerts), as are those that it fails on.
#[must_use]
pub struct Sink {
    target: Target,
    min_severity: Severity,
}

enum Target {
    Callback(Box<dyn FnMut(&Alert) + Send>),
    #[cfg(feature = "alertmanager")]
    Alertmanager(String),
}

/// Delivers some alerts, and says whether that worked.
type Deliver = Box<dyn FnMut(&[Notification]) -> bool + Send>;

impl Sink {
    /// Writes a line through the `log` crate, with the target `paceline::monitor`. The level
    /// follows the severity; that of a resolution is `Info`.
    pub fn log() -> Self {
        Self::callback(|alert| {
            let level = match alert.severity {
                _ if alert.resolved => log::Level::Info,
                Severity::Info => log::Level::Info,
                Severity::Warning => log::Level::Warn,
                Severity::Error | Severity::Critical => log::Level::Error,
            };
            log::log!(target: "paceline::monitor", level, "{alert}");
        })
    }

    /// Calls `deliver` on the sink's thread, once when an alert fires and once when it is resolved.
    /// A panic drops that one alert.
    pub fn callback(deliver: impl FnMut(&Alert) + Send + 'static) -> Self {
        Self { target: Target::Callback(Box::new(deliver)), min_severity: Severity::Info }
    }

    /// Posts to the Alertmanager at `url`, such as `http://127.0.0.1:9093`. It needs the feature
    /// `alertmanager`.
    ///
    /// A request has five seconds. The first sample after every 30 seconds posts the firing alerts
    /// again, which keeps them firing there and makes up for a request that failed. A
    /// resolution is repeated every 90 seconds for five minutes. So the
    /// [interval](super::MonitorBuilder::interval) must be at most a minute. With none, sample at
    /// least that often.
    #[cfg(feature = "alertmanager")]
    pub fn alertmanager(url: impl Into<String>) -> Self {
        Self { target: Target::Alertmanager(url.into()), min_severity: Severity::Info }
    }

    /// Passes over alerts below `severity`. By default it gets all.
    pub fn min_severity(self, severity: Severity) -> Self {
        Self { min_severity: severity, ..self }
    }

    pub(super) fn wants_reminders(&self) -> bool {
        !matches!(self.target, Target::Callback(_))
    }
}

impl fmt::Debug for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sink").field("min_severity", &self.min_severity).finish_non_exhaustive()
    }
}

/// The running sinks. One thread at a time sends to them.
pub(super) struct Outlets {
    outlets: Vec<Outlet>,
}

struct Outlet {
    min_severity: Severity,
    /// For an Alertmanager. Only a sample locks it.
    reminders: Option<Mutex<Reminders>>,
    line: Arc<OutletQueue>,
    thread: Background,
}

/// What an outlet shares with its thread.
struct OutletQueue {
    queue: ArrayQueue<Notification>,
    queued: Statistic,
    /// How many of the queued alerts have been delivered or dropped.
    settled: AtomicU64,
    progress: Signal,
    dropped: Statistic,
}

impl Outlets {
    pub(super) fn start(sinks: Vec<Sink>, labels: &Labels, now: Time) -> Result<Self> {
        let outlets = sinks.into_iter().map(|sink| Outlet::start(sink, labels, now));
        Ok(Self { outlets: outlets.collect::<Result<_>>()? })
    }

    pub(super) fn send(&self, alert: &Alert, now: Time) {
        for outlet in self.outlets.iter().filter(|outlet| outlet.wants(alert)) {
            let mut notice = Notification::new(alert.clone());
            outlet.reminders().iter_mut().for_each(|it| it.note(&mut notice, now));
            outlet.send(notice);
        }
    }

    /// Repeats what is due to the sinks that need it. Reminders leave half a queue to news.
    pub(super) fn remind(&self, now: Time, firing: impl Fn() -> Vec<Alert>) {
        for outlet in &self.outlets {
            let Some(mut reminders) = outlet.reminders() else { continue };
            let room = (CAPACITY / 2).saturating_sub(outlet.line.queue.len());
            let wanted = || firing().into_iter().filter(|it| outlet.wants(it)).collect();
            reminders.due(now, room, wanted).into_iter().for_each(|notice| outlet.send(notice));
        }
    }

    pub(super) fn dropped(&self) -> u64 {
        // Relaxed: a statistic.
        self.outlets.iter().map(|outlet| outlet.line.dropped.load(Relaxed)).sum()
    }

    pub(super) fn flush(&self, timeout: Duration) -> Result<()> {
        let deadline = Deadline::after(timeout);
        let done = self.outlets.iter().all(|outlet| outlet.line.flush(deadline));
        if done { Ok(()) } else { Err(Error::timeout("the sinks of alerts", timeout)) }
    }
}

impl Drop for Outlets {
    fn drop(&mut self) {
        let deadline = Deadline::after(GRACE);
        for Outlet { line, thread, .. } in self.outlets.drain(..) {
            if thread.process().is_current() && !line.flush(deadline) {
                thread.abandon();
            }
        }
    }
}

impl Outlet {
    #[cfg_attr(not(feature = "alertmanager"), expect(unused_variables))]
    fn start(sink: Sink, labels: &Labels, now: Time) -> Result<Self> {
        let reminders = sink.wants_reminders().then(|| Mutex::new(Reminders::new(now)));
        let Sink { target, min_severity } = sink;
        let batch = if reminders.is_some() { BATCH } else { 1 };
        let mut deliver: Deliver = match target {
            Target::Callback(mut call) => Box::new(move |notices| {
                notices.iter().for_each(|notice| call(&notice.alert));
                true
            }),
            #[cfg(feature = "alertmanager")]
            Target::Alertmanager(url) => {
                let manager = super::alertmanager::Alertmanager::new(&url, labels)?;
                Box::new(move |notices| manager.post(notices))
            }
        };
        let line = Arc::new(OutletQueue {
            queue: ArrayQueue::new(CAPACITY),
            queued: 0.into(),
            settled: 0.into(),
            progress: Signal::new(),
            dropped: 0.into(),
        });
        let theirs = line.clone();
        let thread = Background::spawn("alerts", move |control| {
            while let Some(first) = control.wait(Deadline::NEVER, || theirs.queue.pop())
                && !control.stopping()
            {
                let more = std::iter::from_fn(|| theirs.queue.pop()).take(batch - 1);
                theirs.settle(&Vec::from_iter([first].into_iter().chain(more)), &mut deliver);
            }
        })?;
        Ok(Self { min_severity, reminders, line, thread })
    }

    fn wants(&self, alert: &Alert) -> bool {
        alert.severity >= self.min_severity
    }

    fn reminders(&self) -> Option<MutexGuard<'_, Reminders>> {
        self.reminders.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn send(&self, notice: Notification) {
        let OutletQueue { queue, queued, dropped, .. } = &*self.line;
        let counter = if queue.push(notice).is_ok() { queued } else { dropped };
        // Relaxed: a flush need only cover the samples that happened before it.
        counter.fetch_add(1, Relaxed);
        self.thread.wake();
    }
}

impl OutletQueue {
    fn settle(&self, batch: &[Notification], deliver: &mut Deliver) {
        // The panic hook has already reported a panic.
        if !catch_unwind(AssertUnwindSafe(|| deliver(batch))).unwrap_or(false) {
            let news = batch.iter().filter(|notice| !notice.is_reminder).count();
            // Relaxed: a statistic, which the next line publishes.
            self.dropped.fetch_add(news as u64, Relaxed);
        }
        // Release: pairs with `flush`, whose caller so sees what the sink did.
        self.settled.fetch_add(batch.len() as u64, Release);
        self.progress.notify();
    }

    fn flush(&self, deadline: Deadline) -> bool {
        // Relaxed: see `Outlet::send`. Acquire: pairs with `settle`.
        let queued = self.queued.load(Relaxed);
        let done = || (self.settled.load(Acquire) >= queued).then_some(());
        self.progress.wait(deadline, done).is_some()
    }
}
