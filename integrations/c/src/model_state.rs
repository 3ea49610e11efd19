//! The optimizer state of a whole model whose weights the caller owns: its tensors and settings.

use std::ffi::{c_char, c_void};

use paceline::optim::{ModelState, WeightFormat};

use crate::field::PacelineField;
use crate::optimizer::{self, PacelineClip, PacelineRule, optimizer};
use crate::pointer::{In, InOut, Out, Owned, Taken};
use crate::state::wrong_len;
use crate::status::{Failure, PACELINE_ERROR_NOT_FOUND, PacelineStatus, Result, guard};
use crate::values::{self, PACELINE_BF16, PACELINE_F16, PACELINE_F32, PacelinePrecision};

/// The moments, step counts and settings of a model whose weights you own, for one thread at a
/// time. Groups and tensors are numbered from 0 in the order that they are added.
pub struct PacelineModelState(pub(crate) ModelState);

/// Copies `values` into the caller's room for `len` floats.
///
/// # Safety
///
/// `len` must be the length that the caller gave for `to`, which is the call's only array.
unsafe fn copy_out(values: &[f32], to: Out<c_void>, len: usize) -> Result {
    if len != values.len() {
        return Err(wrong_len(len, values.len()));
    }
    // SAFETY: by this function's contract, and the header says that the room is for floats.
    unsafe {
        to.fill(len, "values", &mut Taken::default(), |room| {
            room.copy_from_slice(values);
            Ok(())
        })
    }
}

/// Makes a state with no groups and no tensors.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_new(state: Out<*mut PacelineModelState>) -> PacelineStatus {
    guard(|| state.make("state", || Ok(PacelineModelState(ModelState::new()))))
}

/// Adds a group of tensors that share a rule. `fields` are its settings. `group`, which may be
/// null, gets its number.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_add_group(
    mut state: InOut<PacelineModelState>,
    rule: PacelineRule,
    rate: f64,
    fields: In<PacelineField>,
    count: usize,
    group: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        group
            .optional("group")?
            .set(state.get("state")?.0.add_group(optimizer(rule, rate, fields)?)?);
        Ok(())
    })
}

/// Replaces every setting of a group. The rule must keep the same moments, which are converted if
/// their bits change.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_group(
    mut state: InOut<PacelineModelState>,
    group: usize,
    rule: PacelineRule,
    rate: f64,
    fields: In<PacelineField>,
    count: usize,
) -> PacelineStatus {
    guard(|| {
        // SAFETY: `count` is the length of `fields`.
        let fields = unsafe { fields.slice(count, "fields") }?;
        Ok(state.get("state")?.0.set_group(group, optimizer(rule, rate, fields)?)?)
    })
}

/// Sets the learning rate of a group.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_learning_rate(
    mut state: InOut<PacelineModelState>,
    group: usize,
    rate: f64,
) -> PacelineStatus {
    guard(|| {
        let state = &mut state.get("state")?.0;
        let unknown = || Failure::argument("group", group, "the number of one");
        let optimizer = state.groups().get(group).ok_or_else(unknown)?.with_learning_rate(rate);
        Ok(state.set_group(group, optimizer)?)
    })
}

/// Adds a tensor of `len` weights in `precision` to a group. Half-precision weights lose no small
/// update: the state keeps the rest of their bits. `tensor`, which may be null, gets its number.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_add_tensor(
    mut state: InOut<PacelineModelState>,
    name: In<c_char>,
    precision: PacelinePrecision,
    len: usize,
    group: usize,
    tensor: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        let format = match precision {
            PACELINE_F32 => WeightFormat::F32,
            PACELINE_BF16 => WeightFormat::Bf16,
            PACELINE_F16 => WeightFormat::F16WithMaster,
            _ => return Err(values::unknown(precision)),
        };
        let (state, tensor) = (&mut state.get("state")?.0, tensor.optional("tensor")?);
        tensor.set(state.add_tensor(name.text("name")?, len, format, group)?);
        Ok(())
    })
}

/// Gives the number of the tensor with this name.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_index(
    state: In<PacelineModelState>,
    name: In<c_char>,
    tensor: Out<usize>,
) -> PacelineStatus {
    guard(|| {
        tensor.required("tensor")?.set(state.get("state")?.0.index(name.text("name")?)?);
        Ok(())
    })
}

/// Clips the gradients of every later step.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_clip(
    mut state: InOut<PacelineModelState>,
    clip: PacelineClip,
    limit: f64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_clip(optimizer::clip(clip, limit)?)?))
}

/// Multiplies every later gradient by `scale`, before clipping.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_gradient_scale(
    mut state: InOut<PacelineModelState>,
    scale: f64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_gradient_scale(scale)?))
}

/// Gives the steps that a tensor has taken.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_steps(
    state: In<PacelineModelState>,
    tensor: usize,
    steps: Out<u64>,
) -> PacelineStatus {
    guard(|| {
        steps.required("steps")?.set(state.get("state")?.0.steps(tensor)?);
        Ok(())
    })
}

/// Sets the steps that a tensor has taken, which its bias corrections go by.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_steps(
    mut state: InOut<PacelineModelState>,
    tensor: usize,
    steps: u64,
) -> PacelineStatus {
    guard(|| Ok(state.get("state")?.0.set_steps(tensor, steps)?))
}

/// Copies one moment of a tensor into `values`, as `len` floats. Adam's are 0 for the mean and 1
/// for the mean square.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_moment(
    state: In<PacelineModelState>,
    tensor: usize,
    moment: usize,
    values: Out<c_void>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        let moments = state.get("state")?.0.moments(tensor)?;
        let unknown =
            || Failure::argument("moment", moment, "the number of one that the rule keeps");
        // SAFETY: `len` is the length of `values`.
        unsafe { copy_out(moments.get(moment).ok_or_else(unknown)?, values, len) }
    })
}

/// Sets all `count` moments of a tensor, from `len` floats each at any address.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_set_moments(
    mut state: InOut<PacelineModelState>,
    tensor: usize,
    moments: In<In<f32>>,
    count: usize,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        let state = &mut state.get("state")?.0;
        if let Some(info) = state.tensors().nth(tensor).filter(|it| it.len != len) {
            return Err(wrong_len(len, info.len));
        }
        // SAFETY: `count` is the length of `moments`.
        let moments = unsafe { moments.slice(count, "moments") }?.iter();
        // SAFETY: `len` is the length of each.
        let moments = moments.map(|moment| unsafe { moment.unaligned(len, "a moment") });
        Ok(state.set_moments(tensor, &moments.collect::<Result<Vec<_>>>()?)?)
    })
}

/// Copies the moving average of a tensor's weights into `values`, as `len` floats. There is none
/// until it has taken a step with `PACELINE_AVERAGE_DECAY`.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_averaged_weights(
    state: In<PacelineModelState>,
    tensor: usize,
    values: Out<c_void>,
    len: usize,
) -> PacelineStatus {
    guard(|| {
        let average = state.get("state")?.0.averaged_weights(tensor)?;
        let none = || Failure::new(PACELINE_ERROR_NOT_FOUND, "the tensor has no averaged weights");
        // SAFETY: `len` is the length of `values`.
        unsafe { copy_out(average.ok_or_else(none)?, values, len) }
    })
}

/// Frees a model's state.
#[unsafe(no_mangle)]
pub extern "C" fn paceline_model_state_free(state: Owned<PacelineModelState>) {
    state.free();
}
