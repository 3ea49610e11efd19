//! An all-reduce that gives every rank the same bits.
//!
//! MPI only advises that `MPI_Allreduce` do so, and leaves the order of its additions open. So
//! here MPI moves values and never adds them. Each rank is sent everyone's values for one slice
//! and sums them in the order of the ranks; then the slices are gathered. That moves as many bytes
//! as a ring all-reduce. Few values are sent whole to every rank instead, which saves the gather
//! and gives the same sums: each product and addition is exactly rounded.

use std::ops::Range;

use crate::world::{Parts, World};

/// The most values that a rank sums in one round: few enough to stay in its cache.
const SLICE: usize = 1 << 16;
/// The most values that a rank receives in one round, however many ranks there are.
const ROUND: usize = 1 << 24;
/// The most values that a rank receives if all are sent whole.
const WHOLE: usize = 1 << 15;

/// The buffers of the all-reduce, kept between calls.
#[derive(Default)]
pub(crate) struct Mean {
    /// Each rank's factor. The values of a rank that has none are not read.
    pub(crate) shares: Vec<Option<f32>>,
    /// The ranks in whose values this rank has met a NaN or an infinity.
    pub(crate) blamed: Vec<usize>,
    inbox: Vec<f32>,
    sums: Vec<f32>,
    sent: Parts,
    received: Parts,
}

impl Mean {
    /// Replaces `values` with the sum over the ranks of share times values.
    pub(crate) fn run(&mut self, world: &World, values: &mut [f32]) {
        let size = world.size();
        self.blamed.clear();
        if values.is_empty() {
            // So they are on every rank, and MPI need not see their made-up address.
            return;
        }
        if values.len().saturating_mul(size - 1) <= WHOLE && size > 1 {
            let len = values.len();
            self.sum(world, values, |_| 0..len);
            values.copy_from_slice(&self.sums);
            return;
        }
        for round in values.chunks_mut((SLICE * size).min(ROUND)) {
            let (len, each) = (round.len(), round.len().div_ceil(size));
            let slice = |rank: usize| (rank * each).min(len)..((rank + 1) * each).min(len);
            self.sum(world, round, slice);
            self.received.set((0..size).map(|rank| (slice(rank).start, slice(rank).len())));
            world.gather_parts(&self.sums, round, &self.received);
        }
    }

    /// Leaves in `sums` the result for this rank's `slice` of `values`.
    fn sum(&mut self, world: &World, values: &[f32], slice: impl Fn(usize) -> Range<usize>) {
        let Self { shares, blamed, inbox, sums, sent, received } = self;
        let (me, ranks) = (world.rank(), 0..world.size());
        let own = &values[slice(me)];
        let count = |from: usize, to: usize| match shares[from] {
            Some(_) if from != to => slice(to).len(),
            _ => 0,
        };
        sent.set(ranks.clone().map(|to| (slice(to).start, count(me, to))));
        received.set(ranks.clone().map(|from| (from * own.len(), count(from, me))));
        inbox.resize(inbox.len().max(own.len() * ranks.len()), 0.0);
        world.swap_parts(values, sent, inbox, received);

        let terms = shares.iter().enumerate().filter_map(|(rank, share)| {
            let values = if rank == me { own } else { &inbox[rank * own.len()..][..own.len()] };
            Some((rank, (*share)?, values))
        });
        sums.resize(own.len(), 0.0);
        if !add(terms.clone().map(|(_, share, values)| (share, values)), sums) {
            let bad = terms.filter(|(.., values)| values.iter().any(|value| !value.is_finite()));
            blamed.extend(bad.map(|(rank, ..)| rank));
        }
    }
}

/// Writes the sum of share times values, added from the left, and says whether it is all finite.
fn add<'a>(mut terms: impl Iterator<Item = (f32, &'a [f32])>, sums: &mut [f32]) -> bool {
    match (terms.next(), terms.next()) {
        (Some((a, x)), Some((b, y))) => {
            let mut finite = fill(sums, x.iter().zip(y), |_, (x, y)| a * x + b * y);
            for (c, z) in terms {
                finite = fill(sums, z.iter(), |sum, z| sum + c * z);
            }
            finite
        }
        (Some((a, x)), None) => fill(sums, x.iter(), |_, x| a * x),
        (None, _) => true,
    }
}

/// Replaces each sum with `next` of it and an input, and says whether all are finite.
#[inline(always)]
fn fill<T>(
    sums: &mut [f32],
    inputs: impl Iterator<Item = T>,
    next: impl Fn(f32, T) -> f32,
) -> bool {
    // Adding one to an exponent of all ones carries into the sign. Unlike a test, this vectorises.
    let mut carries = 0;
    for (sum, input) in sums.iter_mut().zip(inputs) {
        *sum = next(*sum, input);
        carries |= (sum.to_bits() & 0x7F80_0000) + 0x0080_0000;
    }
    carries >> 31 == 0
}
