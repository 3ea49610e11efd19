//! A change of settings: what an operator asks for, and what it makes of a rule or a schedule.

use paceline::optim::{Clip, Optimizer, Schedule};

use crate::error::{ErrorKind, Result};
use crate::wire::proto::{self, ConfigureRequest, GroupChange, ScheduleChange};

/// Settings to change on a running server, for [`Steering::configure`](crate::Steering::configure).
/// Whatever it does not name stays as it is.
///
/// In a pattern, `*` stands for any text. One that matches no tensor is an error.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Change(pub(crate) ConfigureRequest);

/// Settings of an update rule, for a [`Change`].
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct RuleChange(pub(crate) proto::RuleChange);

impl Change {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// For the whole model. The learning rate is the default group's, and the others keep their
    /// proportion to it. Any other setting goes to the default group, and to each group that had
    /// the same value as that, so tensors that were spared weight decay stay spared.
    pub fn rule(mut self, rule: RuleChange) -> Self {
        self.0.rule = Some(rule.0);
        self
    }

    /// For the tensors that match, which get groups of their own. The first match counts.
    pub fn group(mut self, pattern: impl Into<String>, rule: RuleChange) -> Self {
        self.0.groups.push(GroupChange { pattern: pattern.into(), rule: Some(rule.0) });
        self
    }

    /// Stops training the tensors that match.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.0.freeze.push(pattern.into());
        self
    }

    /// Trains the tensors that match, also if [`freeze`](Self::freeze) names them.
    pub fn unfreeze(mut self, pattern: impl Into<String>) -> Self {
        self.0.unfreeze.push(pattern.into());
        self
    }

    /// Scales each step's gradients to at most this joint L2 norm. Infinity turns clipping off.
    pub fn clip_norm(mut self, norm: f64) -> Self {
        self.0.clip_norm = Some(norm);
        self
    }
}

impl RuleChange {
    /// Changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// The rate, before the schedule.
    pub fn learning_rate(self, rate: f64) -> Self {
        Self(proto::RuleChange { learning_rate: Some(rate), ..self.0 })
    }

    /// The weight decay.
    pub fn weight_decay(self, factor: f64) -> Self {
        Self(proto::RuleChange { weight_decay: Some(factor), ..self.0 })
    }

    /// The momentum. It cannot go from 0 or to 0, since that would add or drop moments.
    pub fn momentum(self, factor: f64) -> Self {
        Self(proto::RuleChange { momentum: Some(factor), ..self.0 })
    }

    /// The betas.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self(proto::RuleChange { betas: vec![beta1, beta2], ..self.0 })
    }

    /// What is added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self(proto::RuleChange { eps: Some(eps), ..self.0 })
    }
}

impl ConfigureRequest {
    /// The clip that it sets, if it names one.
    pub(crate) fn clip(&self) -> Result<Option<Option<Clip>>> {
        Ok(match (self.clip_norm, self.clip_value) {
            (Some(_), Some(_)) => return Err(invalid("the clip is given by norm and by value")),
            (Some(f64::INFINITY), _) | (_, Some(f64::INFINITY)) => Some(None),
            (norm, value) => norm.map(Clip::GlobalNorm).or(value.map(Clip::Value)).map(Some),
        })
    }
}

impl proto::RuleChange {
    pub(crate) fn check(&self) -> Result<()> {
        let count = self.betas.len();
        if matches!(count, 0 | 2) {
            Ok(())
        } else {
            Err(invalid(format!("{count} betas are given")))
        }
    }

    /// `rule` with each setting that is given.
    pub(crate) fn applied_to(&self, mut rule: Optimizer) -> paceline::Result<Optimizer> {
        rule = self.learning_rate.into_iter().fold(rule, Optimizer::with_learning_rate);
        rule = self.weight_decay.into_iter().fold(rule, Optimizer::with_weight_decay);
        rule = self.momentum.into_iter().try_fold(rule, Optimizer::with_momentum)?;
        rule =
            self.betas.chunks_exact(2).try_fold(rule, |it, two| it.with_betas(two[0], two[1]))?;
        self.eps.into_iter().try_fold(rule, Optimizer::with_eps)
    }

    /// Without the rate, and without each setting in which `own` differs from `default`.
    pub(crate) fn shared_by(&self, own: Optimizer, default: Optimizer) -> Self {
        Self {
            learning_rate: None,
            weight_decay: self
                .weight_decay
                .filter(|_| own.weight_decay() == default.weight_decay()),
            momentum: self.momentum.filter(|_| own.momentum() == default.momentum()),
            betas: if own.betas() == default.betas() { self.betas.clone() } else { Vec::new() },
            eps: self.eps.filter(|_| own.eps() == default.eps()),
        }
    }
}

impl ScheduleChange {
    pub(crate) fn check(&self) -> Result<()> {
        let phases = self.decay_steps.map(|it| it.saturating_add(self.warmup_steps.unwrap_or(0)));
        match (self.cosine_steps, self.linear_steps) {
            (Some(_), Some(_)) => Err(invalid("the schedule is given as a cosine and as a line")),
            (None, None) if self.floor.is_some() => Err(invalid("a floor is given with no curve")),
            (_, steps) if phases > steps => {
                Err(invalid("--linear-steps must cover the warm-up and the decay"))
            }
            _ => Ok(()),
        }
    }

    /// `saved` with each part that is given.
    pub(crate) fn applied_to(&self, saved: Schedule) -> Schedule {
        let warmup = self.warmup_steps.unwrap_or(saved.warmup_steps());
        let floor = self.floor.or(saved.floor()).unwrap_or(0.0);
        let decay = self.decay_steps.or(saved.decay_steps());
        let curve = match (self.cosine_steps, self.linear_steps, decay) {
            (Some(steps), ..) => Schedule::cosine(steps, floor),
            (None, Some(steps), Some(decay)) if decay < steps => {
                Schedule::warmup_stable_decay(0, steps - decay, decay, floor)
            }
            (None, Some(steps), _) => Schedule::linear(steps, floor),
            (None, None, _) => saved.clone(),
        };
        let count = if saved == Schedule::constant() { &curve } else { &saved };
        let global = self.global_steps.unwrap_or(count.counts_global_steps());
        curve.warmup(warmup).global_steps(global)
    }
}

fn invalid(message: impl std::fmt::Display) -> crate::Error {
    ErrorKind::Invalid.because(message)
}
