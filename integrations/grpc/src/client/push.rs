//! The push builder, and what comes of a push.

use std::fmt;

use paceline::Values;

use super::changes::Changes;
use super::link::{Stub, upload};
use super::{Client, broken};
use crate::error::Result;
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

impl<'a> Push<'a> {
    pub(super) fn new(client: &'a mut Client) -> Self {
        let header = proto::PushHeader { computed_on: client.weights.stamp(), ..<_>::default() };
        Self { client, header, changes: Changes::default() }
    }

    /// Adds gradients, as f32, bf16 or f16, for any of the tensors that have none yet.
    pub fn gradients<V: Into<Values<'a>>>(
        mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.gradients.add_floats(gradients);
        self
    }

    /// Sets tensors to these finite values. Frozen tensors, such as batch-norm statistics, can be set.
    pub fn assign<V: Into<Values<'a>>>(
        mut self,
        values: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.assignments.add_floats(values);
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

    /// Keys of your own, as `(source, number)`, in place of the one that the client draws. With
    /// them the push applies once even if you repeat it, or another client does. A push may
    /// have 4,096. Their sources may not be [reserved](paceline::ledger::RESERVED_SOURCES).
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
        if header.keys.is_empty() {
            let identity = client.identity();
            let key = proto::Key { source: identity.id, number: identity.pushes };
            (header.keys, header.floors) = (vec![key], vec![key]);
            identity.pushes += 1;
        }
        let call = async |stub: &mut Stub| upload(&header, &data, |it| stub.push(it)).await;
        Outcome::of(client.link.call(call)?)
    }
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
