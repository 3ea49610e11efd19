//! The update pass over one tensor: it reads the gradient, the weights and the columns once, and
//! writes the new ones.
//!
//! Weights and moments of `f32` go straight through a [loop](super::pipeline), and so do Adam's
//! [compact ones](super::compact). All else goes a span at a time through a [stage](super::stage)
//! that stays in the nearest cache.

use std::ops::Range;

use super::compact::{self, CompactSpan};
use super::encoding::SCALED;
use super::format::{MomentFormat, WeightFormat};
use super::gradient::{BLOCK, CHUNK, STAGED, Squares};
use super::pipeline::{AHEAD, COPY, IN_PLACE, STREAM, Span};
use super::recipe::{Recipe, TensorUpdate, WriteMode};
use super::stage::Stage;
use crate::simd::{Isa, Kernel, StreamFence, dispatch};
use crate::sync::Pass;

/// What a pass found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Findings {
    /// As [`Gradient::squares`], or zero if not measured.
    pub(super) squares: f64,
    /// False if the mode's check failed.
    pub(super) finite: bool,
}

impl TensorUpdate<'_> {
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
                WriteMode::InPlace => true,
                WriteMode::Copy | WriteMode::Stream => formula.kind.has_copying_loops(),
                WriteMode::DryRun => false,
            }
    }

    #[inline(always)]
    fn direct<I: Isa>(&mut self, isa: I, gradient: &[f32], range: &Range<usize>) -> bool {
        let streams = &self.streams(range.start, AHEAD);
        let Recipe { mode, ref formula, shaping, write_prefetch, average_share, .. } = self.recipe;
        let copy = self.places.copy.as_mut().map(|copy| copy.take_front(range.len()));
        let places = &mut self.places.floats(range);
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
            WriteMode::Copy => span!(COPY),
            WriteMode::Stream => span!(STREAM),
            WriteMode::InPlace | WriteMode::DryRun => {
                let [weights, .., average] = places;
                average.begin_average(weights.to);
                span!(IN_PLACE);
                if let Some(copy) = copy {
                    copy.narrow_on(isa, places[0].to);
                }
                true
            }
        }
    }
}

impl Kernel for &mut TensorUpdate<'_> {
    type Output = Findings;

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> Findings {
        let Recipe { mode, measure, .. } = self.recipe;
        let _fence = if mode == WriteMode::Stream { Some(StreamFence) } else { None };
        let direct = self.is_direct();
        // Longer spans fill and drain the pipeline less often. One that is read a second time while
        // memory is busy must still be in the nearest cache then.
        let reread = (measure && mode == WriteMode::Stream) || self.places.copy.is_some();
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
