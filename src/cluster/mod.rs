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
mod event;
mod health;
mod histogram;
mod journal;
mod judge;
mod latency;
mod node;
mod pauses;
mod phi;
mod sample;
mod spec;
mod sweep;
mod tally;
mod view;

use std::fmt;
use std::sync::Arc;

pub use crate::error::cluster::ClusterError;
pub use builder::ClusterBuilder;
pub use event::{Cause, Event, Events, NodeStatus};
pub(crate) use histogram::Histogram;
pub use latency::Latency;
pub use node::Node;
pub use sample::Sample;
pub use spec::NodeSpec;
pub use sweep::Sweeper;
pub use tally::{Census, ClusterMemory};
pub use view::{NodeMetric, View};

use crate::clock::Clock;
use crate::error::Result;
use crate::sync::{AtomicUsize, Swap};
use crate::table::{Column, Roster, Row, Table, Value};
use builder::Settings;
use health::Health;
use journal::Journal;
use pauses::Pauses;

/// A set of nodes and their health. Clones share it.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    settings: Settings,
    table: Table<NodeSpec>,
    health: Health,
    journal: Journal,
    pauses: Swap<Pauses>,
    /// The background sweepers that are running.
    sweepers: AtomicUsize,
    view: Swap<View>,
}

impl Cluster {
    /// A cluster with the default settings.
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    /// Settings for a new cluster.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    fn with(settings: Settings) -> Self {
        let (table, now) = (Table::new(), settings.clock.now());
        let health = Health::new(&table, settings.quantiles);
        Self(Arc::new(Shared {
            journal: Journal::new(settings.event_capacity),
            pauses: Swap::new(Pauses::new(now)),
            sweepers: AtomicUsize::new(0),
            view: Swap::new(View::of(&table, &health, now)),
            settings,
            table,
            health,
        }))
    }

    /// Adds an active node, which counts as having just beaten.
    ///
    /// A node of the same name is replaced in one step, whatever its status. Its metrics are not
    /// inherited, and its handles change nothing from then on.
    pub fn register(&self, name: &str, spec: NodeSpec) -> Result<Node> {
        spec.check()?;
        let draft = self.0.table.draft(name, spec)?;
        self.0.health.start(&draft, &self.0.settings);
        let (row, replaced) = draft.replace();
        replaced.inspect(|old| self.0.health.retire(old.slot()));
        Ok(self.handle(row))
    }

    /// The node named `name`. This hashes the name and allocates, so keep the handle.
    pub fn find(&self, name: &str) -> Option<Node> {
        self.0.table.find(name).map(|row| self.handle(row))
    }

    /// Removes the node named `name`, and says whether there was one.
    pub fn remove(&self, name: &str) -> bool {
        self.0.table.remove(name).inspect(|row| self.0.health.retire(row.slot())).is_some()
    }

    /// Every node.
    pub fn nodes(&self) -> Vec<Node> {
        self.roster().iter().map(|row| self.handle(row.clone())).collect()
    }

    /// The nodes that have `status`.
    pub fn nodes_with(&self, status: NodeStatus) -> Vec<Node> {
        let roster = self.roster();
        let rows = roster.iter().filter(|row| self.0.health.status(row.slot()) == status);
        rows.map(|row| self.handle(row.clone())).collect()
    }

    /// The number of nodes of each status, and the GPU memory free on them: one pass over one
    /// live column.
    pub fn census(&self) -> Census {
        Census::of(&self.roster(), &self.0.health)
    }

    /// Total and available memory, from the live columns.
    pub fn memory(&self) -> ClusterMemory {
        ClusterMemory::of(&self.roster(), &self.0.health)
    }

    /// Copies the live columns into a new view, and publishes it.
    pub fn view(&self) -> View {
        let view = View::of(&self.0.table, &self.0.health, self.clock().now());
        self.0.view.update(|last| if last.is_newer_than(&view) { last } else { &view }.clone());
        view
    }

    /// The view that [`view`](Self::view) or a sweep last published, at no cost a node.
    pub fn last_view(&self) -> View {
        View::clone(&self.0.view.load())
    }

    /// Follows the changes of status from now on.
    pub fn events(&self) -> Events {
        Events::new(self.clone())
    }

    /// Adds a column of the caller's own, to be written through [`Node::row`] and scanned over
    /// [`roster`](Self::roster).
    pub fn add_column<T: Value>(&self, name: &str, initial: T) -> Result<Column<T>> {
        self.0.table.add_column(name, initial)
    }

    /// The nodes at this moment, as rows.
    pub fn roster(&self) -> Roster<NodeSpec> {
        self.0.table.roster()
    }

    /// The clock that heartbeats are measured on.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.0.settings.clock
    }

    fn handle(&self, row: Row<NodeSpec>) -> Node {
        Node::new(self, row)
    }
}

impl Default for Cluster {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cluster").field(&self.census()).finish()
    }
}
