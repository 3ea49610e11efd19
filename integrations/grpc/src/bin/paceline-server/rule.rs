//! The flags of the update rule. Each changes only the setting that it names.

use clap::{Args, ValueEnum};
use paceline::optim::{Adagrad, Adam, AdamW, Optimizer, Sgd};

/// The group of flags that can say which rule a setting is for.
pub const RULE_SOURCE: &str = "rule_source";

#[derive(Clone, Debug, Args)]
pub struct RuleFlags {
    /// The update rule. Its settings are a checkpoint's own, or else PyTorch's defaults. Without
    /// it: a checkpoint's rule, or else SGD at 0.01 with momentum 0.9
    #[arg(long, value_enum, requires = "learning_rate")]
    optimizer: Option<Rule>,

    /// The rate, before the schedule
    #[arg(long, value_name = "RATE", requires = RULE_SOURCE)]
    learning_rate: Option<f64>,

    /// For every rule
    #[arg(long, value_name = "FACTOR", requires = RULE_SOURCE)]
    weight_decay: Option<f64>,

    /// For sgd
    #[arg(long, value_name = "FACTOR", requires = RULE_SOURCE)]
    momentum: Option<f64>,

    /// For sgd, with --momentum
    #[arg(long, requires_all = ["optimizer", "momentum"])]
    nesterov: bool,

    /// For adam and adamw
    #[arg(long, num_args = 2, value_names = ["BETA1", "BETA2"], requires = RULE_SOURCE)]
    #[arg(action = clap::ArgAction::Set)]
    betas: Option<Vec<f64>>,

    /// For adam, adamw and adagrad
    #[arg(long, requires = RULE_SOURCE)]
    eps: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Rule {
    Sgd,
    Adam,
    Adamw,
    Adagrad,
}

impl RuleFlags {
    pub fn names_rule(&self) -> bool {
        self.optimizer.is_some()
    }

    pub fn gives_weight_decay(&self) -> bool {
        self.weight_decay.is_some()
    }

    /// Refuses a flag that is not for the rule that is named.
    pub fn check(&self) -> Result<(), String> {
        use Rule::*;
        let Some(rule) = self.optimizer else { return Ok(()) };
        let flags: [(_, _, &[_]); _] = [
            ("--momentum", self.momentum.is_some(), &[Sgd]),
            ("--betas", self.betas.is_some(), &[Adam, Adamw]),
            ("--eps", self.eps.is_some(), &[Adam, Adamw, Adagrad]),
        ];
        match flags.into_iter().find(|(_, is_given, rules)| *is_given && !rules.contains(&rule)) {
            Some((flag, ..)) => Err(format!("{flag} is not for {rule:?}").to_lowercase()),
            None => Ok(()),
        }
    }

    /// `saved`, or the default if there is none, with each flag that was given.
    pub fn optimizer(&self, saved: Option<Optimizer>) -> paceline::Result<Optimizer> {
        let mut it = self.rule(saved);
        it = self.learning_rate.into_iter().fold(it, Optimizer::with_learning_rate);
        it = self.weight_decay.into_iter().fold(it, Optimizer::with_weight_decay);
        it = self.momentum.into_iter().try_fold(it, Optimizer::with_momentum)?;
        it = self.betas.iter().try_fold(it, |it, betas| it.with_betas(betas[0], betas[1]))?;
        self.eps.into_iter().try_fold(it, Optimizer::with_eps)
    }

    /// The rule that the flags name, with all the settings of `saved` that it has.
    fn rule(&self, saved: Option<Optimizer>) -> Optimizer {
        let is_sgd = |it: &Optimizer| it.momentum().is_some() && it.eps().is_none();
        let named = match (self.optimizer, saved) {
            (None, saved) => return saved.unwrap_or_default(),
            (Some(Rule::Sgd), Some(saved)) if is_sgd(&saved) && !self.nesterov => return saved,
            (Some(Rule::Sgd), _) => Sgd::new(0.0).nesterov(self.nesterov).into(),
            (Some(Rule::Adam), _) => Adam::new(0.0).into(),
            (Some(Rule::Adamw), _) => AdamW::new(0.0).into(),
            (Some(Rule::Adagrad), _) => Adagrad::new(0.0).into(),
        };
        saved.map_or(named, |saved| carry(saved, named))
    }
}

/// `to`, with each setting of `from` that both rules have.
fn carry(from: Optimizer, to: Optimizer) -> Optimizer {
    let to = to.with_learning_rate(from.learning_rate()).with_weight_decay(from.weight_decay());
    let to = from.momentum().and_then(|it| to.with_momentum(it).ok()).unwrap_or(to);
    let to = from.betas().and_then(|it| to.with_betas(it.0, it.1).ok()).unwrap_or(to);
    from.eps().and_then(|it| to.with_eps(it).ok()).unwrap_or(to)
}
