//! Several steps of a store in one pass over its buffers.
//!
//! A chunk of weights takes every step before the next chunk takes any, so the model crosses the
//! memory bus once however many steps there are. The first step writes the new buffers, as
//! [`rewrite`](super::rewrite) does, and the others work on those in place.
//!
//! Steps in place check nothing. They need not: under the rules that [can be
//! chained](Optimizer::chains), a weight or a last moment that is not finite leaves one of the two
//! so after every later step.

use super::format::MomentFormat;
use super::formula::Formula;
use super::gradient::{CHUNK, Gradient, STAGED, Squares, Term};
use super::optimizer::{Optimizer, UpdateRule};
use super::place::Places;
use super::recipe::{Recipe, TensorUpdate, WriteMode};
use super::rewrite::Rewrite;
use super::step::{Step, total};
use crate::simd::{Isa, Kernel, MAX_LANES, Values, WritePrefetch, all_finite, dispatch};
use crate::sync::Pass;

impl Optimizer {
    /// Whether its steps can be chained.
    pub(crate) fn chains(&self) -> bool {
        matches!(
            self.rule,
            UpdateRule::Sgd { .. }
                | UpdateRule::Adam { amsgrad: false, .. }
                | UpdateRule::Adagrad { .. }
        ) && self.moment_format == MomentFormat::F32
            && self.average_decay.is_none()
    }
}

/// The gradients of a step that follows another in the same pass.
pub(crate) struct ChainedStep<'a> {
    pub(crate) scale: f64,
    /// The gradient of each tensor in turn, each in a [`room`](Self::room) of its own.
    pub(crate) values: &'a [f32],
    /// Their sums of squares, which are finite.
    pub(crate) squares: &'a [f64],
}

impl ChainedStep<'_> {
    /// The values that a gradient of `len` takes up, so that the next starts on a cache line.
    pub(crate) fn room(len: usize) -> usize {
        len.next_multiple_of(MAX_LANES)
    }

    /// Writes the values of `gradient` to `room`, and gives their sum of squares.
    pub(crate) fn copy(
        mut gradient: Gradient<'_>,
        room: &mut [f32],
        before_chunk: impl Fn(),
    ) -> f64 {
        room[..gradient.len()].chunks_mut(CHUNK).fold(0.0, |squares, chunk| {
            before_chunk();
            squares + dispatch(Copying(gradient.take_front(CHUNK), chunk))
        })
    }
}

struct Copying<'a>(Gradient<'a>, &'a mut [f32]);

impl Kernel for Copying<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<I: Isa>(mut self, isa: I) -> f64 {
        let (mut stage, mut squares, write_prefetch) = (None, 0.0, WritePrefetch::detect());
        for room in self.1.chunks_mut(STAGED) {
            let values = self.0.take_front(STAGED).read(isa, &mut stage);
            if let Some(ahead) = write_prefetch {
                (0..STAGED).step_by(MAX_LANES).for_each(|at| ahead.prefetch(room, STAGED + at));
            }
            squares = isa.call(Squares(squares, values));
            room.copy_from_slice(values);
        }
        squares
    }
}

impl Step<'_> {
    /// As [`rewrite`](Self::rewrite), and then a step for each of the `followers`, on the calling
    /// thread. A tensor's optimizers for those follow its first in `optimizers`. Says whether all
    /// steps were taken: if not, the new buffers hold nothing of use.
    pub(crate) fn rewrite_chain(
        &self,
        tensors: &mut [Rewrite<'_>],
        optimizers: &[Optimizer],
        squares: &mut [f64],
        followers: &[ChainedStep<'_>],
        before_chunk: impl Fn(),
    ) -> bool {
        if !optimizers.iter().all(Optimizer::chains) {
            return false;
        }
        let totals = Vec::from_iter(followers.iter().map(|it| total(it.squares)));
        let (all, mut start) = (total(squares), 0);
        for tensor in tensors {
            let Rewrite { index, steps, gradient, .. } = *tensor;
            let terms =
                followers.iter().map(|it| Values::F32(&it.values[start..][..gradient.len()]));
            let terms = Vec::from_iter(terms.map(|values| [Term { values, weight: 1.0 }]));
            start += ChainedStep::room(gradient.len());

            let optimizers = &optimizers[tensor.optimizer..];
            let recipe = |step: Step<'_>, at: usize, own, all| {
                let formula = Formula::new(&optimizers[at], steps.saturating_add(at as u64), 1.0);
                step.copying(&optimizers[at], formula, own, all)
            };
            let first = Recipe {
                write_prefetch: WritePrefetch::detect(),
                ..recipe(*self, 0, squares[index], all)
            };
            let later = followers.iter().enumerate().map(|(at, it)| {
                let recipe =
                    recipe(self.gradient_scale(it.scale), at + 1, it.squares[index], totals[at]);
                (
                    Recipe { mode: WriteMode::InPlace, measure: false, ..recipe },
                    Gradient::new(&terms[at]),
                )
            });
            let (places, _) = tensor.take_places(&optimizers[0]);
            let first = TensorUpdate { recipe: first, gradient, origin: 0, places };
            match run(first, &mut Vec::from_iter(later), &before_chunk) {
                Some(_) if self.needs_norm() => {}
                Some(measured) => squares[index] = measured,
                None => return false,
            }
        }
        total(squares).is_finite()
    }
}

/// Takes the steps of one tensor. Gives the sum of squares that the `first` measures, or `None` if
/// a new value is not finite.
fn run(
    mut first: TensorUpdate<'_>,
    later: &mut [(Recipe, Gradient<'_>)],
    before_chunk: impl Fn(),
) -> Option<f64> {
    let mut squares = 0.0;
    while first.remaining() > 0 {
        before_chunk();
        let mut chunk = first.take_front(CHUNK);
        let found = chunk.apply();
        squares += found.finite.then_some(found.squares)?;
        let Places { weights, moments, .. } = &mut chunk.places;
        moments.iter_mut().chain([weights]).for_each(|place| place.from = &[]);
        for (recipe, gradient) in &mut *later {
            before_chunk();
            let (gradient, places) = (gradient.take_front(CHUNK), chunk.places.reborrow());
            TensorUpdate { recipe: *recipe, gradient, origin: chunk.origin, places }.apply();
        }
        let Places { weights, moments, .. } = &chunk.places;
        let last_moment = moments.iter().rfind(|place| !place.to.is_empty());
        let mut checked = last_moment.into_iter().chain([weights]);
        checked.all(|place| all_finite(bytemuck::cast_slice(place.to))).then_some(())?;
    }
    Some(squares)
}
