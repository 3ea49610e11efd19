//! Update rules and clips, for stores and states alike.

use paceline::optim::{
    Adagrad, Adam, AdamW, Clip, Lion, MomentFormat, NAdam, Optimizer, RAdam, RmsProp, Sgd,
};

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
/// Adam with Nesterov's momentum.
pub const PACELINE_NADAM: PacelineRule = 15;
/// Rectified Adam.
pub const PACELINE_RADAM: PacelineRule = 16;
/// RMSprop.
pub const PACELINE_RMSPROP: PacelineRule = 17;
/// Lion, which PyTorch lacks. Its betas default to 0.9 and 0.99.
pub const PACELINE_LION: PacelineRule = 18;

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
/// A setting of SGD and RMSprop.
pub const PACELINE_MOMENTUM: PacelineKey = 101;
/// A setting of SGD.
pub const PACELINE_DAMPENING: PacelineKey = 102;
/// A setting of SGD: 0 or 1.
pub const PACELINE_NESTEROV: PacelineKey = 103;
/// A setting of the Adams and Lion.
pub const PACELINE_BETA1: PacelineKey = 104;
/// A setting of the Adams and Lion.
pub const PACELINE_BETA2: PacelineKey = 105;
/// A setting of the Adams, Adagrad and RMSprop.
pub const PACELINE_EPS: PacelineKey = 106;
/// A setting of every rule: 0 or 1.
pub const PACELINE_MAXIMIZE: PacelineKey = 107;
/// A setting of every rule: the bits of each moment, 32 (the default), 16 or 8.
pub const PACELINE_MOMENT_BITS: PacelineKey = 108;
/// A setting of every rule: keeps a moving average of the weights, with this decay.
pub const PACELINE_AVERAGE_DECAY: PacelineKey = 109;
/// A setting of Adam and AdamW: 0 or 1.
pub const PACELINE_AMSGRAD: PacelineKey = 110;
/// A setting of NAdam and RAdam: 0 or 1.
pub const PACELINE_DECOUPLED_WEIGHT_DECAY: PacelineKey = 111;
/// A setting of NAdam.
pub const PACELINE_MOMENTUM_DECAY: PacelineKey = 112;
/// A setting of RMSprop.
pub const PACELINE_ALPHA: PacelineKey = 113;
/// A setting of RMSprop: 0 or 1.
pub const PACELINE_CENTERED: PacelineKey = 114;
/// A setting of Adagrad: PyTorch's `lr_decay`.
pub const PACELINE_RATE_DECAY: PacelineKey = 115;
/// A setting of Adagrad: PyTorch's `initial_accumulator_value`.
pub const PACELINE_INITIAL_SUM: PacelineKey = 116;

pub(crate) fn optimizer(
    rule: PacelineRule,
    rate: f64,
    fields: &[PacelineField],
) -> Result<Optimizer> {
    // The rules have methods of the same names, and no trait in common.
    macro_rules! rule {
        ($rule:ident, $owner:literal: $($key:ident $number:ident),*; $($switch:ident $flag:ident),*
         $(; $betas:ident)?) => {
            fold($rule::new(rate), fields, |rule, field| {
                Ok(match field.key {
                    PACELINE_WEIGHT_DECAY => rule.weight_decay(field.value),
                    PACELINE_MAXIMIZE => rule.maximize(field.flag("PACELINE_MAXIMIZE")?),
                    PACELINE_MOMENT_BITS => rule.moment_format(moment_format(field.value)?),
                    PACELINE_AVERAGE_DECAY => rule.average_decay(field.value),
                    $($key => rule.$number(field.value),)*
                    $($switch => rule.$flag(field.flag(stringify!($switch))?),)*
                    $(key @ (PACELINE_BETA1 | PACELINE_BETA2) => {
                        let (beta1, beta2) = Optimizer::from(rule).betas().unwrap_or_default();
                        match key {
                            PACELINE_BETA1 => rule.$betas(field.value, beta2),
                            _ => rule.$betas(beta1, field.value),
                        }
                    })?
                    key => return Err(unknown(key, concat!($owner, "'s settings"))),
                })
            })
            .map(Into::into)
        };
    }
    match rule {
        PACELINE_SGD => rule!(
            Sgd, "SGD": PACELINE_MOMENTUM momentum, PACELINE_DAMPENING dampening;
            PACELINE_NESTEROV nesterov
        ),
        PACELINE_ADAM => rule!(Adam, "Adam": PACELINE_EPS eps; PACELINE_AMSGRAD amsgrad; betas),
        PACELINE_ADAMW => rule!(AdamW, "Adam": PACELINE_EPS eps; PACELINE_AMSGRAD amsgrad; betas),
        PACELINE_ADAGRAD => rule!(
            Adagrad, "Adagrad": PACELINE_EPS eps, PACELINE_RATE_DECAY rate_decay,
            PACELINE_INITIAL_SUM initial_sum;
        ),
        PACELINE_NADAM => rule!(
            NAdam, "NAdam": PACELINE_EPS eps, PACELINE_MOMENTUM_DECAY momentum_decay;
            PACELINE_DECOUPLED_WEIGHT_DECAY decoupled_weight_decay; betas
        ),
        PACELINE_RADAM => rule!(
            RAdam, "RAdam": PACELINE_EPS eps;
            PACELINE_DECOUPLED_WEIGHT_DECAY decoupled_weight_decay; betas
        ),
        PACELINE_RMSPROP => rule!(
            RmsProp, "RMSprop": PACELINE_EPS eps, PACELINE_ALPHA alpha, PACELINE_MOMENTUM momentum;
            PACELINE_CENTERED centered
        ),
        PACELINE_LION => rule!(Lion, "Lion": ; ; betas),
        _ => Err(Failure::argument("rule", rule, "a PacelineRule")),
    }
}

fn moment_format(bits: f64) -> Result<MomentFormat> {
    match bits {
        32.0 => Ok(MomentFormat::F32),
        16.0 => Ok(MomentFormat::Bits16),
        8.0 => Ok(MomentFormat::Bits8),
        _ => Err(Failure::argument("PACELINE_MOMENT_BITS", bits, "32, 16 or 8")),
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
