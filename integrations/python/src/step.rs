//! The step of a whole model, in memory that PyTorch owns.

#![allow(unsafe_code)]

use paceline::Error;
use paceline::optim::{self, Buffers, Clip, Optimizer, Step, StepCount};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::rule::{Rule, weight_format};
use crate::span::{self, Float, Span};
use crate::threads::Threads;

/// Where one parameter's weights and state lie. Python makes a new one whenever any of them moves,
/// or the state is written to, and holds the tensors for as long as it holds this.
#[pyclass(module = "paceline._native")]
#[derive(Debug)]
pub(crate) struct Param {
    label: String,
    weights: Span,
    float: Float,
    columns: Vec<Span>,
    /// PyTorch's count of steps, an `f32`.
    step: Span,
    count: StepCount,
}

#[pymethods]
impl Param {
    #[new]
    fn new(
        label: String,
        weights: Span,
        float: usize,
        columns: Vec<Span>,
        step: usize,
    ) -> Result<Self> {
        let (float, step) = (Float::numbered(float)?, Span(step, size_of::<f32>()));
        Ok(Self { label, weights, float, columns, step, count: StepCount::new(0) })
    }
}

/// A parameter, its rule, and its gradient's address and type of float.
type Given<'py> = (PyRefMut<'py, Param>, PyRef<'py, Rule>, usize, usize);

/// One parameter's part in a step.
struct Entry<'a> {
    param: &'a mut Param,
    optimizer: Optimizer,
    gradient: Span,
    float: Float,
}

fn entries<'a>(given: &'a mut [Given<'_>]) -> Result<Vec<Entry<'a>>> {
    let entries = given.iter_mut().map(|(param, rule, address, float)| {
        let float = Float::numbered(*float)?;
        let gradient = Span(*address, param.weights.1 / param.float.bytes() * float.bytes());
        Ok(Entry { param, optimizer: rule.optimizer, gradient, float })
    });
    entries.collect()
}

/// Refuses memory that the step would write and also reach by another way.
fn require_disjoint(entries: &[Entry<'_>]) -> Result<()> {
    let mut ranges = Vec::with_capacity(entries.len() * 6);
    for Entry { param, gradient, .. } in entries {
        let written = param.columns.iter().chain([&param.weights, &param.step]);
        ranges.extend(written.map(|span| (span.range(), true, &*param.label)));
        ranges.push((gradient.range(), false, &*param.label));
    }
    span::require_disjoint(ranges)
}

fn step_entries(step: Step<'_>, entries: &mut [Entry<'_>], squares: Option<f64>) -> Result<f64> {
    require_disjoint(entries)?;
    let mut params = Vec::with_capacity(entries.len());
    for Entry { param, optimizer, gradient, float: gradient_float } in entries.iter_mut() {
        let Param { label, weights, float, columns, step, count } = &mut **param;
        let stored = step.read::<f32>()?[0];
        // An `f32` cannot count past 2^24, so ours goes on for as long as the two agree.
        if stored != count.get() as f32 {
            if !(stored >= 0.0 && stored.fract() == 0.0) {
                return Err(invalid(format!("the step of {label} is {stored}, expected a count")));
            }
            *count = StepCount::new(stored as u64);
        }
        // SAFETY: `require_disjoint` has found that no other span of this step overlaps these.
        let (weights, columns) = unsafe {
            let columns = columns.iter().map(|span| span.write::<u8>());
            (weights.values_mut(*float)?, columns.collect::<Result<Vec<_>>>()?)
        };
        let (buffers, format) =
            (Buffers::new(weights, gradient.values(*gradient_float)?), weight_format(*float));
        params.push(optim::Param::new(label, buffers, format, optimizer, columns, count)?);
    }
    let norm = match squares {
        Some(squares) => step.apply(params, squares),
        None => step.run(params),
    }?;
    for Entry { param, .. } in entries {
        // SAFETY: as above.
        let stored = unsafe { param.step.write::<f32>() }?;
        stored[0] = param.count.get() as f32;
    }
    Ok(norm)
}

/// Takes a step and gives the gradients' norm. `squares` is their sum of squares over all ranks.
#[pyfunction]
pub(crate) fn run_step(
    py: Python<'_>,
    mut given: Vec<Given<'_>>,
    threads: &Threads,
    max_norm: Option<f64>,
    guarded: bool,
    squares: Option<f64>,
) -> Result<f64> {
    let mut entries = entries(&mut given)?;
    let step = Step::new().clip(max_norm.map(Clip::GlobalNorm)).guarded(guarded);
    threads.run(py, || step_entries(step.threads(&threads.helpers), &mut entries, squares))
}

/// Each gradient's sum of squares. If one is not finite, all are NaN.
#[pyfunction]
pub(crate) fn measure(
    py: Python<'_>,
    mut given: Vec<Given<'_>>,
    threads: &Threads,
) -> Result<Vec<f64>> {
    let entries = entries(&mut given)?;
    let gradients = entries.iter().map(|it| Ok(("", it.gradient.values(it.float)?)));
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    match threads.run(py, || Step::new().threads(&threads.helpers).measure(gradients)) {
        Err(Error::NonFinite { .. }) => Ok(vec![f64::NAN; entries.len()]),
        squares => Ok(squares?),
    }
}
