//! The optimizer state of one tensor whose weights the caller owns.

use std::sync::OnceLock;

use super::clip::{Clip, check_scale};
use super::column::Role;
use super::format::WeightFormat;
use super::gradient::{Gradient, Term};
use super::optimizer::{Optimizer, check_rate};
use super::param::Buffers;
use super::step::Step;
use super::tensor::TensorState;
use crate::error::{Error, Result, require_len};
use crate::simd::{InstructionSet, Values, ValuesMut};
use crate::sync::Threads;

/// The moments and step count of one tensor whose weights you own.
///
/// It holds no second copy of anything, so it suits a model too large for a
/// [`Store`](crate::params::Store), and gives the same bits as one.
///
/// [`ModelState`](super::ModelState) steps many tensors in one call. To clip across several of
/// these instead, take their norms first:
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
    pub(crate) tensor: TensorState,
    pub(crate) clip: Option<Clip>,
    pub(crate) scale: f64,
    /// Compact moments as `f32`, from a call of `moments` until the next step.
    decoded: OnceLock<Vec<Vec<f32>>>,
    threads: Threads,
}

impl State {
    /// The state for `len` weights, before their first step.
    pub fn new(optimizer: impl Into<Optimizer>, len: usize) -> Result<Self> {
        let optimizer = optimizer.into();
        optimizer.check()?;
        InstructionSet::active()?;
        Ok(Self::with_tensor(TensorState::new(optimizer, len, WeightFormat::F32)?))
    }

    pub(crate) fn with_tensor(tensor: TensorState) -> Self {
        let (decoded, threads) = Default::default();
        Self { tensor, clip: None, scale: 1.0, decoded, threads }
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
        self.advance(Buffers::new(weights, gradient.into()), true)
    }

    /// Updates `weights` in one pass (two with a clip by norm), and checks only the lengths: a NaN
    /// in the gradient ends up in the weights.
    pub fn step_unguarded<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
    ) -> Result<()> {
        self.advance(Buffers::new(weights, gradient.into()), false).map(drop)
    }

    /// As [`step`](Self::step), and writes the new weights to `copy` in the same pass.
    pub fn step_and_copy<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
        copy: impl Into<ValuesMut<'a>>,
    ) -> Result<f64> {
        self.advance(Buffers::new(weights, gradient.into()).copy_to(copy.into().reborrow()), true)
    }

    /// As [`step_unguarded`](Self::step_unguarded), and writes the new weights to `copy` in the
    /// same pass.
    pub fn step_and_copy_unguarded<'a>(
        &mut self,
        weights: &mut [f32],
        gradient: impl Into<Values<'a>>,
        copy: impl Into<ValuesMut<'a>>,
    ) -> Result<()> {
        self.advance(Buffers::new(weights, gradient.into()).copy_to(copy.into().reborrow()), false)
            .map(drop)
    }

    /// The L2 norm of `gradient` as it is given, before any scale. An error if it is not finite.
    pub fn norm<'a>(&self, gradient: impl Into<Values<'a>>) -> Result<f64> {
        let values = gradient.into();
        require_len(values.len(), self.len(), || "gradient".into())?;
        let (terms, mut squares) = ([Term { values, weight: 1.0 }], [0.0]);
        let step = Step::new().threads(&self.threads);
        step.sum_squares([(0, Gradient::new(&terms))].into_iter(), &mut squares);
        let norm = Some(step.norm(squares[0])).filter(|norm| norm.is_finite());
        norm.ok_or_else(|| Error::NonFinite { what: "gradient".into() })
    }

    /// The number of weights that it is for.
    pub fn len(&self) -> usize {
        self.tensor.packing.len
    }

    /// Whether it is for no weights.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The steps taken so far.
    pub fn steps(&self) -> u64 {
        self.tensor.steps()
    }

    /// The moments that the rule keeps, in the order of its [columns](Optimizer::columns): none or
    /// the velocity for SGD, the means of the gradient and of its square for Adam, and so on.
    /// Compact ones are decoded into a copy, which is kept until the next step.
    pub fn moments(&self) -> impl Iterator<Item = &[f32]> {
        let TensorState { packing, columns, .. } = &self.tensor;
        (0..packing.optimizer.moments()).filter_map(move |moment| match packing.is_exact() {
            true => packing.floats(columns, Role::Moment(moment)),
            false => {
                let decode = || self.tensor.moments().unwrap_or_default();
                self.decoded.get_or_init(decode).get(moment).map(Vec::as_slice)
            }
        })
    }

    /// The moving average of the weights, once a step has been taken with an `average_decay`.
    pub fn averaged_weights(&self) -> Option<&[f32]> {
        self.tensor.averaged_weights()
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.tensor.packing.optimizer.rate
    }

    /// Sets the learning rate, say from a [`Schedule`](super::Schedule).
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        check_rate(rate)?;
        self.tensor.packing.optimizer.rate = rate;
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

    fn advance(&mut self, buffers: Buffers<'_>, guarded: bool) -> Result<f64> {
        self.decoded.take();
        let step = Step::new().clip(self.clip).gradient_scale(self.scale).guarded(guarded);
        step.threads(&self.threads).run([self.tensor.param("", buffers)?])
    }
}
