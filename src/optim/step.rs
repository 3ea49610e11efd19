//! The step of a whole model: norm, clip, guard and update. It keeps no state.

use std::cell::Cell;

use super::clip::{Clip, Shaping, check_scale};
use super::format::WeightFormat;
use super::gradient::{Gradient, Term};
use super::param::{Magnitude, Param, describe};
use super::recipe::{Recipe, WriteMode};
use crate::error::{Error, Result};
use crate::simd::{InstructionSet, Values};
use crate::sync::Threads;

/// The largest gradient norm with which an ordinary step cannot overflow.
const ORDINARY_NORM: f64 = 1e12;

/// One step of any number of tensors, in place, with weights and state that the caller owns.
///
/// This is the form for bindings, whose framework must own the state.
/// [`ModelState`](super::ModelState) is the same step with state that the library keeps and can
/// save. A tensor that is not among the params sits the step out.
///
/// ```
/// use paceline::optim::{AdamW, Buffers, Clip, Param, Step, StepCount, WeightFormat};
///
/// let optimizer = AdamW::new(0.1).into();
/// let (mut weights, mut moments, mut count) = ([1.0; 2], [[0.0f32; 2]; 2], StepCount::new(0));
///
/// let buffers = Buffers::new(&mut weights, &[3.0, 4.0]);
/// let columns = moments.iter_mut().map(|moment| &mut moment[..]);
/// let param = Param::new("w", buffers, WeightFormat::F32, &optimizer, columns, &mut count)?;
/// let norm = Step::new().clip(Clip::GlobalNorm(1.0)).run([param])?;
/// assert_eq!((norm, count.get()), (5.0, 1));
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Step<'t> {
    pub(super) clip: Option<Clip>,
    pub(super) scale: f64,
    guarded: bool,
    pub(super) threads: &'t Threads,
}

impl Default for Step<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'t> Step<'t> {
    /// A guarded step on the calling thread, with no scale and no clip.
    #[inline]
    pub fn new() -> Self {
        static ALONE: Threads = Threads::NONE;
        Self { clip: None, scale: 1.0, guarded: true, threads: &ALONE }
    }

    /// Clips the gradients.
    #[inline]
    pub fn clip(self, clip: impl Into<Option<Clip>>) -> Self {
        Self { clip: clip.into(), ..self }
    }

    /// Multiplies the gradients by `scale` before clipping: the reciprocal of a loss scale, say.
    #[inline]
    pub fn gradient_scale(self, scale: f64) -> Self {
        Self { scale, ..self }
    }

    /// Whether the step is all or nothing: it changes no tensor if a gradient is not finite, or
    /// would make a weight or a moment overflow. Without the guard, a NaN ends up in the weights.
    #[inline]
    pub fn guarded(self, guarded: bool) -> Self {
        Self { guarded, ..self }
    }

    /// Shares the work with `threads`, across and within tensors.
    #[inline]
    pub fn threads(self, threads: &'t Threads) -> Self {
        Self { threads, ..self }
    }

    /// Takes the step, and gives the L2 norm of all gradients together, after the scale and before
    /// clipping. With neither the guard nor a clip by norm it makes one pass, and gives NaN.
    pub fn run<'a>(&self, mut params: impl AsMut<[Param<'a>]>) -> Result<f64> {
        self.step(params.as_mut(), None)
    }

    /// The first half of [`run`](Self::run): the sum of squares of each gradient, before the scale.
    /// Each comes with the label that an error calls it by, since one that is not finite is
    /// refused.
    pub fn measure<'a>(
        &self,
        gradients: impl IntoIterator<Item = (&'a str, Values<'a>)>,
    ) -> Result<Vec<f64>> {
        InstructionSet::active()?;
        let term = |(label, values)| (label, [Term { values, weight: 1.0 }]);
        let terms: Vec<_> = gradients.into_iter().map(term).collect();
        let mut squares = vec![0.0; terms.len()];
        self.sum_squares(terms.iter().map(|it| Gradient::new(&it.1)).enumerate(), &mut squares);
        match first_non_finite(&squares) {
            Some(at) => Err(Error::NonFinite { what: describe("gradient", terms[at].0) }),
            None => Ok(squares),
        }
    }

    /// The second half of [`run`](Self::run). `squares` is the total of what
    /// [`measure`](Self::measure) gave, in order, to which a sharded model adds that of the other
    /// ranks. The guard trusts it to cover these gradients.
    pub fn apply<'a>(&self, mut params: impl AsMut<[Param<'a>]>, squares: f64) -> Result<f64> {
        if squares < 0.0 {
            return Err(Error::setting("the sum of squares", squares, "a number of at least 0"));
        }
        self.step(params.as_mut(), Some(squares))
    }

    /// Adds each gradient's sum of squares to `squares` at its index.
    #[inline]
    pub(crate) fn sum_squares<'a>(
        &self,
        gradients: impl Iterator<Item = (usize, Gradient<'a>)> + Clone,
        squares: &mut [f64],
    ) {
        let elements = gradients.clone().map(|(_, gradient)| gradient.len()).sum();
        self.threads.map(elements, gradients, |_, it| it.squares(), |at, sum| squares[at] += sum);
    }

    /// Whether the gradients must all be read before any is applied, whatever the guard needs.
    #[inline]
    pub(crate) fn needs_norm(&self) -> bool {
        self.clip.is_some_and(Clip::needs_norm)
    }

    /// The norm of gradients with this sum of squares, after the scale.
    #[inline]
    pub(crate) fn norm(&self, squares: f64) -> f64 {
        squares.sqrt() * self.scale
    }

    /// What the clip multiplies a tensor's gradient by, given its sum of squares and that of all.
    #[inline]
    pub(super) fn clip_factor(&self, own: f64, all: f64) -> f64 {
        match self.clip {
            Some(clip @ Clip::GlobalNorm(_)) => clip.factor(self.norm(all)),
            Some(clip @ Clip::TensorNorm(_)) => clip.factor(self.norm(own)),
            _ => 1.0,
        }
    }

    fn step(&self, params: &mut [Param<'_>], given: Option<f64>) -> Result<f64> {
        InstructionSet::active()?;
        self.clip.map_or(Ok(()), Clip::check)?;
        check_scale(self.scale)?;
        // One tensor needs no allocation.
        let (mut one, mut many) = ([0.0], Vec::new());
        let squares = if params.len() == 1 {
            &mut one[..]
        } else {
            many.resize(params.len(), 0.0);
            &mut many[..]
        };
        let measured = match given {
            Some(_) => matches!(self.clip, Some(Clip::TensorNorm(_))),
            None => self.guarded || self.needs_norm(),
        };
        if measured {
            self.sum_squares(params.iter().map(|it| Gradient::new(&it.terms)).enumerate(), squares);
        } else {
            // The total bounds each.
            squares.fill(given.unwrap_or(f64::NAN));
        }
        let all = given.unwrap_or(if measured { total(squares) } else { f64::NAN });
        let recipe = |param: &Param<'_>, own: f64, mode| Recipe {
            mode,
            formula: param.formula,
            shaping: Shaping::new(
                self.scale * self.clip_factor(own, all),
                self.clip,
                param.maximize,
            ),
            formats: param.formats,
            average_share: param.average_share,
            measure: false,
            write_prefetch: None,
        };

        if self.guarded {
            if !self.norm(all).is_finite() {
                let at = first_non_finite(squares).filter(|_| measured);
                let label = at.map_or("", |at| params[at].label);
                return Err(Error::NonFinite { what: describe("gradient", label) });
            }
            let is_large = |own| self.norm(own) * self.clip_factor(own, all) > ORDINARY_NORM;
            let mut doubtful = 0;
            for (param, &own) in params.iter_mut().zip(&*squares) {
                param.count.moments = param.magnitude();
                doubtful += if needs_dry_run(param, is_large(own)) { param.len() } else { 0 };
            }
            let overflow = Cell::new(None);
            let runs = params.iter_mut().zip(&*squares).enumerate();
            let runs = runs.filter(|(_, (param, own))| needs_dry_run(param, is_large(**own)));
            self.threads.map(
                doubtful,
                runs.map(|(at, (param, &own))| {
                    (at, param.update(recipe(param, own, WriteMode::DryRun)))
                }),
                |_, update| update.apply().finite,
                |at, finite| overflow.set(overflow.get().or((!finite).then_some(at))),
            );
            if let Some(at) = overflow.get() {
                return Err(Error::Overflow { what: describe("gradient", params[at].label) });
            }
            for (param, _) in params.iter_mut().zip(&*squares).filter(|(_, own)| is_large(**own)) {
                param.count.moments = Magnitude::Extreme;
            }
        }

        let elements = params.iter().map(Param::len).sum();
        let updates = params.iter_mut().zip(&*squares);
        let updates = updates.map(|(it, &own)| (0, it.update(recipe(it, own, WriteMode::InPlace))));
        self.threads.map(elements, updates, |_, update| _ = update.apply(), |_, ()| {});
        for Param { count, product, formula, .. } in params {
            count.steps = count.steps.saturating_add(1);
            if count.moments == Magnitude::Ordinary && !(self.guarded && formula.is_ordinary()) {
                count.moments = Magnitude::Unknown;
            }
            if let Some(product) = product {
                **product = formula.product;
            }
        }
        Ok(self.norm(all))
    }
}

/// Whether only trying the step can show that it overflows nothing. An f16 is too narrow for any
/// weight to be far from its limit.
#[inline]
fn needs_dry_run(param: &Param<'_>, gradient_is_large: bool) -> bool {
    gradient_is_large
        || param.count.moments != Magnitude::Ordinary
        || !param.formula.is_ordinary()
        || param.formats.weights == WeightFormat::F16WithMaster
}

/// The sum of the tensors' sums of squares, in the one order that everything uses.
#[inline]
pub(crate) fn total(squares: &[f64]) -> f64 {
    squares.iter().fold(0.0, |sum, squares| sum + squares)
}

#[inline]
pub(crate) fn first_non_finite(squares: &[f64]) -> Option<usize> {
    squares.iter().position(|squares| !squares.is_finite())
}
