//! Reading rows. A vector load over atomics would be a data race, so each value is its own load.

use super::{Bags, Embedding, Inner};
use crate::error::Result;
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

impl Inner {
    fn gather(&self, bags: Bags<'_>, out: &mut [f32]) -> Result<()> {
        bags.check(self, "output", out.len())?;
        let visit = |position: usize| {
            if let Some(&later) = bags.rows.get(position + AHEAD) {
                self.weights.prefetch(later, self.width);
            }
            // Relaxed: as every access to `Cells`.
            self.weights.row(bags.rows[position], self.width).iter().map(|cell| cell.load(Relaxed))
        };
        for (bag, out) in out.chunks_exact_mut(self.width).enumerate() {
            let mut span = bags.span(bag);
            let share = bags.share(span.len());
            if span.is_empty() {
                out.fill(0.0);
            } else if span.len().is_multiple_of(4) {
                // Adding to negative zero changes nothing, not even the sign of a zero.
                out.fill(-0.0);
            } else {
                out.iter_mut().zip(visit(span.start)).for_each(|(to, it)| *to = it);
                span.start += 1;
            }
            // Four rows at once keep the sum in a register. The order of the additions is the same.
            while span.len() >= 4 {
                let [a, b, c, d] = [0, 1, 2, 3].map(|row| visit(span.start + row));
                for (sum, (((a, b), c), d)) in out.iter_mut().zip(a.zip(b).zip(c).zip(d)) {
                    *sum = *sum + a + b + c + d;
                }
                span.start += 4;
            }
            for position in span {
                out.iter_mut().zip(visit(position)).for_each(|(sum, it)| *sum += it);
            }
            if share != 1.0 {
                out.iter_mut().for_each(|sum| *sum *= share);
            }
        }
        Ok(())
    }
}
