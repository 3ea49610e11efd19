//! The settings that an optimizer is made from.

use candle_nn::ParamsAdamW;
use paceline::optim::{Adagrad, Adam, AdamW, Lion, NAdam, Optimizer, RAdam, RmsProp, Sgd};

/// An update rule with its settings: any of [`paceline::optim`], or candle's [`ParamsAdamW`].
pub trait Rule: Sealed {}

// Public but unnameable, so that only this crate implements `Rule`.
pub trait Sealed {
    fn into_optimizer(self) -> Optimizer;
}

impl Rule for ParamsAdamW {}

impl Sealed for ParamsAdamW {
    fn into_optimizer(self) -> Optimizer {
        let Self { lr, beta1, beta2, eps, weight_decay } = self;
        AdamW::new(lr).betas(beta1, beta2).eps(eps).weight_decay(weight_decay).into()
    }
}

macro_rules! own_rules {
    ($($rule:ty),*) => {$(
        impl Rule for $rule {}

        impl Sealed for $rule {
            fn into_optimizer(self) -> Optimizer {
                self.into()
            }
        }
    )*};
}

own_rules!(Optimizer, Sgd, Adam, AdamW, Adagrad, NAdam, RAdam, RmsProp, Lion);
