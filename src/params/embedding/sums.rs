//! A push's gradient with its duplicates summed: one vector for each distinct row.
//!
//! Rows keep the order in which they first appear, and a row's terms are added in the order given,
//! so the bits depend on nothing but the input.

use std::cell::Cell;

use super::Bags;
use super::step::RowStep;
use crate::error::{Error, Result};
use crate::optim::block_squares;
use crate::simd::{Isa, Kernel, all_finite, dispatch};

/// A thread keeps its working memory for the next push, unless it is more bytes than this.
const KEPT: usize = 16 << 20;
const VACANT: usize = usize::MAX;

thread_local! {
    static SPARE: Cell<Sums> = Cell::default();
}

#[derive(Default)]
pub(super) struct Sums {
    /// The distinct rows.
    pub(super) rows: Vec<usize>,
    /// The gradient of each, row after row.
    pub(super) values: Vec<f32>,
    /// The mean square of each gradient.
    pub(super) growths: Vec<f32>,
    /// For each row as it was given, its index in `rows`.
    places: Vec<usize>,
    /// A hash table of indices in `rows`, probed linearly and at most a quarter full.
    slots: Vec<usize>,
}

impl Sums {
    /// Lends `work` this thread's working memory.
    pub(super) fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        // A thread that is ending has no spare, and needs none kept.
        let mut sums = SPARE.try_with(Cell::take).unwrap_or_default();
        let result = work(&mut sums);
        let words = sums.rows.capacity() + sums.places.capacity() + sums.slots.capacity();
        let floats = sums.values.capacity() + sums.growths.capacity();
        if words * size_of::<usize>() + floats * size_of::<f32>() <= KEPT {
            let _ = SPARE.try_with(|spare| spare.set(sums));
        }
        result
    }

    /// Sums `gradient` by row, and refuses it unless `step` admits every sum. The bags and the
    /// length have been checked.
    pub(super) fn fill(
        &mut self,
        bags: Bags<'_>,
        gradient: &[f32],
        width: usize,
        step: RowStep,
    ) -> Result<()> {
        self.place(bags.rows)?;
        reserve(&mut self.values, self.rows.len() * width)?;
        reserve(&mut self.growths, self.rows.len())?;
        if dispatch(Add { sums: self, bags, gradient, width, step }) {
            return Ok(());
        }
        Err(match gradient.chunks_exact(width).position(|vector| !all_finite(vector)) {
            Some(bag) => Error::NonFinite { what: format!("vector {bag} of the gradient") },
            None => {
                let row = self.rows[self.growths.len()];
                Error::Overflow { what: format!("gradient for row {row}") }
            }
        })
    }

    /// A copy of the result, without the working memory.
    pub(super) fn result(&self) -> Result<Self> {
        fn copy<T: Copy>(items: &[T]) -> Result<Vec<T>> {
            let mut copy = Vec::new();
            reserve(&mut copy, items.len())?;
            copy.extend_from_slice(items);
            Ok(copy)
        }
        let (rows, values, growths) =
            (copy(&self.rows)?, copy(&self.values)?, copy(&self.growths)?);
        Ok(Self { rows, values, growths, ..Self::default() })
    }

    /// Finds the distinct rows, and the place of each given row among them.
    fn place(&mut self, given: &[usize]) -> Result<()> {
        let Self { rows, places, slots, .. } = self;
        let size = (given.len() * 4).next_power_of_two();
        reserve(rows, given.len())?;
        reserve(places, given.len())?;
        reserve(slots, size)?;
        slots.resize(size, VACANT);
        places.extend(given.iter().map(|&row| {
            let mut at = scatter(row);
            loop {
                let slot = &mut slots[at & (size - 1)];
                if *slot == VACANT {
                    *slot = rows.len();
                    rows.push(row);
                }
                if rows[*slot] == row {
                    return *slot;
                }
                at = at.wrapping_add(1);
            }
        }));
        Ok(())
    }
}

/// Two rounds of multiplying and folding, so that evenly spaced rows do not crowd together.
#[inline]
fn scatter(row: usize) -> usize {
    let round = |bits: u64| {
        let product = bits.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        product ^ (product >> 32)
    };
    round(round(row as u64)) as usize
}

/// Fills `values`, then `growths` up to the first row that is refused. Tells whether all was well.
struct Add<'a> {
    sums: &'a mut Sums,
    bags: Bags<'a>,
    gradient: &'a [f32],
    width: usize,
    step: RowStep,
}

impl Kernel for Add<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<I: Isa>(self, isa: I) -> bool {
        let Self { sums: Sums { values, growths, places, .. }, bags, gradient, width, step } = self;
        for (bag, vector) in gradient.chunks_exact(width).enumerate() {
            let places = &places[bags.span(bag)];
            // The vector of an empty bag reaches no sum, where a NaN would show.
            if places.is_empty() && !all_finite(vector) {
                return false;
            }
            let share = bags.share(places.len());
            for place in places {
                if place * width == values.len() {
                    values.extend(vector.iter().map(|value| share * value));
                } else {
                    for (sum, value) in values[place * width..].iter_mut().zip(vector) {
                        *sum += share * value;
                    }
                }
            }
        }
        for sum in values.chunks_exact(width) {
            match step.admit(block_squares(isa, sum), width) {
                Some(growth) => growths.push(growth),
                None => return false,
            }
        }
        true
    }
}

/// Empties `items`, and makes room for `len` of them.
fn reserve<T>(items: &mut Vec<T>, len: usize) -> Result<()> {
    items.clear();
    let bytes = len.saturating_mul(size_of::<T>());
    items.try_reserve(len).map_err(|_| Error::OutOfMemory { bytes })
}
