//! Update rules and clips, for stores and states alike.

use paceline::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Sgd};

use crate::field::{PacelineField, PacelineKey, fold, unknown};
use crate::status::{Failure, Result};

/// An update rule. Each has the settings and defaults of its namesake in PyTorch.
pub type PacelineRule = i32;

/// Stochastic gradient descent.
pub const PACELINE_SGD: PacelineRule = 11;
/// Adam.
pub const PACELINE_ADAM: PacelineRule = 12;
/// Adam with decoupled weight decay.
pub const PACELINE_ADAMW: PacelineRule = 13;
/// Adagrad.
pub const PACELINE_ADAGRAD: PacelineRule = 14;

/// A limit on gradients.
pub type PacelineClip = i32;

/// None. The limit is ignored.
pub const PACELINE_CLIP_NONE: PacelineClip = 20;
/// On the L2 norm of all gradients of a push together.
pub const PACELINE_CLIP_GLOBAL_NORM: PacelineClip = 21;
/// On the L2 norm of each tensor's gradient.
pub const PACELINE_CLIP_TENSOR_NORM: PacelineClip = 22;
/// On each value.
pub const PACELINE_CLIP_VALUE: PacelineClip = 23;

/// A setting of every rule.
pub const PACELINE_WEIGHT_DECAY: PacelineKey = 100;
/// A setting of SGD.
pub const PACELINE_MOMENTUM: PacelineKey = 101;
/// A setting of SGD.
pub const PACELINE_DAMPENING: PacelineKey = 102;
/// A setting of SGD: 0 or 1.
pub const PACELINE_NESTEROV: PacelineKey = 103;
/// A setting of Adam and AdamW.
pub const PACELINE_BETA1: PacelineKey = 104;
/// A setting of Adam and AdamW.
pub const PACELINE_BETA2: PacelineKey = 105;
/// A setting of Adam, AdamW and Adagrad.
pub const PACELINE_EPS: PacelineKey = 106;

pub(crate) fn optimizer(
    rule: PacelineRule,
    rate: f64,
    fields: &[PacelineField],
) -> Result<Optimizer> {
    // The two have the same methods and no trait in common.
    macro_rules! adam {
        ($rule:ident) => {{
            let [mut beta1, mut beta2] = [0.9, 0.999];
            let rule = fold($rule::new(rate), fields, |rule, field| {
                match field.key {
                    PACELINE_WEIGHT_DECAY => return Ok(rule.weight_decay(field.value)),
                    PACELINE_EPS => return Ok(rule.eps(field.value)),
                    PACELINE_BETA1 => beta1 = field.value,
                    PACELINE_BETA2 => beta2 = field.value,
                    key => return Err(unknown(key, "Adam's settings")),
                }
                Ok(rule)
            })?;
            Ok(rule.betas(beta1, beta2).into())
        }};
    }
    match rule {
        PACELINE_SGD => fold(Sgd::new(rate), fields, |rule, field| match field.key {
            PACELINE_WEIGHT_DECAY => Ok(rule.weight_decay(field.value)),
            PACELINE_MOMENTUM => Ok(rule.momentum(field.value)),
            PACELINE_DAMPENING => Ok(rule.dampening(field.value)),
            PACELINE_NESTEROV => Ok(rule.nesterov(field.flag("PACELINE_NESTEROV")?)),
            key => Err(unknown(key, "SGD's settings")),
        })
        .map(Into::into),
        PACELINE_ADAM => adam!(Adam),
        PACELINE_ADAMW => adam!(AdamW),
        PACELINE_ADAGRAD => fold(Adagrad::new(rate), fields, |rule, field| match field.key {
            PACELINE_WEIGHT_DECAY => Ok(rule.weight_decay(field.value)),
            PACELINE_EPS => Ok(rule.eps(field.value)),
            key => Err(unknown(key, "Adagrad's settings")),
        })
        .map(Into::into),
        _ => Err(Failure::argument("rule", rule, "a PacelineRule")),
    }
}

pub(crate) fn clip(clip: PacelineClip, limit: f64) -> Result<Option<Clip>> {
    match clip {
        PACELINE_CLIP_NONE => Ok(None),
        PACELINE_CLIP_GLOBAL_NORM => Ok(Some(Clip::GlobalNorm(limit))),
        PACELINE_CLIP_TENSOR_NORM => Ok(Some(Clip::TensorNorm(limit))),
        PACELINE_CLIP_VALUE => Ok(Some(Clip::Value(limit))),
        _ => Err(Failure::argument("clip", clip, "a PacelineClip")),
    }
}
