//! A monitor's settings.

use std::collections::HashSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::archive::Archive;
use super::frame::Frame;
use super::handle::{Monitor, MonitorInner, SamplerState, own_section};
use super::metric::Labels;
use super::rule::{Rule, Watch};
use super::sink::{Outlets, Sink};
use super::sources::{Sources, Watched};
use crate::clock::Clock;
use crate::cluster::Cluster;
use crate::collective::Group;
use crate::error::{Error, Result, require};
use crate::params::Store;
use crate::pod::Pod;
use crate::scheduler::Fleet;
use crate::sync::{Background, Deadline, Process, Swap};

const SECOND: Duration = Duration::from_secs(1);
/// The labels that metrics and alerts have of their own or may gain, and those of Prometheus.
const RESERVED_LABELS: &str = "alertname bottleneck client device group kind le link method name \
    node phase quantile rank reason rule severity sink status subject tensor worker";
/// The first words of the library's own metrics, and of any that it gains.
const RESERVED_WORDS: &str = "checkpoint cluster collective custom device embedding fleet link \
    memory monitor node optimizer pod scheduler shards store table worker";

/// The settings of a [`Monitor`]. It watches one thing of each kind: the last that it was given.
#[must_use]
pub struct MonitorBuilder {
    watched: Watched,
    clock: Clock,
    interval: Option<Duration>,
    retention: Duration,
    max_history_bytes: usize,
    window: Duration,
    rules: Vec<Rule>,
    sinks: Vec<Sink>,
    labels: Labels,
    #[cfg(feature = "prometheus")]
    max_series: usize,
    /// Of the custom metrics, in their order.
    helps: Vec<String>,
}

impl Default for MonitorBuilder {
    fn default() -> Self {
        Self {
            watched: Watched::default(),
            clock: Clock::system(),
            interval: Some(SECOND),
            retention: 3600 * SECOND,
            max_history_bytes: 64 << 20,
            window: 30 * SECOND,
            rules: Vec::new(),
            sinks: Vec::new(),
            labels: Vec::new(),
            #[cfg(feature = "prometheus")]
            max_series: 10_000,
            helps: Vec::new(),
        }
    }
}

impl Monitor {
    /// Begins a monitor that watches nothing yet.
    pub fn builder() -> MonitorBuilder {
        MonitorBuilder::default()
    }
}

impl MonitorBuilder {
    /// Watches a store and its workers.
    pub fn store(mut self, store: &Store) -> Self {
        self.watched.store = Some(store.clone());
        self
    }

    /// Watches a pod's workers, and its store, cluster and fleet unless others are given.
    pub fn pod(mut self, pod: &Pod) -> Self {
        self.watched.pod = Some(pod.clone());
        self
    }

    /// Watches a cluster's nodes. Their statuses change only if something sweeps it.
    pub fn cluster(mut self, cluster: &Cluster) -> Self {
        self.watched.cluster = Some(cluster.clone());
        self
    }

    /// Watches a fleet's devices.
    pub fn fleet(mut self, fleet: &Fleet) -> Self {
        self.watched.fleet = Some(fleet.clone());
        self
    }

    /// Watches a group's links. That from rank 0 to rank 1 is the subject `0>1`.
    pub fn group<T: Send + 'static>(mut self, group: &Group<T>) -> Self {
        let group = group.clone();
        self.watched.links = Some(Box::new(move || group.links()));
        self
    }

    /// Adds a value of your own, such as a loss, as the subject `name` of
    /// [`Metric::Custom`](super::Metric::Custom). It is exported as `paceline_<name>`, described
    /// by `help`: a counter if the name ends in `_total`, and otherwise a gauge.
    ///
    /// The name is a lower-case letter followed by those, digits and `_`. Its first word must not
    /// be one that the library keeps for its own metrics, such as `store` or `node`.
    ///
    /// Every sample calls `read`, which must neither wait nor use the monitor. A NaN or a panic
    /// stands for no value, which [`Rule::missing`] can alert on.
    pub fn custom(
        mut self,
        name: &str,
        help: &str,
        read: impl FnMut() -> f64 + Send + 'static,
    ) -> Self {
        self.helps.push(help.into());
        self.watched.custom.push((name.into(), Box::new(read)));
        self
    }

    /// The memory that the store may take. With it, the store's share of that counts towards the
    /// [memory pressure](super::Metric::MemoryPressure). Nothing enforces it.
    pub fn store_budget_bytes(mut self, bytes: u64) -> Self {
        self.watched.store_budget_bytes = Some(bytes);
        self
    }

    /// The real time between samples: at least 1 ms, and 1 s by default. With `None` there is no
    /// thread, you call [`Monitor::sample`], and the history is laid out for one sample a second.
    /// With an Alertmanager it is at most a minute.
    pub fn interval(self, interval: impl Into<Option<Duration>>) -> Self {
        Self { interval: interval.into(), ..self }
    }

    /// How long samples are kept. The default is an hour.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// The most memory that the history takes. The default is 64 MiB.
    ///
    /// It must have room for each metric's mean and extremes over the whole retention. The rest
    /// holds the values of as many single subjects as fit, the first of each kind.
    pub fn max_history_bytes(self, max_history_bytes: usize) -> Self {
        Self { max_history_bytes, ..self }
    }

    /// What "recent" means in a diagnosis: between once and twice this long. The default is 30 s.
    pub fn window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// Adds a rule. Its name must be unique, and its metric one of something that is watched.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Adds a destination for alerts.
    pub fn sink(mut self, sink: Sink) -> Self {
        self.sinks.push(sink);
        self
    }

    /// Adds a label to every exported series and every posted alert, to tell runs apart.
    /// The name is a letter followed by letters, digits and `_`. The value is any text.
    #[cfg(any(feature = "prometheus", feature = "alertmanager"))]
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push((name.into(), value.into()));
        self
    }

    /// The most series that are exported: at least 100, and 10,000 by default. Beyond it the last
    /// subjects of the largest kinds are left out, and counted in
    /// `paceline_monitor_omitted_series`.
    #[cfg(feature = "prometheus")]
    pub fn max_series(self, max_series: usize) -> Self {
        Self { max_series, ..self }
    }

    /// The clock that dates samples and times the rules.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Takes the first sample, and starts the threads.
    pub fn build(self) -> Result<Monitor> {
        self.check()?;
        let now = self.clock.now();
        let mut sources = Sources::new(self.watched, self.window, now);
        let mut frame = sources.read(now);
        frame.sections.push(own_section(0, 0, 0, 0));
        self.rules.iter().try_for_each(|rule| rule.check(&frame))?;
        let interval = self.interval.unwrap_or(SECOND);
        let archive = Archive::new(&frame, interval, self.retention, self.max_history_bytes)?;
        let watches = self.rules.into_iter().map(Watch::new).collect();
        let shared = Arc::new(MonitorInner {
            process: (self.interval.is_some() || !self.sinks.is_empty()).then(Process::current),
            outlets: Outlets::start(self.sinks, &self.labels, now)?,
            clock: self.clock,
            min_span: self.interval.unwrap_or_default(),
            #[cfg(feature = "prometheus")]
            export: super::export::ExportSettings {
                labels: self.labels,
                helps: self.helps.into(),
                max_series: self.max_series,
            },
            latest: Swap::new(Frame::default()),
            state: Mutex::new(SamplerState { sources, archive, watches, baseline: None }),
        });
        shared.record(&mut shared.state(), frame);

        let start = |interval| {
            let shared = shared.clone();
            Background::spawn("monitor", move |control| {
                loop {
                    control.wait(Deadline::after(interval), || None::<()>);
                    if control.stopping() {
                        return;
                    }
                    shared.sample();
                }
            })
        };
        let sampler = self.interval.map(start).transpose()?;
        Ok(Monitor { _sampler: sampler.map(Arc::new), shared })
    }

    fn check(&self) -> Result<()> {
        let interval = self.interval.unwrap_or(SECOND);
        require(interval >= SECOND / 1000, "interval", interval, "at least 1 ms")?;
        // Only samples send reminders.
        let often = interval <= 60 * SECOND || !self.sinks.iter().any(Sink::wants_reminders);
        require(often, "interval", interval, "at most 60 s with an Alertmanager")?;
        for (name, time) in [("retention", self.retention), ("window", self.window)] {
            require(!time.is_zero(), name, time, "more than zero")?;
        }
        if let Some(bytes) = self.watched.store_budget_bytes {
            let has_store = self.watched.store.is_some() || self.watched.pod.is_some();
            let expected = "more than zero, and a store to watch";
            require(bytes > 0 && has_store, "store_budget_bytes", bytes, expected)?;
        }
        #[cfg(feature = "prometheus")]
        require(self.max_series >= 100, "max_series", self.max_series, "at least 100")?;
        for (name, _) in &self.labels {
            let valid = name.starts_with(|it: char| it.is_ascii_alphabetic())
                && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
            require(valid, "a label's name", name, "a letter, then letters, digits and _")?;
            let free = RESERVED_LABELS.split(' ').all(|it| it != name);
            require(free, "a label's name", name, "one that the library does not keep for itself")?;
        }
        for (name, _) in &self.watched.custom {
            let valid = name.starts_with(|it: char| it.is_ascii_lowercase())
                && name.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9' | '_'));
            require(valid, "a metric's name", name, "one of a to z, then those, digits and _")?;
            let free = RESERVED_WORDS.split(' ').all(|it| Some(it) != name.split('_').next());
            require(free, "a metric's name", name, "a first word that the library does not keep")?;
        }
        unique("label", self.labels.iter().map(|(name, _)| name.as_str()))?;
        unique("rule", self.rules.iter().map(|rule| rule.name.as_str()))?;
        unique("metric", self.watched.custom.iter().map(|(name, _)| &**name))
    }
}

fn unique<'a>(what: &'static str, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    let mut seen = HashSet::new();
    let twice = names.find(|name| !seen.insert(*name));
    twice.map_or(Ok(()), |name| Err(Error::DuplicateName { what, name: name.to_owned() }))
}

impl fmt::Debug for MonitorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MonitorBuilder")
            .field("interval", &self.interval)
            .field("retention", &self.retention)
            .field("rules", &self.rules)
            .field("sinks", &self.sinks)
            .finish_non_exhaustive()
    }
}
