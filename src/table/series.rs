//! Immutable copies of columns, and the vector kernels over them.
//!
//! A vector load over atomics would be a data race, so these run on copies. The kernels work on
//! `WIDTH` independent accumulators, which the compiler maps to the vectors of whichever
//! instruction set `dispatch` chose. That fixed shape gives the same bits on all of them.

use std::ops::{Bound, RangeBounds};

use crate::simd::{Isa, Kernel, dispatch};

const WIDTH: usize = 16;

/// Numbers that no longer change, one for each row of a roster. NaN stands for "no value", and
/// every operation skips it.
///
/// Make one by collecting a [scan](super::Column::scan). Integers are exact up to 2<sup>53</sup>.
#[derive(Clone, Debug, Default)]
pub struct Series(Vec<f64>);

impl Series {
    /// The numbers, in the roster's order.
    pub fn values(&self) -> &[f64] {
        &self.0
    }

    /// How many rows have a value.
    pub fn count(&self) -> usize {
        self.fold(0.0, |count, it| count + if it.is_nan() { 0.0 } else { 1.0 }).iter().sum::<f64>()
            as usize
    }

    /// The sum, which is zero if there is no value.
    pub fn sum(&self) -> f64 {
        self.fold(0.0, |sum, it| sum + if it.is_nan() { 0.0 } else { it }).iter().sum()
    }

    /// The mean, if there is a value.
    pub fn mean(&self) -> Option<f64> {
        let count = self.count();
        (count > 0).then(|| self.sum() / count as f64)
    }

    /// The smallest value.
    pub fn min(&self) -> Option<f64> {
        self.extreme(f64::INFINITY, |least, it| if it < least { it } else { least })
    }

    /// The largest value.
    pub fn max(&self) -> Option<f64> {
        self.extreme(f64::NEG_INFINITY, |most, it| if it > most { it } else { most })
    }

    /// The positions whose values lie in `range`.
    pub fn within(&self, range: impl RangeBounds<f64>) -> Selection {
        // Nothing lies beyond an infinity, and nothing compares with NaN.
        let inside = |end: f64, next: f64| if next == end { f64::NAN } else { next };
        let low = match range.start_bound() {
            Bound::Included(&low) => low,
            Bound::Excluded(&low) => inside(low, low.next_up()),
            Bound::Unbounded => f64::NEG_INFINITY,
        };
        let high = match range.end_bound() {
            Bound::Included(&high) => high,
            Bound::Excluded(&high) => inside(high, high.next_down()),
            Bound::Unbounded => f64::INFINITY,
        };
        Selection(dispatch(Within { values: &self.0, low, high }))
    }

    /// A copy with no value outside `selection`. Positions stay, so filters can be chained.
    pub fn only(&self, selection: &Selection) -> Self {
        let mut kept = vec![f64::NAN; self.0.len()];
        for at in selection.iter().take_while(|&at| at < self.0.len()) {
            kept[at] = self.0[at];
        }
        Self(kept)
    }

    fn extreme(&self, start: f64, pick: impl Fn(f64, f64) -> f64 + Copy) -> Option<f64> {
        let best = self.fold(start, pick).into_iter().fold(start, pick);
        (best != start || self.count() > 0).then_some(best)
    }

    fn fold(&self, start: f64, step: impl Fn(f64, f64) -> f64) -> [f64; WIDTH] {
        dispatch(Fold { values: &self.0, start, step })
    }
}

impl FromIterator<f64> for Series {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let values = values.into_iter();
        let mut all = Vec::with_capacity(values.size_hint().0);
        // Not `collect`: a scan is faster when it drives the loop.
        values.for_each(|value| all.push(value));
        Self(all)
    }
}

impl From<Vec<f64>> for Series {
    fn from(values: Vec<f64>) -> Self {
        Self(values)
    }
}

/// A set of positions in a [`Series`], and so of rows in its roster.
#[derive(Clone, Debug, Default)]
pub struct Selection(Vec<u64>);

impl Selection {
    /// The number of positions.
    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether `position` is one of them.
    pub fn contains(&self, position: usize) -> bool {
        self.0.get(position / 64).is_some_and(|word| word >> (position % 64) & 1 == 1)
    }

    /// The positions, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let words = self.0.iter().enumerate();
        words.flat_map(|(index, &word)| set_bits(word).map(move |bit| index * 64 + bit))
    }

    /// The positions that are in both.
    pub fn and(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours & theirs).collect())
    }

    /// The positions that are in either.
    pub fn or(&self, other: &Self) -> Self {
        let word = |of: &Self, index: usize| of.0.get(index).copied().unwrap_or(0);
        let words = 0..self.0.len().max(other.0.len());
        Self(words.map(|index| word(self, index) | word(other, index)).collect())
    }
}

/// The positions of the ones in `word`, in ascending order.
#[inline]
fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

struct Fold<'a, F> {
    values: &'a [f64],
    start: f64,
    step: F,
}

impl<F: Fn(f64, f64) -> f64> Kernel for Fold<'_, F> {
    type Output = [f64; WIDTH];

    #[inline(always)]
    fn run<I: Isa>(self, _: I) -> [f64; WIDTH] {
        let mut lanes = [self.start; WIDTH];
        let (chunks, tail) = self.values.as_chunks::<WIDTH>();
        for chunk in chunks {
            for (lane, &value) in lanes.iter_mut().zip(chunk) {
                *lane = (self.step)(*lane, value);
            }
        }
        for (lane, &value) in lanes.iter_mut().zip(tail) {
            *lane = (self.step)(*lane, value);
        }
        lanes
    }
}

struct Within<'a> {
    values: &'a [f64],
    low: f64,
    high: f64,
}

impl Within<'_> {
    #[inline(always)]
    fn word(&self, values: &[f64]) -> u64 {
        let mut word = 0;
        for (bit, &value) in values.iter().enumerate() {
            word |= u64::from((self.low <= value) & (value <= self.high)) << bit;
        }
        word
    }
}

impl Kernel for Within<'_> {
    type Output = Vec<u64>;

    #[inline(always)]
    fn run<I: Isa>(self, _: I) -> Vec<u64> {
        let (chunks, tail) = self.values.as_chunks::<64>();
        let mut words = Vec::with_capacity(chunks.len() + 1);
        for chunk in chunks {
            words.push(self.word(chunk));
        }
        words.push(self.word(tail));
        words
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;
    use crate::simd::{InstructionSet, dispatch_on};

    #[test]
    fn every_instruction_set_gives_the_same_bits() {
        let mut random = fastrand::Rng::with_seed(1);
        let values: Vec<f64> = (0..1001).map(|_| random.f64() * 1e6).collect();
        let run = |set| {
            let sum = Fold { values: &values, start: 0.0, step: |sum, it| sum + it };
            let within = Within { values: &values, low: 2e5, high: 7e5 };
            (dispatch_on(set, sum).map(f64::to_bits), dispatch_on(set, within))
        };
        for set in InstructionSet::available() {
            assert_eq!(run(set), run(InstructionSet::Portable), "{set}");
        }
    }
}
