//! A span of weights and moments as `f32`, for what no loop can work on where it lies.

use std::ops::Range;

use super::column::{MOMENTS, MomentFormat, WeightFormat};
use super::encoding::{self, Dither, SCALED};
use super::gradient::{Finite, STAGED};
use super::pipeline::{IN_PLACE, Span};
use super::place::{Formats, Place, Places};
use super::update::{Mode, Recipe, Update};
use crate::simd::{Isa, Kernel, Lanes, MAX_LANES, Values, ValuesMut, prefetch};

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
        update: &mut Update<'_>,
        gradient: &[f32],
        range: &Range<usize>,
    ) -> bool {
        let streams = &update.streams(range.start, STAGED);
        let Update { recipe, places, origin, .. } = update;
        let Recipe { mode, formats, shaping, ref formula, average_share, .. } = *recipe;
        let Places { weights, moments, scales, master, average, copy } = places;
        let (len, count, averaged) = (range.len(), formats.count.into(), !average.to.is_empty());
        let [w, rows @ .., mean_row] = &mut self.0;
        let (mut w, mut mean) = (&mut w[..len], &mut [][..]);

        // What is `f32` and stepped in place needs no stage.
        let staged = mode != Mode::InPlace || formats.weights != WeightFormat::F32;
        if staged {
            isa.call(Load { format: formats.weights, weights, master, range, values: w });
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
                Mode::InPlace => mean = average.room(range),
                _ => {
                    mean = &mut mean_row[..len];
                    isa.call(Read(average.old(range), mean));
                }
            }
            Average::begin(mean, w);
        }

        let [a, b, c] = rows;
        let floats = [w, &mut a[..len], &mut b[..len], &mut c[..len]];
        let places = &mut floats.map(|to| Place { from: &[], to });
        let exempt = (mode == Mode::DryRun).then(|| Exempt::new(&places[..=count]));
        let write_prefetch = None;
        isa.call(Span::<IN_PLACE> { formula, shaping, gradient, places, streams, write_prefetch });
        Average::update(isa, mean, places[0].to, average_share);
        if let Some(exempt) = exempt {
            return exempt.covers(&places[..=count], formats.weights);
        }

        let mut finite = true;
        if mode != Mode::InPlace {
            for place in &places[..=count] {
                finite &= isa.call(Finite(place.to));
            }
            if averaged {
                finite &= isa.call(Finite(&mean_row[..len]));
                isa.call(Write(&mean_row[..len], average.room(range), mode));
            }
        }
        if let Some(copy) = copy {
            copy.take_front(len).narrow_on(isa, places[0].to);
        }
        for moment in 0..count {
            let (codes, scales) = (&mut *moments[moment].to, &mut *scales[moment].to);
            let (values, start) = (&*places[1 + moment].to, range.start);
            let dither = Dither::new(moment, formula.taken, *origin + start);
            isa.call(Encode { formats, moment, values, start, codes, scales, dither, mode });
        }
        if staged {
            let values = &self.0[0][..len];
            isa.call(Store { format: formats.weights, values, weights, master, range, mode });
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

/// Moves averaged weights towards the new weights by a share of the distance.
pub(super) struct Average<'a>(&'a mut [f32], &'a [f32], f32);

impl Average<'_> {
    /// Starts an average that has no value yet from the old weights.
    #[inline(always)]
    pub(super) fn begin(average: &mut [f32], weights: &[f32]) {
        if average.first().is_some_and(|first| first.is_nan()) {
            let unset = average.iter_mut().zip(weights).filter(|(mean, _)| mean.is_nan());
            unset.for_each(|(mean, weight)| *mean = *weight);
        }
    }

    #[inline(always)]
    pub(super) fn update<I: Isa>(isa: I, average: &mut [f32], weights: &[f32], share: f32) {
        if !average.is_empty() {
            isa.call(Average(average, weights, share));
        }
    }
}

impl Kernel for Average<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, _: I) {
        let Self(average, weights, share) = self;
        prefetch_next(average);
        for (mean, weight) in average.iter_mut().zip(weights) {
            *mean += share * (weight - *mean);
        }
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
struct Read<'a>(&'a [f32], &'a mut [f32]);

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, _: I) {
        prefetch_next(self.0);
        self.1.copy_from_slice(self.0);
    }
}

/// Copies out of the stage, past the cache if the mode says so.
struct Write<'a>(&'a [f32], &'a mut [f32], Mode);

impl Kernel for Write<'_> {
    type Output = ();

    #[inline(always)]
    #[allow(unsafe_code)]
    fn run<I: Isa>(self, isa: I) {
        let Self(from, to, mode) = self;
        let streamed = if mode == Mode::Stream { from.len() - from.len() % MAX_LANES } else { 0 };
        let lanes = from[..streamed].chunks_exact(I::LANES).zip(to.chunks_exact_mut(I::LANES));
        for (from, to) in lanes {
            // SAFETY: only `Update::run` passes this mode. It writes each value once, reads none
            // back, and drops a `StreamFence` before its borrow of `to` ends.
            unsafe { isa.load(from).stream(to) };
        }
        to[streamed..].copy_from_slice(&from[streamed..]);
    }
}

/// Decodes the weights in `range`.
struct Load<'s, 'a> {
    format: WeightFormat,
    weights: &'s Place<'a>,
    master: &'s Place<'a>,
    range: &'s Range<usize>,
    values: &'s mut [f32],
}

impl Kernel for Load<'_, '_> {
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
            return encoding::join(rounded, master.old(range), values);
        }
        isa.call(Read(master.old(range), values));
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
struct Store<'s, 'a> {
    format: WeightFormat,
    values: &'s [f32],
    weights: &'s mut Place<'a>,
    master: &'s mut Place<'a>,
    range: &'s Range<usize>,
    mode: Mode,
}

impl Kernel for Store<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { format, values, weights, master, range, mode } = self;
        match format {
            WeightFormat::F32 => isa.call(Write(values, weights.room(range), mode)),
            WeightFormat::Bf16 => encoding::split(values, weights.room(range), master.room(range)),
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
    fn run<I: Isa>(self, _: I) {
        let Self { formats, moment, codes, scales, start, values } = self;
        let (range, is_square) = (start..start + values.len(), formats.is_square[moment]);
        match formats.moments {
            MomentFormat::F32 => values.copy_from_slice(&bytemuck::cast_slice(codes)[range]),
            MomentFormat::Bits16 => match (is_square, &bytemuck::cast_slice(codes)[range]) {
                (true, codes) => encoding::decode_16::<true>(codes, values),
                (false, codes) => encoding::decode_16::<false>(codes, values),
            },
            MomentFormat::Bits8 => {
                let blocks = codes[range].chunks(SCALED).zip(values.chunks_mut(SCALED));
                for ((codes, values), &scale) in blocks.zip(&scales[start / SCALED..]) {
                    match is_square {
                        true => encoding::decode_8::<true>(codes, scale, values),
                        false => encoding::decode_8::<false>(codes, scale, values),
                    }
                }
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
    pub(super) mode: Mode,
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) {
        let Self { formats, moment, values, start, codes, scales, mut dither, mode } = self;
        let (range, is_square) = (start..start + values.len(), formats.is_square[moment]);
        match formats.moments {
            MomentFormat::F32 => {
                isa.call(Write(values, &mut bytemuck::cast_slice_mut(codes)[range], mode));
            }
            MomentFormat::Bits16 => {
                match (is_square, &mut bytemuck::cast_slice_mut(codes)[range]) {
                    (true, codes) => encoding::encode_16::<true>(values, codes, dither),
                    (false, codes) => encoding::encode_16::<false>(values, codes, dither),
                }
            }
            MomentFormat::Bits8 => {
                let blocks = values.chunks(SCALED).zip(codes[range].chunks_mut(SCALED));
                for ((values, codes), scale) in blocks.zip(&mut scales[start / SCALED..]) {
                    *scale = match is_square {
                        true => encoding::encode_8::<true>(values, codes, dither),
                        false => encoding::encode_8::<false>(values, codes, dither),
                    };
                    dither = dither.skip(SCALED);
                }
            }
        }
    }
}
