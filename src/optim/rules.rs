//! Each update rule as users write it: a rate, and then the settings that differ from PyTorch's.

use super::format::MomentFormat;
use super::optimizer::{Optimizer, UpdateRule};
use crate::error::{Error, Result};

/// Defines a rule with the settings that all rules have, and `fields` of its own.
macro_rules! rule {
    (
        $(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = $default:expr),* $(,)? }
        $(#[$decay_doc:meta])* weight_decay = $decay:literal;
        $($rule:tt)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use]
        pub struct $name {
            /// All but the rule.
            common: Optimizer,
            $($field: $type),*
        }

        impl $name {
            /// The rule at the learning rate `rate`.
            pub fn new(rate: f64) -> Self {
                let common = Optimizer { rate, weight_decay: $decay, ..Optimizer::default() };
                Self { common, $($field: $default),* }
            }

            $(#[$decay_doc])*
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self { common: self.common.with_weight_decay(weight_decay), ..self }
            }

            /// Climbs the gradient instead of descending it. Default off.
            pub fn maximize(self, maximize: bool) -> Self {
                Self { common: self.common.with_maximize(maximize), ..self }
            }

            /// How the moments are stored. Default [`MomentFormat::F32`].
            pub fn moment_format(self, format: MomentFormat) -> Self {
                Self { common: self.common.with_moment_format(format), ..self }
            }

            /// Also keeps an exponential moving average of the weights, of which each step keeps
            /// the share `decay`. Default none.
            pub fn average_decay(self, decay: impl Into<Option<f64>>) -> Self {
                Self { common: self.common.with_average_decay(decay), ..self }
            }
        }

        impl From<$name> for Optimizer {
            fn from($name { common, $($field),* }: $name) -> Self {
                Self { rule: $($rule)*, ..common }
            }
        }

        /// To change one setting of a saved optimizer. It is an error if that is another rule.
        impl TryFrom<Optimizer> for $name {
            type Error = Error;

            fn try_from(optimizer: Optimizer) -> Result<Self> {
                let $($rule)* = optimizer.rule else {
                    return Err(Error::setting("the rule", optimizer.rule, stringify!($name)));
                };
                let common = Optimizer { rule: Optimizer::default().rule, ..optimizer };
                Ok(Self { common, $($field),* })
            }
        }
    };
}

/// Defines methods that each set the field of their name.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}

/// Defines the settings that the rules of Adam's kind share.
macro_rules! betas_and_eps {
    () => {
        /// The decay of the means of the gradient and of its square. Default 0.9 and 0.999.
        pub fn betas(self, beta1: f64, beta2: f64) -> Self {
            Self { beta1, beta2, ..self }
        }

        settings! {
            /// Added to the denominator. Default 1e-8.
            eps: f64;
        }
    };
}

rule! {
    /// Stochastic gradient descent, as `torch.optim.SGD`.
    Sgd { momentum: f64 = 0.0, dampening: f64 = 0.0, nesterov: bool = false }
    /// Adds this multiple of the weights to the gradient. Default 0.
    weight_decay = 0.0;
    UpdateRule::Sgd { momentum, dampening, nesterov }
}

impl Sgd {
    settings! {
        /// The share of the velocity that each step keeps, from 0 (the default) to 1.
        momentum: f64;
        /// The share of each gradient, after the first, that the velocity leaves out. Default 0.
        dampening: f64;
        /// Nesterov's look-ahead. It needs momentum, and no dampening.
        nesterov: bool;
    }
}

rule! {
    /// Adam, as `torch.optim.Adam`.
    Adam { beta1: f64 = 0.9, beta2: f64 = 0.999, eps: f64 = 1e-8, amsgrad: bool = false }
    /// Adds this multiple of the weights to the gradient. Default 0.
    weight_decay = 0.0;
    UpdateRule::Adam { beta1, beta2, eps, decoupled: false, amsgrad }
}

impl Adam {
    betas_and_eps!();
    settings! {
        /// AMSGrad: divides by the largest mean square so far, which is a third moment.
        amsgrad: bool;
    }
}

rule! {
    /// Adam with decoupled weight decay, as `torch.optim.AdamW`.
    AdamW { beta1: f64 = 0.9, beta2: f64 = 0.999, eps: f64 = 1e-8, amsgrad: bool = false }
    /// Each step shrinks the weights by this times the learning rate. Default 0.01.
    weight_decay = 0.01;
    UpdateRule::Adam { beta1, beta2, eps, decoupled: true, amsgrad }
}

impl AdamW {
    betas_and_eps!();
    settings! {
        /// AMSGrad: divides by the largest mean square so far, which is a third moment.
        amsgrad: bool;
    }
}

rule! {
    /// Adam with Nesterov's momentum, as `torch.optim.NAdam`.
    NAdam {
        beta1: f64 = 0.9,
        beta2: f64 = 0.999,
        eps: f64 = 1e-8,
        momentum_decay: f64 = 4e-3,
        decoupled_weight_decay: bool = false,
    }
    /// Adds this multiple of the weights to the gradient, unless it is decoupled. Default 0.
    weight_decay = 0.0;
    UpdateRule::NAdam { beta1, beta2, eps, momentum_decay, decoupled: decoupled_weight_decay }
}

impl NAdam {
    betas_and_eps!();
    settings! {
        /// How quickly the momentum rises from half of `beta1` to all of it. Default 0.004.
        momentum_decay: f64;
        /// Decays the weights as [`AdamW`] does. Default off.
        decoupled_weight_decay: bool;
    }
}

rule! {
    /// Rectified Adam, as `torch.optim.RAdam`.
    RAdam {
        beta1: f64 = 0.9,
        beta2: f64 = 0.999,
        eps: f64 = 1e-8,
        decoupled_weight_decay: bool = false,
    }
    /// Adds this multiple of the weights to the gradient, unless it is decoupled. Default 0.
    weight_decay = 0.0;
    UpdateRule::RAdam { beta1, beta2, eps, decoupled: decoupled_weight_decay }
}

impl RAdam {
    betas_and_eps!();
    settings! {
        /// Decays the weights as [`AdamW`] does. Default off.
        decoupled_weight_decay: bool;
    }
}

rule! {
    /// Adagrad, as `torch.optim.Adagrad`.
    Adagrad { eps: f64 = 1e-10, rate_decay: f64 = 0.0, initial_sum: f64 = 0.0 }
    /// Adds this multiple of the weights to the gradient. Default 0.
    weight_decay = 0.0;
    UpdateRule::Adagrad { eps, rate_decay, initial_sum }
}

impl Adagrad {
    settings! {
        /// Added to the denominator. Default 1e-10.
        eps: f64;
        /// Divides the rate by 1 plus this times the steps taken: PyTorch's `lr_decay`. Default 0.
        rate_decay: f64;
        /// What the sum of squares starts at: PyTorch's `initial_accumulator_value`. Default 0.
        initial_sum: f64;
    }
}

rule! {
    /// RMSprop, as `torch.optim.RMSprop`.
    RmsProp { alpha: f64 = 0.99, eps: f64 = 1e-8, momentum: f64 = 0.0, centered: bool = false }
    /// Adds this multiple of the weights to the gradient. Default 0.
    weight_decay = 0.0;
    UpdateRule::RmsProp { alpha, eps, momentum, centered }
}

impl RmsProp {
    settings! {
        /// The decay of the mean square, from 0 to 1. Default 0.99.
        alpha: f64;
        /// Added to the denominator. Default 1e-8.
        eps: f64;
        /// The share of the velocity that each step keeps, from 0 (the default) to 1.
        momentum: f64;
        /// Divides by the gradient's standard deviation, and not by its root mean square.
        centered: bool;
    }
}

rule! {
    /// Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen and others, 2023). Each
    /// weight moves by the whole rate, so it wants a tenth to a third of AdamW's.
    Lion { beta1: f64 = 0.9, beta2: f64 = 0.99 }
    /// Each step shrinks the weights by this times the learning rate. Default 0.
    weight_decay = 0.0;
    UpdateRule::Lion { beta1, beta2 }
}

impl Lion {
    /// The mean's share in a step's direction, and its decay. Default 0.9 and 0.99.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { beta1, beta2, ..self }
    }
}
