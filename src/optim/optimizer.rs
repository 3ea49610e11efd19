//! The update rules and their settings.

use crate::error::{Error, Result, require};
use crate::simd::{MAX_LANES, STAGGERED};

/// Any update rule with its settings: [`Sgd`], [`Adam`], [`AdamW`] or [`Adagrad`], by `into()`.
///
/// The default is SGD at a rate of 0.01 with momentum 0.9.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub(crate) rule: Rule,
    pub(crate) rate: f64,
    pub(crate) weight_decay: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rule {
    Sgd { momentum: f64, dampening: f64, nesterov: bool },
    Adam { beta1: f64, beta2: f64, eps: f64, decoupled: bool },
    Adagrad { eps: f64 },
}

impl Default for Optimizer {
    fn default() -> Self {
        Sgd::new(0.01).momentum(0.9).into()
    }
}

impl Optimizer {
    /// The learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.rate
    }

    /// The weight decay.
    pub fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    /// The betas, if the rule has any.
    pub fn betas(&self) -> Option<(f64, f64)> {
        { self.rule }.betas_mut().map(|(beta1, beta2)| (*beta1, *beta2))
    }

    /// What is added to the denominator, if the rule has one.
    pub fn eps(&self) -> Option<f64> {
        { self.rule }.eps_mut().copied()
    }

    /// The momentum, if the rule has such a setting.
    pub fn momentum(&self) -> Option<f64> {
        { self.rule }.momentum_mut().copied()
    }

    /// The same with another learning rate. Like every setting, it is checked where it is used.
    #[must_use]
    pub fn with_learning_rate(self, rate: f64) -> Self {
        Self { rate, ..self }
    }

    /// The same with another weight decay.
    #[must_use]
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The same with other betas, or an error if the rule has none.
    pub fn with_betas(mut self, beta1: f64, beta2: f64) -> Result<Self> {
        let betas = self.rule.betas_mut().ok_or_else(|| lacking("betas", (beta1, beta2)))?;
        (*betas.0, *betas.1) = (beta1, beta2);
        Ok(self)
    }

    /// The same with another `eps`, or an error if the rule has none.
    pub fn with_eps(mut self, eps: f64) -> Result<Self> {
        *self.rule.eps_mut().ok_or_else(|| lacking("eps", eps))? = eps;
        Ok(self)
    }

    /// The same with another momentum, or an error if the rule has no such setting.
    pub fn with_momentum(mut self, momentum: f64) -> Result<Self> {
        *self.rule.momentum_mut().ok_or_else(|| lacking("momentum", momentum))? = momentum;
        Ok(self)
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_rate(self.rate)?;
        check_magnitude("weight_decay", self.weight_decay)?;
        match self.rule {
            Rule::Sgd { momentum, dampening, nesterov } => {
                for (name, value) in [("momentum", momentum), ("dampening", dampening)] {
                    require((0.0..=1.0).contains(&value), name, value, "a number from 0 to 1")?;
                }
                let valid = !nesterov || (momentum > 0.0 && dampening == 0.0);
                require(valid, "nesterov", true, "momentum above 0 and no dampening with it")
            }
            Rule::Adam { beta1, beta2, eps, .. } => {
                let valid = [beta1, beta2].iter().all(|beta| (0.0..1.0).contains(beta));
                require(valid, "betas", (beta1, beta2), "each at least 0 and below 1")?;
                check_magnitude("eps", eps)
            }
            Rule::Adagrad { eps } => check_magnitude("eps", eps),
        }
    }

    /// How many moments the rule keeps for each weight.
    pub(crate) fn moments(&self) -> usize {
        match self.rule {
            Rule::Sgd { momentum, .. } => usize::from(momentum != 0.0),
            Rule::Adam { .. } => 2,
            Rule::Adagrad { .. } => 1,
        }
    }

    /// The length of the buffer that holds the moments of `len` weights. The first moment is at
    /// its start and a second at its end, and the gap between them keeps that one aligned,
    /// and staggered like a buffer of its own.
    pub(crate) fn moments_len(&self, len: usize) -> usize {
        let padded = len.checked_next_multiple_of(MAX_LANES).unwrap_or(usize::MAX);
        let stagger = if len < STAGGERED { 0 } else { 21 * MAX_LANES };
        [0, len, padded.saturating_add(len).saturating_add(stagger)][self.moments()]
    }

    /// The moments within such a buffer. One that the rule does not keep is empty.
    #[inline]
    pub(crate) fn split(moments: &[f32], len: usize) -> [&[f32]; 2] {
        let (first, rest) = moments.split_at(len.min(moments.len()));
        [first, &rest[rest.len().saturating_sub(len)..]]
    }

    /// `split`, to write.
    #[inline]
    pub(crate) fn split_mut(moments: &mut [f32], len: usize) -> [&mut [f32]; 2] {
        let (first, rest) = moments.split_at_mut(len.min(moments.len()));
        let gap = rest.len().saturating_sub(len);
        [first, &mut rest[gap..]]
    }

    /// Names the meaning of the moments. Rules of one family can take over each other's.
    pub(crate) fn family(&self) -> &'static str {
        match self.rule {
            Rule::Sgd { momentum: 0.0, .. } => "SGD without momentum",
            Rule::Sgd { .. } => "SGD with momentum",
            Rule::Adam { .. } => "Adam or AdamW",
            Rule::Adagrad { .. } => "Adagrad",
        }
    }
}

impl Rule {
    fn betas_mut(&mut self) -> Option<(&mut f64, &mut f64)> {
        if let Self::Adam { beta1, beta2, .. } = self { Some((beta1, beta2)) } else { None }
    }

    fn eps_mut(&mut self) -> Option<&mut f64> {
        if let Self::Adam { eps, .. } | Self::Adagrad { eps } = self { Some(eps) } else { None }
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        if let Self::Sgd { momentum, .. } = self { Some(momentum) } else { None }
    }
}

fn lacking(name: &'static str, value: impl std::fmt::Debug) -> Error {
    Error::setting(name, value, "a rule that has this setting")
}

pub(crate) fn check_rate(rate: f64) -> Result<()> {
    check_magnitude("learning rate", rate)
}

fn check_magnitude(name: &'static str, value: f64) -> Result<()> {
    let valid = (0.0..=f64::from(f32::MAX)).contains(&value);
    require(valid, name, value, "a number of at least 0 that is finite as an f32")
}

/// Stochastic gradient descent, as `torch.optim.SGD`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sgd {
    rate: f64,
    weight_decay: f64,
    momentum: f64,
    dampening: f64,
    nesterov: bool,
}

impl Sgd {
    /// Plain descent at the learning rate `rate`.
    pub fn new(rate: f64) -> Self {
        Self { rate, weight_decay: 0.0, momentum: 0.0, dampening: 0.0, nesterov: false }
    }

    /// The share of the velocity that each step keeps, from 0 (the default) to 1.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The share of each gradient, after the first, that the velocity leaves out. Default 0.
    pub fn dampening(self, dampening: f64) -> Self {
        Self { dampening, ..self }
    }

    /// Nesterov's look-ahead. It needs momentum, and no dampening.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }

    /// Adds this multiple of the weights to the gradient. Default 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl From<Sgd> for Optimizer {
    fn from(Sgd { rate, weight_decay, momentum, dampening, nesterov }: Sgd) -> Self {
        Self { rule: Rule::Sgd { momentum, dampening, nesterov }, rate, weight_decay }
    }
}

macro_rules! adam {
    ($(#[$doc:meta])* $name:ident, $(#[$decay_doc:meta])* $decay:literal, $decoupled:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[must_use]
        pub struct $name {
            rate: f64,
            weight_decay: f64,
            beta1: f64,
            beta2: f64,
            eps: f64,
        }

        impl $name {
            /// The rule at the learning rate `rate`.
            pub fn new(rate: f64) -> Self {
                Self { rate, weight_decay: $decay, beta1: 0.9, beta2: 0.999, eps: 1e-8 }
            }

            /// The decay of the means of the gradient and of its square. Default 0.9 and 0.999.
            pub fn betas(self, beta1: f64, beta2: f64) -> Self {
                Self { beta1, beta2, ..self }
            }

            /// Added to the denominator. Default 1e-8.
            pub fn eps(self, eps: f64) -> Self {
                Self { eps, ..self }
            }

            $(#[$decay_doc])*
            pub fn weight_decay(self, weight_decay: f64) -> Self {
                Self { weight_decay, ..self }
            }
        }

        impl From<$name> for Optimizer {
            fn from($name { rate, weight_decay, beta1, beta2, eps }: $name) -> Self {
                let rule = Rule::Adam { beta1, beta2, eps, decoupled: $decoupled };
                Self { rule, rate, weight_decay }
            }
        }
    };
}

adam! {
    /// Adam, as `torch.optim.Adam`.
    Adam,
    /// Adds this multiple of the weights to the gradient. Default 0.
    0.0, false
}

adam! {
    /// Adam with decoupled weight decay, as `torch.optim.AdamW`.
    AdamW,
    /// Each step shrinks the weights by this times the learning rate. Default 0.01.
    0.01, true
}

/// Adagrad, as `torch.optim.Adagrad`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Adagrad {
    rate: f64,
    weight_decay: f64,
    eps: f64,
}

impl Adagrad {
    /// The rule at the learning rate `rate`.
    pub fn new(rate: f64) -> Self {
        Self { rate, weight_decay: 0.0, eps: 1e-10 }
    }

    /// Added to the denominator. Default 1e-10.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// Adds this multiple of the weights to the gradient. Default 0.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl From<Adagrad> for Optimizer {
    fn from(Adagrad { rate, weight_decay, eps }: Adagrad) -> Self {
        Self { rule: Rule::Adagrad { eps }, rate, weight_decay }
    }
}
