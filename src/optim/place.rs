//! The memory that a step reads and writes for one tensor.

use std::ops::Range;

use bytemuck::Pod;

use super::column::{MOMENTS, Role};
use super::encoding::SCALED;
use super::format::{MomentFormat, WeightFormat};
use super::optimizer::Optimizer;
use crate::simd::ValuesMut;

/// The old and the new contents of the weights or of one column. For a step in place `to` is both,
/// and `from` is empty. Both are empty for a column that the rule does not keep.
#[derive(Debug, Default)]
pub(super) struct Place<'a, T = u8> {
    pub(super) from: &'a [T],
    pub(super) to: &'a mut [T],
}

impl<'a> Place<'a> {
    #[inline(always)]
    pub(super) fn in_place(to: &'a mut [u8]) -> Self {
        Self { from: &[], to }
    }

    #[inline(always)]
    pub(super) fn old_bytes(&self) -> &[u8] {
        if self.from.is_empty() { self.to } else { self.from }
    }

    /// The old elements in `range`, which is not empty.
    #[inline(always)]
    pub(super) fn old<T: Pod>(&self, range: &Range<usize>) -> &[T] {
        &bytemuck::cast_slice(self.old_bytes())[range.clone()]
    }

    /// Room for the new elements in `range`, which is not empty.
    #[inline(always)]
    pub(super) fn room<T: Pod>(&mut self, range: &Range<usize>) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(self.to)[range.clone()]
    }

    /// Both sides of `range`, for a place of `f32` or an empty one.
    #[inline(always)]
    pub(super) fn floats(&mut self, range: &Range<usize>) -> Place<'_, f32> {
        let from = self.from;
        Place {
            from: if from.is_empty() { &[] } else { &bytemuck::cast_slice(from)[range.clone()] },
            to: if self.to.is_empty() { &mut [] } else { self.room(range) },
        }
    }

    #[inline(always)]
    pub(super) fn take_front(&mut self, bytes: usize) -> Self {
        let from = self.from.split_off(..bytes).unwrap_or_default();
        Self { from, to: self.to.split_off_mut(..bytes).unwrap_or_default() }
    }

    #[inline(always)]
    fn reborrow(&mut self) -> Place<'_> {
        Place { from: self.from, to: self.to }
    }
}

/// How the places of a tensor are encoded.
#[derive(Clone, Copy, Debug)]
pub(super) struct Formats {
    pub(super) weights: WeightFormat,
    pub(super) moments: MomentFormat,
    /// How many moments there are, and which of them are squares.
    pub(super) count: u8,
    pub(super) is_square: [bool; MOMENTS],
}

impl Formats {
    #[inline]
    pub(super) fn new(optimizer: &Optimizer, weights: WeightFormat) -> Self {
        let kinds = optimizer.moment_kinds();
        let is_square = std::array::from_fn(|at| kinds.get(at).is_some_and(|it| it.is_square));
        let moments = if kinds.is_empty() { MomentFormat::F32 } else { optimizer.moment_format };
        Self { weights, moments, count: kinds.len() as u8, is_square }
    }

    #[inline(always)]
    pub(super) fn weight_bytes(self) -> usize {
        if self.weights == WeightFormat::F32 { 4 } else { 2 }
    }

    #[inline(always)]
    pub(super) fn moment_bytes(self) -> usize {
        match self.moments {
            MomentFormat::F32 => 4,
            MomentFormat::Bits16 => 2,
            MomentFormat::Bits8 => 1,
        }
    }
}

/// The places of a tensor, or of a part that starts at a multiple of [`SCALED`].
#[derive(Debug, Default)]
pub(super) struct Places<'a> {
    pub(super) weights: Place<'a>,
    pub(super) moments: [Place<'a>; MOMENTS],
    pub(super) scales: [Place<'a>; MOMENTS],
    pub(super) master: Place<'a>,
    pub(super) average: Place<'a>,
    /// Receives the new weights too, and shrinks as it does.
    pub(super) copy: Option<ValuesMut<'a>>,
}

impl<'a> Places<'a> {
    /// The place for a column of `role`, unless it has no element for each weight.
    #[inline(always)]
    pub(super) fn of(&mut self, role: Role) -> Option<&mut Place<'a>> {
        match role {
            Role::Moment(at) => Some(&mut self.moments[at]),
            Role::Scales(at) => Some(&mut self.scales[at]),
            Role::Master => Some(&mut self.master),
            Role::Average => Some(&mut self.average),
            Role::Product => None,
        }
    }

    /// `range` of the weights, of the moments and of the average, which must all be `f32`.
    #[inline(always)]
    pub(super) fn floats(&mut self, range: &Range<usize>) -> [Place<'_, f32>; 2 + MOMENTS] {
        let Self { weights, moments: [a, b, c], average, .. } = self;
        [
            weights.floats(range),
            a.floats(range),
            b.floats(range),
            c.floats(range),
            average.floats(range),
        ]
    }

    /// Splits off the places of the first `len` weights.
    pub(super) fn take_front(&mut self, len: usize, formats: Formats) -> Self {
        let master_bytes = if formats.weights == WeightFormat::Bf16 { 2 } else { 4 };
        Self {
            weights: self.weights.take_front(len * formats.weight_bytes()),
            moments: self.moments.each_mut().map(|it| it.take_front(len * formats.moment_bytes())),
            scales: self.scales.each_mut().map(|it| it.take_front(len.div_ceil(SCALED))),
            master: self.master.take_front(len * master_bytes),
            average: self.average.take_front(len * 4),
            copy: self.copy.as_mut().map(|copy| copy.take_front(len)),
        }
    }

    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> Places<'_> {
        let ([a, b, c], [d, e, f]) = (&mut self.moments, &mut self.scales);
        Places {
            weights: self.weights.reborrow(),
            moments: [a.reborrow(), b.reborrow(), c.reborrow()],
            scales: [d.reborrow(), e.reborrow(), f.reborrow()],
            master: self.master.reborrow(),
            average: self.average.reborrow(),
            copy: self.copy.as_mut().map(ValuesMut::reborrow),
        }
    }
}
