//! What a group's members agree on during one epoch: links, plan and given-up calls.
//!
//! The inboxes for a collective's data belong to the epoch too. Every interruption begins a new
//! one, so nothing left over from an attempt can reach a later one.

use std::sync::Arc;

use super::CollectiveError;
use super::inbox::Inbox;
use super::link::{LinkRow, LinkStatus, LinkTable};
use super::operation::{Abandoned, Notice};
use super::plan::RoutePlan;
use super::settings::Settings;
use super::topology::{Graph, Topology};
use crate::error::Result;
use crate::sync::{CachePadded, LOOM, Memo};

/// The links that exist: the topology's, and those that mend it.
pub(super) struct Wiring {
    mends: Vec<(usize, usize)>,
    /// By the sender's rank, in order of the receiver's.
    rows: Vec<Vec<LinkRow>>,
}

impl Wiring {
    fn new(table: &LinkTable, topology: &Topology, mends: Vec<(usize, usize)>) -> Result<Self> {
        let mut graph = topology.0.clone();
        mends.iter().for_each(|&(a, b)| graph.link(a, b));
        let from = |from| graph.neighbors(from).iter().map(|&to| table.row(from, to)).collect();
        Ok(Self { rows: (0..graph.size()).map(from).collect::<Result<_>>()?, mends })
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &LinkRow> {
        self.rows.iter().flatten()
    }

    pub(super) fn leaving(&self, rank: usize) -> &[LinkRow] {
        self.rows.get(rank).map_or(&[], Vec::as_slice)
    }

    pub(super) fn link(&self, from: usize, to: usize) -> Option<&LinkRow> {
        let rows = self.leaving(from);
        rows.binary_search_by_key(&to, |row| row.data().1).ok().map(|at| &rows[at])
    }

    /// The row that holds the status of both directions.
    pub(super) fn pair(&self, from: usize, to: usize) -> Result<&LinkRow, CollectiveError> {
        self.link(from.min(to), from.max(to)).ok_or(CollectiveError::NotLinked { from, to })
    }
}

/// A group's part of an epoch. Its lists are in the order of the members.
pub(super) struct GroupRoster {
    pub(super) wiring: Arc<Wiring>,
    /// How data moves, or why it cannot.
    pub(super) plan: Result<Arc<RoutePlan>, CollectiveError>,
    /// Calls take turns, since a member may post the next while another still reads the last.
    pub(super) notices: Vec<CachePadded<[Notice; 2]>>,
    /// Made at their first use, since their sizes take every tree of the plan.
    inboxes: Vec<Memo<Inbox>>,
    pub(super) abandoned: Option<Abandoned>,
}

impl GroupRoster {
    /// The roster for `ranks` and the links' present statuses.
    pub(super) fn new(
        settings: &Settings,
        table: &LinkTable,
        ranks: &[usize],
        previous: Option<&Self>,
    ) -> Result<Self> {
        let mends = if settings.mend { settings.topology.mends(ranks) } else { Vec::new() };
        let wiring = match previous {
            Some(previous) if previous.wiring.mends == mends => Arc::clone(&previous.wiring),
            _ => Arc::new(Wiring::new(table, &settings.topology, mends)?),
        };
        let mut usable = Graph::new(ranks.len());
        let mut positions = vec![None; settings.topology.size()];
        ranks.iter().enumerate().for_each(|(member, &rank)| positions[rank] = Some(member));
        for (member, &rank) in ranks.iter().enumerate() {
            for row in wiring.leaving(rank).iter().filter(|row| row.data().1 > rank) {
                if let Some(other) = positions[row.data().1]
                    && table.status(row) == LinkStatus::Active
                {
                    usable.link(member, other);
                }
            }
        }
        let plan = usable
            .require_connected(ranks)
            .map(|()| RoutePlan::new(settings.algorithm, usable, ranks));
        let abandoned = previous.and_then(|it| it.abandoned.clone());
        Ok(Self::empty(ranks.len(), wiring, plan.map(Arc::new), abandoned))
    }

    /// The roster that follows when a member gives `call` up. Nothing needs planning again.
    pub(super) fn abandoning(&self, call: Abandoned) -> Self {
        Self::empty(self.notices.len(), Arc::clone(&self.wiring), self.plan.clone(), Some(call))
    }

    pub(super) fn abandoned_calls(&self) -> u64 {
        self.abandoned.as_ref().map_or(0, |it| it.count)
    }

    pub(super) fn inbox(&self, member: usize) -> &Inbox {
        let capacity = || self.plan.as_ref().map_or(1, |plan| plan.parcels(member));
        self.inboxes[member].get_or_init(|| Inbox::new(capacity()).into())
    }

    /// Drops the parcels that have come for `member`, which must be the caller.
    pub(super) fn empty_inbox(&self, member: usize) {
        while self.inboxes[member].get().and_then(Inbox::pop).is_some() {}
    }

    /// With nothing posted or sent yet.
    fn empty(
        members: usize,
        wiring: Arc<Wiring>,
        plan: Result<Arc<RoutePlan>, CollectiveError>,
        abandoned: Option<Abandoned>,
    ) -> Self {
        let inboxes = (0..members).map(|_| Memo::new()).collect();
        let notices = (0..members).map(|_| CachePadded::default()).collect();
        let roster = Self { wiring, plan, notices, inboxes, abandoned };
        // loom does not see a memo, and so would not see an inbox being handed over.
        (0..members).filter(|_| LOOM).for_each(|member| _ = roster.inbox(member));
        roster
    }
}
