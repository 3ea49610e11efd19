//! An update rule with its settings, as one value.

use super::format::MomentFormat;
use crate::error::{Error, Result, require};

/// Any update rule with its settings: [`Sgd`](super::Sgd), [`AdamW`](super::AdamW) or another of
/// this module, by `into()`.
///
/// The default is SGD at a rate of 0.01 with momentum 0.9.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Optimizer {
    pub(crate) rule: UpdateRule,
    pub(crate) rate: f64,
    pub(crate) weight_decay: f64,
    pub(crate) maximize: bool,
    pub(crate) moment_format: MomentFormat,
    pub(crate) average_decay: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UpdateRule {
    Sgd { momentum: f64, dampening: f64, nesterov: bool },
    Adam { beta1: f64, beta2: f64, eps: f64, decoupled: bool, amsgrad: bool },
    NAdam { beta1: f64, beta2: f64, eps: f64, momentum_decay: f64, decoupled: bool },
    RAdam { beta1: f64, beta2: f64, eps: f64, decoupled: bool },
    Adagrad { eps: f64, rate_decay: f64, initial_sum: f64 },
    RmsProp { alpha: f64, eps: f64, momentum: f64, centered: bool },
    Lion { beta1: f64, beta2: f64 },
}

impl Default for Optimizer {
    fn default() -> Self {
        Self {
            rule: UpdateRule::Sgd { momentum: 0.9, dampening: 0.0, nesterov: false },
            rate: 0.01,
            weight_decay: 0.0,
            maximize: false,
            moment_format: MomentFormat::F32,
            average_decay: None,
        }
    }
}

/// The rule and its settings on one line, for a log. Switches that are off are left out.
impl std::fmt::Display for Optimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match self.rule {
            UpdateRule::Adam { decoupled: true, amsgrad: true, .. } => "AdamW with AMSGrad",
            UpdateRule::Adam { decoupled: true, .. } => "AdamW",
            UpdateRule::Adam { amsgrad: false, .. } => "Adam",
            UpdateRule::Sgd { nesterov: true, .. } => "SGD with Nesterov momentum",
            UpdateRule::NAdam { decoupled: true, .. } => "NAdam with decoupled decay",
            UpdateRule::RAdam { decoupled: true, .. } => "RAdam with decoupled decay",
            _ => self.family(),
        };
        write!(f, "{name}, learning rate {}, weight decay {}", self.rate, self.weight_decay)?;
        self.betas().iter().try_for_each(|betas| write!(f, ", betas {betas:?}"))?;
        let own = match self.rule {
            UpdateRule::Sgd { dampening, .. } => &[("dampening", dampening)][..],
            UpdateRule::NAdam { momentum_decay, .. } => &[("momentum decay", momentum_decay)],
            UpdateRule::RmsProp { alpha, .. } => &[("alpha", alpha)],
            UpdateRule::Adagrad { rate_decay, initial_sum, .. } => {
                &[("rate decay", rate_decay), ("initial sum", initial_sum)]
            }
            _ => &[],
        };
        let shared = [("momentum", self.momentum()), ("eps", self.eps())]
            .into_iter()
            .chain([("average decay", self.average_decay)])
            .map(|(name, value)| (name, value.unwrap_or(0.0)));
        for (name, value) in shared.chain(own.iter().copied()).filter(|it| it.1 != 0.0) {
            write!(f, ", {name} {value:?}")?;
        }
        if self.moment_format != MomentFormat::F32 {
            write!(f, ", moments as {:?}", self.moment_format)?;
        }
        f.write_str(if self.maximize { ", maximizing" } else { "" })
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

    /// Whether it climbs the gradient.
    pub fn maximizes(&self) -> bool {
        self.maximize
    }

    /// How the moments are stored.
    pub fn moment_format(&self) -> MomentFormat {
        self.moment_format
    }

    /// The decay of the averaged weights, if any are kept.
    pub fn average_decay(&self) -> Option<f64> {
        self.average_decay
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

    /// The same, climbing the gradient or descending it.
    #[must_use]
    pub fn with_maximize(self, maximize: bool) -> Self {
        Self { maximize, ..self }
    }

    /// The same with its moments in another format. A state that is given it converts its own.
    #[must_use]
    pub fn with_moment_format(self, moment_format: MomentFormat) -> Self {
        Self { moment_format, ..self }
    }

    /// The same with averaged weights of another decay, or with none.
    #[must_use]
    pub fn with_average_decay(self, decay: impl Into<Option<f64>>) -> Self {
        Self { average_decay: decay.into(), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_rate(self.rate)?;
        check_magnitude("weight_decay", self.weight_decay)?;
        self.average_decay.map_or(Ok(()), |decay| check_share("average_decay", decay))?;
        self.momentum().map_or(Ok(()), |momentum| check_share("momentum", momentum))?;
        if let Some(betas) = self.betas() {
            let valid = [betas.0, betas.1].iter().all(|beta| (0.0..1.0).contains(beta));
            require(valid, "betas", betas, "each at least 0 and below 1")?;
        }
        self.eps().map_or(Ok(()), |eps| check_magnitude("eps", eps))?;
        match self.rule {
            UpdateRule::Sgd { momentum, dampening, nesterov } => {
                check_share("dampening", dampening)?;
                let valid = !nesterov || (momentum > 0.0 && dampening == 0.0);
                require(valid, "nesterov", true, "momentum above 0 and no dampening with it")
            }
            UpdateRule::NAdam { momentum_decay, .. } => {
                check_magnitude("momentum_decay", momentum_decay)
            }
            UpdateRule::Adagrad { rate_decay, initial_sum, .. } => {
                check_magnitude("rate_decay", rate_decay)?;
                check_magnitude("initial_sum", initial_sum)
            }
            UpdateRule::RmsProp { alpha, .. } => check_share("alpha", alpha),
            UpdateRule::Adam { .. } | UpdateRule::RAdam { .. } | UpdateRule::Lion { .. } => Ok(()),
        }
    }

    /// The share of the new weights in their average.
    #[inline]
    pub(super) fn average_share(&self) -> f32 {
        self.average_decay.map_or(0.0, |decay| (1.0 - decay) as f32)
    }

    /// Names the meaning of the moments. Rules of one family can take over each other's.
    pub(crate) fn family(&self) -> &'static str {
        match self.rule {
            UpdateRule::Sgd { momentum: 0.0, .. } => "SGD without momentum",
            UpdateRule::Sgd { .. } => "SGD with momentum",
            UpdateRule::Adam { amsgrad: false, .. } => "Adam or AdamW",
            UpdateRule::Adam { amsgrad: true, .. } => "AMSGrad",
            UpdateRule::NAdam { .. } => "NAdam",
            UpdateRule::RAdam { .. } => "RAdam",
            UpdateRule::Adagrad { .. } => "Adagrad",
            UpdateRule::RmsProp { momentum: 0.0, centered: false, .. } => "RMSprop",
            UpdateRule::RmsProp { momentum: 0.0, centered: true, .. } => "centered RMSprop",
            UpdateRule::RmsProp { centered: false, .. } => "RMSprop with momentum",
            UpdateRule::RmsProp { centered: true, .. } => "centered RMSprop with momentum",
            UpdateRule::Lion { .. } => "Lion",
        }
    }

    /// Refuses to hand the state that `self` made for `tensor` to a rule of another family.
    pub(crate) fn require_family(&self, given: &Self, tensor: &str) -> Result<()> {
        let (saved, given) = (self.family(), given.family());
        if saved == given {
            return Ok(());
        }
        Err(Error::OptimizerChanged { tensor: tensor.to_owned(), saved, given })
    }
}

impl UpdateRule {
    fn betas_mut(&mut self) -> Option<(&mut f64, &mut f64)> {
        match self {
            Self::Adam { beta1, beta2, .. }
            | Self::NAdam { beta1, beta2, .. }
            | Self::RAdam { beta1, beta2, .. }
            | Self::Lion { beta1, beta2 } => Some((beta1, beta2)),
            Self::Sgd { .. } | Self::Adagrad { .. } | Self::RmsProp { .. } => None,
        }
    }

    fn eps_mut(&mut self) -> Option<&mut f64> {
        match self {
            Self::Adam { eps, .. }
            | Self::NAdam { eps, .. }
            | Self::RAdam { eps, .. }
            | Self::Adagrad { eps, .. }
            | Self::RmsProp { eps, .. } => Some(eps),
            Self::Sgd { .. } | Self::Lion { .. } => None,
        }
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        match self {
            Self::Sgd { momentum, .. } | Self::RmsProp { momentum, .. } => Some(momentum),
            _ => None,
        }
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

fn check_share(name: &'static str, value: f64) -> Result<()> {
    require((0.0..=1.0).contains(&value), name, value, "a number from 0 to 1")
}
