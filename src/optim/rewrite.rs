//! The step from old buffers into new ones, as a store takes it. The old values stay, so the guard
//! need only check the new.

use smallvec::SmallVec;

use super::clip::Shaping;
use super::column::Role;
use super::format::{MomentFormat, WeightFormat};
use super::formula::Formula;
use super::gradient::{CHUNK, Gradient};
use super::optimizer::Optimizer;
use super::packed::Packing;
use super::place::{Formats, Place, Places};
use super::recipe::{Recipe, TensorUpdate, WriteMode};
use super::step::{Step, first_non_finite, total};
use super::update::Findings;
use crate::simd::{STAGGERED, WritePrefetch};
use crate::sync::LOOM;

/// A step of this many weights or more asks for its buffers ahead. They do not fit its core's own
/// cache, and may lie in that of the last pusher's. Below it, asking costs more than it saves.
const PREFETCH_FROM: usize = 128 << 10;

/// A step that writes this many words or more writes them past the cache. They would not fit in
/// it, and it saves reading the lines that are about to be overwritten.
const STREAM_FROM: usize = 6 << 20;

/// The most chunks in a step that does not stream.
const BACKWARD_CHUNKS: usize = if LOOM { 2 } else { STREAM_FROM / CHUNK };

/// The old contents of a buffer, and room for the new.
pub(crate) type OldAndNew<'a> = (&'a [f32], &'a mut [f32]);

/// One tensor of such a step.
pub(crate) struct Rewrite<'a> {
    /// Its index among the sums of squares.
    pub(crate) index: usize,
    /// Where its optimizer is among the step's.
    pub(crate) optimizer: usize,
    pub(crate) steps: u64,
    pub(crate) gradient: Gradient<'a>,
    pub(crate) weights: OldAndNew<'a>,
    /// [Packed](Packing::without_average), or empty if the rule keeps none.
    pub(crate) columns: OldAndNew<'a>,
    /// Empty if the rule keeps none.
    pub(crate) average: OldAndNew<'a>,
}

/// Why a step was refused, with the tensor's index.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    NonFinite(usize),
    Overflow(usize),
}

/// The order in which a thread that works alone takes tensors, and the chunks of each. It goes
/// backwards at every other step, and so begins with what the last step left in the cache. Results
/// do not depend on it.
#[derive(Clone, Copy)]
struct Direction {
    backwards: bool,
}

impl Direction {
    /// For a step of `tensors` that writes this many words. One that streams always goes forwards.
    #[inline]
    fn of(tensors: &[Rewrite<'_>], written: usize) -> Self {
        let is_odd = tensors.first().is_some_and(|first| first.steps % 2 == 1);
        Self { backwards: is_odd && written < STREAM_FROM }
    }

    /// The numbers below `len`.
    #[inline]
    fn indices(self, len: usize) -> impl Iterator<Item = usize> {
        (0..len).map(move |at| if self.backwards { len - 1 - at } else { at })
    }
}

impl<'a> Rewrite<'a> {
    /// Gives up the buffers, as the places of `optimizer`'s columns and of its running product.
    #[inline(always)]
    pub(super) fn take_places(&mut self, optimizer: &Optimizer) -> (Places<'a>, Option<Place<'a>>) {
        let (weights, average) = (bytes(&mut self.weights), bytes(&mut self.average));
        let mut places = Places { weights, average, ..Places::default() };
        let (mut columns, len) = (bytes(&mut self.columns), self.gradient.len());
        if optimizer.moment_format != MomentFormat::F32 || optimizer.has_product() {
            let product = unpack(columns, Packing::without_average(optimizer, len), &mut places);
            return (places, product);
        }
        // Only moments, each as long as the weights. Listing the columns would cost a small tensor
        // dearly.
        for moment in &mut places.moments {
            *moment = columns.take_front(4 * len);
            columns.take_front(Packing::gap(len, 4 * len));
        }
        (places, None)
    }
}

/// Puts each of the packed `columns` in its place, and gives that of the running product.
#[inline(never)]
fn unpack<'a>(
    mut columns: Place<'a>,
    packing: Packing,
    places: &mut Places<'a>,
) -> Option<Place<'a>> {
    let mut product = None;
    for (column, gap) in packing.columns() {
        let (_gap, place) = (columns.take_front(gap), columns.take_front(column.bytes()));
        match column.role {
            Role::Product => product = Some(place),
            role => *places.of(role).expect("it has an element for each weight") = place,
        }
    }
    product
}

impl Step<'_> {
    /// The recipe for a tensor whose gradient has the sum of squares `own`, where all have `all`.
    #[inline(always)]
    pub(super) fn copying(
        &self,
        optimizer: &Optimizer,
        formula: Formula,
        own: f64,
        all: f64,
    ) -> Recipe {
        let scale = self.scale * self.clip_factor(own, all);
        Recipe {
            mode: WriteMode::Copy,
            formula,
            shaping: Shaping::new(scale, self.clip, optimizer.maximize),
            formats: Formats::new(optimizer, WeightFormat::F32),
            average_share: optimizer.average_share(),
            measure: !self.needs_norm(),
            write_prefetch: None,
        }
    }

    /// Writes the new buffers of `tensors`. If the clip [needs a norm](Self::needs_norm), `squares`
    /// has those of all gradients already; if not, it gets those of `tensors` in the same pass.
    ///
    /// `goes_on` is called some microseconds apart. If it says no, a pass that has no helper threads
    /// stops and gives `false`, and its buffers and sums are of no use.
    #[inline]
    pub(crate) fn rewrite<'a>(
        &self,
        tensors: &mut [Rewrite<'a>],
        optimizers: &[Optimizer],
        squares: &mut [f64],
        goes_on: impl Fn() -> bool + Sync,
    ) -> Result<bool, Refusal> {
        let (mut elements, mut written, measure) = (0, 0, !self.needs_norm());
        for Rewrite { index, weights, columns, average, .. } in &*tensors {
            elements += weights.1.len();
            written += weights.1.len() + columns.1.len() + average.1.len();
            if measure {
                squares[*index] = 0.0;
            }
        }
        let all = if measure { 0.0 } else { total(squares) };
        let write_prefetch = if elements >= PREFETCH_FROM { WritePrefetch::detect() } else { None };
        let squares = std::cell::Cell::from_mut(squares).as_slice_of_cells();

        // Neighbouring tensors mostly share their settings and step count, and so their formula.
        let mut last: Option<((usize, u64, u32), Formula)> = None;
        let mut update = std::convert::identity(
            #[inline(always)]
            |tensor: &mut Rewrite<'a>| {
                let Rewrite { index, steps, gradient, .. } = *tensor;
                let optimizer = &optimizers[tensor.optimizer];
                let (places, mut product) = tensor.take_places(optimizer);
                let before = product.as_ref().map_or(1.0f32, |it| it.old(&(0..1))[0]);
                let key = (tensor.optimizer, steps, before.to_bits());
                let formula = match last {
                    Some((known, formula)) if known == key => formula,
                    _ => last.insert((key, Formula::new(optimizer, steps, before))).1,
                };
                product.iter_mut().for_each(|it| it.room(&(0..1))[0] = formula.product);
                // Streaming into buffers that are too small to be staggered is slower than not.
                let streams = written >= STREAM_FROM && gradient.len() >= STAGGERED;
                let mode = if streams { WriteMode::Stream } else { WriteMode::Copy };
                let recipe = self.copying(optimizer, formula, squares[index].get(), all);
                TensorUpdate {
                    recipe: Recipe { mode, write_prefetch, ..recipe },
                    gradient,
                    origin: 0,
                    places,
                }
            },
        );
        let (mut overflow, mut non_finite) = (None, false);
        let mut collect = |index: usize, found: Findings| {
            squares[index].update(|sum| sum + found.squares);
            non_finite |= !found.squares.is_finite();
            if !found.finite {
                overflow = Some(overflow.map_or(index, |first| index.min(first)));
            }
        };
        if self.threads.count() == 1 {
            let direction = Direction::of(tensors, written);
            // Sums are added from the first chunk to the last, so a backward pass stacks them up.
            let mut stack = SmallVec::<[Findings; BACKWARD_CHUNKS]>::new();
            // An iterator would copy each update, which costs a small tensor as much as its pass.
            for at in direction.indices(tensors.len()) {
                let tensor = &mut tensors[at];
                let mut update = update(tensor);
                for chunk in direction.indices(tensor.gradient.len().div_ceil(CHUNK)) {
                    if !goes_on() {
                        return Ok(false);
                    }
                    update.gradient = tensor.gradient.chunk(chunk);
                    match update.apply() {
                        found if direction.backwards && chunk > 0 => stack.push(found),
                        found => collect(tensor.index, found),
                    }
                }
                while let Some(found) = stack.pop() {
                    collect(tensor.index, found);
                }
            }
        } else {
            self.threads.map(
                elements,
                tensors.iter_mut().map(|it| (it.index, update(it))),
                |_, update| {
                    goes_on();
                    update.apply()
                },
                collect,
            );
        }
        if non_finite {
            let squares: Vec<_> = squares.iter().map(|it| it.get()).collect();
            return first_non_finite(&squares).map(Refusal::NonFinite).map_or(Ok(true), Err);
        }
        overflow.map(Refusal::Overflow).map_or(Ok(true), Err)
    }
}

#[inline(always)]
fn bytes<'a>(pair: &mut OldAndNew<'a>) -> Place<'a> {
    let (from, to) = std::mem::take(pair);
    Place { from: bytemuck::cast_slice(from), to: bytemuck::cast_slice_mut(to) }
}
