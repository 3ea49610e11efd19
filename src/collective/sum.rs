//! The arithmetic of an all-reduce.

use crate::simd::{Isa, Kernel, Lanes, Scalar};

/// Vectors in flight, which also share one bounds check an input.
const UNROLL: usize = 4;

/// Writes `first` plus each of `rest` in turn, over `divisor`, to `out`, in one pass. Without a
/// `first` it starts from `out` itself. Every input must be at least as long as `out`.
pub(super) struct Sum<'a, R> {
    pub(super) out: &'a mut [f32],
    pub(super) first: Option<&'a [f32]>,
    pub(super) rest: R,
    pub(super) divisor: Option<f32>,
}

impl<'a, R: Iterator<Item = &'a [f32]> + Clone> Sum<'a, R> {
    /// Does as many whole steps of `N` vectors as fit from `start`, and gives where they end.
    #[inline(always)]
    fn steps<I: Isa, const N: usize>(&mut self, isa: I, mut start: usize) -> usize {
        let step = N * I::LANES;
        while start + step <= self.out.len() {
            let mut sums = [isa.splat(0.0); N];
            let first = &self.first.unwrap_or(self.out)[start..start + step];
            for (at, sum) in sums.iter_mut().enumerate() {
                *sum = isa.load(&first[at * I::LANES..]);
            }
            for input in self.rest.clone() {
                let input = &input[start..start + step];
                for (at, sum) in sums.iter_mut().enumerate() {
                    *sum = *sum + isa.load(&input[at * I::LANES..]);
                }
            }
            if let Some(divisor) = self.divisor {
                for sum in &mut sums {
                    *sum = *sum / isa.splat(divisor);
                }
            }
            let out = &mut self.out[start..start + step];
            for (at, sum) in sums.iter().enumerate() {
                sum.store(&mut out[at * I::LANES..]);
            }
            start += step;
        }
        start
    }
}

impl<'a, R: Iterator<Item = &'a [f32]> + Clone> Kernel for Sum<'a, R> {
    type Output = ();

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) {
        let done = self.steps::<I, UNROLL>(isa, 0);
        let done = self.steps::<I, 1>(isa, done);
        self.steps::<Scalar, 1>(Scalar, done);
    }
}

#[cfg(all(test, not(paceline_loom)))]
mod tests {
    use super::*;
    use crate::simd::{InstructionSet, dispatch_on};

    #[test]
    fn every_instruction_set_gives_the_bits_of_a_plain_sum() {
        let mut rng = fastrand::Rng::with_seed(7);
        for len in 0..150 {
            let mut input = || Vec::from_iter((0..len).map(|_| rng.f32() * 2e3 - 1e3));
            let inputs = Vec::from_iter((0..1 + len % 4).map(|_| input()));
            let divisor = (len % 3 == 0).then_some(3.0);
            let plain = |at: usize| inputs.iter().map(|it| it[at]).sum::<f32>();
            let expected = Vec::from_iter((0..len).map(|at| plain(at) / divisor.unwrap_or(1.0)));
            for set in InstructionSet::available() {
                let rest = inputs[1..].iter().map(Vec::as_slice);
                let apart = (Some(&inputs[0][..]), vec![f32::NAN; len]);
                for (first, mut out) in [apart, (None, inputs[0].clone())] {
                    dispatch_on(set, Sum { out: &mut out, first, rest: rest.clone(), divisor });
                    assert_eq!(out, expected, "{set}, {len} values");
                }
            }
        }
    }
}
