//! Building a group with its first members.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::desk::Desk;
use super::gate::{EpochGate, Members};
use super::group::Group;
use super::link::LinkTable;
use super::mailbox::Mailbox;
use super::member::Member;
use super::plan::Algorithm;
use super::roster::GroupRoster;
use super::settings::Settings;
use super::shared::GroupInner;
use super::topology::Topology;
use crate::clock::Clock;
use crate::error::{Result, require, require_memory};
use crate::simd::InstructionSet;

const MAX_CAPACITY: usize = 1 << 16;

/// The settings of a [`Group`] whose messages carry a `T`.
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder<T = ()> {
    settings: Settings,
    payload: PhantomData<fn(T)>,
}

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
        let gate = GroupRoster::new(&settings, &links, &members.ranks, None)
            .map(|it| EpochGate::new(members, it))?;
        let group = Group(Arc::new(GroupInner { gate, links, settings }));
        let member = |(rank, desk)| Member::new(group.clone(), rank, desk, 0);
        let members = desks.into_iter().enumerate().map(member).collect::<Result<_>>()?;
        Ok((group, members))
    }
}
