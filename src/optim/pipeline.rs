//! The innermost loop: a rule's arithmetic over spans of `f32`.

use super::arithmetic::{Arithmetic, RmsProp};
use super::clip::Shaping;
use super::column::MOMENTS;
use super::formula::{Formula, Kind};
use super::place::Place;
use crate::simd::{
    Doubled, Isa, Kernel, Lanes, MAX_LANES, Scalar, Stream, WritePrefetch, prefetch,
};

/// How many values ahead of their use to ask for.
pub(super) const AHEAD: usize = 256;

// How a loop treats its places. These are const parameters, which cannot be enums.
/// It reads and writes `to`, and does not check its results.
pub(super) const IN_PLACE: u8 = 0;
/// It reads `from` and writes `to`.
pub(super) const COPY: u8 = 1;
/// As `COPY`, past the cache. Whoever runs it must hold a `StreamFence`.
pub(super) const STREAM: u8 = 2;

/// The weights, the moments, and the weights' average, which is empty if none is kept.
pub(super) type Floats<'a> = [Place<'a, f32>; 2 + MOMENTS];

impl Kind {
    /// Whether it has loops for `COPY` and `STREAM`. Each costs build time, so only the rules that
    /// most runs use do. The others go through a stage.
    #[inline(always)]
    pub(super) fn has_copying_loops(&self) -> bool {
        matches!(self, Self::Descent(_) | Self::Momentum(_) | Self::Adam(_) | Self::Adagrad(_))
    }
}

/// One run of the loop. It gives false if `MODE` checks, and a new weight or moment is not finite.
pub(super) struct Span<'s, 'a, const MODE: u8> {
    pub(super) formula: &'s Formula,
    pub(super) shaping: Shaping,
    pub(super) gradient: &'s [f32],
    pub(super) places: &'s mut Floats<'a>,
    /// The share of the new weights in their average.
    pub(super) average_share: f32,
    /// For `IN_PLACE`: the memory behind the gradient and each place, which may be a stage.
    pub(super) streams: &'s [Stream; 2 + MOMENTS],
    /// For `COPY`: set if the places are worth asking for ahead.
    pub(super) write_prefetch: Option<WritePrefetch>,
}

impl<const MODE: u8> Kernel for Span<'_, '_, MODE> {
    type Output = bool;

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) -> bool {
        match self.formula.kind {
            Kind::Descent(rule) => self.with(isa, rule),
            Kind::Momentum(rule) => self.with(isa, rule),
            Kind::Adam(rule) => self.with(isa, rule),
            Kind::Adagrad(rule) => self.with(isa, rule),
            kind if const { MODE == IN_PLACE } => match kind {
                Kind::AmsGrad(rule) => self.with(isa, rule),
                Kind::Mixed(rule) => self.with(isa, rule),
                Kind::Lion(rule) => self.with(isa, rule),
                Kind::RmsProp { rms, centered, momentum } => match (centered, momentum) {
                    (false, false) => self.with(isa, RmsProp::<false, false>(rms)),
                    (false, true) => self.with(isa, RmsProp::<false, true>(rms)),
                    (true, false) => self.with(isa, RmsProp::<true, false>(rms)),
                    (true, true) => self.with(isa, RmsProp::<true, true>(rms)),
                },
                _ => unreachable!("the other kinds are matched above"),
            },
            _ => unreachable!("only kinds that have copying loops are given them"),
        }
    }
}

impl<const MODE: u8> Span<'_, '_, MODE> {
    #[inline(always)]
    fn with<I: Isa, A: Arithmetic>(&mut self, isa: I, rule: A) -> bool {
        let (wide, len) = (Doubled(isa), self.gradient.len());
        let whole = len - len % <Doubled<I>>::LANES;
        let Formula { l2, floors, .. } = *self.formula;
        let non_finite = if const { A::HAS_PLAIN_LOOP }
            && self.shaping.is_plain()
            && l2 == 0.0
            && floors[0] == 0.0
            && self.places[1 + MOMENTS].to.is_empty()
        {
            self.pipeline::<_, A, true>(wide, rule, 0, whole)
        } else {
            self.pipeline::<_, A, false>(wide, rule, 0, whole)
        };
        let in_tail = if whole < len { self.tail(rule, whole) } else { 0.0 };
        let mut lanes = [0.0; 2 * MAX_LANES];
        non_finite.store(&mut lanes);
        MODE == IN_PLACE || lanes.into_iter().fold(in_tail, Lanes::or) == 0.0
    }

    /// The values from `start` on, one at a time. All instruction sets share it.
    #[inline(never)]
    fn tail<A: Arithmetic>(&mut self, rule: A, start: usize) -> f32 {
        self.pipeline::<_, A, false>(Scalar, rule, start, self.gradient.len())
    }

    /// Updates whole vectors. The result is zero in every lane unless it met a non-finite result.
    /// Only the weights and the last moment are checked: in the rules that have copying loops, a
    /// first moment that is not finite makes the weight so too.
    ///
    /// Each round does the three stages of the rule on three different vectors. One vector's chain
    /// of multiplications, root and division is too long for the CPU to overlap with the next by
    /// itself, and the divider would stand idle half of the time.
    ///
    /// `PLAIN` leaves out what most steps do not need: clamping, L2 decay, flushing and averaging.
    #[inline(always)]
    #[allow(clippy::eq_op, reason = "x - x is zero, or NaN if x is not finite")]
    #[allow(clippy::needless_range_loop, reason = "constant bounds, which must unroll")]
    fn pipeline<I: Isa, A: Arithmetic, const PLAIN: bool>(
        &mut self,
        isa: I,
        rule: A,
        start: usize,
        end: usize,
    ) -> I::F32 {
        let Self { shaping, write_prefetch, average_share, .. } = *self;
        let (Formula { l2, floors, .. }, streams) = (*self.formula, *self.streams);
        let gradient = &self.gradient[..end];
        let [w, first, second, third, average] = &mut *self.places;
        let averaged = !PLAIN && !average.to.is_empty();
        let mut w = w.exactly::<MODE>(end);
        let mut kept = [
            first.exactly::<MODE>(if A::MOMENTS > 0 { end } else { 0 }),
            second.exactly::<MODE>(if A::MOMENTS > 1 { end } else { 0 }),
            third.exactly::<MODE>(if A::MOMENTS > 2 { end } else { 0 }),
        ];
        let early = A::MOMENTS - usize::from(A::LATE_VELOCITY);
        let zero = isa.splat(0.0);
        let (mut non_finite, mut squared, mut rooted) = (zero, [zero; 2], [zero; 2]);
        let mut at = start;
        while at < end + 2 * I::LANES {
            if at >= start + 2 * I::LANES {
                let (at, mut late) = (at - 2 * I::LANES, zero);
                if A::LATE_VELOCITY {
                    late = kept[early].read::<I, MODE>(isa, at);
                }
                let new = rule.weights(isa, w.read::<I, MODE>(isa, at), rooted, &mut late);
                w.write::<I, MODE>(at, new);
                if averaged {
                    let old = average.read::<I, MODE>(isa, at);
                    let new = old + isa.splat(average_share) * (new - old);
                    average.write::<I, MODE>(at, new);
                    non_finite = non_finite.or(new - new);
                }
                if A::LATE_VELOCITY {
                    kept[early].write::<I, MODE>(at, late.flush(isa.splat(floors[early])));
                }
                if MODE != IN_PLACE {
                    non_finite = non_finite.or(new - new);
                }
            }
            if at > start && at <= end {
                rooted = [squared[0], rule.divisor(isa, squared[1])];
            }
            if at + I::LANES <= end {
                // The caller's buffers are mostly in small pages, where the hardware's prefetcher
                // stops. A round of AVX-512 covers two cache lines, and must ask for both.
                for line in 0..I::LANES.div_ceil(MAX_LANES) {
                    let ahead = at + line * MAX_LANES;
                    if averaged {
                        average.prefetch::<MODE>(ahead + AHEAD, write_prefetch);
                    }
                    if MODE == IN_PLACE {
                        for stream in 0..2 + A::MOMENTS {
                            streams[stream].prefetch(ahead);
                        }
                    } else {
                        prefetch(gradient, ahead + AHEAD);
                        w.prefetch::<MODE>(ahead + AHEAD, write_prefetch);
                        for moment in 0..A::MOMENTS {
                            kept[moment].prefetch::<MODE>(ahead + AHEAD, write_prefetch);
                        }
                    }
                }
                let mut g = shaping.apply::<I, PLAIN>(isa, isa.load(&gradient[at..at + I::LANES]));
                if !PLAIN && l2 != 0.0 {
                    g = g + isa.splat(l2) * w.read::<I, MODE>(isa, at);
                }
                let mut moments = [zero; MOMENTS];
                for moment in 0..early {
                    moments[moment] = kept[moment].read::<I, MODE>(isa, at);
                }
                squared = rule.moments(isa, g, &mut moments);
                for moment in 0..early {
                    let (new, floor) = (moments[moment], isa.splat(floors[moment]));
                    kept[moment].write::<I, MODE>(at, if PLAIN { new } else { new.flush(floor) });
                }
                if MODE != IN_PLACE && early > 0 {
                    non_finite = non_finite.or(moments[early - 1] - moments[early - 1]);
                }
            }
            at += I::LANES;
        }
        non_finite
    }
}

impl Place<'_, f32> {
    /// Starts an average that has no value yet from the old weights.
    #[inline(always)]
    pub(super) fn begin_average(&mut self, weights: &[f32]) {
        if self.to.first().is_some_and(|first| first.is_nan()) {
            let unset = self.to.iter_mut().zip(weights).filter(|(mean, _)| mean.is_nan());
            unset.for_each(|(mean, weight)| *mean = *weight);
        }
    }

    /// Gives the sides that `MODE` uses a length that the compiler knows to be `len`, which takes
    /// the bounds checks out of the loop.
    #[inline(always)]
    fn exactly<const MODE: u8>(&mut self, len: usize) -> Place<'_, f32> {
        Place {
            from: if MODE == IN_PLACE { &[] } else { &self.from[..len] },
            to: &mut self.to[..len],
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
            // SAFETY: only `TensorUpdate::run` gets here. It writes each value once, reads none
            // back in this mode, and drops a `StreamFence` before its borrow of `to` ends.
            STREAM => unsafe { values.stream(&mut self.to[at..at + I::LANES]) },
            _ => values.store(&mut self.to[at..at + I::LANES]),
        }
    }

    /// Asks for the lines that the loop uses at `at`.
    #[inline(always)]
    fn prefetch<const MODE: u8>(&self, at: usize, write_prefetch: Option<WritePrefetch>) {
        match (MODE, write_prefetch) {
            (IN_PLACE, _) => prefetch(self.to, at),
            (STREAM, _) => prefetch(self.from, at),
            (_, Some(to_write)) => {
                prefetch(self.from, at);
                to_write.prefetch(self.to, at);
            }
            _ => {}
        }
    }
}
