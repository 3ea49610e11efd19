//! A group as seen from outside: its membership and its links.

use std::fmt;
use std::sync::Arc;

use super::gate::Epoch;
use super::link::{Link, LinkStatus};
use super::roster::GroupRoster;
use super::shared::GroupInner;
use super::topology::Topology;
use crate::error::Result;

/// Members on a [`Topology`], whose messages carry a `T`. This handle watches and changes the
/// group; each [`Member`](super::Member) takes part in it. Clones share the group.
pub struct Group<T = ()>(pub(super) Arc<GroupInner<T>>);

impl<T> Group<T> {
    /// The topology that it was built with.
    pub fn topology(&self) -> &Topology {
        &self.0.settings.topology
    }

    /// The ranks that have a member, in order.
    pub fn ranks(&self) -> Vec<usize> {
        self.0.gate.epoch.load().members.ranks.clone()
    }

    /// Removes the member at `rank`, which gets [`Evicted`](super::CollectiveError::Evicted) from
    /// then on. The others are told as if it had left.
    pub fn evict(&self, rank: usize) -> Result<()> {
        self.0.change(|members| members.evicting(rank)).map(drop)
    }

    /// Every link, in order of sender and then of receiver.
    pub fn links(&self) -> Vec<Link> {
        let GroupInner { gate, links, settings } = &*self.0;
        let (epoch, now) = (gate.epoch.load_full(), settings.clock.now());
        let Epoch { members, value: GroupRoster { wiring, .. }, .. } = &*epoch;
        let status = |&(from, to): &(usize, usize)| {
            let set = wiring.pair(from, to).map_or(LinkStatus::Failed, |pair| links.status(pair));
            match members.get(from).and(members.get(to)) {
                None => LinkStatus::Failed,
                Some(end) if set == LinkStatus::Active && end.mailbox.congested() => {
                    LinkStatus::Congested
                }
                Some(_) => set,
            }
        };
        wiring.all().map(|row| links.read(row, status(row.data()), now)).collect()
    }

    /// Marks both directions between `a` and `b` as active, failed or under maintenance. A link
    /// that is down refuses messages, and collectives take other links, starting over if need be.
    pub fn set_link_status(&self, a: usize, b: usize, status: LinkStatus) -> Result<()> {
        self.0.links.set_status(self.0.gate.epoch.load().value.wiring.pair(a, b)?, status)?;
        self.0.change(|members| Ok(members.same())).map(drop)
    }
}

impl<T> Clone for Group<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for Group<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("ranks", &self.ranks()).finish_non_exhaustive()
    }
}
