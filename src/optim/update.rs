//! The update pass: one loop that reads the gradient, weights and moments and writes the new ones.

use super::clip::Shaping;
use super::formula::{Arithmetic, Formula, Kind};
use super::gradient::{BLOCK, CHUNK, Gradient, Squares};
use crate::simd::{
    Doubled, Isa, Kernel, Lanes, MAX_LANES, Scalar, StreamFence, ValuesMut, WritePrefetch,
    dispatch, prefetch,
};
use crate::sync::Pass;

/// How many values ahead of their use to ask for.
const AHEAD: usize = 256;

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

    /// Asks for the lines that `MODE` uses at `at`.
    #[inline(always)]
    fn prefetch<const MODE: u8>(&self, at: usize, distant: Option<WritePrefetch>) {
        match (MODE, distant) {
            (IN_PLACE, _) => prefetch(self.to, at),
            (STREAM, _) => prefetch(self.from, at),
            (COPY, Some(to_write)) => {
                prefetch(self.from, at);
                to_write.prefetch(self.to, at);
            }
            _ => {}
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
    /// Set if the buffers are worth asking for ahead. Only for [`Mode::Copy`].
    pub(crate) distant: Option<WritePrefetch>,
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

impl Pass for Update<'_> {
    #[inline]
    fn is_done(&self) -> bool {
        self.gradient.is_done()
    }

    fn take_chunk(&mut self) -> Self {
        let gradient = self.gradient.take_chunk();
        let places = self.places.each_mut().map(|place| place.take_front(gradient.len()));
        let copy = self.copy.as_mut().map(|copy| copy.take_front(gradient.len()));
        Self { gradient, places, copy, ..*self }
    }
}

impl Update<'_> {
    /// Does the first chunk, and takes it off.
    pub(crate) fn apply(&mut self) -> Findings {
        match self.mode {
            Mode::InPlace => dispatch(In::<IN_PLACE>(self)),
            Mode::Copy => dispatch(In::<COPY>(self)),
            Mode::Stream => dispatch(In::<STREAM>(self)),
            Mode::Rehearse => dispatch(In::<REHEARSE>(self)),
        }
    }

    #[inline(always)]
    fn blocks<I: Isa, A: Arithmetic, const MODE: u8>(&mut self, isa: I, rule: A) -> Findings {
        let _fence = if MODE == STREAM { Some(StreamFence) } else { None };
        let Self { shaping, formula: Formula { l2, floor, .. }, distant, .. } = *self;
        let step = Step { rule, shaping, l2, floor, distant };
        let (mut stage, mut squares) = (None, 0.0);
        let wide = Doubled(isa);
        let (mut flaws, mut tail_flaws) = (wide.splat(0.0), 0.0);
        // Longer spans fill and drain the pipeline less often. One that is read a second time must
        // still be in the nearest cache then.
        let span = match (self.gradient.is_direct(), self.measure || self.copy.is_some()) {
            (true, false) => CHUNK,
            (true, true) => 4 * BLOCK,
            (false, _) => BLOCK,
        };
        let mut chunk = self.gradient.take_chunk();
        while !chunk.is_done() {
            let gradient = chunk.take_front(span).read(isa, &mut stage);
            let len = gradient.len();
            let [w, m, v] = &mut self.places;
            let mut places = [w.take_front(len), m.take_front(len), v.take_front(len)];
            let whole = len - len % <Doubled<I>>::LANES;
            flaws = flaws.or(step.span::<_, MODE>(wide, &gradient[..whole], &mut places));
            if whole < len {
                tail_flaws = tail_flaws.or(step.tail::<MODE>(gradient, whole, &mut places));
            }
            if self.measure {
                squares = isa.call(Squares(squares, gradient));
            }
            if let (IN_PLACE, Some(copy)) = (MODE, &mut self.copy) {
                copy.take_front(len).narrow_on(isa, places[0].to);
            }
        }
        let mut lanes = [0.0; 2 * MAX_LANES];
        flaws.store(&mut lanes);
        Findings { squares, finite: lanes.into_iter().fold(tail_flaws, Lanes::or) == 0.0 }
    }
}

/// An update whose mode is known to the compiler.
struct In<'u, 'a, const MODE: u8>(&'u mut Update<'a>);

impl<const MODE: u8> Kernel for In<'_, '_, MODE> {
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
    floor: f32,
    distant: Option<WritePrefetch>,
}

impl<A: Arithmetic> Step<A> {
    /// Updates whole vectors. The result is zero in every lane unless it met a non-finite result.
    #[inline(always)]
    fn span<I: Isa, const MODE: u8>(
        self,
        isa: I,
        gradient: &[f32],
        places: &mut [Place<'_>; 3],
    ) -> I::F32 {
        // Rehearsals are too rare to deserve a second loop.
        if MODE != REHEARSE && self.shaping.is_plain() && self.l2 == 0.0 && self.floor == 0.0 {
            self.pipeline::<I, MODE, true>(isa, gradient, 0, places)
        } else {
            self.pipeline::<I, MODE, false>(isa, gradient, 0, places)
        }
    }

    /// The same for the values from `start` on, one at a time. All instruction sets share it.
    #[inline(never)]
    fn tail<const MODE: u8>(self, gradient: &[f32], start: usize, to: &mut [Place<'_>; 3]) -> f32 {
        self.pipeline::<_, MODE, false>(Scalar, gradient, start, to)
    }

    /// Each round does the three stages of the rule on three different vectors. One vector's chain
    /// of multiplications, root and division is too long for the CPU to overlap with the next by
    /// itself, and the divider would stand idle half of the time.
    ///
    /// `PLAIN` leaves out what most steps do not need: clamping, L2 decay and flushing.
    #[inline(always)]
    #[allow(clippy::eq_op, reason = "x - x is zero, or NaN if x is not finite")]
    fn pipeline<I: Isa, const MODE: u8, const PLAIN: bool>(
        self,
        isa: I,
        gradient: &[f32],
        start: usize,
        [w, m, v]: &mut [Place<'_>; 3],
    ) -> I::F32 {
        let len = gradient.len();
        let mut w = w.exactly::<MODE>(len);
        let mut m = if A::MOMENTS > 0 { m.exactly::<MODE>(len) } else { Place::default() };
        let mut v = if A::MOMENTS > 1 { v.exactly::<MODE>(len) } else { Place::default() };
        let zero = isa.splat(0.0);
        let (mut flaws, mut second, mut third) = (zero, [zero; 2], [zero; 2]);
        let mut at = start;
        while at < len + 2 * I::LANES {
            if at >= start + 2 * I::LANES {
                let at = at - 2 * I::LANES;
                let new = self.rule.weights(isa, w.read::<I, MODE>(isa, at), third);
                w.write::<I, MODE>(at, new);
                if MODE != IN_PLACE {
                    flaws = flaws.or(new - new);
                }
            }
            third = [second[0], self.rule.divisor(isa, second[1])];
            if at + I::LANES <= len {
                // The caller's buffers are mostly in small pages, where the hardware's prefetcher
                // stops. A round of AVX-512 covers two cache lines, and must ask for both.
                for line in 0..I::LANES.div_ceil(MAX_LANES) {
                    let ahead = at + AHEAD + line * MAX_LANES;
                    prefetch(gradient, ahead);
                    w.prefetch::<MODE>(ahead, self.distant);
                    if A::MOMENTS > 0 {
                        m.prefetch::<MODE>(ahead, self.distant);
                    }
                    if A::MOMENTS > 1 {
                        v.prefetch::<MODE>(ahead, self.distant);
                    }
                }
                let g = isa.load(&gradient[at..at + I::LANES]);
                let mut g = self.shaping.apply::<I, PLAIN>(isa, g);
                if !PLAIN && self.l2 != 0.0 {
                    g = g + isa.splat(self.l2) * w.read::<I, MODE>(isa, at);
                }
                let mut moments = [
                    if A::MOMENTS > 0 { m.read::<I, MODE>(isa, at) } else { zero },
                    if A::MOMENTS > 1 { v.read::<I, MODE>(isa, at) } else { zero },
                ];
                second = self.rule.moments(isa, g, &mut moments);
                if !PLAIN {
                    let floor = isa.splat(self.floor);
                    moments = [moments[0].flush(floor), moments[1].flush(floor)];
                }
                if A::MOMENTS > 0 {
                    m.write::<I, MODE>(at, moments[0]);
                }
                if A::MOMENTS > 1 {
                    v.write::<I, MODE>(at, moments[1]);
                }
                if MODE != IN_PLACE && A::MOMENTS > 0 {
                    flaws = flaws.or(moments[A::MOMENTS - 1] - moments[A::MOMENTS - 1]);
                }
            }
            at += I::LANES;
        }
        flaws
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests;
