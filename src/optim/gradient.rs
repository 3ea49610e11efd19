//! Reading a gradient: widening, weighted sums, and the sum of squares.
//!
//! The sum of squares has one shape whatever the lanes and the threads. A *block* is summed in 32
//! `f32` columns that are then folded in half five times; a *chunk* adds its blocks in order, in
//! `f64`; a tensor adds its chunks in order. Threads only ever share out whole chunks.

use crate::simd::{Isa, Kernel, Lanes, Values, dispatch};
use crate::sync::LOOM;

/// Values that are staged and summed together. They stay in the first-level cache.
pub(super) const BLOCK: usize = if LOOM { 32 } else { 1024 };
/// Values in one task: some microseconds of work.
pub(super) const CHUNK: usize = if LOOM { 32 } else { 16 * BLOCK };
const COLUMNS: usize = 32;

/// One of the gradients whose weighted sum is applied to a tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term<'a> {
    pub(crate) values: Values<'a>,
    pub(crate) weight: f32,
}

/// A range of the weighted sum of some terms, which are added in order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gradient<'a> {
    terms: &'a [Term<'a>],
    start: usize,
    len: usize,
}

/// Room for one block of the sum, and for one of a widened term.
#[repr(align(64))]
pub(super) struct Stage([[f32; BLOCK]; 2]);

impl<'a> Gradient<'a> {
    /// The whole sum of `terms`: at least one, all of one length.
    #[inline]
    pub(crate) fn new(terms: &'a [Term<'a>]) -> Self {
        Self { terms, start: 0, len: terms[0].values.len() }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Splits off the first `len` values, or as many as there are.
    #[inline]
    pub(super) fn take_front(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        self.start += front.len;
        self.len -= front.len;
        front
    }

    #[inline]
    pub(crate) fn chunks(mut self) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || (self.len() > 0).then(|| self.take_front(CHUNK)))
    }

    /// The sum of squares of a chunk. It is finite exactly if every value is.
    #[inline]
    pub(crate) fn squares(self) -> f64 {
        dispatch(self)
    }

    /// The values of a block: borrowed if they are there as `f32`, or else built in `stage`.
    #[inline(always)]
    pub(super) fn read<'s, I: Isa>(self, isa: I, stage: &'s mut Option<Stage>) -> &'s [f32]
    where
        'a: 's,
    {
        let range = self.start..self.start + self.len;
        if let [Term { values: Values::F32(values), weight: 1.0 }] = self.terms {
            return &values[range];
        }
        let Stage([sum, widened]) = stage.get_or_insert_with(|| Stage([[0.0; BLOCK]; 2]));
        let (sum, widened) = (&mut sum[..self.len()], &mut widened[..self.len()]);
        if let [Term { values, weight: 1.0 }] = self.terms {
            values.slice(range).widen_on(isa, sum);
            return sum;
        }
        for (index, term) in self.terms.iter().enumerate() {
            let values = match term.values.slice(range.clone()) {
                Values::F32(values) => values,
                half => {
                    half.widen_on(isa, widened);
                    &*widened
                }
            };
            for (sum, value) in sum.iter_mut().zip(values) {
                *sum = if index == 0 { term.weight * value } else { *sum + term.weight * value };
            }
        }
        sum
    }
}

impl Kernel for Gradient<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) -> f64 {
        let (mut stage, mut sum) = (None, 0.0);
        while self.len() > 0 {
            sum += block_squares(isa, self.take_front(BLOCK).read(isa, &mut stage));
        }
        sum
    }
}

#[inline(always)]
pub(super) fn block_squares<I: Isa>(isa: I, block: &[f32]) -> f64 {
    /// From here up, the squares that underflowed cannot have mattered.
    const TRUSTED: f32 = 1e-25;

    // Room for the narrowest vectors; wider ones use the first few.
    let mut vectors = [isa.splat(0.0); COLUMNS / 4];
    let vectors = &mut vectors[..COLUMNS / I::LANES];
    let (rows, tail) = block.as_chunks::<COLUMNS>();
    for row in rows {
        for (index, sum) in vectors.iter_mut().enumerate() {
            let value = isa.load(&row[index * I::LANES..]);
            *sum = *sum + value * value;
        }
    }
    let mut columns = [0.0; COLUMNS];
    for (index, sum) in vectors.iter().enumerate() {
        sum.store(&mut columns[index * I::LANES..]);
    }
    for half in [16, 8, 4, 2, 1] {
        for index in 0..half {
            columns[index] += columns[index + half];
        }
    }
    let sum = tail.iter().fold(columns[0], |sum, value| sum + value * value);
    if (TRUSTED..f32::INFINITY).contains(&sum) {
        f64::from(sum)
    } else if block.iter().fold(0, |any, value| any | value.to_bits() << 1) == 0 {
        0.0
    } else {
        wide_squares(block)
    }
}

/// The slow sum, in which no square of an `f32` overflows or underflows.
#[cold]
fn wide_squares(block: &[f32]) -> f64 {
    let mut columns = [0.0; 8];
    for row in block.chunks(columns.len()) {
        for (sum, &value) in columns.iter_mut().zip(row) {
            *sum += f64::from(value) * f64::from(value);
        }
    }
    columns.iter().sum()
}

/// Whether no value is a NaN or an infinity.
pub(crate) fn all_finite(values: &[f32]) -> bool {
    struct Finite<'a>(&'a [f32]);

    impl Kernel for Finite<'_> {
        type Output = bool;

        #[inline(always)]
        fn run<I: Isa>(self, _: I) -> bool {
            // No early exit, so that it vectorises.
            let largest = self.0.iter().fold(0, |most, value| value.abs().to_bits().max(most));
            largest < f32::INFINITY.to_bits()
        }
    }

    dispatch(Finite(values))
}
