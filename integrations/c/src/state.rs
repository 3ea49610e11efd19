//! The in-place step, on the caller's own weights.

use std::ffi::{c_char, c_void};

use paceline::checkpoint::Checkpoint;
use paceline::optim::State;
use paceline::{Values, ValuesMut};

use crate::field::PacelineField;
use crate::optimizer::{self, PacelineClip, PacelineRule, optimizer};
use crate::pointer::{In, InOut, Out, Owned};
use crate::status::{Failure, PACELINE_ERROR_LENGTH, PacelineStatus, Result, guard};
use crate::values::{self, PacelinePrecision};

/// The moments and step count of one tensor whose weights you own, for one thread at a time.
pub struct PacelineState(pub(crate) State);

/// A flag of a step: make one pass, and check only the lengths. A NaN then ends up in the weights,
/// and the norm is given as NaN.
pub const PACELINE_STEP_UNGUARDED: u32 = 1;

/// The section of a checkpoint that holds a saved state.
pub(crate) const SECTION: &str = "state";

#[inline]
pub(crate) fn is_guarded(flags: u32) -> Result<bool> {
    match flags {
        0 => Ok(true),
        PACELINE_STEP_UNGUARDED => Ok(false),
        _ => Err(Failure::argument("flags", flags, "0 or PACELINE_STEP_UNGUARDED")),
    }
}

/// A closure can carry an attribute only as an argument.
#[inline(always)]
fn inlined<F: FnOnce(Values<'_>) -> Result<f64>>(step: F) -> F {
    step
}

// It comes before any array is formed, since arrays of a wrong length may seem to overlap.
#[inline]
fn check_len(state: &State, len: usize) -> Result {
    if len == state.len() { Ok(()) } else { Err(wrong_len(len, state.len())) }
}

#[cold]
pub(crate) fn wrong_len(len: usize, expected: usize) -> Failure {
    Failure::new(PACELINE_ERROR_LENGTH, format_args!("len is {len}, expected {expected}"))
}

/// Makes the state of `len` weights. `fields` are the rule's settings.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_new(
    rule: PacelineRule,
    rate: f64,
    fields: In<PacelineField>,
    count: usize,
    len: usize,
    state: Out<*mut PacelineState>,
) -> PacelineStatus {
    guard(|| {
        state.make("state", || {
            // SAFETY: `count` is the length of `fields`.
            let fields = unsafe { fields.slice(count, "fields") }?;
            Ok(PacelineState(State::new(optimizer(rule, rate, fields)?, len)?))
        })
    })
}

/// Updates `len` weights from as many values of `gradient`, which must not overlap them. A
/// gradient that is not finite, or would overflow, changes nothing. `flags` is 0 or
/// `PACELINE_STEP_UNGUARDED`. `norm`, which may be null, gets the gradient's norm before clipping.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_step(
    mut state: InOut<PacelineState>,
    weights: InOut<f32>,
    precision: PacelinePrecision,
    gradient: In<c_void>,
    len: usize,
    flags: u32,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let (state, norm) = (&mut state.get("state")?.0, norm.optional("norm")?);
        check_len(state, len)?;
        let step = inlined(
            #[inline(always)]
            |gradient| {
                // SAFETY: `len` is the length of `weights`, and the gradient is the only other array.
                let weights =
                    unsafe { weights.slice(len, "weights", &mut values::reading(gradient)) }?;
                Ok(match is_guarded(flags)? {
                    true => state.step(weights, gradient)?,
                    false => state.step_unguarded(weights, gradient).map(|()| f64::NAN)?,
                })
            },
        );
        // SAFETY: `precision` and `len` are those of `gradient`.
        norm.set(unsafe { values::with(precision, gradient, len, "gradient", step) }?);
        Ok(())
    })
}

/// As `paceline_state_step`, and in the same pass writes the new weights to a third array,
/// `copy`, rounded to `copy_precision`. It may be uninitialised, and lie at any address.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_step_and_copy(
    mut state: InOut<PacelineState>,
    weights: InOut<f32>,
    precision: PacelinePrecision,
    gradient: In<c_void>,
    copy_precision: PacelinePrecision,
    copy: Out<c_void>,
    len: usize,
    flags: u32,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let (state, norm) = (&mut state.get("state")?.0, norm.optional("norm")?);
        check_len(state, len)?;
        let step = inlined(
            #[inline(always)]
            |gradient| {
                let taken = &mut values::reading(gradient);
                // SAFETY: `len` is the length of `weights`, and `taken` knows of the gradient.
                let weights = unsafe { weights.slice(len, "weights", taken) }?;
                let step = |copy: ValuesMut<'_>| {
                    Ok(match is_guarded(flags)? {
                        true => state.step_and_copy(weights, gradient, copy)?,
                        false => state
                            .step_and_copy_unguarded(weights, gradient, copy)
                            .map(|()| f64::NAN)?,
                    })
                };
                // SAFETY: `copy_precision` and `len` are those of `copy`, and `taken` knows of the
                // gradient and the weights.
                unsafe { values::fill(copy_precision, copy, len, "copy", taken, step) }
            },
        );
        // SAFETY: `precision` and `len` are those of `gradient`.
        norm.set(unsafe { values::with(precision, gradient, len, "gradient", step) }?);
        Ok(())
    })
}

/// Gives the L2 norm of a gradient before any scale, to clip across several tensors.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_norm(
    state: In<PacelineState>,
    precision: PacelinePrecision,
    gradient: In<c_void>,
    len: usize,
    norm: Out<f64>,
) -> PacelineStatus {
    guard(|| {
        let state = &state.get("state")?.0;
        check_len(state, len)?;
        // SAFETY: `precision` and `len` are those of `gradient`.
        let gradient = unsafe { values::read(precision, gradient, len, "gradient") }?;
        norm.required("norm")?.set(state.norm(gradient)?);
        Ok(())
    })
}

/// Gives the number of weights that the state is for.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_len(state: In<PacelineState>, len: Out<usize>) -> PacelineStatus {
    guard(|| {
        len.required("len")?.set(state.get("state")?.0.len());
        Ok(())
    })
}

/// Gives the steps taken so far.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_steps(
    state: In<PacelineState>,
    steps: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        steps.required("steps")?.set(state.get("state")?.0.steps());
        Ok(())
    })
}

/// Sets the learning rate of later steps.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_set_learning_rate(
    mut state: InOut<PacelineState>,
    rate: f64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_learning_rate(rate)?))
}

/// Multiplies every later gradient by `scale`, before clipping.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_set_gradient_scale(
    mut state: InOut<PacelineState>,
    scale: f64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_gradient_scale(scale)?))
}

/// Clips every later gradient. Both kinds of norm span this one tensor.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_set_clip(
    mut state: InOut<PacelineState>,
    clip: PacelineClip,
    limit: f64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_clip(optimizer::clip(clip, limit)?)?))
}

/// Saves the moments, step count and settings. The weights are yours to save.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_save(
    state: In<PacelineState>,
    path: In<c_char>,
) -> PacelineStatus {
    guard(|| Ok(Checkpoint::new().state(SECTION, &state.get("state")?.0).save(path.path()?)?))
}

/// Loads what `paceline_state_save` wrote.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_load(
    path: In<c_char>,
    state: Out<*mut PacelineState>,
) -> PacelineStatus {
    guard(|| {
        state.make("state", || {
            Ok(PacelineState(Checkpoint::load(path.path()?)?.take_state(SECTION)?))
        })
    })
}

/// Frees a state.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_state_free(state: Owned<PacelineState>) {
    state.free();
}
