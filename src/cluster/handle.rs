//! The handle through which threads share a cluster.

use std::fmt;
use std::sync::Arc;

use super::census::{Census, ClusterMemory};
use super::health::Health;
use super::journal::Journal;
use super::pauses::SweeperPauses;
use super::settings::Settings;
use super::spec::NodeSpec;
use super::view::View;
use crate::clock::Clock;
use crate::error::Result;
use crate::sync::{AtomicUsize, Swap};
use crate::table::{Column, Roster, Table, Value};

/// A set of nodes and their health. Clones share it.
#[derive(Clone)]
pub struct Cluster(pub(super) Arc<ClusterInner>);

pub(super) struct ClusterInner {
    pub(super) settings: Settings,
    pub(super) table: Table<NodeSpec>,
    pub(super) health: Health,
    pub(super) journal: Journal,
    pub(super) pauses: Swap<SweeperPauses>,
    /// The background sweepers that are running.
    pub(super) sweepers: AtomicUsize,
    pub(super) view: Swap<View>,
}

impl Cluster {
    /// A cluster with the default settings.
    pub fn new() -> Self {
        Self::with(Settings::default())
    }

    pub(super) fn with(settings: Settings) -> Self {
        let (table, now) = (Table::new(), settings.clock.now());
        let health = Health::new(&table, settings.quantiles);
        Self(Arc::new(ClusterInner {
            journal: Journal::new(settings.event_capacity),
            pauses: Swap::new(SweeperPauses::new(now)),
            sweepers: AtomicUsize::new(0),
            view: Swap::new(View::of(&table, &health, now)),
            settings,
            table,
            health,
        }))
    }

    /// Removes the node named `name`, and says whether there was one.
    pub fn remove(&self, name: &str) -> bool {
        self.0.table.remove(name).inspect(|row| self.0.health.retire(row.slot())).is_some()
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

    /// Adds a column of the caller's own, to be written through [`Node::row`](super::Node::row) and
    /// scanned over [`roster`](Self::roster).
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
