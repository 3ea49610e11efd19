//! The update pass over one tensor: it reads the gradient, the weights and the columns once, and
//! writes the new ones.
//!
//! Weights and moments of `f32` go straight through a [loop](super::pipeline), and so do Adam's
//! [compact ones](super::compact). All else goes a span at a time through a [stage](super::stage)
//! that stays in the nearest cache.

use std::ops::Range;

use super::clip::Shaping;
use super::column::{MOMENTS, MomentFormat, WeightFormat};
use super::compact::{self, CompactSpan};
use super::encoding::SCALED;
use super::formula::Formula;
use super::gradient::{BLOCK, CHUNK, Gradient, STAGED, Squares};
use super::pipeline::{AHEAD, COPY, IN_PLACE, STREAM, Span};
use super::place::{Formats, Places};
use super::stage::Stage;
use crate::simd::{Isa, Kernel, Stream, StreamFence, WritePrefetch, dispatch};
use crate::sync::Pass;

/// Where a pass writes, and what it checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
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
    pub(super) mode: Mode,
    pub(super) formula: Formula,
    pub(super) shaping: Shaping,
    pub(super) formats: Formats,
    /// The share of the new weights in their average, if there is a place for one.
    pub(super) average_share: f32,
    /// Whether to sum the gradient's squares on the way.
    pub(super) measure: bool,
    /// Set if the buffers are worth asking for ahead. Only for [`Mode::Copy`].
    pub(super) write_prefetch: Option<WritePrefetch>,
}

/// One step of one tensor, or of a part of it.
#[derive(Debug)]
pub(super) struct Update<'a> {
    pub(super) recipe: Recipe,
    /// What is left to do.
    pub(super) gradient: Gradient<'a>,
    /// The index in the tensor of the weight at which the places start.
    pub(super) origin: usize,
    pub(super) places: Places<'a>,
}

/// What a pass found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Findings {
    /// As [`Gradient::squares`], or zero if not measured.
    pub(super) squares: f64,
    /// False if the mode's check failed.
    pub(super) finite: bool,
}

impl Pass for Update<'_> {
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

impl Update<'_> {
    /// Does the first chunk, and takes it off.
    #[inline]
    pub(super) fn apply(&mut self) -> Findings {
        dispatch(self)
    }

    /// Whether a loop can work on the places themselves.
    #[inline(always)]
    fn is_direct(&self) -> bool {
        let Recipe { mode, formats, formula, .. } = &self.recipe;
        (formats.weights, formats.moments) == (WeightFormat::F32, MomentFormat::F32)
            && match mode {
                Mode::InPlace => true,
                Mode::Copy | Mode::Stream => formula.kind.has_copying_loops(),
                Mode::DryRun => false,
            }
    }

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

    #[inline(always)]
    fn direct<I: Isa>(&mut self, isa: I, gradient: &[f32], range: &Range<usize>) -> bool {
        let streams = &self.streams(range.start, AHEAD);
        let Recipe { mode, ref formula, shaping, write_prefetch, average_share, .. } = self.recipe;
        let Places { weights, moments: [a, b, c], average, copy, .. } = &mut self.places;
        let places = &mut [
            weights.floats(range),
            a.floats(range),
            b.floats(range),
            c.floats(range),
            average.floats(range),
        ];
        macro_rules! span {
            ($mode:ident) => {
                isa.call(Span::<$mode> {
                    formula,
                    shaping,
                    gradient,
                    places,
                    average_share,
                    streams,
                    write_prefetch,
                })
            };
        }
        match mode {
            Mode::Copy => span!(COPY),
            Mode::Stream => span!(STREAM),
            Mode::InPlace | Mode::DryRun => {
                let [weights, .., average] = places;
                average.begin_average(weights.to);
                span!(IN_PLACE);
                if let Some(copy) = copy {
                    copy.take_front(range.len()).narrow_on(isa, places[0].to);
                }
                true
            }
        }
    }
}

impl Kernel for &mut Update<'_> {
    type Output = Findings;

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> Findings {
        let Recipe { mode, measure, .. } = self.recipe;
        let _fence = if mode == Mode::Stream { Some(StreamFence) } else { None };
        let direct = self.is_direct();
        // Longer spans fill and drain the pipeline less often. One that is read a second time must
        // still be in the nearest cache then.
        let reread = measure || self.places.copy.is_some();
        let span = match (direct && self.gradient.is_direct(), reread) {
            (true, false) => CHUNK,
            (true, true) => 2 * STAGED,
            (false, _) => STAGED,
        };
        let (mut sum, mut stage) = (None, None);
        let mut found = Findings { squares: 0.0, finite: true };
        let mut chunk = self.gradient.take_front(CHUNK);
        if let Some(values) = chunk.single().filter(|&it| !direct && compact::takes(self, it)) {
            // The sum of squares has blocks of its own, which must not be cut.
            let unit = if measure { BLOCK.max(SCALED) } else { SCALED };
            let (start, len) = (chunk.start() - self.origin, chunk.len() / unit * unit);
            if len > 0 {
                let gradient = values.slice(0..len);
                found.finite = isa.call(CompactSpan { update: self, gradient, start });
                let done = chunk.take_front(len);
                found.squares = if measure { isa.call(done) } else { 0.0 };
            }
        }
        while chunk.len() > 0 {
            let at = chunk.start() - self.origin;
            let gradient = chunk.take_front(span).read(isa, &mut sum);
            let range = &(at..at + gradient.len());
            found.finite &= match direct {
                true => self.direct(isa, gradient, range),
                false => Stage::get(&mut stage).step(isa, self, gradient, range),
            };
            if measure {
                found.squares = isa.call(Squares(found.squares, gradient));
            }
        }
        found
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests;
