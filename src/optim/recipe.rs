//! One step of one tensor, as data: what to compute, and on which memory.
//! [`update`](super::update) runs it.

use super::clip::Shaping;
use super::column::MOMENTS;
use super::formula::Formula;
use super::gradient::{CHUNK, Gradient};
use super::place::{Formats, Places};
use crate::simd::{Stream, WritePrefetch};
use crate::sync::Pass;

/// Where a pass writes, and what it checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteMode {
    /// Over the old values. It checks nothing.
    InPlace,
    /// Into other buffers. It checks that every new value is finite.
    Copy,
    /// As `Copy`, past the cache.
    Stream,
    /// Nowhere. It checks that `InPlace` would leave finite whatever is finite now.
    DryRun,
}

/// All that an update needs besides memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recipe {
    pub(super) mode: WriteMode,
    pub(super) formula: Formula,
    pub(super) shaping: Shaping,
    pub(super) formats: Formats,
    /// The share of the new weights in their average, if there is a place for one.
    pub(super) average_share: f32,
    /// Whether to sum the gradient's squares on the way.
    pub(super) measure: bool,
    /// Set if the buffers are worth asking for ahead. Only for [`WriteMode::Copy`].
    pub(super) write_prefetch: Option<WritePrefetch>,
}

/// One step of one tensor, or of a part of it.
#[derive(Debug)]
pub(super) struct TensorUpdate<'a> {
    pub(super) recipe: Recipe,
    /// What is left to do.
    pub(super) gradient: Gradient<'a>,
    /// The index in the tensor of the weight at which the places start.
    pub(super) origin: usize,
    pub(super) places: Places<'a>,
}

impl TensorUpdate<'_> {
    /// The memory that will be read `ahead` values after `at`, which counts from the origin.
    #[inline(always)]
    pub(super) fn streams(&self, at: usize, ahead: usize) -> [Stream; 2 + MOMENTS] {
        let (Places { weights, moments: [a, b, c], .. }, formats) =
            (&self.places, self.recipe.formats);
        let (weight, moment) = (formats.weight_bytes(), formats.moment_bytes());
        [
            self.gradient.stream(self.origin + at + ahead),
            Stream::new(weights.old_bytes(), weight, at + ahead),
            Stream::new(a.old_bytes(), moment, at + ahead),
            Stream::new(b.old_bytes(), moment, at + ahead),
            Stream::new(c.old_bytes(), moment, at + ahead),
        ]
    }
}

impl Pass for TensorUpdate<'_> {
    const CHUNK: usize = CHUNK;

    #[inline]
    fn remaining(&self) -> usize {
        self.gradient.len()
    }

    fn take_front(&mut self, len: usize) -> Self {
        debug_assert_eq!(self.origin, self.gradient.start());
        let (origin, gradient) = (self.origin, self.gradient.take_front(len));
        self.origin += gradient.len();
        let places = self.places.take_front(gradient.len(), self.recipe.formats);
        Self { recipe: self.recipe, gradient, origin, places }
    }
}
