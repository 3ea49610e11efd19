//! Freezing and unfreezing tensors while training.

use std::sync::Arc as StdArc;

use super::amend::Claims;
use super::draft::TensorDraft;
use super::layout::DataType;
use super::root::{Model, Root};
use super::selection::Selection;
use super::store::Store;
use crate::error::Result;

impl Store {
    /// Stops training these tensors, as one new version, until they are [unfrozen](Self::unfreeze).
    ///
    /// Each keeps its group, moments and step count, and its room in
    /// [`Gradients`](super::Gradients). It sits out every push, even one that has a gradient for
    /// it, so threads that are computing need not be told.
    pub fn freeze(&self, tensors: impl Into<Selection>) -> Result<()> {
        self.set_frozen(&tensors.into(), true)
    }

    /// Trains these tensors again, as one new version. Their values must be finite.
    ///
    /// One that was built frozen joins the default group with fresh moments, and only a
    /// [new gradient buffer](Self::new_gradients) has room for it. A pattern or a predicate passes
    /// over tensors of integers.
    pub fn unfreeze(&self, tensors: impl Into<Selection>) -> Result<()> {
        self.set_frozen(&tensors.into(), false)
    }

    fn set_frozen(&self, selection: &Selection, frozen: bool) -> Result<()> {
        let snapshot = self.snapshot();
        let tensors = selection.find(&snapshot)?;
        if selection.is_exact() && !frozen {
            tensors.iter().try_for_each(|it| it.require_floats().map(drop))?;
        }
        let floats = tensors.into_iter().filter(|it| it.data_type == DataType::F32);
        let indices: Vec<_> = floats.map(|it| it.id.index).collect();
        drop(snapshot);
        self.amend(Claims::Everything, |root| self.with_frozen(root, &indices, frozen))
    }

    /// The root after `root`, or none if the tensors at `indices` are as they should be already.
    fn with_frozen(&self, root: &Root, indices: &[usize], frozen: bool) -> Result<Option<Root>> {
        let old = &root.weights.layout.tensors;
        let changed = indices.iter().copied().filter(|&index| old[index].is_frozen() != frozen);
        if changed.clone().next().is_none() {
            return Ok(None);
        }
        let mut model = Model::clone(&root.model);
        let (layout, mut progress) = (StdArc::make_mut(&mut model.layout), Vec::new());
        for index in changed {
            let tensor = &mut layout.tensors[index];
            tensor.set_frozen(frozen);
            if let Some(group) = tensor.group.filter(|_| !frozen) {
                let draft =
                    TensorDraft { freezing: tensor.freezing, ..TensorDraft::of(root, index) };
                let draft = draft.settle(&self.0.pool, Some(model.settings.optimizer(group)))?;
                progress.push((index, draft.progress(root.weights.serial + 1)));
            }
        }
        let next = root.next_with(model, |weights| weights.version += 1);
        Ok(Some(Root { progress: root.progress.with(old.len(), progress.into_iter()), ..next }))
    }
}
