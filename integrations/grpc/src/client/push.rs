//! The push builder, and what comes of a push.

use std::fmt;

use paceline::Values;

use super::changes::{Changes, shorten};
use super::handle::Client;
use super::link::Stub;
use super::stream::{broken, upload};
use crate::error::{ErrorKind, Result};
use crate::wire::chunks::Source;
use crate::wire::proto::{self, PushOutcome};

/// One atomic change to the server's store, from [`Client::prepare`]. Nothing is sent until
/// [`commit`](Self::commit).
#[must_use = "a push does nothing until it is committed"]
pub struct Push<'a> {
    client: &'a mut Client,
    header: proto::PushHeader,
    changes: Changes<'a>,
}

/// How a push that was not refused ended.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// It made a new version.
    Applied(Receipt),
    /// It is in the weights already: an attempt whose reply was lost applied it, or its
    /// [keys](Push::keys) were done.
    Duplicate,
}

impl Outcome {
    /// The receipt, unless the push was a duplicate.
    pub fn receipt(self) -> Option<Receipt> {
        if let Self::Applied(receipt) = self { Some(receipt) } else { None }
    }

    fn of(response: proto::PushResponse) -> Result<Self> {
        match (response.outcome(), response.receipt) {
            (PushOutcome::Applied, Some(receipt)) => Ok(Self::Applied(Receipt(receipt))),
            (PushOutcome::Applied, None) => Err(broken("no receipt")),
            (PushOutcome::Duplicate, _) => Ok(Self::Duplicate),
            (PushOutcome::Unspecified, _) => Err(broken("an unknown outcome")),
        }
    }
}

/// Proof that a push was applied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receipt(proto::Receipt);

impl Receipt {
    /// The version that the push made.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// The L2 norm of all its gradients together, after the scale and before clipping.
    pub fn grad_norm(&self) -> f64 {
        self.0.grad_norm
    }

    /// How many versions came between the client's last pull and the push, if it has pulled.
    pub fn staleness(&self) -> Option<u64> {
        self.0.staleness
    }
}

impl Client {
    /// Takes one optimizer step on each tensor named, all or nothing, and at most once.
    ///
    /// It counts as computed on the last pull, if there was any, so it has a staleness, and is
    /// refused if the server has restarted since.
    pub fn push<'a, V: Into<Values<'a>>>(
        &mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<Outcome> {
        self.prepare().gradients(shorten(gradients)).commit()
    }

    /// Begins a push that can also carry assignments, a scale, keys and a bound on staleness.
    pub fn prepare(&mut self) -> Push<'_> {
        Push::new(self)
    }
}

impl<'a> Push<'a> {
    fn new(client: &'a mut Client) -> Self {
        let header = proto::PushHeader { computed_on: client.weights.stamp(), ..<_>::default() };
        Self { client, header, changes: Changes::default() }
    }

    /// Adds gradients, as f32, bf16 or f16, for any of the tensors that have none yet.
    pub fn gradients<V: Into<Values<'a>>>(
        mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.gradients.add_floats(gradients, self.client.bf16);
        self
    }

    /// Sets tensors to these finite values. Frozen tensors, such as batch-norm statistics, can be set.
    pub fn assign<V: Into<Values<'a>>>(
        mut self,
        values: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.assignments.add_floats(values, false);
        self
    }

    /// Sets tensors of any type to these bytes. A frozen tensor takes any values, such as the
    /// infinities of a mask.
    pub fn assign_bytes<B: AsRef<[u8]> + ?Sized + 'a>(
        mut self,
        values: impl IntoIterator<Item = (impl AsRef<str>, &'a B)>,
    ) -> Self {
        self.changes.byte_assignments.add_bytes(values);
        self
    }

    /// Adds an amount to every element of tensors of integers, such as a count of batches.
    pub fn increment(mut self, amounts: impl IntoIterator<Item = (impl AsRef<str>, i64)>) -> Self {
        self.changes.add_increments(amounts);
        self
    }

    /// Multiplies the gradients by `scale` before clipping: the reciprocal of a loss scale, say.
    pub fn scale(mut self, scale: f64) -> Self {
        self.header.scale = Some(scale);
        self
    }

    /// Keys of your own, as `(source, number)`, in place of the client's. With
    /// them the push applies once even if you repeat it, or another client does. A push may
    /// have 4,096. Their sources may not be [reserved](paceline::ledger::RESERVED_SOURCES),
    /// and should not begin with the 24 bits `0x495353`, as those that the server issues do.
    pub fn keys(mut self, keys: impl IntoIterator<Item = (u64, u64)>) -> Self {
        self.header
            .keys
            .extend(keys.into_iter().map(|(source, number)| proto::Key { source, number }));
        self
    }

    /// Refuses the push if more than `versions` versions have come since the last pull.
    pub fn max_staleness(mut self, versions: u64) -> Self {
        self.header.max_staleness = Some(versions);
        self
    }

    /// Applies all of the push, or none of it.
    pub fn commit(self) -> Result<Outcome> {
        let (Self { client, header, changes }, mut data) = (self, Vec::new());
        if changes.needs_revision_2() {
            client.require_revision_2()?;
        }
        let mut header = proto::PushHeader {
            gradients: changes.gradients.into_stream(&mut data),
            assignments: changes.assignments.into_stream(&mut data),
            byte_assignments: changes.byte_assignments.into_stream(&mut data),
            increments: changes.increments,
            ..header
        };
        if !header.keys.is_empty() {
            return send(client, &header, &data, &mut false);
        }
        let (mut is_in_doubt, mut renewals) = (false, client.link.patience.retries.max(1));
        loop {
            let key = client.next_key()?;
            (header.keys, header.floors) = (vec![key], vec![key]);
            let outcome = send(client, &header, &data, &mut is_in_doubt);
            if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Expired) {
                return outcome;
            }
            client.identity().drop_keys();
            if is_in_doubt || renewals == 0 {
                return outcome;
            }
            renewals -= 1;
        }
    }
}

/// It sets `is_in_doubt` if any attempt went unanswered, and so may have applied.
fn send(
    client: &mut Client,
    header: &proto::PushHeader,
    data: &[Source<'_>],
    is_in_doubt: &mut bool,
) -> Result<Outcome> {
    Outcome::of(client.link.call(async |stub: &mut Stub| {
        // An attempt that times out is dropped at its `await`.
        let before = std::mem::replace(is_in_doubt, true);
        let answer = upload(header, data, |it| stub.push(it)).await;
        if answer
            .as_ref()
            .is_err_and(|it| matches!(it.kind(), ErrorKind::Busy | ErrorKind::Expired))
        {
            *is_in_doubt = before;
        }
        answer
    })?)
}

impl fmt::Debug for Push<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Push").field(&self.header).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reply_that_says_so_is_a_duplicate() {
        let read = |outcome| Outcome::of(proto::PushResponse { receipt: None, outcome }).ok();
        assert_eq!([0, 1, 2, 99].map(read), [None, None, Some(Outcome::Duplicate), None]);
    }
}
