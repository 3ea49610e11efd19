//! Conversions between `f32` and the bits of bf16 and f16.
//!
//! Narrowing rounds to nearest, ties to even. A NaN keeps its sign and leading payload and becomes
//! quiet, as F16C does it. Each function computes every case and selects one, so that a loop over
//! it vectorises.

#[inline(always)]
pub(super) fn convert<A: Copy, B>(from: &[A], to: &mut [B], each: impl Fn(A) -> B) {
    for (from, to) in from.iter().zip(to) {
        *to = each(*from);
    }
}

const QUIET: u32 = 1 << 22;
const INFINITY: u32 = 0xFF << 23;
/// What turns f16's exponent bias of 15 into `f32`'s of 127.
const REBIAS: u32 = (127 - 15) << 23;

#[inline(always)]
pub(super) fn widen_bf16(bits: u16) -> f32 {
    let value = f32::from_bits(u32::from(bits) << 16);
    f32::from_bits(value.to_bits() | if value.is_nan() { QUIET } else { 0 })
}

#[inline(always)]
pub(super) fn narrow_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    (if value.is_nan() { (bits | QUIET) >> 16 } else { round_off(bits, 16) }) as u16
}

#[inline(always)]
pub(super) fn widen_f16(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7FFF));
    // A subnormal f16 counts units of 2^-24.
    let subnormal = (magnitude as i32 as f32 / 16_777_216.0).to_bits();
    let wide = match magnitude {
        ..0x0400 => subnormal,
        0x0400..0x7C00 => (magnitude << 13) + REBIAS,
        0x7C00 => INFINITY,
        _ => magnitude << 13 | INFINITY | QUIET,
    };
    f32::from_bits(sign | wide)
}

#[inline(always)]
pub(super) fn narrow_f16(value: f32) -> u16 {
    let (sign, magnitude) = (value.to_bits() >> 16 & 0x8000, value.abs().to_bits());
    // The last place of 0.5 is 2^-24, so this addition rounds to a count of subnormal units.
    let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let narrow = if value.is_nan() {
        0x7E00 | magnitude >> 13 & 0x03FF
    } else if magnitude < REBIAS + (1 << 23) {
        subnormal
    } else {
        round_off(magnitude.wrapping_sub(REBIAS), 13).min(0x7C00)
    };
    (sign | narrow) as u16
}

/// Drops the `low` bits, rounding to nearest, ties to even.
#[inline(always)]
fn round_off(bits: u32, low: u32) -> u32 {
    bits.wrapping_add((1 << (low - 1)) - 1 + (bits >> low & 1)) >> low
}
