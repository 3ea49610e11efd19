//! Adam's loop for compact moments and for bf16 weights, which decodes and encodes as it goes.
//!
//! It gives the bits of the [stage](super::stage), in two passes over each few blocks instead of
//! six. One takes the square roots and the other divides, so the CPU's divider works all through
//! the shifts and additions.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::arithmetic::Arithmetic;
use super::encoding::{self, Code, Dither, SCALED};
use super::format::{MomentFormat, WeightFormat};
use super::formula::Kind;
use super::place::{Place, Places};
use super::recipe::{Recipe, TensorUpdate, WriteMode};
use crate::simd::{Doubled, Float, Isa, Kernel, Lanes, Values, all_finite_on, prefetch};

/// Blocks in a round. With two, the scales of one are worked out while the other computes.
const BLOCKS: usize = 2;
/// How many values ahead of their use to ask for.
const AHEAD: usize = 3 * SCALED;

type Block<T> = [T; SCALED];

/// Whether the loop can take this update, with a gradient that is given as `gradient`.
#[inline(always)]
pub(super) fn takes(update: &TensorUpdate<'_>, gradient: Values<'_>) -> bool {
    let (Recipe { mode, formula, shaping, formats, .. }, places) = (&update.recipe, &update.places);
    matches!(formula.kind, Kind::Adam(_))
        && (*mode != WriteMode::DryRun && formula.l2 == 0.0 && shaping.is_plain())
        && (places.average.to.is_empty() && places.copy.is_none())
        && matches!(
            (formats.weights, gradient, formats.moments),
            (WeightFormat::F32, Values::F32(_), MomentFormat::Bits16 | MomentFormat::Bits8)
                | (WeightFormat::Bf16, Values::Bf16(_), _)
        )
}

/// One run of the loop, over whole blocks of an update that it [takes]. It gives false if the mode
/// checks, and a new weight or moment is not finite.
pub(super) struct CompactSpan<'s, 'a> {
    pub(super) update: &'s mut TensorUpdate<'a>,
    pub(super) gradient: Values<'s>,
    /// Where the gradient's first value belongs in the places.
    pub(super) start: usize,
}

impl Kernel for CompactSpan<'_, '_> {
    type Output = bool;

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> bool {
        match (self.gradient, self.update.recipe.formats.moments) {
            (Values::F32(gradient), MomentFormat::Bits16) => self.with::<I, _, u16>(isa, gradient),
            (Values::F32(gradient), MomentFormat::Bits8) => self.with::<I, _, u8>(isa, gradient),
            (Values::Bf16(gradient), MomentFormat::F32) => self.with::<I, _, f32>(isa, gradient),
            (Values::Bf16(gradient), MomentFormat::Bits16) => self.with::<I, _, u16>(isa, gradient),
            (Values::Bf16(gradient), MomentFormat::Bits8) => self.with::<I, _, u8>(isa, gradient),
            _ => unreachable!("`takes` lists these"),
        }
    }
}

/// The type of the weights and of their gradient: `f32`, or the bits of a bf16.
trait Weight: Float {
    const HAS_RESIDUAL: bool;
    fn join<I: Isa>(isa: I, from: &[Self], residuals: &[u16]) -> I::F32;
    fn split<I: Isa>(isa: I, values: I::F32, to: &mut [Self], residuals: &mut [u16]);
}

impl Weight for f32 {
    const HAS_RESIDUAL: bool = false;

    #[inline(always)]
    fn join<I: Isa>(isa: I, from: &[f32], _: &[u16]) -> I::F32 {
        isa.load(from)
    }

    #[inline(always)]
    fn split<I: Isa>(_: I, values: I::F32, to: &mut [f32], _: &mut [u16]) {
        values.store(to);
    }
}

impl Weight for u16 {
    const HAS_RESIDUAL: bool = true;

    #[inline(always)]
    fn join<I: Isa>(isa: I, from: &[u16], residuals: &[u16]) -> I::F32 {
        encoding::join(isa, from, residuals)
    }

    #[inline(always)]
    fn split<I: Isa>(isa: I, values: I::F32, to: &mut [u16], residuals: &mut [u16]) {
        encoding::split(isa, values, to, residuals);
    }
}

/// A block between the two passes.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Computed {
    steps: AlignedBlock,
    divisors: AlignedBlock,
    /// The means and the squares, and the largest magnitude of each.
    moments: [AlignedBlock; 2],
    largest: [u32; 2],
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct AlignedBlock(Block<f32>);

impl Default for AlignedBlock {
    #[inline(always)]
    fn default() -> Self {
        Self([0.0; SCALED])
    }
}

impl CompactSpan<'_, '_> {
    #[inline(always)]
    fn with<I: Isa, W: Weight, C: Code>(self, single: I, gradient: &[W]) -> bool {
        let TensorUpdate { recipe, places, origin, .. } = self.update;
        let Recipe { mode, formula, shaping, .. } = *recipe;
        let Kind::Adam(rule) = formula.kind else { unreachable!("`takes` has checked") };
        let Places { weights, master, moments: [means, squares, _], scales, .. } = places;
        let (isa, lanes, gradient) =
            (Doubled(single), 2 * I::LANES, gradient.as_chunks::<SCALED>().0);
        let (first, count) = (self.start / SCALED, gradient.len());
        let mut weights = Blocks::<W>::new(weights, first, count);
        let [mut means, mut squares] =
            [means, squares].map(|it| Blocks::<C>::new(it, first, count));
        let residuals =
            Blocks::<u16>::new(master, first, if W::HAS_RESIDUAL { count } else { 0 }).to;
        let dither =
            |moment| Dither::Weyl { moment, taken: formula.taken, first: *origin / SCALED + first };

        let (mut stage, mut unused, mut finite) =
            ([Computed::default(); BLOCKS], [0; SCALED], true);
        for round in (0..count).step_by(BLOCKS) {
            for (block, new) in (round..count).zip(&mut stage) {
                let (g, m, v) = (&gradient[block], means.old(block), squares.old(block));
                let scale =
                    |it: usize| if C::SCALED { scales[it].old_bytes()[first + block] } else { 0 };
                let (scale, mut raised) = ([scale(0), scale(1)], [isa.splat(0.0); 2]);
                for at in (0..SCALED / lanes).map(|it| it * lanes) {
                    ask_ahead(g, at, lanes);
                    ask_ahead(m, at, lanes);
                    let g = shaping.apply::<_, true>(isa, W::load(isa, &g[at..]));
                    let m = C::decode::<_, false>(isa, &m[at..], scale[0]);
                    let mut moments = [m, C::decode::<_, true>(isa, &v[at..], scale[1]), m];
                    let [step, square] = rule.moments(isa, g, &mut moments);
                    step.store(&mut new.steps.0[at..]);
                    rule.divisor(isa, square).store(&mut new.divisors.0[at..]);
                    moments[0].store(&mut new.moments[0].0[at..]);
                    moments[1].store(&mut new.moments[1].0[at..]);
                    raised[0] = encoding::raise::<_, false>(isa, raised[0], moments[0]);
                    raised[1] = encoding::raise::<_, true>(isa, raised[1], moments[1]);
                }
                if C::SCALED {
                    new.largest =
                        [raised[0].reduce_max_bits() as u32, raised[1].reduce_max_bits() as u32];
                }
                if formula.floors[0] != 0.0 {
                    isa.call(Flush(new, [formula.floors[0], formula.floors[1]]));
                }
            }
            for (block, new) in (round..count).zip(&stage) {
                let mean = C::rounding::<_, false>(isa, new.largest[0], (dither(0), block, 0));
                let square = C::rounding::<_, true>(isa, new.largest[1], (dither(1), block, 0));
                if C::SCALED {
                    (scales[0].to[first + block], scales[1].to[first + block]) = (mean.0, square.0);
                }
                let (m, v, w) = (means.room(block), squares.room(block), weights.in_place(block));
                let residuals = if W::HAS_RESIDUAL { &mut residuals[block] } else { &mut unused };
                for at in (0..SCALED / lanes).map(|it| it * lanes) {
                    ask_ahead(w, at, lanes);
                    ask_ahead(v, at, lanes);
                    if W::HAS_RESIDUAL {
                        ask_ahead(residuals, at, lanes);
                    }
                    let quotient = [isa.load(&new.steps.0[at..]), isa.load(&new.divisors.0[at..])];
                    let old = W::join(isa, &w[at..], &residuals[at..]);
                    let stepped = rule.weights(isa, old, quotient, &mut isa.splat(0.0));
                    W::split(isa, stepped, &mut w[at..], &mut residuals[at..]);
                    C::encode::<_, false>(
                        isa,
                        isa.load(&new.moments[0].0[at..]),
                        mean.1,
                        &mut m[at..],
                    );
                    C::encode::<_, true>(
                        isa,
                        isa.load(&new.moments[1].0[at..]),
                        square.1,
                        &mut v[at..],
                    );
                }
                if mode != WriteMode::InPlace {
                    // A mean that is not finite makes its weight so too.
                    finite &=
                        all_finite_on(isa, cast_slice(w)) & all_finite_on(isa, &new.moments[1].0);
                }
            }
        }
        finite
    }
}

/// Zeroes the moments of a block that are below their floors.
struct Flush<'a>(&'a mut Computed, [f32; 2]);

impl Kernel for Flush<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, _: I) {
        let Self(
            Computed { moments: [AlignedBlock(means), AlignedBlock(squares)], largest, .. },
            floors,
        ) = self;
        for (mean, square) in means.iter_mut().zip(&mut *squares) {
            (*mean, *square) = (mean.flush(floors[0]), square.flush(floors[1]));
        }
        *largest =
            [encoding::block_largest::<false>(means), encoding::block_largest::<true>(squares)];
    }
}

/// Some whole blocks of a [`Place`].
struct Blocks<'a, T> {
    from: &'a [Block<T>],
    to: &'a mut [Block<T>],
}

impl<'a, T: Pod> Blocks<'a, T> {
    #[inline(always)]
    fn new(Place { from, to }: &'a mut Place<'_>, first: usize, count: usize) -> Self {
        if count == 0 {
            return Self { from: &[], to: &mut [] };
        }
        let from = if from.is_empty() { &[] } else { &cast_slice(from).as_chunks().0[first..] };
        Self { from, to: &mut cast_slice_mut(to).as_chunks_mut().0[first..][..count] }
    }

    #[inline(always)]
    fn old(&self, block: usize) -> &Block<T> {
        self.from.get(block).unwrap_or(&self.to[block])
    }

    #[inline(always)]
    fn room(&mut self, block: usize) -> &mut Block<T> {
        if let Some(old) = self.from.get(block) {
            ask_ahead(old, 0, SCALED);
            ask_ahead(&self.to[block], 0, SCALED);
        }
        &mut self.to[block]
    }

    /// Room that holds the old values.
    #[inline(always)]
    fn in_place(&mut self, block: usize) -> &mut Block<T> {
        if let Some(old) = self.from.get(block) {
            ask_ahead(old, 0, SCALED);
            self.to[block] = *old;
        }
        &mut self.to[block]
    }
}

/// Asks for what lies ahead of `len` values at `at`. A loop does so as it goes: asking for whole
/// blocks at once fills the CPU's queue of misses, and it stands still.
#[inline(always)]
fn ask_ahead<T>(block: &Block<T>, at: usize, len: usize) {
    for line in 0..(len * size_of::<T>()).div_ceil(64) {
        prefetch(block, at + AHEAD + line * (64 / size_of::<T>()));
    }
}
