//! A span of weights and moments as `f32`, for what no loop can work on where it lies.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::column::MOMENTS;
use super::encoding::{self, Dither, SCALED, decode, encode};
use super::format::{MomentFormat, WeightFormat};
use super::gradient::STAGED;
use super::pipeline::{IN_PLACE, Span};
use super::place::{Formats, Place, Places};
use super::recipe::{Recipe, TensorUpdate, WriteMode};
use crate::simd::{Isa, Kernel, Lanes, MAX_LANES, Values, ValuesMut, all_finite_on, prefetch};

/// The weights, their moments and their average.
#[repr(align(64))]
pub(super) struct Stage([[f32; STAGED]; 2 + MOMENTS]);

impl Stage {
    /// Clears its memory only when it is first needed.
    #[inline(always)]
    pub(super) fn get(stage: &mut Option<Self>) -> &mut Self {
        match stage {
            Some(stage) => stage,
            None => stage.insert(Self([[0.0; STAGED]; 2 + MOMENTS])),
        }
    }

    /// Steps the weights in `range` of the update's places. Gives false if the mode's check fails.
    #[inline(always)]
    pub(super) fn step<I: Isa>(
        &mut self,
        isa: I,
        update: &mut TensorUpdate<'_>,
        gradient: &[f32],
        range: &Range<usize>,
    ) -> bool {
        let streams = &update.streams(range.start, STAGED);
        let TensorUpdate { recipe, places, origin, .. } = update;
        let Recipe { mode, formats, shaping, ref formula, average_share, .. } = *recipe;
        let Places { weights, moments, scales, master, average, copy } = places;
        let (len, count, averaged) = (range.len(), formats.count.into(), !average.to.is_empty());
        let [w, rows @ .., mean_row] = &mut self.0;
        let (mut w, mut mean) = (&mut w[..len], &mut [][..]);

        // What is `f32` and stepped in place needs no stage.
        let staged = mode != WriteMode::InPlace || formats.weights != WeightFormat::F32;
        if staged {
            isa.call(LoadWeights { format: formats.weights, weights, master, range, values: w });
        } else {
            w = weights.room(range);
        }
        for moment in 0..count {
            let (codes, scales) = (moments[moment].old_bytes(), scales[moment].old_bytes());
            let values = &mut rows[moment][..len];
            isa.call(Decode { formats, moment, codes, scales, start: range.start, values });
        }
        if averaged {
            match mode {
                WriteMode::InPlace => mean = average.room(range),
                _ => {
                    mean = &mut mean_row[..len];
                    isa.call(CopyIn(average.old(range), mean));
                }
            }
        }

        let [a, b, c] = rows;
        let floats = [w, &mut a[..len], &mut b[..len], &mut c[..len], mean];
        let places = &mut floats.map(|to| Place { from: &[], to });
        let [w, .., mean] = places;
        mean.begin_average(w.to);
        let exempt = (mode == WriteMode::DryRun).then(|| Exempt::new(&places[..=count]));
        let write_prefetch = None;
        isa.call(Span::<IN_PLACE> {
            formula,
            shaping,
            gradient,
            places,
            average_share,
            streams,
            write_prefetch,
        });
        if let Some(exempt) = exempt {
            return exempt.covers(&places[..=count], formats.weights);
        }

        let mut finite = true;
        if mode != WriteMode::InPlace {
            for place in &places[..=count] {
                finite &= all_finite_on(isa, place.to);
            }
            if averaged {
                finite &= all_finite_on(isa, places[1 + MOMENTS].to);
            }
        }
        if let Some(copy) = copy {
            copy.take_front(len).narrow_on(isa, places[0].to);
        }
        for moment in 0..count {
            let (codes, scales) = (&mut *moments[moment].to, &mut *scales[moment].to);
            let (values, start) = (&*places[1 + moment].to, range.start);
            let dither =
                Dither::Weyl { moment, taken: formula.taken, first: (*origin + start) / SCALED };
            isa.call(Encode { formats, moment, values, start, codes, scales, dither, mode });
        }
        if averaged && mode != WriteMode::InPlace {
            isa.call(CopyOut(&self.0[1 + MOMENTS][..len], average.room(range), mode));
        }
        if staged {
            let values = &self.0[0][..len];
            isa.call(StoreWeights {
                format: formats.weights,
                values,
                weights,
                master,
                range,
                mode,
            });
        }
        finite
    }
}

/// What a dry run does not hold against a step: values that are not finite before it, and the
/// moments of such weights. A bit for the weight and for each moment.
struct Exempt([u8; STAGED]);

impl Exempt {
    #[inline(never)]
    fn new(old: &[Place<'_, f32>]) -> Self {
        let mut marks = [0; STAGED];
        for (row, place) in old.iter().enumerate() {
            let mark = if row == 0 { u8::MAX } else { 1 << row };
            for (marks, value) in marks.iter_mut().zip(&*place.to) {
                *marks |= if value.is_finite() { 0 } else { mark };
            }
        }
        Self(marks)
    }

    /// Whether every value of `new` is exempt, or finite as it will be stored.
    #[inline(never)]
    fn covers(&self, new: &[Place<'_, f32>], format: WeightFormat) -> bool {
        // The least that rounds to an infinity.
        let weight_limit = match format {
            WeightFormat::F32 => f32::INFINITY,
            WeightFormat::Bf16 | WeightFormat::Bf16WithMaster => f32::from_bits(0x7F7F_8000),
            WeightFormat::F16WithMaster => 65_520.0,
        };
        new.iter().enumerate().all(|(row, place)| {
            let limit = if row == 0 { weight_limit } else { f32::INFINITY };
            let sound = |(marks, new): (&u8, &f32)| (new.abs() < limit) | (marks >> row & 1 == 1);
            self.0.iter().zip(&*place.to).map(sound).fold(true, |all, it| all & it)
        })
    }
}

/// Asks for as much memory as `values` takes, from where it ends.
#[inline(always)]
fn prefetch_next<T>(values: &[T]) {
    for line in 0..size_of_val(values) / 64 {
        prefetch(values, values.len() + line * (64 / size_of::<T>()));
    }
}

/// Copies into the stage, from memory that no loop asks for ahead.
struct CopyIn<'a>(&'a [f32], &'a mut [f32]);

impl Kernel for CopyIn<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, _: I) {
        prefetch_next(self.0);
        self.1.copy_from_slice(self.0);
    }
}

/// Copies out of the stage, past the cache if the mode says so.
struct CopyOut<'a>(&'a [f32], &'a mut [f32], WriteMode);

impl Kernel for CopyOut<'_> {
    type Output = ();

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run<I: Isa>(self, isa: I) {
        let Self(from, to, mode) = self;
        let streamed =
            if mode == WriteMode::Stream { from.len() - from.len() % MAX_LANES } else { 0 };
        let lanes = from[..streamed].chunks_exact(I::LANES).zip(to.chunks_exact_mut(I::LANES));
        for (from, to) in lanes {
            // SAFETY: only `TensorUpdate::run` passes this mode. It writes each value once, reads
            // none back, and drops a `StreamFence` before its borrow of `to` ends.
            unsafe { isa.load(from).stream(to) };
        }
        to[streamed..].copy_from_slice(&from[streamed..]);
    }
}

/// Decodes the weights in `range`.
struct LoadWeights<'s, 'a> {
    format: WeightFormat,
    weights: &'s Place<'a>,
    master: &'s Place<'a>,
    range: &'s Range<usize>,
    values: &'s mut [f32],
}

impl Kernel for LoadWeights<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { format, weights, master, range, values } = self;
        if format == WeightFormat::F32 {
            return values.copy_from_slice(weights.old(range));
        }
        let rounded: &[u16] = weights.old(range);
        if format == WeightFormat::Bf16 {
            prefetch_next::<u16>(master.old(range));
            return encoding::join_all(isa, rounded, master.old(range), values);
        }
        isa.call(CopyIn(master.old(range), values));
        // A weight that is not its master's rounding has been set by the user, and prevails.
        let expected = &mut [0; STAGED][..rounded.len()];
        half_mut(format, expected).narrow_on(isa, values);
        if *expected != *rounded {
            let set = &mut [0.0; STAGED][..rounded.len()];
            let half =
                if format == WeightFormat::F16WithMaster { Values::F16 } else { Values::Bf16 };
            half(rounded).widen(set);
            for at in (0..rounded.len()).filter(|&at| expected[at] != rounded[at]) {
                values[at] = set[at];
            }
        }
    }
}

fn half_mut(format: WeightFormat, bits: &mut [u16]) -> ValuesMut<'_> {
    if format == WeightFormat::F16WithMaster { ValuesMut::F16(bits) } else { ValuesMut::Bf16(bits) }
}

/// Encodes the weights in `range`.
struct StoreWeights<'s, 'a> {
    format: WeightFormat,
    values: &'s [f32],
    weights: &'s mut Place<'a>,
    master: &'s mut Place<'a>,
    range: &'s Range<usize>,
    mode: WriteMode,
}

impl Kernel for StoreWeights<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { format, values, weights, master, range, mode } = self;
        match format {
            WeightFormat::F32 => isa.call(CopyOut(values, weights.room(range), mode)),
            WeightFormat::Bf16 => {
                encoding::split_all(isa, values, weights.room(range), master.room(range))
            }
            WeightFormat::Bf16WithMaster | WeightFormat::F16WithMaster => {
                master.room(range).copy_from_slice(values);
                half_mut(format, weights.room(range)).narrow_on(isa, values);
            }
        }
    }
}

/// Decodes a moment's values from `start` on, which is a multiple of [`SCALED`].
pub(super) struct Decode<'a> {
    pub(super) formats: Formats,
    pub(super) moment: usize,
    pub(super) codes: &'a [u8],
    pub(super) scales: &'a [u8],
    pub(super) start: usize,
    pub(super) values: &'a mut [f32],
}

impl Kernel for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { formats, moment, codes, scales, start, values } = self;
        let (range, is_square) = (start..start + values.len(), formats.is_square[moment]);
        let scales = scales.get(start / SCALED..).unwrap_or_default();
        match (formats.moments, is_square) {
            (MomentFormat::F32, _) => values.copy_from_slice(&cast_slice(codes)[range]),
            (MomentFormat::Bits16, true) => {
                decode::<I, u16, true>(isa, &cast_slice(codes)[range], scales, values)
            }
            (MomentFormat::Bits16, false) => {
                decode::<I, u16, false>(isa, &cast_slice(codes)[range], scales, values)
            }
            (MomentFormat::Bits8, true) => {
                decode::<I, u8, true>(isa, &codes[range], scales, values)
            }
            (MomentFormat::Bits8, false) => {
                decode::<I, u8, false>(isa, &codes[range], scales, values)
            }
        }
    }
}

/// The reverse of [`Decode`].
pub(super) struct Encode<'a> {
    pub(super) formats: Formats,
    pub(super) moment: usize,
    pub(super) values: &'a [f32],
    pub(super) start: usize,
    pub(super) codes: &'a mut [u8],
    pub(super) scales: &'a mut [u8],
    pub(super) dither: Dither,
    pub(super) mode: WriteMode,
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { formats, moment, values, start, codes, scales, dither, mode } = self;
        let (range, is_square) = (start..start + values.len(), formats.is_square[moment]);
        let scales = scales.get_mut(start / SCALED..).unwrap_or_default();
        match (formats.moments, is_square) {
            (MomentFormat::F32, _) => {
                isa.call(CopyOut(values, &mut cast_slice_mut(codes)[range], mode))
            }
            (MomentFormat::Bits16, true) => encode::<I, u16, true>(
                isa,
                values,
                &mut cast_slice_mut(codes)[range],
                scales,
                dither,
            ),
            (MomentFormat::Bits16, false) => encode::<I, u16, false>(
                isa,
                values,
                &mut cast_slice_mut(codes)[range],
                scales,
                dither,
            ),
            (MomentFormat::Bits8, true) => {
                encode::<I, u8, true>(isa, values, &mut codes[range], scales, dither)
            }
            (MomentFormat::Bits8, false) => {
                encode::<I, u8, false>(isa, values, &mut codes[range], scales, dither)
            }
        }
    }
}
