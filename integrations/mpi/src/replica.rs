//! One rank's copy of the store.

use std::fmt;

use paceline::params::{Gradients, Store, StoreBuilder};

use crate::error::{Error, Result};
use crate::mean::Mean;
use crate::roll::{Call, Entry, Roll};
use crate::world::World;
use crate::{launch, start};

/// One rank's copy of a store that all ranks step together, with room for this rank's gradients.
pub struct Replica<'w> {
    pub(crate) world: &'w World,
    number: u64,
    pub(crate) store: Store,
    pub(crate) gradients: Gradients,
    /// The steps applied. With the version, it shows a push that only one rank has had.
    pub(crate) steps: u64,
    pub(crate) keys: Vec<(u64, u64)>,
    pub(crate) roll: Roll,
    pub(crate) mean: Mean,
}

/// What [`Replica::verify`] or [`Replica::finish`] found. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Verified {
    /// The CRC-32 of the tensors' bytes, end to end in the store's order.
    pub checksum: u32,
}

impl<'w> Replica<'w> {
    /// Gives every rank a copy of the store that `first` makes on rank 0: its weights, moments,
    /// settings, version and ledger. Collective.
    ///
    /// Only rank 0 calls `first`, so only it needs to see a checkpoint; if that fails, every rank
    /// gets the error. Rank 0 holds the bytes of a checkpoint in memory while it broadcasts them.
    pub fn new<E>(world: &'w World, first: impl FnOnce() -> Result<Store, E>) -> Result<Self>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Self::new_with(world, first, |builder| builder)
    }

    /// As [`new`](Self::new), with `adjust` giving each rank's copy what no file can hold: helper
    /// threads, or a custom schedule, which must be the same on all ranks. More threads than the
    /// cores that `mpirun` has bound the rank to get a warning on standard error.
    pub fn new_with<E>(
        world: &'w World,
        first: impl FnOnce() -> Result<Store, E>,
        adjust: impl FnOnce(StoreBuilder) -> StoreBuilder,
    ) -> Result<Self>
    where
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let (store, gradients) = start::copy(world, || first().map_err(Into::into), adjust)?;
        launch::check_cores(world.rank(), store.threads().count());
        Ok(Self {
            world,
            number: world.next_replica(),
            gradients,
            store,
            steps: 0,
            keys: Vec::new(),
            roll: Roll(Vec::new()),
            mean: Mean::default(),
        })
    }

    /// The store, for any thread to read or save. Make any change to it on every rank alike,
    /// between the same two steps. A rank in [`finish`](Self::finish) cannot, and follows only the
    /// learning rate.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// This rank's gradients, or after a step the mean of all ranks'.
    pub fn gradients(&self) -> &Gradients {
        &self.gradients
    }

    /// This rank's gradients, to fill before each step. A step overwrites them with the mean.
    ///
    /// Tensors added to the store later are not in it, so are not trained until every rank
    /// replaces it with a new [`Store::new_gradients`].
    pub fn gradients_mut(&mut self) -> &mut Gradients {
        &mut self.gradients
    }

    /// Replaces `values` with their weighted mean over the ranks, with the same bits on each: for a
    /// loss to report, say. If all weights are 0 they stay. Collective.
    ///
    /// To put a mean in the store, use [`assign_mean`](Self::assign_mean).
    pub fn mean(&mut self, weight: f64, values: &mut [f32]) -> Result<()> {
        let mut entry = self.entry(Call::Mean);
        (entry.weight, entry.len) = (weight, values.len() as u64);
        self.world.call_roll(entry, &mut self.roll)?;
        self.join_mean(values)
    }

    /// Checks that all ranks hold the same tensors. Collective.
    pub fn verify(&mut self) -> Result<Verified> {
        self.world.call_roll(self.entry(Call::Verify), &mut self.roll)?;
        self.join_verify()
    }

    pub(crate) fn entry(&self, call: Call) -> Entry {
        let mut entry = Entry::new(call);
        (entry.replica, entry.steps, entry.scale) = (self.number, self.steps, 1.0);
        (entry.version, entry.rate) = (self.store.version(), self.store.learning_rate());
        entry.len = self.gradients.as_slice().len() as u64;
        entry
    }

    /// Refuses a call on stores that the roll shows to differ.
    pub(crate) fn check_versions(&self) -> Result<()> {
        let all = || self.roll.0.iter().enumerate();
        Roll::same(all(), "versions", |entry| entry.version)?;
        Roll::same(all(), "counts of steps", |entry| entry.steps)?;
        Roll::same(self.roll.active(), "learning rates", |entry| entry.rate.to_bits())
    }

    pub(crate) fn join_mean(&mut self, values: &mut [f32]) -> Result<()> {
        let len = self.roll.leader().1.len;
        if let Some((rank, entry)) = self.roll.active().find(|(_, entry)| entry.len != len) {
            return Err(Error::argument(rank, "the length", entry.len, "the same on every rank"));
        }
        self.roll.shares(&mut self.mean.shares)?;
        if self.mean.shares.iter().any(Option::is_some) {
            self.mean.run(self.world, values);
        }
        Ok(())
    }

    pub(crate) fn join_verify(&mut self) -> Result<Verified> {
        self.check_versions()?;
        let (snapshot, mut hasher) = (self.store.snapshot(), crc32fast::Hasher::new());
        for tensor in snapshot.tensors() {
            hasher.update(snapshot.tensor_bytes(tensor.id())?);
        }
        let (checksum, mut all) = (hasher.finalize(), vec![0; self.world.size()]);
        self.world.gather_words(&[checksum.into()], &mut all);
        match all.iter().position(|&other| other != all[0]) {
            Some(rank) => Err(Error::Diverged { ranks: [0, rank], what: "weights".into() }),
            None => Ok(Verified { checksum }),
        }
    }
}

impl fmt::Debug for Replica<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica").field("world", self.world).field("store", &self.store).finish()
    }
}
