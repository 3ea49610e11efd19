//! A step: the mean of the ranks' gradients, pushed to each rank's store.
//!
//! Every rank pushes the same bits and keys to the same state, and a push gives the same result on
//! every CPU. So all apply it or all refuse it, with no vote. The exception is a rank that runs out of
//! memory: the next roll call shows that its version has fallen behind.

use paceline::params::{self, Receipt};

use crate::error::{Error, Result};
use crate::replica::Replica;
use crate::roll::{Call, Roll};

/// The most keys that the ranks may bring to a step, counting each as the one that has most.
const MAX_KEYS: u64 = 1 << 26;

/// This rank's part in a step, from [`Replica::prepare`].
#[derive(Debug)]
#[must_use = "a step does nothing until it is committed"]
pub struct Step<'r, 'w> {
    replica: &'r mut Replica<'w>,
    weight: f64,
    scale: f64,
}

/// How a step or an assignment that was not refused ended. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// It made a new version.
    Applied(Receipt),
    /// All its keys were done already, so nothing changed.
    Duplicate,
    /// No rank had a weight or a key, so nothing changed.
    Idle,
}

impl<'w> Replica<'w> {
    /// Pushes the weighted mean of all ranks' gradients, on every rank or on none, unless one
    /// [runs out of memory](Step::commit). Collective.
    ///
    /// `weight` is this rank's part in the mean, such as its number of samples. At 0 its gradients
    /// are not read. This is shorthand for [`prepare`](Self::prepare) with a weight alone.
    pub fn step(&mut self, weight: f64) -> Result<Outcome> {
        self.prepare().weight(weight).commit()
    }

    /// Begins a step that can carry keys and a scale.
    pub fn prepare(&mut self) -> Step<'_, 'w> {
        Step::new(self)
    }
}

impl<'r, 'w> Step<'r, 'w> {
    fn new(replica: &'r mut Replica<'w>) -> Self {
        replica.keys.clear();
        Self { replica, weight: 1.0, scale: 1.0 }
    }

    /// This rank's part in the mean, such as its number of samples. At 0 its gradients are not
    /// read. The default is 1.
    pub fn weight(self, weight: f64) -> Self {
        Self { weight, ..self }
    }

    /// Multiplies this rank's gradients: by the reciprocal of a loss scale, say. The default is 1.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Adds keys, as `(source, number)`. Every rank's ledger records the keys of all ranks with the
    /// step, so any rank's checkpoint says which batches it contains. With a weight of 0 they
    /// record work as skipped. No two ranks may give the same key.
    pub fn keys(self, keys: impl IntoIterator<Item = (u64, u64)>) -> Self {
        self.replica.keys.extend(keys);
        self
    }

    /// Applies the step on every rank, or on none. Collective.
    ///
    /// The exception is [`OutOfMemory`](paceline::Error::OutOfMemory), which one rank can meet
    /// while the others apply the step. Their next step then fails with [`Error::Diverged`].
    pub fn commit(self) -> Result<Outcome> {
        let Self { replica, weight, scale } = self;
        replica.keys.sort_unstable();
        replica.keys.dedup();
        let mut entry = replica.entry(Call::Step);
        (entry.weight, entry.scale, entry.keys) = (weight, scale, replica.keys.len() as u64);
        entry.key = replica.keys.first().map_or([0; 2], |&key| key.into());
        replica.world.call_roll(entry, &mut replica.roll)?;
        replica.join_step()
    }
}

impl Replica<'_> {
    /// The rest of a step, after its roll call.
    pub(crate) fn join_step(&mut self) -> Result<Outcome> {
        self.check_versions()?;
        Roll::same(self.roll.0.iter().enumerate(), "gradients' lengths", |entry| entry.len)?;
        self.roll.shares(&mut self.mean.shares)?;
        let keys = self.all_keys()?;
        let weighted = self.mean.shares.iter().any(Option::is_some);
        let mut push = self.store.prepare().keys(keys.iter().map(|&(key, _)| key));
        if weighted {
            self.mean.run(self.world, self.gradients.as_mut_slice());
            push = push.gradients(&self.gradients);
        } else if keys.is_empty() {
            return Ok(Outcome::Idle);
        }
        let pushed = push.commit();
        self.conclude(pushed)
    }

    /// Counts a push of the mean, or says which ranks are to blame for its refusal.
    pub(crate) fn conclude(
        &mut self,
        pushed: paceline::Result<params::Outcome>,
    ) -> Result<Outcome> {
        match pushed.map(|outcome| outcome.receipt()) {
            Ok(Some(receipt)) => {
                self.steps += 1;
                Ok(Outcome::Applied(receipt))
            }
            Ok(None) => Ok(Outcome::Duplicate),
            Err(source @ paceline::Error::NonFinite { .. }) => Err(match self.blame()? {
                ranks if ranks.is_empty() => source.into(),
                ranks => Error::NonFinite { ranks, source },
            }),
            Err(error) => Err(error.into()),
        }
    }

    /// The keys of all ranks, each with its rank.
    fn all_keys(&self) -> Result<Vec<((u64, u64), usize)>> {
        let entries = self.roll.0.iter().enumerate();
        let (most, rank) =
            entries.clone().map(|(rank, it)| (it.keys, rank)).max().unwrap_or((0, 0));
        let mut keys: Vec<_> = if most <= 1 {
            entries.filter(|(_, it)| it.keys == 1).map(|(rank, it)| (it.key.into(), rank)).collect()
        } else if most.saturating_mul(self.world.size() as u64) <= MAX_KEYS {
            let mut own: Vec<[u64; 2]> = self.keys.iter().map(|&key| key.into()).collect();
            own.resize(most as usize, [0; 2]);
            let mut all = vec![[0; 2]; own.len() * self.world.size()];
            self.world.gather_words(own.as_flattened(), all.as_flattened_mut());
            let each = entries.zip(all.chunks(own.len())).flat_map(|((rank, entry), keys)| {
                keys[..entry.keys as usize].iter().map(move |&key| (key.into(), rank))
            });
            each.collect()
        } else {
            let expected = "at most 2^26 divided by the number of ranks";
            return Err(Error::argument(rank, "the number of keys", most, expected));
        };
        keys.sort_unstable();
        match keys.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(&[_, (key, rank)]) => {
                Err(Error::argument(rank, "a key", key, "one that no other rank gives"))
            }
            _ => Ok(keys),
        }
    }

    /// The ranks whose gradients were not finite. Each rank has seen only its slice of them.
    fn blame(&mut self) -> Result<Vec<usize>> {
        self.world.call_roll(self.entry(Call::Blame), &mut self.roll)?;
        let size = self.world.size();
        let mut seen = vec![0; size.div_ceil(64)];
        self.mean.blamed.iter().for_each(|rank| seen[rank / 64] |= 1 << (rank % 64));
        let mut all = vec![0; seen.len() * size];
        self.world.gather_words(&seen, &mut all);
        let blamed = |rank: &usize| {
            all.chunks(seen.len()).any(|seen| seen[rank / 64] >> (rank % 64) & 1 == 1)
        };
        Ok((0..size).filter(blamed).collect())
    }
}
