//! The roll call that opens every collective call.
//!
//! MPI hangs, or corrupts memory, if ranks disagree on which collective comes next or on its
//! length. So each call begins with the one exchange that always matches: an all-gather of a
//! fixed-size [`Entry`]. What follows it is a pure function of the roll, which every rank has, so
//! all go on or all refuse.

use bytemuck::{Pod, Zeroable};

use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Start,
    Step,
    /// After a step that was not finite: says whose gradients were not.
    Blame,
    Mean,
    Assign,
    Verify,
    /// Joins whichever call the others make on their replicas, with nothing to add.
    Finish,
    Leave,
}

impl Call {
    const ALL: [Self; 8] = [
        Self::Start,
        Self::Step,
        Self::Blame,
        Self::Mean,
        Self::Assign,
        Self::Verify,
        Self::Finish,
        Self::Leave,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Start => "Replica::new",
            Self::Step | Self::Blame => "step",
            Self::Mean => "mean",
            Self::Assign => "assign_mean",
            Self::Verify => "verify",
            Self::Finish => "finish",
            Self::Leave => "drop",
        }
    }
}

/// One rank's part of the roll. It travels as words of 64 bits.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Entry {
    call: u64,
    /// Which replica the call is on: they are numbered as they are made.
    pub(crate) replica: u64,
    /// How many values are to follow.
    pub(crate) len: u64,
    /// In a finish: how many calls of the others it has joined.
    pub(crate) joined: u64,
    /// In an assignment or a finish: how many tensors the store has.
    pub(crate) tensors: u64,
    /// In a start or an assignment: not zero if an error's message is to follow.
    pub(crate) failed: u64,
    pub(crate) weight: f64,
    pub(crate) scale: f64,
    pub(crate) keys: u64,
    /// The first of the keys, which saves an exchange when no rank has more.
    pub(crate) key: [u64; 2],
    pub(crate) version: u64,
    pub(crate) steps: u64,
    pub(crate) rate: f64,
}

// SAFETY: every field is a number of 8 bytes, for which zero is a value.
#[allow(unsafe_code)]
unsafe impl Zeroable for Entry {}
// SAFETY: `repr(C)` leaves no padding between such fields, and any bits are a value of each.
#[allow(unsafe_code)]
unsafe impl Pod for Entry {}

impl Entry {
    pub(crate) fn new(call: Call) -> Self {
        Self { call: call as u64, ..Self::default() }
    }

    pub(crate) fn call(&self) -> Call {
        Call::ALL.get(self.call as usize).copied().unwrap_or(Call::Leave)
    }
}

/// Every rank's entry, in order.
pub(crate) struct Roll(pub(crate) Vec<Entry>);

impl Roll {
    /// The lowest rank that is not finishing, or else the last to finish. Its call is everyone's.
    pub(crate) fn leader(&self) -> (usize, &Entry) {
        let last = || self.0.iter().enumerate().min_by_key(|(_, entry)| entry.joined);
        self.active().next().or_else(last).expect("a job has a rank")
    }

    /// The ranks that are not finishing.
    pub(crate) fn active(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.0.iter().enumerate().filter(|(_, entry)| entry.call() != Call::Finish)
    }

    /// Refuses the call unless all ranks are in it.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(rank) = self.0.iter().position(|entry| entry.call() == Call::Leave) {
            return Err(Error::Left { rank });
        }
        let (first, leader) = self.leader();
        for (rank, entry) in self.0.iter().enumerate() {
            let follows = entry.call() == Call::Finish
                && matches!(leader.call(), Call::Step | Call::Mean | Call::Assign | Call::Verify);
            let other = if entry.call() != leader.call() && !follows {
                entry.call().name()
            } else if entry.replica != leader.replica {
                "another replica"
            } else {
                continue;
            };
            let calls = [leader.call().name(), other];
            return Err(Error::OutOfStep { ranks: [first, rank], calls });
        }
        Ok(())
    }

    /// Refuses the call unless `value` is the same for all of `entries`.
    pub(crate) fn same<'a>(
        mut entries: impl Iterator<Item = (usize, &'a Entry)>,
        what: &'static str,
        value: impl Fn(&Entry) -> u64,
    ) -> Result<()> {
        let Some((first, expected)) = entries.next() else { return Ok(()) };
        match entries.find(|(_, entry)| value(entry) != value(expected)) {
            Some((rank, _)) => Err(Error::Diverged { ranks: [first, rank], what: what.into() }),
            None => Ok(()),
        }
    }

    /// Writes each rank's factor in the weighted mean, or none for a rank of no weight.
    pub(crate) fn shares(&self, shares: &mut Vec<Option<f32>>) -> Result<()> {
        let mut total = 0.0;
        for (rank, entry) in self.active() {
            total += entry.weight;
            if !(entry.weight >= 0.0 && total.is_finite()) {
                let expected = "a finite number, not negative";
                return Err(Error::argument(rank, "weight", entry.weight, expected));
            }
            if !((entry.scale as f32).is_finite() && entry.scale >= 0.0) {
                return Err(Error::argument(
                    rank,
                    "scale",
                    entry.scale,
                    "a finite f32, not negative",
                ));
            }
        }
        let share = |it: &Entry| (it.weight > 0.0).then(|| (it.weight / total * it.scale) as f32);
        shares.clear();
        shares.extend(self.0.iter().map(share));
        Ok(())
    }
}
