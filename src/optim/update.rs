//! The update pass: one loop that reads the gradient, weights and moments and writes the new ones.

use super::clip::Shaping;
use super::formula::{Arithmetic, Formula, Kind};
use super::gradient::{BLOCK, CHUNK, Gradient, block_squares};
use crate::simd::{Isa, Kernel, Lanes, MAX_LANES, Scalar, StreamFence, ValuesMut, dispatch};

/// Where a pass reads and writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// Reads and writes `to`. The only mode that does not check its results.
    InPlace,
    /// Reads `from` and writes `to`.
    Copy,
    /// As `Copy`, past the cache.
    Stream,
    /// Reads `from` and writes nothing.
    Rehearse,
}

// The modes as const parameters, which cannot be enums.
const IN_PLACE: u8 = Mode::InPlace as u8;
const COPY: u8 = Mode::Copy as u8;
const STREAM: u8 = Mode::Stream as u8;
const REHEARSE: u8 = Mode::Rehearse as u8;

/// The old and new values of the weights or of one moment. A side that the mode does not use,
/// like a moment that the rule does not keep, is empty.
#[derive(Debug, Default)]
pub(crate) struct Place<'a> {
    pub(crate) from: &'a [f32],
    pub(crate) to: &'a mut [f32],
}

impl Place<'_> {
    #[inline(always)]
    fn take_front(&mut self, len: usize) -> Self {
        let from = self.from.split_off(..len).unwrap_or_default();
        Self { from, to: self.to.split_off_mut(..len).unwrap_or_default() }
    }

    /// Gives the sides that `MODE` uses a length that the compiler knows to be `len`, which takes
    /// the bounds checks out of the loop.
    #[inline(always)]
    fn exactly<const MODE: u8>(&mut self, len: usize) -> Place<'_> {
        Place {
            from: if MODE == IN_PLACE { &[] } else { &self.from[..len] },
            to: if MODE == REHEARSE { &mut [] } else { &mut self.to[..len] },
        }
    }

    #[inline(always)]
    fn read<I: Isa, const MODE: u8>(&self, isa: I, at: usize) -> I::F32 {
        isa.load(&if MODE == IN_PLACE { &*self.to } else { self.from }[at..at + I::LANES])
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    fn write<I: Isa, const MODE: u8>(&mut self, at: usize, values: I::F32) {
        match MODE {
            REHEARSE => {}
            // SAFETY: only `Update::blocks` gets here. It writes each value once, reads none back
            // in this mode, and drops a `StreamFence` before its borrow of `to` ends.
            STREAM => unsafe { values.stream(&mut self.to[at..at + I::LANES]) },
            _ => values.store(&mut self.to[at..at + I::LANES]),
        }
    }
}

/// One step of one tensor, or of a part of it.
#[derive(Debug)]
pub(crate) struct Update<'a> {
    pub(crate) mode: Mode,
    pub(crate) formula: Formula,
    pub(crate) shaping: Shaping,
    pub(crate) gradient: Gradient<'a>,
    /// The weights, then the moments.
    pub(crate) places: [Place<'a>; 3],
    /// Whether to sum the gradient's squares on the way.
    pub(crate) measure: bool,
    /// Receives the new weights too. Only for [`Mode::InPlace`].
    pub(crate) copy: Option<ValuesMut<'a>>,
}

/// What a pass found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Findings {
    /// As [`Gradient::squares`], or zero if not measured.
    pub(crate) squares: f64,
    /// False if the mode checks, and some new weight or moment is a NaN or an infinity.
    pub(crate) finite: bool,
}

impl Update<'_> {
    #[inline]
    pub(crate) fn chunks(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let len = self.gradient.len().min(CHUNK);
            let [w, m, v] = &mut self.places;
            (len > 0).then(|| Self {
                gradient: self.gradient.take_front(len),
                places: [w.take_front(len), m.take_front(len), v.take_front(len)],
                copy: self.copy.as_mut().map(|copy| copy.take_front(len)),
                ..self
            })
        })
    }

    /// Runs the pass over a chunk.
    pub(crate) fn apply(self) -> Findings {
        match self.mode {
            Mode::InPlace => dispatch(In::<IN_PLACE>(self)),
            Mode::Copy => dispatch(In::<COPY>(self)),
            Mode::Stream => dispatch(In::<STREAM>(self)),
            Mode::Rehearse => dispatch(In::<REHEARSE>(self)),
        }
    }

    #[inline(always)]
    fn blocks<I: Isa, A: Arithmetic, const MODE: u8>(mut self, isa: I, rule: A) -> Findings {
        let _fence = if MODE == STREAM { Some(StreamFence) } else { None };
        let step = Step { rule, shaping: self.shaping, l2: self.formula.l2 };
        let (mut stage, mut squares) = (None, 0.0);
        let (mut flaws, mut tail_flaws) = (isa.splat(0.0), 0.0);
        while self.gradient.len() > 0 {
            let gradient = self.gradient.take_front(BLOCK).read(isa, &mut stage);
            if self.measure {
                squares += block_squares(isa, gradient);
            }
            let len = gradient.len();
            let [w, m, v] = &mut self.places;
            let mut places = [w.take_front(len), m.take_front(len), v.take_front(len)];
            let whole = len - len % I::LANES;
            flaws = flaws.or(step.span::<I, MODE>(isa, &gradient[..whole], 0, &mut places));
            if whole < len {
                let flaws = step.span::<Scalar, MODE>(Scalar, gradient, whole, &mut places);
                tail_flaws = tail_flaws.or(flaws);
            }
            if let (IN_PLACE, Some(copy)) = (MODE, &mut self.copy) {
                copy.take_front(len).narrow_on(isa, places[0].to);
            }
        }
        let mut lanes = [0.0; MAX_LANES];
        flaws.store(&mut lanes);
        Findings { squares, finite: lanes.into_iter().fold(tail_flaws, Lanes::or) == 0.0 }
    }
}

/// An update whose mode is known to the compiler.
struct In<'a, const MODE: u8>(Update<'a>);

impl<const MODE: u8> Kernel for In<'_, MODE> {
    type Output = Findings;

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> Findings {
        match self.0.formula.kind {
            Kind::Descent(rule) => self.0.blocks::<I, _, MODE>(isa, rule),
            Kind::Momentum(rule) => self.0.blocks::<I, _, MODE>(isa, rule),
            Kind::Adam(rule) => self.0.blocks::<I, _, MODE>(isa, rule),
            Kind::Adagrad(rule) => self.0.blocks::<I, _, MODE>(isa, rule),
        }
    }
}

#[derive(Clone, Copy)]
struct Step<A> {
    rule: A,
    shaping: Shaping,
    l2: f32,
}

impl<A: Arithmetic> Step<A> {
    /// Updates whole vectors from `at` to the end of `gradient`. The result is zero in every lane
    /// unless it met a non-finite result.
    #[inline(always)]
    #[allow(clippy::eq_op, reason = "x - x is zero, or NaN if x is not finite")]
    fn span<I: Isa, const MODE: u8>(
        self,
        isa: I,
        gradient: &[f32],
        mut at: usize,
        [w, m, v]: &mut [Place<'_>; 3],
    ) -> I::F32 {
        let len = gradient.len();
        let mut w = w.exactly::<MODE>(len);
        let mut m = if A::MOMENTS > 0 { m.exactly::<MODE>(len) } else { Place::default() };
        let mut v = if A::MOMENTS > 1 { v.exactly::<MODE>(len) } else { Place::default() };
        let zero = isa.splat(0.0);
        let mut flaws = zero;
        while at < len && at + I::LANES <= len {
            let old = w.read::<I, MODE>(isa, at);
            let mut g = self.shaping.apply(isa, isa.load(&gradient[at..at + I::LANES]));
            if self.l2 != 0.0 {
                g = g + isa.splat(self.l2) * old;
            }
            let mut moments = [
                if A::MOMENTS > 0 { m.read::<I, MODE>(isa, at) } else { zero },
                if A::MOMENTS > 1 { v.read::<I, MODE>(isa, at) } else { zero },
            ];
            let new = self.rule.apply(isa, old, g, &mut moments);
            w.write::<I, MODE>(at, new);
            if A::MOMENTS > 0 {
                m.write::<I, MODE>(at, moments[0]);
            }
            if A::MOMENTS > 1 {
                v.write::<I, MODE>(at, moments[1]);
            }
            if MODE != IN_PLACE {
                let last = moments[A::MOMENTS.saturating_sub(1)];
                flaws = flaws.or((new - new).or(last - last));
            }
            at += I::LANES;
        }
        flaws
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests;
