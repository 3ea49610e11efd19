//! An optimizer for candle that updates the variables in their own memory.

use std::collections::HashSet;
use std::marker::PhantomData;

use candle_core::backprop::GradStore;
use candle_core::{Tensor, Var};
use candle_nn::ParamsAdamW;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use paceline::optim::{Clip, State};
use paceline::{Threads, ValuesMut};

use crate::error::{Error, Result};
use crate::reading::{Reading, storage_address};
use crate::rule::Rule;
use crate::variable::Variable;

/// Stands in for [`candle_nn::AdamW`], with the same settings.
pub type AdamW = InPlace<ParamsAdamW>;

/// A [`candle_nn::Optimizer`] for any [`Rule`], which makes no temporary tensors.
///
/// A step is all or nothing, and a variable with no gradient sits it out. For a variable of bf16
/// or f16 it keeps the weights in f32 as well, so that small updates add up.
///
/// ```
/// use candle_core::{Device, Var};
/// use candle_nn::Optimizer;
/// use paceline::optim::{Clip, Sgd};
/// use paceline_candle::InPlace;
///
/// let w = Var::new(&[3f32, 4.0], &Device::Cpu)?;
/// let mut optimizer = InPlace::new(vec![w.clone()], Sgd::new(0.1).momentum(0.9))?;
/// optimizer.set_clip(Clip::GlobalNorm(1.0))?;
/// let norm = optimizer.try_step(&w.sqr()?.sum_all()?.backward()?)?;
/// assert_eq!(norm, 10.0);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct InPlace<R> {
    slots: Vec<Slot>,
    /// Where the variables' memory is.
    addresses: HashSet<usize>,
    /// A state of no weights, which checks the settings also when there are no variables.
    settings: State,
    rate: f64,
    clip: Option<Clip>,
    rule: PhantomData<fn(R)>,
}

#[derive(Debug)]
struct Slot {
    variable: Variable,
    state: State,
    /// The weights of a half-precision variable in f32, from its first step on.
    exact: Vec<f32>,
}

impl AdamW {
    /// With candle's default settings but for the learning rate.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> candle_core::Result<Self> {
        candle_nn::Optimizer::new(vars, ParamsAdamW { lr: learning_rate, ..Default::default() })
    }
}

impl<R: Rule> InPlace<R> {
    fn build(vars: Vec<Var>, rule: R) -> Result<Self> {
        let optimizer = rule.into_optimizer();
        let settings = State::new(optimizer, 0)?;
        let (mut slots, mut addresses) = (Vec::new(), HashSet::new());
        for (index, var) in vars.into_iter().enumerate() {
            let label = format!("variable {index} {:?}", var.dims());
            // Tied weights may be listed twice, and take one step.
            if let Some(variable) = Variable::new(var, label)?
                && addresses.insert(storage_address(&variable.var))
            {
                let state = State::new(optimizer, variable.var.elem_count())?;
                slots.push(Slot { variable, state, exact: Vec::new() });
            }
        }
        let rate = settings.learning_rate();
        Ok(Self { slots, addresses, settings, rate, clip: None, rule: PhantomData })
    }

    /// As [`step`](candle_nn::Optimizer::step), with a typed error. It gives the L2 norm of all
    /// gradients together, before clipping.
    pub fn try_step(&mut self, gradients: &GradStore) -> Result<f64> {
        self.settings.set_learning_rate(self.rate)?;
        let (mut due, mut squares) = (Vec::with_capacity(self.slots.len()), 0.0);
        for slot in &mut self.slots {
            let Some(mut gradient) = slot.variable.gradient(gradients)? else { continue };
            if self.addresses.contains(&storage_address(&gradient)) {
                // A view of a variable would change under the step, and hold its lock.
                gradient = gradient.force_contiguous()?;
            }
            let norm = slot.norm(&gradient)?;
            if self.clip.is_none() && norm * norm > f64::from(f32::MAX) {
                return Err(Error::Overflow { what: slot.variable.describe_gradient(), norm });
            }
            squares += norm * norm;
            due.push((slot, gradient));
        }

        let norm = squares.sqrt();
        let (scale, clip) = match self.clip {
            Some(clip @ Clip::GlobalNorm(_)) => (clip.factor(norm), None),
            clip => (1.0, clip),
        };
        for (slot, gradient) in due {
            slot.state.set_learning_rate(self.rate)?;
            slot.state.set_gradient_scale(scale)?;
            slot.state.set_clip(clip)?;
            slot.step(&gradient)?;
        }
        Ok(norm)
    }

    /// Clips the gradients of every later step. Default none.
    pub fn set_clip(&mut self, clip: impl Into<Option<Clip>>) -> Result<()> {
        let clip = clip.into();
        self.settings.set_clip(clip)?;
        self.clip = clip;
        Ok(())
    }

    /// Shares the steps of large variables with `threads`.
    pub fn set_threads(&mut self, threads: &Threads) {
        self.slots.iter_mut().for_each(|slot| slot.state.set_threads(threads));
    }
}

impl<R: Rule> candle_nn::Optimizer for InPlace<R> {
    type Config = R;

    fn new(vars: Vec<Var>, rule: R) -> candle_core::Result<Self> {
        Ok(Self::build(vars, rule)?)
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        self.try_step(gradients)?;
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.rate
    }

    /// This cannot return an error, so steps are refused for as long as the rate is out of range.
    fn set_learning_rate(&mut self, rate: f64) {
        self.rate = rate;
    }
}

impl Slot {
    fn norm(&self, gradient: &Tensor) -> Result<f64> {
        self.state.norm(Reading::new(gradient).values()?).map_err(|mut error| {
            if let paceline::Error::NonFinite { what, .. } = &mut error {
                *what = self.variable.describe_gradient();
            }
            error.into()
        })
    }

    fn step(&mut self, gradient: &Tensor) -> Result<()> {
        let Self { variable, state, exact } = self;
        let reading = Reading::new(gradient);
        let gradient = reading.values()?;
        variable.write(|weights| {
            match weights {
                ValuesMut::F32(weights) => return state.step_unguarded(weights, gradient),
                ValuesMut::Bf16(ref bits) => follow::<bf16>(exact, bits.reinterpret_cast()),
                ValuesMut::F16(ref bits) => follow::<f16>(exact, bits.reinterpret_cast()),
                _ => unreachable!("a variable lends no other precision"),
            }
            state.step_and_copy_unguarded(exact, gradient, weights)
        })
    }
}

/// Takes over into `exact` each value of `rounded` that is not its rounding. So what the user has
/// set since the last step, by loading a file for one, is not overwritten.
fn follow<H: Copy + Default + Into<f32>>(exact: &mut Vec<f32>, rounded: &[H])
where
    [H]: HalfFloatSliceExt,
{
    const BLOCK: usize = 256;

    exact.resize(rounded.len(), 0.0);
    let mut expected = [H::default(); BLOCK];
    for (exact, rounded) in exact.chunks_mut(BLOCK).zip(rounded.chunks(BLOCK)) {
        let expected = &mut expected[..exact.len()];
        expected.convert_from_f32_slice(exact);
        let (expected, found) = (expected.reinterpret_cast(), rounded.reinterpret_cast());
        if expected != found {
            for at in (0..exact.len()).filter(|&at| expected[at] != found[at]) {
                exact[at] = rounded[at].into();
            }
        }
    }
}
