//! The step of a whole model, on the caller's own weights.

use std::ffi::c_void;

use paceline::optim::{Buffers, ModelState, WeightFormat};
use paceline::{Values, ValuesMut};

use crate::model_state::PacelineModelState;
use crate::pointer::{Arrays, In, InOut, Out};
use crate::state::{is_guarded, wrong_len};
use crate::status::{Failure, PacelineStatus, Result, guard};
use crate::values::{self, PACELINE_BF16, PACELINE_F16, PACELINE_F32, PacelinePrecision};

/// A tensor that has a gradient.
struct Due<'a> {
    tensor: usize,
    len: usize,
    format: WeightFormat,
    gradient: Values<'a>,
}

/// # Safety
///
/// `count` must be the length that the caller gave for the three lists, and `gradient_precision`
/// that of `gradients`.
unsafe fn due<'a>(
    state: &ModelState,
    tensors: In<usize>,
    gradient_precision: PacelinePrecision,
    gradients: In<In<'a, c_void>>,
    lens: In<usize>,
    count: usize,
) -> Result<Vec<Due<'a>>> {
    // SAFETY: by this function's contract.
    let (tensors, gradients, lens) = unsafe {
        (
            tensors.slice(count, "tensors")?,
            gradients.slice(count, "gradients")?,
            lens.slice(count, "lens")?,
        )
    };
    let known: Vec<_> = state.tensors().collect();
    let one = |at: usize| {
        let (tensor, len) = (tensors[at], lens[at]);
        let unknown = || Failure::argument("tensor", tensor, "the number of one");
        let info = known.get(tensor).ok_or_else(unknown)?;
        if len != info.len {
            return Err(wrong_len(len, info.len));
        }
        // SAFETY: `gradient_precision` and `len` are those of this gradient.
        let gradient =
            unsafe { values::read(gradient_precision, gradients[at], len, "a gradient") }?;
        Ok(Due { tensor, len, format: info.format, gradient })
    };
    (0..count).map(one).collect()
}

/// # Safety
///
/// As `due`, and the two lists of weights must be as long as the others.
/// They are the call's only arrays.
#[allow(clippy::too_many_arguments, reason = "they are those of the C call")]
unsafe fn buffers<'a>(
    state: &ModelState,
    tensors: In<usize>,
    weights: In<InOut<'a, c_void>>,
    weight_precisions: In<PacelinePrecision>,
    gradient_precision: PacelinePrecision,
    gradients: In<In<'a, c_void>>,
    lens: In<usize>,
    count: usize,
) -> Result<Vec<(usize, Buffers<'a>)>> {
    const NAME: &str = "a tensor's weights";
    // SAFETY: by this function's contract.
    let (due, weights) = unsafe {
        (
            due(state, tensors, gradient_precision, gradients, lens, count)?,
            weights.slice(count, "weights")?,
        )
    };
    // SAFETY: by this function's contract.
    let given = unsafe { weight_precisions.slice(count, "weight_precisions") }?;
    // A state from a file may be of other types than this program's weights.
    for (Due { tensor, format, .. }, &given) in due.iter().zip(given) {
        let (kept, name) = match format {
            WeightFormat::F32 => (PACELINE_F32, "PACELINE_F32"),
            WeightFormat::F16WithMaster => (PACELINE_F16, "PACELINE_F16"),
            _ => (PACELINE_BF16, "PACELINE_BF16"),
        };
        if given != kept {
            return Err(Failure::argument(
                &format!("the precision of tensor {tensor}"),
                given,
                name,
            ));
        }
    }
    let mut arrays = Arrays::default();
    for (Due { len, format, gradient, .. }, weights) in due.iter().zip(weights) {
        arrays.read(&values::reading(*gradient));
        let size = if *format == WeightFormat::F32 { 4 } else { 2 };
        arrays.write(weights, len.saturating_mul(size), NAME)?;
    }
    arrays.require_apart("weights")?;
    let one = |(Due { tensor, len, format, gradient }, weights): (Due<'a>, &InOut<'a, c_void>)| {
        // SAFETY: `format` is the precision that the caller gave, and `len` its length. The
        // arrays are apart, and each is taken here once.
        let weights = unsafe {
            match format {
                WeightFormat::F32 => ValuesMut::F32(weights.entry(len, NAME)?),
                WeightFormat::F16WithMaster => ValuesMut::F16(weights.entry(len, NAME)?),
                _ => ValuesMut::Bf16(weights.entry(len, NAME)?),
            }
        };
        Ok((tensor, Buffers::new(weights, gradient)))
    };
    due.into_iter().zip(weights).map(one).collect()
}

/// Steps `count` tensors together, all or nothing; the others sit out. `tensors` has their numbers,
/// and `weights`, `weight_precisions`, `gradients` and `lens` an entry for each.
/// `gradient_precision` is that of the gradients. No weights may overlap another array. `flags` is
/// 0 or `PACELINE_STEP_UNGUARDED`. `norm`, which may be null, gets the norm of all the gradients
/// before clipping.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_step(
    mut state: InOut<PacelineModelState>,
    tensors: In<usize>,
    weights: In<InOut<c_void>>,
    weight_precisions: In<PacelinePrecision>,
    gradient_precision: PacelinePrecision,
    gradients: In<In<c_void>>,
    lens: In<usize>,
    count: usize,
    flags: u32,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let (state, norm) = (&mut state.get("state")?.0, norm.optional("norm")?);
        // SAFETY: all of these are as the caller gave them.
        let buffers = unsafe {
            buffers(
                state,
                tensors,
                weights,
                weight_precisions,
                gradient_precision,
                gradients,
                lens,
                count,
            )
        }?;
        state.set_guarded(is_guarded(flags)?);
        norm.set(state.step(buffers)?);
        Ok(())
    })
}

/// The first half of a step: gives the sum of the gradients' squares, before any scale.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_measure(
    state: In<PacelineModelState>,
    tensors: In<usize>,
    gradient_precision: PacelinePrecision,
    gradients: In<In<c_void>>,
    lens: In<usize>,
    count: usize,
    squares: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let (state, squares) = (&state.get("state")?.0, squares.required("squares")?);
        // SAFETY: all of these are as the caller gave them.
        let mut due = unsafe { due(state, tensors, gradient_precision, gradients, lens, count) }?;
        // The order in which a step adds them.
        due.sort_by_key(|it| it.tensor);
        let each = state.measure(due.iter().map(|it| (it.tensor, it.gradient)))?;
        squares.set(each.iter().fold(0.0, |sum, it| sum + it));
        Ok(())
    })
}

/// The second half of a step. `squares` is what `paceline_model_state_measure` gave, to which a
/// sharded model adds that of the other ranks.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_apply(
    mut state: InOut<PacelineModelState>,
    tensors: In<usize>,
    weights: In<InOut<c_void>>,
    weight_precisions: In<PacelinePrecision>,
    gradient_precision: PacelinePrecision,
    gradients: In<In<c_void>>,
    lens: In<usize>,
    count: usize,
    squares: f64,
    flags: u32,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let (state, norm) = (&mut state.get("state")?.0, norm.optional("norm")?);
        // SAFETY: all of these are as the caller gave them.
        let buffers = unsafe {
            buffers(
                state,
                tensors,
                weights,
                weight_precisions,
                gradient_precision,
                gradients,
                lens,
                count,
            )
        }?;
        state.set_guarded(is_guarded(flags)?);
        norm.set(state.apply(buffers, squares)?);
        Ok(())
    })
}
