//! Moments in 16 and in 8 bits, and bf16 weights beside their other 16 bits.
//!
//! Each code is the leading bits of an `f32`, so shifts and additions are all that it takes, and
//! every instruction set gives the same. `docs/formats.md` describes the bits.

use bytemuck::{Pod, cast_slice};

use crate::simd::{Doubled, Float, Isa, Lanes, MAX_LANES, Scalar};

/// The values that share a scale: a block.
pub(super) const SCALED: usize = 128;

const MAGNITUDE: u32 = u32::MAX >> 1;
const INFINITY: u32 = 0xFF << 23;

/// What is added to each value's dropped bits before they are cut off.
///
/// Rounding to nearest would freeze a slow average: 0.999 times a code rounds back to that code. So
/// the addend runs evenly through its range from step to step, as a Weyl sequence, and a value
/// rounds up as often as its dropped bits say. Each block starts elsewhere in the sequence, and
/// neighbours are an eighth of the range apart. It depends only on the step and the index.
#[derive(Clone, Copy, Debug)]
pub(super) enum Dither {
    /// Half of the range, for a value that is written once.
    Nearest,
    /// For a moment in the step that follows `taken` others, from the tensor's block `first` on.
    Weyl { moment: usize, taken: u64, first: usize },
}

impl Dither {
    /// The addends of a block's values from `index` on, as fractions of 2^32.
    #[inline(always)]
    fn addends<I: Isa>(self, isa: I, block: usize, index: usize) -> I::F32 {
        // The fractions of the roots of 13, 17 and 10; a block's is of 2. A value's rounding is not
        // independent of its last one, so an 8-bit average decays a little too fast: by 1% a time
        // constant with the second of these, and by 6% with the golden ratio.
        const BY_STEP: [u32; 3] = [0x9B05_688C, 0x1F83_D9AB, 0x298B_075B];
        const BY_BLOCK: u32 = 0x6A09_E667;
        static EIGHTHS: [u32; 2 * MAX_LANES] = {
            let (mut eighths, mut at) = ([0; 2 * MAX_LANES], 0);
            while at < eighths.len() {
                eighths[at] = (at as u32) << 29;
                at += 1;
            }
            eighths
        };
        let Self::Weyl { moment, taken, first } = self else { return isa.splat_bits(1 << 31) };
        let by_block = BY_BLOCK.wrapping_mul((first + block) as u32);
        let start = BY_STEP[moment].wrapping_mul(taken as u32).wrapping_add(by_block);
        isa.splat_bits(start).add_bits(isa.load(&cast_slice(&EIGHTHS)[index % 8..]))
    }
}

/// How the values of one block are encoded.
#[derive(Clone, Copy)]
pub(super) struct Rounding<I: Isa> {
    /// The exponent that codes count from, as the bits of an `f32`.
    base: I::F32,
    /// The dither, less the base.
    addend: I::F32,
}

/// An element of a moment's column. `SQUARE` marks values that have no sign.
pub(super) trait Code: Pod {
    /// Whether each block has a scale: the exponent that its codes count from.
    const SCALED: bool = false;

    /// The low bits of an `f32` that it does not keep.
    fn dropped<const SQUARE: bool>() -> u32;

    fn decode<I: Isa, const SQUARE: bool>(isa: I, codes: &[Self], scale: u8) -> I::F32;

    fn encode<I: Isa, const SQUARE: bool>(isa: I, values: I::F32, by: Rounding<I>, to: &mut [Self]);

    /// The scale of a block whose `largest` magnitude has these bits, and its rounding from `index`
    /// on.
    #[inline(always)]
    fn rounding<I: Isa, const SQUARE: bool>(
        isa: I,
        largest: u32,
        (dither, block, index): (Dither, usize, usize),
    ) -> (u8, Rounding<I>) {
        let unit = 1 << Self::dropped::<SQUARE>();
        // A block is cut off with no dither if a value could round up to an infinity.
        let most_added = if Self::SCALED && largest > INFINITY - unit { 0 } else { unit - 1 };
        let top = if Self::SCALED { (largest + most_added) >> 23 } else { 0 };
        let scale = top.saturating_sub(if SQUARE { 31 } else { 15 });
        let addends = dither.addends(isa, block, index).shift_right(31 - Self::dropped::<SQUARE>());
        let addend = addends.shift_right(1).and(isa.splat_bits(most_added));
        let addend = addend.add_bits(isa.splat_bits((scale << 23).wrapping_neg()));
        (scale as u8, Rounding { base: isa.splat_bits(scale << 23), addend })
    }
}

/// Raises each lane of `so_far`, which starts at zero, to the magnitude of that of `values`.
#[inline(always)]
pub(super) fn raise<I: Isa, const SQUARE: bool>(isa: I, so_far: I::F32, values: I::F32) -> I::F32 {
    so_far.max_bits(if SQUARE { values } else { values.and(isa.splat_bits(MAGNITUDE)) })
}

impl Code for f32 {
    #[inline(always)]
    fn dropped<const SQUARE: bool>() -> u32 {
        0
    }

    #[inline(always)]
    fn decode<I: Isa, const SQUARE: bool>(isa: I, codes: &[f32], _: u8) -> I::F32 {
        isa.load(codes)
    }

    #[inline(always)]
    fn encode<I: Isa, const SQUARE: bool>(_: I, values: I::F32, _: Rounding<I>, to: &mut [f32]) {
        values.store(to);
    }
}

/// The whole exponent, and 7 bits of the fraction with a sign or 8 without.
impl Code for u16 {
    #[inline(always)]
    fn dropped<const SQUARE: bool>() -> u32 {
        if SQUARE { 15 } else { 16 }
    }

    #[inline(always)]
    fn decode<I: Isa, const SQUARE: bool>(isa: I, codes: &[u16], _: u8) -> I::F32 {
        isa.load_integers(codes).shift_left(Self::dropped::<SQUARE>())
    }

    #[inline(always)]
    fn encode<I: Isa, const SQUARE: bool>(isa: I, values: I::F32, by: Rounding<I>, to: &mut [u16]) {
        let dropped = Self::dropped::<SQUARE>();
        // Beyond the largest finite code, rounding up would make an infinity.
        let limit = f32::from_bits(INFINITY - (1 << dropped));
        let values = match SQUARE {
            // A NaN becomes the limit too, since the dither could carry it out of the code.
            true => isa.splat(limit).at_most(values.and(isa.splat_bits(MAGNITUDE))),
            false => values.at_least(isa.splat(-limit)).at_most(isa.splat(limit)),
        };
        isa.store_integers(values.add_bits(by.addend).shift_right(dropped), to);
    }
}

/// Three bits of the fraction, and 4 of the exponent with a sign or 5 without.
impl Code for u8 {
    const SCALED: bool = true;

    #[inline(always)]
    fn dropped<const SQUARE: bool>() -> u32 {
        20
    }

    #[inline(always)]
    fn decode<I: Isa, const SQUARE: bool>(isa: I, codes: &[u8], scale: u8) -> I::F32 {
        let base = isa.splat_bits(u32::from(scale) << 23);
        if SQUARE {
            return isa.load_integers(codes).shift_left(20).add_bits(base);
        }
        // Each code is widened with its sign, which then stays in the top bit.
        let shifted = isa.load_integers::<i8>(cast_slice(codes)).shift_left(20);
        let signed = shifted.and(isa.splat_bits(1 << 31 | 0x7F << 20)).add_bits(base);
        signed.if_greater(shifted.and(isa.splat_bits(0x7F << 20)), isa.splat(0.0))
    }

    #[inline(always)]
    fn encode<I: Isa, const SQUARE: bool>(isa: I, values: I::F32, by: Rounding<I>, to: &mut [u8]) {
        // Below the range a square rounds up, since zero would make its weight's step explode.
        // A mean gets the code for zero.
        let magnitudes = raise::<I, SQUARE>(isa, by.base, values);
        let codes = magnitudes.add_bits(by.addend).shift_right(20);
        let signs = values.shift_right(24).and(isa.splat_bits(0x80));
        isa.store_integers(if SQUARE { codes } else { codes.or(signs) }, to);
    }
}

/// Runs `$body` for each `$at` below `$len`: on pairs of vectors of `$isa`, and then on single
/// lanes.
macro_rules! for_lanes {
    (|$isa:ident, $at:ident| $len:expr => $body:expr) => {{
        let (len, lanes) = ($len, 2 * I::LANES);
        for $at in (0..len / lanes).map(|it| it * lanes) {
            let $isa = Doubled($isa);
            $body;
        }
        for $at in len - len % lanes..len {
            let $isa = Scalar;
            $body;
        }
    }};
}

/// Decodes whole blocks, and perhaps a last part of one. `scales` has one for each, if `C` does.
#[inline(always)]
pub(super) fn decode<I: Isa, C: Code, const SQUARE: bool>(
    isa: I,
    codes: &[C],
    scales: &[u8],
    values: &mut [f32],
) {
    for (block, (codes, values)) in codes.chunks(SCALED).zip(values.chunks_mut(SCALED)).enumerate()
    {
        let scale = if C::SCALED { scales[block] } else { 0 };
        for_lanes!(|isa, at| values.len() => {
            C::decode::<_, SQUARE>(isa, &codes[at..], scale).store(&mut values[at..])
        });
    }
}

/// The reverse of [`decode`].
#[inline(always)]
pub(super) fn encode<I: Isa, C: Code, const SQUARE: bool>(
    isa: I,
    values: &[f32],
    codes: &mut [C],
    scales: &mut [u8],
    dither: Dither,
) {
    for (block, (values, codes)) in values.chunks(SCALED).zip(codes.chunks_mut(SCALED)).enumerate()
    {
        let most = if C::SCALED { block_largest::<SQUARE>(values) } else { 0 };
        if C::SCALED {
            scales[block] = C::rounding::<_, SQUARE>(Scalar, most, (dither, block, 0)).0;
        }
        for_lanes!(|isa, at| values.len() => {
            let (_, rounding) = C::rounding::<_, SQUARE>(isa, most, (dither, block, at));
            C::encode::<_, SQUARE>(isa, isa.load(&values[at..]), rounding, &mut codes[at..])
        });
    }
}

/// The bits of the largest magnitude.
#[inline(always)]
pub(super) fn block_largest<const SQUARE: bool>(values: &[f32]) -> u32 {
    values.iter().fold(0.0, |most, &value| raise::<_, SQUARE>(Scalar, most, value)).to_bits()
}

/// Joins bf16 weights with their residuals, which are signed distances in units of an `f32`.
#[inline(always)]
pub(super) fn join<I: Isa>(isa: I, rounded: &[u16], residuals: &[u16]) -> I::F32 {
    let weights = u16::load(isa, rounded);
    // The user may have set a weight since, and an old residual must then leave a zero, an infinity
    // or a NaN as it is. This sum wraps to below the limit for all others.
    let order = weights.and(isa.splat_bits(MAGNITUDE)).add_bits(isa.splat_bits(MAGNITUDE));
    let residuals = isa.load_integers::<i16>(cast_slice(residuals));
    weights.add_bits(residuals.if_greater(isa.splat_bits(INFINITY + MAGNITUDE), order))
}

/// The reverse of [`join`]. Ties round away from zero: to even would take 65,537 residuals.
#[inline(always)]
pub(super) fn split<I: Isa>(isa: I, values: I::F32, rounded: &mut [u16], residuals: &mut [u16]) {
    // Nothing is added to a NaN, which could carry into the sign.
    let magnitudes = values.and(isa.splat_bits(MAGNITUDE));
    let half = isa.splat_bits(1 << 15).if_greater(isa.splat_bits(INFINITY), magnitudes);
    isa.store_integers(values.add_bits(half).shift_right(16), rounded);
    isa.store_integers(values.and(isa.splat_bits(0xFFFF)), residuals);
}

#[inline(always)]
pub(super) fn join_all<I: Isa>(isa: I, rounded: &[u16], residuals: &[u16], values: &mut [f32]) {
    for_lanes!(|isa, at| values.len() => {
        join(isa, &rounded[at..], &residuals[at..]).store(&mut values[at..])
    });
}

#[inline(always)]
pub(super) fn split_all<I: Isa>(
    isa: I,
    values: &[f32],
    rounded: &mut [u16],
    residuals: &mut [u16],
) {
    for_lanes!(|isa, at| values.len() => {
        split(isa, isa.load(&values[at..]), &mut rounded[at..], &mut residuals[at..])
    });
}
