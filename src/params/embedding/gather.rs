//! Reading rows. A vector load over atomics would be a data race, so each value is its own load.

use std::ops::Range;

use super::bags::Bags;
use super::handle::{Embedding, EmbeddingInner};
use crate::error::Result;
use crate::sync::AtomicF32;
use crate::sync::Ordering::Relaxed;

/// How many rows ahead of their use to ask for.
const AHEAD: usize = 16;

impl Embedding {
    /// Writes a vector of [`width`](Self::width) values to `out` for each row in a list, or for
    /// each of some [`Bags`]. It is wait-free and allocates nothing.
    ///
    /// A bad row, offset or length is an error, and leaves `out` as it was.
    pub fn gather<'a>(&self, bags: impl Into<Bags<'a>>, out: &mut [f32]) -> Result<()> {
        self.0.gather(bags.into(), out)
    }
}

impl EmbeddingInner {
    fn gather(&self, bags: Bags<'_>, out: &mut [f32]) -> Result<()> {
        bags.check(self, "output", out.len())?;
        for (bag, out) in out.chunks_exact_mut(self.width).enumerate() {
            let mut span = bags.span(bag);
            let share = bags.share(span.len());
            match span.len() {
                0 => out.fill(0.0),
                1 => {
                    let row = self.visit(bags.rows, span.start);
                    // Relaxed: as every access to `AtomicFloats`.
                    out.iter_mut().zip(row).for_each(|(to, cell)| *to = cell.load(Relaxed));
                }
                _ => {
                    // Adding to negative zero changes nothing, not even the sign of a zero.
                    out.fill(-0.0);
                    self.add::<8>(bags.rows, &mut span, out);
                    self.add::<4>(bags.rows, &mut span, out);
                    self.add::<2>(bags.rows, &mut span, out);
                    self.add::<1>(bags.rows, &mut span, out);
                }
            }
            if share != 1.0 {
                out.iter_mut().for_each(|sum| *sum *= share);
            }
        }
        Ok(())
    }

    /// Takes rows off the front of `span`, `N` at a time, and adds them to `sums`. Several at once
    /// keep a sum in a register; the order of the additions is the same.
    #[inline(always)]
    fn add<const N: usize>(&self, rows: &[usize], span: &mut Range<usize>, sums: &mut [f32]) {
        while span.len() >= N {
            // Lengths that the compiler knows keep bounds checks out of the sum.
            let mut group = [&[][..]; N];
            for (at, row) in group.iter_mut().enumerate() {
                *row = &self.visit(rows, span.start + at)[..sums.len()];
            }
            for (at, sum) in sums.iter_mut().enumerate() {
                // Relaxed: as every access to `AtomicFloats`.
                *sum = group.iter().fold(*sum, |sum, row| sum + row[at].load(Relaxed));
            }
            span.start += N;
        }
    }

    /// The row at `position` in `rows`. It asks for a later one.
    #[inline(always)]
    fn visit(&self, rows: &[usize], position: usize) -> &[AtomicF32] {
        if let Some(&later) = rows.get(position + AHEAD) {
            self.weights.prefetch(later, self.width);
        }
        self.weights.row(rows[position], self.width)
    }
}
