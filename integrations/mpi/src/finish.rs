//! A rank that has run out of batches, and joins the others' calls until they have too.

use crate::error::{Error, Result};
use crate::replica::{Replica, Verified};
use crate::roll::Call;

impl<'w> Replica<'w> {
    /// Says that this rank has no more batches. It joins the others' calls with a weight of 0, and
    /// follows their learning rate, until all ranks have called this. Then it does as
    /// [`verify`](Self::verify). Training may go on afterwards, with the next epoch say.
    ///
    /// A call that is refused for its gradients or arguments is reported to the ranks that made it.
    /// It follows only calls on this replica: one on another is [`Error::OutOfStep`].
    pub fn finish(&mut self) -> Result<Verified> {
        let mut calls = 0;
        loop {
            let mut entry = self.entry(Call::Finish);
            (entry.joined, entry.tensors) = (calls, self.store.snapshot().tensors().len() as u64);
            calls += 1;
            self.world.call_roll(entry, &mut self.roll)?;
            let leader = *self.roll.leader().1;
            if leader.rate != self.store.learning_rate() {
                self.store.set_learning_rate(leader.rate)?;
            }
            let joined = match leader.call() {
                Call::Step => {
                    self.keys.clear();
                    self.join_step().map(drop)
                }
                Call::Mean => self.join_mean(&mut vec![0.0; leader.len as usize]),
                Call::Assign => self.join_assign(Vec::new(), |_| None).map(drop),
                Call::Verify => self.join_verify().map(drop),
                _ => return self.join_verify(),
            };
            match joined {
                Err(error @ Error::Paceline(paceline::Error::OutOfMemory { .. })) => {
                    return Err(error);
                }
                Err(Error::Argument { .. } | Error::NonFinite { .. } | Error::Paceline(_)) => {}
                other => other?,
            }
        }
    }
}
