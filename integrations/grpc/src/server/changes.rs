//! What a push and a commit both carry: the checks before its bytes arrive, and where they go.

use std::collections::HashSet;

use paceline::Values;
use paceline::params::{DataType, Push, Store};
use paceline::pod::Lease;

use super::received::Received;
use crate::error::{ErrorKind, Result};
use crate::wire::proto::{self, CommitHeader, Increment, PushHeader, Tensor};

/// The lists of a header.
pub(super) struct Changes<'a> {
    gradients: &'a [Tensor],
    assignments: &'a [Tensor],
    byte_assignments: &'a [Tensor],
    increments: &'a [Increment],
}

impl<'a> Changes<'a> {
    pub(super) fn of_push(header: &'a PushHeader) -> Self {
        let PushHeader { gradients, assignments, byte_assignments, increments, .. } = header;
        Self { gradients, assignments, byte_assignments, increments }
    }

    pub(super) fn of_commit(header: &'a CommitHeader) -> Self {
        let CommitHeader { gradients, assignments, byte_assignments, increments, .. } = header;
        Self { gradients, assignments, byte_assignments, increments }
    }

    /// In the order of their bytes.
    pub(super) fn tensors(&self) -> impl Iterator<Item = &'a Tensor> + Clone + use<'a> {
        self.gradients.iter().chain(self.assignments).chain(self.byte_assignments)
    }

    /// Refuses what the store would, before room is made for it or a lease is touched.
    pub(super) fn check(&self, store: &Store) -> Result<()> {
        use proto::DataType::{Bf16, F16, F32};
        let snapshot = store.snapshot();
        let invalid = |message: String| Err(ErrorKind::Invalid.because(message));
        for (tensors, what) in [(self.gradients, "gradient"), (self.assignments, "assignment")] {
            for tensor @ Tensor { name, .. } in tensors {
                let (len, own) = (tensor.elements(), snapshot.get(name)?.len());
                if !matches!(tensor.data_type(), F32 | Bf16 | F16) {
                    return Err(tensor.wrong_type("F32, BF16 or F16"));
                } else if len != own {
                    return invalid(format!(
                        "{what} for {name:?} has {len} values, the tensor has {own}"
                    ));
                }
            }
        }
        // A tensor that was frozen while training still has its group, and drops its gradient.
        for Tensor { name, .. } in self.gradients {
            if snapshot.info(name)?.is_frozen() && store.group(name).is_err() {
                return invalid(format!("tensor {name:?} is frozen, and takes no gradient"));
            }
        }
        for tensor @ Tensor { name, .. } in self.byte_assignments {
            let (len, own) = (tensor.bytes()?, snapshot.tensor_bytes(name)?.len());
            if len != own {
                return invalid(format!(
                    "assignment for {name:?} has {len} bytes, the tensor has {own}"
                ));
            }
        }
        let mut named: HashSet<_> = self.byte_assignments.iter().map(|it| &it.name).collect();
        for Increment { name, .. } in self.increments {
            if matches!(snapshot.info(name)?.data_type(), DataType::F32 | DataType::Bool) {
                return invalid(format!(
                    "tensor {name:?} takes no increment: it holds no integers"
                ));
            } else if !named.insert(name) {
                return invalid(format!("tensor {name:?} is given twice"));
            }
        }
        Ok(())
    }

    pub(super) fn add_to(&self, push: Push<'a>, data: &'a Received<'_>) -> Push<'a> {
        push.gradients(self.gradients(data))
            .assign(self.assignments(data))
            .assign_bytes(self.byte_assignments(data))
            .increment(self.increments.iter().map(|it| (&it.name, it.amount)))
    }

    /// Writes all that `header` hands in to `lease`, but the gradients, which are there already.
    pub(super) fn fill(
        header: &CommitHeader,
        data: &Received<'_>,
        lease: &mut Lease,
    ) -> paceline::Result<()> {
        let this = Changes::of_commit(header);
        let (.., mut update) = lease.split();
        this.assignments(data).try_for_each(|(name, values)| update.assign(name, values))?;
        this.byte_assignments(data).try_for_each(|(name, it)| update.assign_bytes(name, it))?;
        this.increments.iter().try_for_each(|it| update.increment(&it.name, it.amount))?;
        header.figures.iter().try_for_each(|it| update.figure(&it.name, it.value))
    }

    fn gradients(&self, data: &'a Received<'_>) -> impl Iterator<Item = (&'a str, Values<'a>)> {
        (0..).zip(self.gradients).map(|(at, tensor)| (&*tensor.name, data.values(at, tensor)))
    }

    fn assignments(&self, data: &'a Received<'_>) -> impl Iterator<Item = (&'a str, Values<'a>)> {
        let tensors = (self.gradients.len()..).zip(self.assignments);
        tensors.map(|(at, tensor)| (&*tensor.name, data.values(at, tensor)))
    }

    fn byte_assignments(
        &self,
        data: &'a Received<'_>,
    ) -> impl Iterator<Item = (&'a str, &'a [u8])> {
        let tensors = (self.gradients.len() + self.assignments.len()..).zip(self.byte_assignments);
        tensors.map(|(at, tensor)| (&*tensor.name, data.bytes(at)))
    }
}
