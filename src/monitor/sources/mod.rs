//! Reads what is watched into a frame.

mod devices;
mod nodes;
mod store;
mod workers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::Metric;
use super::frame::{Frame, FrameSection};
use super::window::Window;
use crate::clock::Time;
use crate::cluster::Cluster;
use crate::collective::{Link, LinkStatus};
use crate::params::Store;
use crate::pod::Pod;
use crate::scheduler::Fleet;
use devices::DeviceSource;
use nodes::Nodes;
use store::Parameters;

type Read<T> = Box<dyn FnMut() -> T + Send>;

/// What a builder was given to watch.
#[derive(Default)]
pub(super) struct Watched {
    pub(super) store: Option<Store>,
    pub(super) store_budget_bytes: Option<u64>,
    pub(super) pod: Option<Pod>,
    pub(super) cluster: Option<Cluster>,
    pub(super) fleet: Option<Fleet>,
    pub(super) links: Option<Read<Vec<Link>>>,
    pub(super) custom: Vec<(Arc<str>, Read<f64>)>,
}

/// The same, with what each part remembers from one sample to the next.
pub(super) struct Sources {
    store: Option<Parameters>,
    pod: Option<Pod>,
    nodes: Option<Nodes>,
    devices: Option<DeviceSource>,
    links: Option<Read<Vec<Link>>>,
    custom: Vec<(Arc<str>, Read<f64>)>,
    pub(super) window: Window,
}

impl Sources {
    pub(super) fn new(watched: Watched, window: Duration, now: Time) -> Self {
        let Watched { store, store_budget_bytes, pod, cluster, fleet, links, custom } = watched;
        let store = store.or_else(|| Some(pod.as_ref()?.store().clone()));
        let cluster = cluster.or_else(|| Some(pod.as_ref()?.cluster().clone()));
        let fleet = fleet.or_else(|| Some(pod.as_ref()?.scheduler().fleet().clone()));
        Self {
            store: store.map(|store| Parameters::new(store, store_budget_bytes)),
            nodes: cluster.map(Nodes::new),
            devices: fleet.map(DeviceSource::new),
            window: Window::new(window, now),
            pod,
            links,
            custom,
        }
    }

    pub(super) fn read(&mut self, time: Time) -> Frame {
        let mut frame = Frame { time, sections: Vec::new() };
        let sections = &mut frame.sections;
        let store_pressure = self.store.as_mut().and_then(|store| store.read(sections));
        sections.extend(self.nodes.iter_mut().flat_map(Nodes::read));
        sections.extend(self.devices.as_mut().map(DeviceSource::read));
        sections.extend(self.links.as_mut().map(|read| links(&read())));
        if !self.custom.is_empty() {
            sections.push(custom(&mut self.custom));
        }

        let fullest = [Metric::NodeGpuMemoryRatio, Metric::DeviceMemoryRatio]
            .map(|it| frame.find(it)?.1.max());
        let pressure = fullest.into_iter().flatten().chain(store_pressure).reduce(f64::max);
        let value = pressure.unwrap_or(f64::NAN);
        frame.sections.push(FrameSection::whole([(Metric::MemoryPressure, value)]));

        let workers = self.pod.as_ref().map(Pod::workers).unwrap_or_default();
        self.window.add(time, &workers, pressure);
        if let Some(pod) = &self.pod {
            frame.sections.extend(workers::read(pod, &workers, &self.window));
        }
        frame
    }
}

fn links(links: &[Link]) -> FrameSection {
    let names = links.iter().map(|link| format!("{}>{}", link.from, link.to).into());
    let up = |link: &Link| matches!(link.status, LinkStatus::Active | LinkStatus::Congested);
    let latency = |link: &Link| link.latency.map_or(f64::NAN, |it| it.as_secs_f64());
    FrameSection::of("link", names.collect())
        .with(Metric::LinkUp, links.iter().map(|link| up(link).into()))
        .with(Metric::LinkBytes, links.iter().map(|link| link.bytes as f64))
        .with(Metric::LinkLatencySeconds, links.iter().map(latency))
}

fn custom(metrics: &mut [(Arc<str>, Read<f64>)]) -> FrameSection {
    let section = FrameSection::of("name", metrics.iter().map(|(name, _)| name.clone()).collect());
    // The panic hook has already reported a panic.
    let values = metrics.iter_mut().map(|(_, read)| catch_unwind(AssertUnwindSafe(read)));
    section.with(Metric::Custom, values.map(|value| value.unwrap_or(f64::NAN)))
}
