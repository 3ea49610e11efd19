//! Which nodes are alive, how well they are doing, and what they add up to.
//!
//! A [`Node`] handle writes heartbeats and samples straight into columns, with no lock, hashing or
//! allocation. A [sweep](Cluster::sweep) reads those columns and changes statuses, and each change
//! is an [`Event`].
//!
//! ```
//! use std::time::Duration;
//! use paceline::clock::ManualClock;
//! use paceline::cluster::{Cluster, NodeSpec, Sample, NodeStatus};
//!
//! let time = ManualClock::new();
//! let cluster = Cluster::builder().clock(time.clock()).build()?;
//! let east = cluster.register("east", NodeSpec::new().gpu_memory_bytes(24 << 30))?;
//! let west = cluster.register("west", NodeSpec::new().gpu_memory_bytes(12 << 30))?;
//! let mut events = cluster.events();
//!
//! time.advance(Duration::from_secs(6));
//! east.record(Sample::heartbeat().latency(Duration::from_millis(2)))?;
//! cluster.sweep();
//!
//! assert_eq!(west.status(), NodeStatus::Failed);
//! assert_eq!(events.try_wait().unwrap().node(), "west");
//! assert_eq!(cluster.memory().gpu_available_bytes, 24 << 30);
//! assert!(cluster.view().to_string().starts_with("Active nodes: 1/2"));
//! # Ok::<(), paceline::Error>(())
//! ```

mod builder;
mod census;
mod event;
mod follow;
mod handle;
mod health;
mod histogram;
mod journal;
mod judge;
mod latency;
mod node;
mod pauses;
mod phi;
mod sample;
mod settings;
mod spec;
mod sweep;
mod tally;
mod view;

pub use crate::error::cluster::ClusterError;
pub use builder::ClusterBuilder;
pub use census::{Census, ClusterMemory};
pub use event::{Cause, Event, NodeStatus};
pub use follow::Events;
pub use handle::Cluster;
pub(crate) use histogram::Histogram;
pub use latency::Latency;
pub use node::Node;
pub use sample::Sample;
pub use spec::NodeSpec;
pub use sweep::Sweeper;
pub use view::{NodeMetric, View};
