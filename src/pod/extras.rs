//! What a commit carries besides dense gradients, and how a step's assignments become one.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::params::{StagedPush, TensorId};
use crate::simd;

#[derive(Default)]
pub(super) struct Extras {
    pub(super) assignments: HashMap<TensorId, Assignment>,
    pub(super) increments: Vec<(TensorId, i64)>,
    pub(super) rows: Vec<StagedPush>,
    pub(super) figures: Vec<(Arc<str>, f64)>,
    /// The first value that was not finite or too large. The commit is refused for it, as for a
    /// dense gradient, so that the batch is tried again and its worker is not failed.
    pub(super) fault: Option<Error>,
}

pub(super) enum Assignment {
    Floats(simd::Buffer),
    /// Integers or booleans.
    Bytes(Vec<u8>),
}

/// One batch's extras, within a push.
#[derive(Clone, Copy)]
pub(super) struct Share<'a> {
    pub(super) number: u64,
    pub(super) samples: usize,
    pub(super) extras: &'a Extras,
}

/// A tensor's value after some of a step's batches.
pub(super) enum Merged<'a> {
    Mean { values: Cow<'a, [f32]>, samples: usize },
    Last(&'a [u8]),
}

impl Merged<'_> {
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Mean { values, .. } => bytemuck::cast_slice(values),
            Self::Last(bytes) => bytes,
        }
    }
}

/// For each tensor that any share assigns: the mean of its floats over those shares, in their
/// order and weighted by sample count, or else the last one's integers.
pub(super) fn merge<'a>(shares: &[Share<'a>]) -> Result<HashMap<TensorId, Merged<'a>>> {
    let mut merged = HashMap::new();
    for share in shares {
        for (&tensor, assignment) in &share.extras.assignments {
            let next = match (merged.remove(&tensor), assignment) {
                (Some(Merged::Mean { values, samples }), Assignment::Floats(new)) => {
                    let samples = samples + share.samples;
                    let mut values = owned(values)?;
                    let weight = share.samples as f64 / samples as f64;
                    let pairs = values.iter_mut().zip(new.iter());
                    pairs.for_each(|(mean, &new)| *mean = blend(*mean, new, weight));
                    Merged::Mean { values: values.into(), samples }
                }
                (_, Assignment::Floats(new)) => {
                    Merged::Mean { values: Cow::Borrowed(new), samples: share.samples }
                }
                (_, Assignment::Bytes(bytes)) => Merged::Last(bytes),
            };
            merged.insert(tensor, next);
        }
    }
    Ok(merged)
}

/// Equal values keep their bits, so a mask or a constant comes through any step unchanged.
fn blend(mean: f32, new: f32, weight: f64) -> f32 {
    if mean.to_bits() == new.to_bits() {
        return mean;
    }
    (f64::from(mean) * (1.0 - weight) + f64::from(new) * weight) as f32
}

fn owned(values: Cow<'_, [f32]>) -> Result<Vec<f32>> {
    match values {
        Cow::Borrowed(values) => try_copy(values),
        Cow::Owned(values) => Ok(values),
    }
}

pub(super) fn try_copy<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    let (mut copy, bytes) = (Vec::new(), size_of_val(items));
    copy.try_reserve_exact(items.len()).map_err(|_| Error::OutOfMemory { bytes })?;
    copy.extend_from_slice(items);
    Ok(copy)
}
