//! An assignment of the mean of the ranks' values, which a finishing rank can follow.

use std::collections::HashMap;

use paceline::params::{TensorId, TensorKey};

use crate::error::{Error, Result};
use crate::replica::Replica;
use crate::roll::{Call, Roll};
use crate::start;
use crate::step::Outcome;

impl Replica<'_> {
    /// Sets tensors to the weighted mean of the ranks' values for them, as one new version: for
    /// batch-norm statistics, say. Collective, and followed by ranks in [`finish`](Self::finish).
    ///
    /// The ranks must name the same tensors, in any order. If they name none, or all weights are 0,
    /// nothing changes. It fails as a [step](crate::Step::commit) does.
    pub fn assign_mean<K: TensorKey, V: AsRef<[f32]>>(
        &mut self,
        weight: f64,
        values: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Outcome> {
        let (snapshot, mut own) = (self.store.snapshot(), HashMap::new());
        let checked = values.into_iter().try_for_each(|(key, values)| {
            let tensor = snapshot.info(key).map_err(|error| error.to_string())?;
            let expected = snapshot.get(tensor.id()).map_err(|error| error.to_string())?.len();
            let (name, len) = (tensor.name(), values.as_ref().len());
            if len != expected {
                return Err(format!("{name:?} has {len} values, not {expected}"));
            }
            match own.insert(tensor.id(), values) {
                Some(_) => Err(format!("{name:?} is given twice")),
                None => Ok(()),
            }
        });
        let mut entry = self.entry(Call::Assign);
        (entry.weight, entry.tensors) = (weight, snapshot.tensors().len() as u64);
        let mistake = checked.err().map(|message| start::fail(&mut entry, message));
        drop(snapshot);
        self.world.call_roll(entry, &mut self.roll)?;
        self.join_assign(mistake.unwrap_or_default(), |id| own.get(&id).map(V::as_ref))
    }

    /// The rest of an assignment, after its roll call. `own` has this rank's values, if any.
    pub(crate) fn join_assign<'a>(
        &mut self,
        mistake: Vec<u8>,
        own: impl Fn(TensorId) -> Option<&'a [f32]>,
    ) -> Result<Outcome> {
        let name = "the assignment";
        if let Some((rank, message)) = start::first_failure(self.world, &self.roll, mistake) {
            let expected = "float tensors of the store, each whole and once";
            return Err(Error::argument(rank, name, format_args!("bad ({message})"), expected));
        }
        self.check_versions()?;
        Roll::same(self.roll.0.iter().enumerate(), "tensors", |entry| entry.tensors)?;
        self.roll.shares(&mut self.mean.shares)?;
        let (leader, count) = (self.roll.leader().0, self.roll.0[0].tensors as usize);
        if count == 0 || self.mean.shares.iter().all(Option::is_none) {
            return Ok(Outcome::Idle);
        }

        // A word for each tensor: its length, and in the lowest bit whether this rank names it.
        let snapshot = self.store.snapshot();
        let tensors = snapshot.tensors()[..count].iter().map(|it| (it.id(), it.elements()));
        let word = |(id, len)| (len as u64) << 1 | u64::from(own(id).is_some());
        let words: Vec<u64> = tensors.clone().map(word).collect();
        let mut all = vec![0; count * self.world.size()];
        self.world.gather_words(&words, &mut all);
        let led = &all[leader * count..][..count];
        for (rank, words) in all.chunks(count).enumerate() {
            if words.iter().zip(led).any(|(a, b)| a >> 1 != b >> 1) {
                return Err(Error::Diverged { ranks: [leader, rank], what: "tensors".into() });
            }
            if words != led && self.roll.0[rank].call() == Call::Assign {
                let value = format_args!("to other tensors");
                return Err(Error::argument(rank, name, value, "the same on every rank"));
            }
        }

        let (mut values, mut parts) = (Vec::new(), Vec::new());
        for ((id, len), _) in tensors.zip(led).filter(|(_, word)| *word & 1 == 1) {
            let part = values.len()..values.len() + len;
            values.extend_from_slice(own(id).unwrap_or_default());
            values.resize(part.end, 0.0);
            parts.push((id, part));
        }
        drop(snapshot);
        if parts.is_empty() {
            return Ok(Outcome::Idle);
        }
        self.mean.run(self.world, &mut values);
        let means = parts.into_iter().map(|(id, part)| (id, &values[part]));
        let pushed = self.store.prepare().assign(means).commit();
        self.conclude(pushed)
    }
}
