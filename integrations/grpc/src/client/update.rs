//! The commit of a leased batch.

use std::fmt;

use paceline::Values;
use paceline::pod::Commit;

use super::changes::{Changes, shorten};
use super::handle::Client;
use super::lease::Lease;
use super::link::Stub;
use super::stream::{broken, upload};
use crate::error::Result;
use crate::wire::{COMMITS, proto};

/// What a leased batch hands in, from [`Client::update`]. Nothing is sent until
/// [`commit`](Self::commit), and then all of it counts once, or none of it does.
///
/// It means what a [local update](paceline::pod::Update) means. A tensor that no batch of a step has
/// a gradient for sits that step out. If only some batches have, it counts as zero in the others.
///
/// A server of the protocol's first revision takes only an update that has a gradient for every
/// trained tensor and changes nothing else, and keeps no figures. Any other is an error.
#[must_use = "a batch counts only once its update is committed"]
pub struct Update<'a> {
    client: &'a mut Client,
    header: proto::CommitHeader,
    changes: Changes<'a>,
}

impl Client {
    /// Hands in the gradient of the batch's mean loss, as f32, bf16 or f16. A tensor that is not
    /// named has a gradient of zero, and so still decays: with [`update`](Self::update) it sits out.
    /// Whatever comes of it, the batch ends up counting once, so a loop can ignore the value.
    ///
    /// A server that no longer knows the lease, as after a restart, answers [`Commit::Redo`].
    pub fn commit<'a, V: Into<Values<'a>>>(
        &mut self,
        lease: Lease,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<Commit> {
        Update::new(self, lease, false).gradients(shorten(gradients)).commit()
    }

    /// Begins the commit of a batch that can also carry assignments, counters and figures, and in
    /// which a tensor with no gradient sits out.
    pub fn update(&mut self, lease: Lease) -> Update<'_> {
        Update::new(self, lease, true)
    }
}

impl<'a> Update<'a> {
    /// Unless it is `partial`, a tensor that is not named has a gradient of zero.
    fn new(client: &'a mut Client, lease: Lease, partial: bool) -> Self {
        let header = proto::CommitHeader { lease: lease.0.id, partial, ..<_>::default() };
        Self { client, header, changes: Changes::default() }
    }

    /// Adds gradients of the batch's mean loss, as f32, bf16 or f16.
    pub fn gradients<V: Into<Values<'a>>>(
        mut self,
        gradients: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.gradients.add_floats(gradients, self.client.bf16);
        self
    }

    /// Sets tensors of floats, such as batch-norm statistics, to the mean over the step's batches
    /// that assign them. A frozen tensor may get infinities.
    pub fn assign<V: Into<Values<'a>>>(
        mut self,
        values: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Self {
        self.changes.assignments.add_floats(values, false);
        self
    }

    /// As [`assign`](Self::assign), for the bytes of tensors of any type. Integers and booleans get
    /// the values of the step's last batch that assigns them.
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

    /// Reports the batch's mean of something, such as its loss, for the server's
    /// [figures](crate::ServerStats::figures).
    pub fn figure(mut self, name: impl Into<String>, value: f64) -> Self {
        self.header.figures.push(proto::FigureValue { name: name.into(), value });
        self
    }

    /// Hands it in. Whatever comes of it, the batch ends up counting once, so a loop can ignore the
    /// value. A server that no longer knows the lease, as after a restart, answers [`Commit::Redo`].
    pub fn commit(self) -> Result<Commit> {
        let (Self { client, header, changes }, mut data) = (self, Vec::new());
        let is_whole = changes.gradients.len() == client.weights.trained();
        if header.partial
            && (!is_whole || changes.assignments.len() > 0 || changes.needs_revision_2())
        {
            client.require_revision_2()?;
        }
        let header = proto::CommitHeader {
            worker: client.identity().id,
            gradients: changes.gradients.into_stream(&mut data),
            assignments: changes.assignments.into_stream(&mut data),
            byte_assignments: changes.byte_assignments.into_stream(&mut data),
            increments: changes.increments,
            ..header
        };
        let call = async |stub: &mut Stub| upload(&header, &data, |it| stub.commit(it)).await;
        commit_of(client.link.call(call)?)
    }
}

impl fmt::Debug for Update<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Update").field("figures", &self.header.figures).finish_non_exhaustive()
    }
}

/// An outcome of a later revision counts as `Redo`: after any, a worker goes on to its next take.
fn commit_of(proto::CommitResponse { outcome }: proto::CommitResponse) -> Result<Commit> {
    if outcome == i32::from(proto::CommitOutcome::Unspecified) {
        return Err(broken("no outcome"));
    }
    Ok(COMMITS.into_iter().find(|it| i32::from(it.1) == outcome).map_or(Commit::Redo, |it| it.0))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_commit_outcome_of_a_later_revision_is_redo_and_none_is_an_error() {
        let read = |outcome| commit_of(proto::CommitResponse { outcome }).map_err(|it| it.kind());
        assert_eq!(
            [0, 1, 99].map(read),
            [Err(ErrorKind::Internal), Ok(Commit::Applied), Ok(Commit::Redo)]
        );
    }
}
