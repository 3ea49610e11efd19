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
mod handle;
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

pub use alert::{Alert, Severity};
pub use builder::MonitorBuilder;
pub use diagnosis::{Bottleneck, Diagnosis, Straggler};
pub use handle::Monitor;
pub use history::{History, Point, Reading};
pub use metric::Metric;
pub use report::Report;
pub use rule::Rule;
#[cfg(feature = "prometheus")]
pub use server::Server;
pub use sink::Sink;

/// Runs the snippets of this page as tests.
#[cfg(all(doctest, feature = "prometheus", feature = "alertmanager"))]
#[doc = include_str!("../../docs/monitor.md")]
struct Page;
