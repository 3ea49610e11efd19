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
use super::gradient::{CHUNK, Gradient, STAGED, Squares};
use super::optimizer::{Optimizer, UpdateRule};
use super::pipeline::{AHEAD, IN_PLACE, Span};
use super::recipe::{Recipe, TensorUpdate};
use super::rewrite::Rewrite;
use super::step::{Step, total};
use crate::simd::{Isa, Kernel, MAX_LANES, Stream, WritePrefetch, all_finite, dispatch};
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
            let values = start..start + gradient.len();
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
                (recipe, &it.values[values.clone()])
            });
            let (places, _) = tensor.take_places(&optimizers[0]);
            let first = TensorUpdate { recipe: first, gradient, origin: 0, places };
            match run(first, &Vec::from_iter(later), &before_chunk) {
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
    later: &[(Recipe, &[f32])],
    before_chunk: impl Fn(),
) -> Option<f64> {
    let mut squares = 0.0;
    while first.remaining() > 0 {
        before_chunk();
        let (at, len) = (first.gradient.start(), first.remaining().min(CHUNK));
        let found = first.apply();
        squares += found.finite.then_some(found.squares)?;
        // The later steps find the weights in the cache, and are bound by arithmetic. So each has
        // time to ask for the next step's gradient, and the last for all of the next chunk.
        let (chunk, next_chunk) = (&(at..at + len), first.streams(at, CHUNK));
        let stream = |values, at| Stream::new(bytemuck::cast_slice(values), 4, at);
        let places = &mut first.places.floats(chunk);
        for (step, (recipe, gradient)) in later.iter().enumerate() {
            before_chunk();
            let own = stream(gradient, at + AHEAD);
            let streams = &match later.get(step + 1) {
                Some((_, next)) => [stream(next, at), own, own, own, own],
                None => {
                    let [_, weights, a, b, c] = next_chunk;
                    [stream(later[0].1, at + CHUNK), weights, a, b, c]
                }
            };
            dispatch(Span::<IN_PLACE> {
                formula: &recipe.formula,
                shaping: recipe.shaping,
                gradient: &gradient[chunk.clone()],
                places,
                average_share: 0.0,
                streams,
                write_prefetch: None,
            });
        }
        let [weights, moments @ .., _] = &*places;
        let last_moment = moments.iter().rfind(|place| !place.to.is_empty());
        last_moment.into_iter().chain([weights]).all(|it| all_finite(it.to)).then_some(())?;
    }
    Some(squares)
}
