//! A frame as Prometheus text.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::Metric;
use super::frame::{Frame, FrameSection};
use super::metric::Labels;
use crate::table::Series;

pub(super) struct ExportSettings {
    pub(super) labels: Labels,
    /// Of the custom metrics, in their order.
    pub(super) helps: Arc<[String]>,
    pub(super) max_series: usize,
}

impl ExportSettings {
    pub(super) fn text(&self, frame: Arc<Frame>) -> String {
        let labels = self.labels.iter().cloned().map(|(name, value)| (name.into(), value.into()));
        let mut registry = Registry::with_labels(labels);
        let scrape = Scrape { frame, helps: self.helps.clone(), max_series: self.max_series };
        registry.register_collector(Box::new(scrape));
        let mut text = String::new();
        // Only the writer can fail, and a string does not.
        let _ = prometheus_text::encode(&mut text, &registry);
        text
    }
}

#[derive(Debug)]
struct Scrape {
    frame: Arc<Frame>,
    helps: Arc<[String]>,
    max_series: usize,
}

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let sections = &self.frame.sections;
        let whole = sections.iter().filter(|section| section.label.is_none());
        let always = 1 + whole.map(|section| section.columns.len()).sum::<usize>();
        let counts = self.frame.share(self.max_series.saturating_sub(always));
        let mut omitted = 0;
        for (section, count) in sections.iter().zip(counts) {
            let count = section.label.map_or(1, |_| count);
            for columns in section.columns.chunk_by(|a, b| a.0.name() == b.0.name()) {
                match columns {
                    [(Metric::Custom, series)] => {
                        self.custom(&mut encoder, &section.names[..count], series)?;
                    }
                    _ => family(&mut encoder, section, columns, count)?,
                }
            }
            let rest = section.columns.iter().flat_map(|(_, series)| &series.values()[count..]);
            omitted += rest.filter(|value| !value.is_nan()).count();
        }
        let (name, help) = ("paceline_monitor_omitted_series", "Series beyond the limit");
        write(describe(&mut encoder, name, help, false)?, false, omitted as f64)
    }
}

impl Scrape {
    /// Writes a family for each of `names` that has a value.
    fn custom(
        &self,
        encoder: &mut DescriptorEncoder<'_>,
        names: &[Arc<str>],
        series: &Series,
    ) -> fmt::Result {
        let metrics = names.iter().zip(&*self.helps).zip(series.values());
        for ((name, help), &value) in metrics.filter(|(_, value)| !value.is_nan()) {
            let (counter, name) = (Metric::Custom.is_counter(name), format!("paceline_{name}"));
            write(describe(encoder, &name, help, counter)?, counter, value)?;
        }
        Ok(())
    }
}

/// Writes the first `count` subjects of `columns`, which share a name, unless none has a value.
fn family(
    encoder: &mut DescriptorEncoder<'_>,
    section: &FrameSection,
    columns: &[(Metric, Series)],
    count: usize,
) -> fmt::Result {
    let series = columns.iter().flat_map(|(metric, series)| {
        let values = section.names[..count].iter().zip(series.values());
        values.filter(|(_, value)| !value.is_nan()).map(move |(name, &value)| (metric, name, value))
    });
    let mut series = series.peekable();
    let Some(&(metric, subject, _)) = series.peek() else { return Ok(()) };
    let counter = metric.is_counter(subject);
    let mut family = describe(encoder, metric.name(), metric.help(), counter)?;
    for (metric, subject, value) in series {
        let subject = section.label.map(|label| (label, &**subject));
        let phase = metric.phase().map(|phase| ("phase", phase));
        let labels: Vec<_> = subject.into_iter().chain(phase).collect();
        write(family.encode_family(&labels)?, counter, value)?;
    }
    Ok(())
}

fn describe<'a>(
    encoder: &'a mut DescriptorEncoder<'_>,
    name: &'a str,
    help: &str,
    counter: bool,
) -> Result<MetricEncoder<'a>, fmt::Error> {
    // The encoder adds a counter's suffix itself.
    match name.strip_suffix("_total").filter(|_| counter) {
        Some(stem) => encoder.encode_descriptor(stem, help, None, MetricType::Counter),
        None => encoder.encode_descriptor(name, help, None, MetricType::Gauge),
    }
}

fn write(encoder: MetricEncoder<'_>, counter: bool, value: f64) -> fmt::Result {
    match counter {
        true => ConstCounter::new(value).encode(encoder),
        false => ConstGauge::new(value).encode(encoder),
    }
}
