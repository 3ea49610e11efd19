//! Reading a gradient: widening, weighted sums, and the sum of squares.
//!
//! The sum of squares has one shape whatever the lanes and the threads. A *block* is summed in 32
//! `f32` columns that are then folded in half five times; a *chunk* adds its blocks in order, in
//! `f64`; a tensor adds its chunks in order. Threads only ever share out whole chunks.

use std::ops::Range;

use crate::simd::{Doubled, Float, Isa, Kernel, Lanes, Scalar, Stream, Values, dispatch, prefetch};
use crate::sync::{LOOM, Pass};

/// Values that are summed together.
pub(super) const BLOCK: usize = if LOOM { 32 } else { 256 };
/// Values that are staged together. Few enough that staging and updating take turns quickly, and
/// their traffic to memory overlaps.
pub(super) const STAGED: usize = 2 * BLOCK;
/// Values in one task: some microseconds of work.
pub(super) const CHUNK: usize = if LOOM { 128 } else { 16 << 10 };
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

/// Room for a span of the sum, and for one of a widened term.
#[repr(align(64))]
pub(super) struct SumBuffers([[f32; STAGED]; 2]);

impl<'a> Gradient<'a> {
    /// The whole sum of `terms`: at least one, all of one length.
    #[inline]
    pub(crate) fn new(terms: &'a [Term<'a>]) -> Self {
        Self { terms, start: 0, len: terms[0].values.len() }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The index in the tensor of its first value.
    #[inline]
    pub(super) fn start(&self) -> usize {
        self.start
    }

    /// Its chunk number `index`.
    #[inline]
    pub(super) fn chunk(mut self, index: usize) -> Self {
        self.take_front(index * CHUNK);
        self.take_front(CHUNK)
    }

    /// The memory of its first term, from the tensor's value `index` on.
    #[inline(always)]
    pub(super) fn stream(&self, index: usize) -> Stream {
        match self.terms[0].values {
            Values::F32(values) => Stream::new(bytemuck::cast_slice(values), 4, index),
            Values::Bf16(bits) | Values::F16(bits) => {
                Stream::new(bytemuck::cast_slice(bits), 2, index)
            }
        }
    }

    /// Takes off the first chunk, and gives its sum of squares: finite exactly if every value is.
    #[inline]
    pub(crate) fn squares(&mut self) -> f64 {
        dispatch(self.take_front(CHUNK))
    }

    /// The values of a span: borrowed if they are there as `f32`, or else built in `stage`.
    #[inline(always)]
    pub(super) fn read<'s, I: Isa>(self, isa: I, stage: &'s mut Option<SumBuffers>) -> &'s [f32]
    where
        'a: 's,
    {
        match self.terms {
            [Term { values: Values::F32(values), weight: 1.0 }] => {
                &values[self.start..][..self.len]
            }
            _ => isa.call(Staging(self, stage)),
        }
    }

    #[inline(always)]
    fn stage<I: Isa>(self, isa: I, stage: &mut Option<SumBuffers>) -> &[f32] {
        let range = self.start..self.start + self.len;
        let SumBuffers([sum, widened]) =
            stage.get_or_insert_with(|| SumBuffers([[0.0; STAGED]; 2]));
        let (sum, widened) = (&mut sum[..self.len()], &mut widened[..self.len()]);
        if let [Term { values, weight: 1.0 }] = self.terms {
            values.slice(range).widen_on(isa, sum);
            return sum;
        }
        let mut terms = self.terms;
        while let [first, ..] = terms {
            let fresh = terms.len() == self.terms.len();
            // Several at once, which keeps more of memory's bandwidth busy. The order is the same.
            if let Some(four) = floats::<4>(&mut terms, &range) {
                add(isa, sum, fresh, four);
            } else if let Some(two) = floats::<2>(&mut terms, &range) {
                add(isa, sum, fresh, two);
            } else if let Some(one) = floats::<1>(&mut terms, &range) {
                add(isa, sum, fresh, one);
            } else {
                first.values.slice(range.clone()).widen_on(isa, widened);
                add(isa, sum, fresh, [(first.weight, widened)]);
                terms = &terms[1..];
            }
        }
        sum
    }

    /// Its values as they were given, if it is one term with no weight.
    #[inline(always)]
    pub(super) fn single(&self) -> Option<Values<'a>> {
        match self.terms {
            [Term { values, weight: 1.0 }] => Some(values.slice(self.start..self.start + self.len)),
            _ => None,
        }
    }

    /// Whether [`read`](Self::read) borrows, and so can give more than [`STAGED`] at once.
    #[inline(always)]
    pub(super) fn is_direct(&self) -> bool {
        matches!(self.terms, [Term { values: Values::F32(_), weight: 1.0 }])
    }
}

struct Staging<'a, 's>(Gradient<'a>, &'s mut Option<SumBuffers>);

impl<'s> Kernel for Staging<'_, 's> {
    type Output = &'s [f32];

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> &'s [f32] {
        self.0.stage(isa, self.1)
    }
}

/// Takes the first `N` terms, as weights and values, if all of them are `f32`.
#[inline(always)]
fn floats<'a, const N: usize>(
    terms: &mut &[Term<'a>],
    range: &Range<usize>,
) -> Option<[(f32, &'a [f32]); N]> {
    let (first, rest) = terms.split_first_chunk::<N>()?;
    let mut floats = [(0.0, &[][..]); N];
    for (float, term) in floats.iter_mut().zip(first) {
        let Values::F32(values) = term.values else { return None };
        *float = (term.weight, &values[range.clone()]);
    }
    *terms = rest;
    Some(floats)
}

/// Adds weighted `terms` to `sum`, or to nothing if it is `fresh`.
#[inline(always)]
fn add<I: Isa, const N: usize>(isa: I, sum: &mut [f32], fresh: bool, terms: [(f32, &[f32]); N]) {
    #[inline(always)]
    fn from<I: Isa, const N: usize>(
        isa: I,
        mut at: usize,
        sum: &mut [f32],
        fresh: bool,
        mut terms: [(f32, &[f32]); N],
    ) -> usize {
        for (_, values) in &mut terms {
            // A length that the compiler knows, which takes the bounds checks out of the loop.
            *values = &values[..sum.len()];
        }
        while at + I::LANES <= sum.len() {
            let range = at..at + I::LANES;
            // Adding to negative zero changes nothing, not even the sign of a zero.
            let mut lanes = if fresh { isa.splat(-0.0) } else { isa.load(&sum[range.clone()]) };
            for (weight, values) in &terms {
                prefetch(values, at + 256);
                lanes = lanes + isa.splat(*weight) * isa.load(&values[range.clone()]);
            }
            lanes.store(&mut sum[range]);
            at += I::LANES;
        }
        at
    }

    let tail = from(Doubled(isa), 0, sum, fresh, terms);
    from(Scalar, tail, sum, fresh, terms);
}

impl Pass for Gradient<'_> {
    const CHUNK: usize = CHUNK;

    #[inline]
    fn remaining(&self) -> usize {
        self.len
    }

    #[inline]
    fn take_front(&mut self, len: usize) -> Self {
        let front = Self { len: len.min(self.len), ..*self };
        self.start += front.len;
        self.len -= front.len;
        front
    }
}

impl Kernel for Gradient<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) -> f64 {
        if let Some(Values::Bf16(bits)) = self.single() {
            return isa.call(Squares(0.0, bits));
        }
        let (mut stage, mut sum) = (None, 0.0);
        let span = if self.is_direct() { CHUNK } else { STAGED };
        while self.len > 0 {
            let ahead = self.stream(self.start + 2 * STAGED);
            let values = self.take_front(span).read(isa, &mut stage);
            if span == STAGED {
                (0..STAGED).step_by(32).for_each(|at| ahead.prefetch(at));
            }
            sum = isa.call(Squares(sum, values));
        }
        sum
    }
}

/// Adds the sums of squares of some blocks, in order, to a sum so far.
pub(super) struct Squares<'a, T>(pub(super) f64, pub(super) &'a [T]);

impl<T: Float> Kernel for Squares<'_, T> {
    type Output = f64;

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) -> f64 {
        for block in self.1.chunks(BLOCK) {
            self.0 += block_squares(isa, block);
        }
        self.0
    }
}

#[inline(always)]
pub(crate) fn block_squares<I: Isa, T: Float>(isa: I, block: &[T]) -> f64 {
    /// From here up, the squares that underflowed cannot have mattered.
    const TRUSTED: f32 = 1e-25;

    // Room for the narrowest vectors; wider ones use the first few.
    let mut vectors = [isa.splat(0.0); COLUMNS / 4];
    let vectors = &mut vectors[..COLUMNS / I::LANES];
    let (rows, tail) = block.as_chunks::<COLUMNS>();
    for row in rows {
        // The hardware's own prefetcher stops at the end of each page.
        for line in 0..size_of_val(row) / 64 {
            prefetch(row, (4096 + 64 * line) / size_of::<T>());
        }
        for (index, sum) in vectors.iter_mut().enumerate() {
            let value = T::load(isa, &row[index * I::LANES..]);
            *sum = *sum + value * value;
        }
    }
    // The same five folds on any lanes: first between vectors, then within the last one.
    let mut half = vectors.len() / 2;
    while half > 0 {
        for index in 0..half {
            vectors[index] = vectors[index] + vectors[index + half];
        }
        half /= 2;
    }
    let mut columns = [0.0; COLUMNS];
    vectors[0].store(&mut columns);
    for half in [8, 4, 2, 1] {
        for index in 0..if half < I::LANES { half } else { 0 } {
            columns[index] += columns[index + half];
        }
    }
    let sum = tail.iter().fold(columns[0], |sum, value| sum + value.widen() * value.widen());
    if (TRUSTED..f32::INFINITY).contains(&sum) {
        f64::from(sum)
    } else if block.iter().fold(0, |any, value| any | value.widen().to_bits() << 1) == 0 {
        0.0
    } else {
        wide_squares(block)
    }
}

/// The slow sum, in which no square of an `f32` overflows or underflows.
#[cold]
fn wide_squares(block: &[impl Float]) -> f64 {
    let mut columns = [0.0; 8];
    for row in block.chunks(columns.len()) {
        for (sum, &value) in columns.iter_mut().zip(row) {
            *sum += f64::from(value.widen()) * f64::from(value.widen());
        }
    }
    columns.iter().sum()
}
