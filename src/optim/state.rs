//! An optimizer that updates the caller's buffers in place.

use super::{
    Clip, Formula, Gradient, Mode, Optimizer, Place, Shaping, Term, Update, check_rate, check_scale,
};
use crate::error::{Error, Result, require_len};
use crate::simd::{Buffer, InstructionSet, Values, ValuesMut};
use crate::sync::Threads;

/// The largest gradient norm for which an ordinary step needs no rehearsal.
const ORDINARY_NORM: f64 = 1e12;

/// The moments and step count of one tensor whose weights you own.
///
/// It holds no second copy of anything, so it suits a model too large for a
/// [`Store`](crate::params::Store), and gives the same bits as one.
///
/// To clip across several tensors, take their norms first:
///
/// ```
/// use paceline::optim::{Clip, Sgd, State};
///
/// let mut weights = [vec![0.0], vec![0.0]];
/// let gradients = [vec![3.0], vec![4.0]];
/// let mut states = [State::new(Sgd::new(1.0), 1)?, State::new(Sgd::new(1.0), 1)?];
///
/// assert!(states[0].len() == 1 && !states[0].is_empty());
///
/// let norm = states[0].norm(&gradients[0])?.hypot(states[1].norm(&gradients[1])?);
/// for i in 0..2 {
///     states[i].set_gradient_scale(Clip::GlobalNorm(1.0).factor(norm))?;
///     states[i].step_unguarded(&mut weights[i], &gradients[i])?;
/// }
/// assert!((weights[0][0] + 0.6).abs() < 1e-6 && (weights[1][0] + 0.8).abs() < 1e-6);
/// # Ok::<(), paceline::Error>(())
/// ```
#[derive(Debug)]
pub struct State {
    pub(crate) optimizer: Optimizer,
    pub(crate) clip: Option<Clip>,
    pub(crate) scale: f64,
    pub(crate) len: usize,
    pub(crate) steps: u64,
    pub(crate) moments: Buffer,
    /// Whether a guarded step has taken a gradient so large that the moments may be near
    /// overflow. Every guarded step after that is rehearsed.
    pub(crate) strained: bool,
    threads: Threads,
}

impl State {
    /// The state for `len` weights, before their first step.
    pub fn new(optimizer: impl Into<Optimizer>, len: usize) -> Result<Self> {
        let optimizer = optimizer.into();
        optimizer.check()?;
        InstructionSet::active()?;
        let moments = Buffer::zeroed(optimizer.moments_len(len))?;
        let threads = Threads::default();
        Ok(Self {
            optimizer,
            clip: None,
            scale: 1.0,
            len,
            steps: 0,
            moments,
            strained: false,
            threads,
        })
    }

    /// Updates `weights`, and gives the gradient's norm after the scale and before clipping.
    ///
    /// It reads the gradient first. If that is not finite, or would make a weight or moment
    /// overflow, nothing changes. The weights are yours, and are not checked.
    pub fn step<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
    ) -> Result<f64> {
        self.advance(weights, gradient.into(), None, true)
    }

    /// Updates `weights` in one pass (two with a clip by norm), and checks only the lengths: a NaN
    /// in the gradient ends up in the weights.
    pub fn step_unguarded<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
    ) -> Result<()> {
        self.advance(weights, gradient.into(), None, false).map(drop)
    }

    /// As [`step`](Self::step), and writes the new weights to `copy` in the same pass.
    pub fn step_and_copy<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
        copy: impl Into<ValuesMut<'a>>,
    ) -> Result<f64> {
        self.advance(weights, gradient.into(), Some(copy.into()), true)
    }

    /// As [`step_unguarded`](Self::step_unguarded), and writes the new weights to `copy` in the
    /// same pass.
    pub fn step_and_copy_unguarded<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
        copy: impl Into<ValuesMut<'a>>,
    ) -> Result<()> {
        self.advance(weights, gradient.into(), Some(copy.into()), false).map(drop)
    }

    /// The L2 norm of `gradient` as it is given, before any scale. An error if it is not finite.
    pub fn norm<'a>(&self, gradient: impl Into<Values<'a>>) -> Result<f64> {
        let values = gradient.into();
        require_len(values.len(), self.len, || "gradient".into())?;
        finite(self.unchecked_norm(&[Term { values, weight: 1.0 }]))
    }

    /// The number of weights that it is for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it is for no weights.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The steps taken so far.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The moments that the rule keeps: none or the velocity for SGD, the means of the gradient
    /// and of its square for Adam, and the sum of squares for Adagrad.
    pub fn moments(&self) -> impl Iterator<Item = &[f32]> {
        Optimizer::split(&self.moments, self.len).into_iter().take(self.optimizer.moments())
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.optimizer.rate
    }

    /// Sets the learning rate, say from a [`Schedule`](super::Schedule).
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_rate(rate)?;
        self.optimizer.rate = rate;
        Ok(())
    }

    /// Multiplies every later gradient by `scale`, before clipping. Default 1.
    pub fn set_gradient_scale(&mut self, scale: f64) -> Result<()> {
        check_scale(scale)?;
        self.scale = scale;
        Ok(())
    }

    /// Clips every later gradient. Both kinds of norm span this one tensor. Default none.
    pub fn set_clip(&mut self, clip: impl Into<Option<Clip>>) -> Result<()> {
        let clip = clip.into();
        clip.map_or(Ok(()), Clip::check)?;
        self.clip = clip;
        Ok(())
    }

    /// Shares large steps with `threads`.
    pub fn set_threads(&mut self, threads: &Threads) {
        self.threads = threads.clone();
    }

    fn unchecked_norm(&self, terms: &[Term<'_>]) -> f64 {
        let mut squares = 0.0;
        let pass = &mut [(0, Gradient::new(terms))];
        self.threads.map(self.len, pass, |_, it| it.squares(), |_, chunk| squares += chunk);
        squares.sqrt()
    }

    /// Takes a step, and gives the norm if it needed it.
    fn advance(
        &mut self,
        weights: &mut [f32],
        values: Values<'_>,
        copy: Option<ValuesMut<'_>>,
        guarded: bool,
    ) -> Result<f64> {
        let len = self.len;
        require_len(weights.len(), len, || "slice of weights".into())?;
        require_len(values.len(), len, || "gradient".into())?;
        require_len(copy.as_ref().map_or(len, ValuesMut::len), len, || "copy".into())?;

        let terms = [Term { values, weight: 1.0 }];
        let measured = guarded || self.clip.is_some_and(Clip::needs_norm);
        let norm = if measured { self.unchecked_norm(&terms) * self.scale } else { 0.0 };
        let formula = Formula::new(&self.optimizer, self.optimizer.rate, self.steps);
        let shaping = Shaping::new(self.scale, self.clip, norm);
        let gradient = Gradient::new(&terms);
        let (mode, places) = (Mode::InPlace, Default::default());
        let step = Update {
            mode,
            formula,
            shaping,
            gradient,
            places,
            measure: false,
            distant: None,
            copy: None,
        };
        let [m, v] = Optimizer::split_mut(&mut self.moments, len);

        if guarded {
            let clipped = finite(norm)? * self.clip.map_or(1.0, |clip| clip.factor(norm));
            let large = clipped > ORDINARY_NORM;
            if large || self.strained || !formula.is_ordinary() {
                let places = [&*weights, &*m, &*v].map(|from| Place { from, to: &mut [] });
                let rehearsal = Update { mode: Mode::Rehearse, places, copy: None, ..step };
                let mut finite = true;
                self.threads.map(
                    len,
                    &mut [(0, rehearsal)],
                    |_, it| it.apply(),
                    |_, it| finite &= it.finite,
                );
                if !finite {
                    return Err(Error::Overflow { what: "gradient".into() });
                }
                self.strained |= large;
            }
        }
        let places = [weights, m, v].map(|to| Place { from: &[], to });
        let step = Update { places, copy, ..step };
        self.threads.map(len, &mut [(0, step)], |_, it| it.apply(), |_, _| {});
        self.steps = self.steps.saturating_add(1);
        Ok(norm)
    }
}

fn finite(norm: f64) -> Result<f64> {
    if norm.is_finite() { Ok(norm) } else { Err(Error::NonFinite { what: "gradient".into() }) }
}
