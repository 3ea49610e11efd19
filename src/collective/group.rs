//! A group as seen from outside: building it, its membership and its links.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::call::Abandoned;
use super::gate::{Epoch, Gate, Members};
use super::link::LinkTable;
use super::mailbox::Mailbox;
use super::roster::Roster;
use super::{Algorithm, Link, LinkStatus, Member, Topology};
use crate::clock::Clock;
use crate::error::{Result, require, require_memory};
use crate::simd::InstructionSet;
use crate::sync::{AtomicU64, CachePadded, Signal};

const MAX_CAPACITY: usize = 1 << 16;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) topology: Topology,
    pub(super) algorithm: Algorithm,
    pub(super) timeout: Duration,
    pub(super) mend: bool,
    pub(super) clock: Clock,
    mailbox_capacity: usize,
}

/// The settings of a [`Group`] whose messages carry a `T`.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder<T = ()> {
    settings: Settings,
    payload: PhantomData<fn(T)>,
}

impl<T> GroupBuilder<T> {
    /// The type that messages carry. The default is `()`.
    pub fn payload<U>(self) -> GroupBuilder<U> {
        GroupBuilder { settings: self.settings, payload: PhantomData }
    }

    /// How collectives move data. The default is [`Algorithm::Auto`].
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.settings.algorithm = algorithm;
        self
    }

    /// How long a send, a receive or a collective may wait. The default is 30 seconds, and
    /// [`Member::set_timeout`] changes it for one member.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// The messages that a mailbox holds at each priority, from 1 to 65,536. The default is 256.
    /// Room for all of them is taken when the member is made, or refused as `OutOfMemory`.
    pub fn mailbox_capacity(mut self, messages: usize) -> Self {
        self.settings.mailbox_capacity = messages;
        self
    }

    /// Whether to link the neighbours of members that have gone, where the rest would otherwise
    /// fall apart. It is on by default. With it off, a split group's collectives fail until the
    /// gap is filled.
    pub fn mend(mut self, mend: bool) -> Self {
        self.settings.mend = mend;
        self
    }

    /// The clock by which links are measured. Deadlines always use real time.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.settings.clock = clock;
        self
    }

    /// The group, and a member for each rank of the topology, in order.
    pub fn build(self) -> Result<(Group<T>, Vec<Member<T>>)> {
        let settings = self.settings;
        let Settings { algorithm, mailbox_capacity: capacity, .. } = settings;
        let blocks = algorithm != Algorithm::Hierarchical(0);
        require(blocks, "algorithm", algorithm, "blocks of at least 1 rank")?;
        require(
            (1..=MAX_CAPACITY).contains(&capacity),
            "mailbox_capacity",
            capacity,
            "1 to 65536",
        )?;
        InstructionSet::active()?;
        require_memory(Mailbox::<T>::bytes(capacity).saturating_mul(settings.topology.size()))?;

        let desks = Vec::from_iter((0..settings.topology.size()).map(|_| Desk::new(capacity)));
        let (members, links) = (Members::numbered(desks.clone()), LinkTable::new());
        let gate = Roster::new(&settings, &links, &members.ranks, None)
            .map(|it| Gate::new(members, it))?;
        let group = Group(Arc::new(Shared { gate, links, settings }));
        let member = |(rank, desk)| Member::new(group.clone(), rank, desk, 0);
        let members = desks.into_iter().enumerate().map(member).collect::<Result<_>>()?;
        Ok((group, members))
    }
}

/// What the others can reach of a member.
pub(super) struct Desk<T> {
    pub(super) mailbox: Mailbox<T>,
    /// For a message or a parcel that came, room in the mailbox, and the end of an epoch.
    pub(super) signal: Signal,
    /// For which round it waits for others. Only a timeout reads it, to say who does not.
    pub(super) waiting: CachePadded<AtomicU64>,
}

impl<T> Desk<T> {
    fn new(capacity: usize) -> Arc<Self> {
        let mailbox = Mailbox::new(capacity);
        Arc::new(Self { mailbox, signal: Signal::new(), waiting: CachePadded::default() })
    }
}

pub(super) struct Shared<T> {
    pub(super) gate: Gate<Desk<T>, Roster>,
    pub(super) links: LinkTable,
    pub(super) settings: Settings,
}

impl<T> Shared<T> {
    /// Begins an epoch with the members that `next` gives, and wakes whoever waited in the last.
    /// Gives the number of calls abandoned before it.
    pub(super) fn change(
        &self,
        next: impl Fn(&Members<Desk<T>>) -> Result<Members<Desk<T>>>,
    ) -> Result<u64> {
        let ended = self.gate.change(|Epoch { members, value, .. }| {
            let members = next(members)?;
            let roster = Roster::new(&self.settings, &self.links, &members.ranks, Some(value))?;
            Ok((members, roster))
        })?;
        ended.members.wake();
        Ok(ended.value.abandoned_calls())
    }

    /// Records in a new epoch that the member at `desk` gives `call` up, unless another has.
    pub(super) fn abandon(&self, rank: usize, desk: &Arc<Desk<T>>, call: &Abandoned) -> Result<()> {
        let ended = self.gate.try_change(|Epoch { members, value, .. }| {
            members.find(rank, desk).map_err(Some)?;
            match value.abandoned_calls() < call.count {
                true => Ok((members.same(), value.abandoning(call.clone()))),
                false => Err(None),
            }
        });
        match ended {
            Ok(ended) => ended.members.wake(),
            Err(None) => {}
            Err(Some(evicted)) => return Err(evicted),
        }
        Ok(())
    }
}

impl<T> Members<Desk<T>> {
    fn wake(&self) {
        self.each.iter().for_each(|desk| desk.signal.notify());
    }
}

/// Members on a [`Topology`], whose messages carry a `T`. This handle watches and changes the
/// group; each [`Member`] takes part in it. Clones share the group.
pub struct Group<T = ()>(pub(super) Arc<Shared<T>>);

impl Group {
    /// Starts a group with one member for each rank of `topology`.
    pub fn builder(topology: Topology) -> GroupBuilder {
        let settings = Settings {
            topology,
            algorithm: Algorithm::Auto,
            timeout: Duration::from_secs(30),
            mend: true,
            clock: Clock::system(),
            mailbox_capacity: 256,
        };
        GroupBuilder { settings, payload: PhantomData }
    }
}

impl<T> Group<T> {
    /// The topology that it was built with.
    pub fn topology(&self) -> &Topology {
        &self.0.settings.topology
    }

    /// The ranks that have a member, in order.
    pub fn ranks(&self) -> Vec<usize> {
        self.0.gate.epoch.load().members.ranks.clone()
    }

    /// Fills a rank whose member has gone. The new member has an empty mailbox, and is awaited in
    /// every collective that has not yet succeeded or failed: if the others give one up from now
    /// on, it fails for the new member too.
    pub fn join(&self, rank: usize) -> Result<Member<T>> {
        require(rank < self.topology().size(), "rank", rank, "a rank of the topology")?;
        require_memory(Mailbox::<T>::bytes(self.0.settings.mailbox_capacity))?;
        let desk = Desk::new(self.0.settings.mailbox_capacity);
        let abandoned = self.0.change(|members| members.with(rank, &desk))?;
        Member::new(self.clone(), rank, desk, abandoned)
    }

    /// Removes the member at `rank`, which gets [`Evicted`](super::CollectiveError::Evicted) from
    /// then on. The others are told as if it had left.
    pub fn evict(&self, rank: usize) -> Result<()> {
        self.0.change(|members| members.evicting(rank)).map(drop)
    }

    /// Every link, in order of sender and then of receiver.
    pub fn links(&self) -> Vec<Link> {
        let Shared { gate, links, settings } = &*self.0;
        let (epoch, now) = (gate.epoch.load_full(), settings.clock.now());
        let Epoch { members, value: Roster { wiring, .. }, .. } = &*epoch;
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
