//! An optimizer for candle that updates the variables in their own memory.

use std::collections::HashSet;
use std::marker::PhantomData;

use candle_core::backprop::GradStore;
use candle_core::{DType, Var};
use candle_nn::ParamsAdamW;
use paceline::optim::{Buffers, Clip, ModelState, Step, WeightFormat};
use paceline::{Threads, Values, ValuesMut};

use crate::error::{Error, Result};
use crate::reading::{Reading, storage_address};
use crate::rule::Rule;
use crate::variable::Variable;

/// The variables that are stepped together. candle lends each only to a call of its own, so every
/// one of them deepens the stack.
const BATCH: usize = 64;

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
    /// In the order of the state's tensors.
    pub(crate) variables: Vec<Variable>,
    /// Where the variables' memory is.
    addresses: HashSet<usize>,
    /// It has one group.
    pub(crate) state: ModelState,
    /// It reaches the state at the next step, which can refuse it.
    rate: f64,
    pub(crate) threads: Threads,
    rule: PhantomData<fn(R)>,
}

impl AdamW {
    /// With candle's default settings but for the learning rate.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> candle_core::Result<Self> {
        candle_nn::Optimizer::new(vars, ParamsAdamW { lr: learning_rate, ..Default::default() })
    }
}

impl<R: Rule> InPlace<R> {
    fn build(vars: Vec<Var>, rule: R) -> Result<Self> {
        let (optimizer, mut state) = (rule.into_optimizer(), ModelState::new());
        let group = state.add_group(optimizer)?;
        // `try_step` makes the checks.
        state.set_guarded(false);
        let (mut variables, mut addresses) = (Vec::new(), HashSet::new());
        for (index, var) in vars.into_iter().enumerate() {
            let label = format!("variable {index} {:?}", var.dims());
            // Tied weights may be listed twice, and take one step.
            if let Some(variable) = Variable::new(var, label)?
                && addresses.insert(storage_address(&variable.var))
            {
                let (len, format) = variable.layout();
                state.add_tensor(index.to_string(), len, format, group)?;
                variables.push(variable);
            }
        }
        let (rate, threads) = (optimizer.learning_rate(), Threads::default());
        Ok(Self { variables, addresses, state, rate, threads, rule: PhantomData })
    }

    /// As [`step`](candle_nn::Optimizer::step), with a typed error. It gives the L2 norm of all
    /// gradients together, before clipping.
    pub fn try_step(&mut self, gradients: &GradStore) -> Result<f64> {
        self.state.set_group(0, self.state.groups()[0].with_learning_rate(self.rate))?;
        let mut due = Vec::with_capacity(self.variables.len());
        for (index, variable) in self.variables.iter().enumerate() {
            let Some(mut gradient) = variable.gradient(gradients)? else { continue };
            if self.addresses.contains(&storage_address(&gradient)) {
                // A view of a variable would change under the step, and hold its lock.
                gradient = gradient.force_contiguous()?;
            }
            due.push((index, variable, gradient));
        }
        let readings: Vec<_> = due.iter().map(|(.., gradient)| Reading::new(gradient)).collect();
        let due = due.iter().zip(&readings).map(|(it, read)| Ok((it.0, it.1, read.values()?)));
        let due: Vec<Due<'_>> = due.collect::<Result<_>>()?;

        let labelled = due.iter().map(|&(_, variable, values)| (&*variable.label, values));
        let norms =
            Step::new().threads(&self.threads).measure(labelled)?.into_iter().map(f64::sqrt);
        let mut squares = 0.0;
        for (norm, (_, variable, _)) in norms.zip(&due) {
            if self.state.clip().is_none() && norm * norm > f64::from(f32::MAX) {
                return Err(Error::Overflow { what: variable.describe_gradient(), norm });
            }
            squares += norm * norm;
        }
        for batch in due.chunks(BATCH) {
            lend(batch, Vec::new(), &mut |buffers| {
                Ok(self.state.apply(buffers, squares).map(drop)?)
            })?;
        }
        Ok(squares.sqrt())
    }

    /// Replaces every setting for later steps. The moments go on, so a rule that keeps others is
    /// refused.
    pub fn set_params(&mut self, params: R) -> Result<()> {
        let optimizer = params.into_optimizer();
        self.state.set_group(0, optimizer)?;
        self.rate = optimizer.learning_rate();
        Ok(())
    }

    /// Clips the gradients of every later step. Default none.
    pub fn set_clip(&mut self, clip: impl Into<Option<Clip>>) -> Result<()> {
        Ok(self.state.set_clip(clip)?)
    }

    /// Shares later steps with `threads`, across and within variables.
    pub fn set_threads(&mut self, threads: &Threads) {
        self.state.set_threads(threads);
        self.threads = threads.clone();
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

/// A variable that has a gradient, with its number in the state.
type Due<'a> = (usize, &'a Variable, Values<'a>);

/// Buffers, each with its tensor's number in the state.
type Numbered<'a> = Vec<(usize, Buffers<'a>)>;

/// Gives `step` the buffers that are `lent` so far and those of `due`, under candle's lock on each.
fn lend<'a>(
    due: &[Due<'a>],
    lent: Vec<(usize, ValuesMut<'a>, Values<'a>)>,
    step: &mut dyn FnMut(Numbered<'_>) -> Result<()>,
) -> Result<()> {
    let Some((&(index, variable, gradient), rest)) = due.split_first() else {
        return step(lent.into_iter().map(|(at, w, g)| (at, Buffers::new(w, g))).collect());
    };
    let mut result = Ok(());
    variable.write(|weights| {
        // The new loan is the shortest, and the list takes its lifetime.
        let mut lent: Vec<(usize, ValuesMut<'_>, Values<'_>)> = lent;
        lent.push((index, weights, gradient));
        result = lend(rest, lent, step);
        Ok(())
    })?;
    result
}

impl Variable {
    /// The length and format of its tensor in a state.
    pub(crate) fn layout(&self) -> (usize, WeightFormat) {
        let format = match self.var.dtype() {
            DType::BF16 => WeightFormat::Bf16WithMaster,
            DType::F16 => WeightFormat::F16WithMaster,
            _ => WeightFormat::F32,
        };
        (self.var.elem_count(), format)
    }
}
