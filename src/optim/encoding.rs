//! Moments in 16 and in 8 bits, and bf16 weights beside their other 16 bits.
//!
//! Each code is the leading bits of an `f32`, so shifts and additions are all that it takes, and
//! every instruction set gives the same. `SQUARE` marks values that have no sign. The loops compute
//! every case and select one, so that they vectorise. `docs/formats.md` describes the bits.

/// The 8-bit values that share a scale.
pub(super) const SCALED: usize = 128;

const MAGNITUDE: u32 = u32::MAX >> 1;
const INFINITY: u32 = 0xFF << 23;

/// What is added to each value's dropped bits before they are cut off.
///
/// Rounding to nearest would freeze a slow average: 0.999 times a code rounds back to that code. So
/// the addend runs evenly through its range from step to step, as a Weyl sequence, and a value
/// rounds up as often as its dropped bits say. It depends only on the step and the index.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dither {
    /// As a fraction of 2^32.
    first: u32,
    stride: u32,
}

impl Dither {
    pub(super) const NEAREST: Self = Self { first: 1 << 31, stride: 0 };

    /// For the values of a moment from `index` on, in the step that follows `taken` others.
    #[inline(always)]
    pub(super) fn new(moment: usize, taken: u64, index: usize) -> Self {
        // The fractions of the roots of 3, of the golden ratio and of 7; the stride's is of 2.
        let by_step = [0xBB67_AE85_u32, 0x9E37_79B9, 0xA54F_F53B][moment];
        Self { first: by_step.wrapping_mul(taken as u32), stride: 0x6A09_E667 }.skip(index)
    }

    #[inline(always)]
    pub(super) fn skip(self, values: usize) -> Self {
        Self { first: self.first.wrapping_add(self.stride.wrapping_mul(values as u32)), ..self }
    }

    /// The addend of the next value, which loses `dropped` bits.
    #[inline(always)]
    fn next(&mut self, dropped: u32) -> u32 {
        let addend = self.first >> (32 - dropped);
        self.first = self.first.wrapping_add(self.stride);
        addend
    }
}

#[inline(always)]
const fn dropped_16(square: bool) -> u32 {
    if square { 15 } else { 16 }
}

#[inline(always)]
pub(super) fn decode_16<const SQUARE: bool>(codes: &[u16], values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = f32::from_bits(u32::from(code) << dropped_16(SQUARE));
    }
}

#[inline(always)]
pub(super) fn encode_16<const SQUARE: bool>(values: &[f32], codes: &mut [u16], mut dither: Dither) {
    let dropped = dropped_16(SQUARE);
    // From the largest finite code up, rounding up would make an infinity, or unmake a NaN.
    let largest = f32::from_bits(INFINITY - (1 << dropped));
    for (code, value) in codes.iter_mut().zip(values) {
        let (addend, magnitude) = (dither.next(dropped), if SQUARE { *value } else { value.abs() });
        let bits = value.to_bits().wrapping_add(if magnitude < largest { addend } else { 0 });
        *code = (bits >> dropped) as u16;
    }
}

/// An 8-bit code keeps three bits of the fraction.
const DROPPED_8: u32 = 20;

#[inline(always)]
pub(super) fn decode_8<const SQUARE: bool>(codes: &[u8], scale: u8, values: &mut [f32]) {
    let base = u32::from(scale) << 23;
    for (value, &code) in values.iter_mut().zip(codes) {
        // Widened with its sign, which then stays in the top bit.
        let wide = if SQUARE { u32::from(code) } else { i32::from(code as i8) as u32 };
        let shifted = wide << DROPPED_8 & (1 << 31 | if SQUARE { 0xFF } else { 0x7F } << DROPPED_8);
        *value = f32::from_bits(if shifted == 0 { 0 } else { shifted.wrapping_add(base) });
    }
}

/// Encodes at most [`SCALED`] values, and gives their scale: the exponent that codes count from.
#[inline(always)]
pub(super) fn encode_8<const SQUARE: bool>(
    values: &[f32],
    codes: &mut [u8],
    mut dither: Dither,
) -> u8 {
    let largest = values.iter().fold(0, |most, value| (value.to_bits() & MAGNITUDE).max(most));
    // The most that any value rounds to, as an exponent and three bits. Finite stays finite.
    let top = match largest {
        ..INFINITY => largest.div_ceil(1 << DROPPED_8).min((INFINITY >> DROPPED_8) - 1),
        _ => MAGNITUDE >> DROPPED_8,
    };
    let scale = (top >> 3).saturating_sub(if SQUARE { 31 } else { 15 });
    let (base, most) = ((scale << 23) as i32, (top - (scale << 3)) as i32);
    for (code, value) in codes.iter_mut().zip(values) {
        let magnitude = (value.to_bits() & MAGNITUDE) as i32;
        let above = magnitude - base;
        let rounded = (above.min(most << DROPPED_8) + dither.next(DROPPED_8) as i32) >> DROPPED_8;
        *code = if SQUARE {
            // Below the range a square rounds up. Zero would make its weight's step explode.
            rounded.max(magnitude.min(1))
        } else if rounded > 0 {
            rounded | (value.to_bits() >> 24 & 0x80) as i32
        } else {
            0
        } as u8;
    }
    scale as u8
}

/// Joins bf16 weights with their residuals, which are signed distances in units of an `f32`.
#[inline(always)]
pub(super) fn join(rounded: &[u16], residuals: &[u16], values: &mut [f32]) {
    for ((value, &rounded), &residual) in values.iter_mut().zip(rounded).zip(residuals) {
        let bits = u32::from(rounded) << 16;
        let joined = bits.wrapping_add(i32::from(residual as i16) as u32);
        // The user may have set the weight since. An old residual must then neither carry a zero
        // into the sign, nor change an infinity or a NaN.
        let fits = (joined ^ bits) as i32 >= 0 && f32::from_bits(bits).is_finite();
        *value = f32::from_bits(if fits { joined } else { bits });
    }
}

/// The reverse of [`join`]. Ties round away from zero: to even would take 65,537 residuals.
#[inline(always)]
pub(super) fn split(values: &[f32], rounded: &mut [u16], residuals: &mut [u16]) {
    for ((value, rounded), residual) in values.iter().zip(rounded).zip(residuals) {
        let bits = value.to_bits();
        *rounded = (bits.wrapping_add(if value.is_nan() { 0 } else { 1 << 15 }) >> 16) as u16;
        *residual = bits as u16;
    }
}
