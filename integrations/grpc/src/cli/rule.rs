//! The flags of the update rule. Each changes only the setting that it names.

use clap::{ArgAction, Args, ValueEnum};
use paceline::optim::{
    Adagrad, Adam, AdamW, Lion, MomentFormat, NAdam, Optimizer, RAdam, RmsProp, Sgd,
};

use crate::wire::proto::RuleChange;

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

    /// For every rule: climb the gradient
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
    maximize: Option<bool>,

    /// For every rule: how the moments are stored. A checkpoint's are converted
    #[arg(long, value_name = "FORMAT", value_enum)]
    moments: Option<Moments>,

    /// For every rule: keep a moving average of the weights, of which each step keeps this share.
    /// With `none`, drop a checkpoint's
    #[arg(long, value_name = "FACTOR", value_parser = average_decay)]
    average_decay: Option<AverageDecay>,

    /// For sgd and rmsprop
    #[arg(long, value_name = "FACTOR", requires = RULE_SOURCE)]
    momentum: Option<f64>,

    /// For adam, adamw, nadam, radam and lion
    #[arg(long, num_args = 2, value_names = ["BETA1", "BETA2"], requires = RULE_SOURCE)]
    #[arg(action = ArgAction::Set)]
    betas: Option<Vec<f64>>,

    /// For every rule but sgd and lion
    #[arg(long, requires = RULE_SOURCE)]
    eps: Option<f64>,

    /// For sgd, with --momentum
    #[arg(long, requires_all = ["optimizer", "momentum"])]
    nesterov: bool,

    /// For adam and adamw: divide by the largest mean square so far
    #[arg(long, requires = "optimizer")]
    amsgrad: bool,

    /// For nadam and radam: decay the weights as adamw does
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(hide_possible_values = true, requires = "optimizer")]
    decoupled_weight_decay: Option<bool>,

    /// For nadam: how quickly the momentum rises
    #[arg(long, value_name = "FACTOR", requires = "optimizer")]
    momentum_decay: Option<f64>,

    /// For rmsprop: the decay of the mean square
    #[arg(long, value_name = "FACTOR", requires = "optimizer")]
    alpha: Option<f64>,

    /// For rmsprop: divide by the gradient's standard deviation
    #[arg(long, requires = "optimizer")]
    centered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Rule {
    Sgd,
    Adam,
    Adamw,
    Adagrad,
    Nadam,
    Radam,
    Rmsprop,
    Lion,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Moments {
    F32,
    #[value(name = "16bit")]
    Bits16,
    #[value(name = "8bit")]
    Bits8,
}

#[derive(Clone, Copy, Debug)]
struct AverageDecay(Option<f64>);

fn average_decay(text: &str) -> Result<AverageDecay, &'static str> {
    let decay = (text != "none").then(|| text.parse()).transpose();
    decay.map(AverageDecay).map_err(|_| "expected a number, as in 0.999, or none")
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
            ("--momentum", self.momentum.is_some(), &[Sgd, Rmsprop]),
            ("--betas", self.betas.is_some(), &[Adam, Adamw, Nadam, Radam, Lion]),
            ("--eps", self.eps.is_some(), &[Adam, Adamw, Adagrad, Nadam, Radam, Rmsprop]),
            ("--nesterov", self.nesterov, &[Sgd]),
            ("--amsgrad", self.amsgrad, &[Adam, Adamw]),
            ("--decoupled-weight-decay", self.decoupled_weight_decay.is_some(), &[Nadam, Radam]),
            ("--momentum-decay", self.momentum_decay.is_some(), &[Nadam]),
            ("--alpha", self.alpha.is_some(), &[Rmsprop]),
            ("--centered", self.centered, &[Rmsprop]),
        ];
        match flags.into_iter().find(|(_, is_given, rules)| *is_given && !rules.contains(&rule)) {
            Some((flag, ..)) => Err(format!("{flag} is not for {rule:?}").to_lowercase()),
            None => Ok(()),
        }
    }

    /// `saved`, or the default if there is none, with each flag that was given.
    pub fn optimizer(&self, saved: Option<Optimizer>) -> paceline::Result<Optimizer> {
        let format = self.moments.map(|moments| match moments {
            Moments::F32 => MomentFormat::F32,
            Moments::Bits16 => MomentFormat::Bits16,
            Moments::Bits8 => MomentFormat::Bits8,
        });
        let mut it =
            self.optimizer.map_or(saved.unwrap_or_default(), |rule| self.named(rule, saved));
        it = set(it, self.maximize, Optimizer::with_maximize);
        it = set(it, format, Optimizer::with_moment_format);
        it = set(it, self.average_decay.map(|decay| decay.0), Optimizer::with_average_decay);
        let Self { learning_rate, weight_decay, momentum, eps, .. } = *self;
        let betas = self.betas.clone().unwrap_or_default();
        RuleChange { learning_rate, weight_decay, momentum, betas, eps }.applied_to(it)
    }

    /// `rule` with the settings of `saved`, and with the flags that are for that rule alone.
    fn named(&self, rule: Rule, saved: Option<Optimizer>) -> Optimizer {
        let (decoupled, on) = (self.decoupled_weight_decay, |flag: bool| flag.then_some(true));
        let amsgrad = self.amsgrad || saved.is_some_and(has_amsgrad);
        match rule {
            Rule::Sgd => set(take_over(saved, Sgd::new), on(self.nesterov), Sgd::nesterov).into(),
            Rule::Adam => take_over(saved, Adam::new).amsgrad(amsgrad).into(),
            Rule::Adamw => take_over(saved, AdamW::new).amsgrad(amsgrad).into(),
            Rule::Adagrad => take_over(saved, Adagrad::new).into(),
            Rule::Nadam => {
                let it =
                    set(take_over(saved, NAdam::new), decoupled, NAdam::decoupled_weight_decay);
                set(it, self.momentum_decay, NAdam::momentum_decay).into()
            }
            Rule::Radam => {
                set(take_over(saved, RAdam::new), decoupled, RAdam::decoupled_weight_decay).into()
            }
            Rule::Rmsprop => {
                let it = set(take_over(saved, RmsProp::new), self.alpha, RmsProp::alpha);
                set(it, on(self.centered), RmsProp::centered).into()
            }
            Rule::Lion => take_over(saved, Lion::new).into(),
        }
    }
}

fn set<R, T>(rule: R, flag: Option<T>, setter: impl Fn(R, T) -> R) -> R {
    flag.into_iter().fold(rule, setter)
}

fn has_amsgrad(saved: Optimizer) -> bool {
    Adam::try_from(saved).is_ok_and(|it| it == it.amsgrad(true))
        || AdamW::try_from(saved).is_ok_and(|it| it == it.amsgrad(true))
}

/// The rule that `new` makes, with each setting of `saved` that it has. Between two rules that
/// matters only for Adam and AdamW, since no others can go on with each other's moments.
fn take_over<R>(saved: Option<Optimizer>, new: fn(f64) -> R) -> R
where
    R: TryFrom<Optimizer> + Into<Optimizer>,
{
    let carry = |from: Optimizer| {
        let to = (new(from.learning_rate()).into())
            .with_weight_decay(from.weight_decay())
            .with_maximize(from.maximizes())
            .with_moment_format(from.moment_format())
            .with_average_decay(from.average_decay());
        let (beta1, beta2) = from.betas()?;
        to.with_betas(beta1, beta2).ok()?.with_eps(from.eps()?).ok()?.try_into().ok()
    };
    saved
        .and_then(|saved| saved.try_into().ok().or_else(|| carry(saved)))
        .unwrap_or_else(|| new(0.0))
}
