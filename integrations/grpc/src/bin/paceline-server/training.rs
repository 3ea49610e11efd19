//! The flags that say how gradients are applied.

use clap::{Args, ValueEnum};
use paceline::optim::{Adagrad, Adam, AdamW, Clip, Optimizer, Schedule, Sgd};
use paceline::params::{Store, StoreBuilder};
use paceline::pod::Mode;

use crate::Result;

#[derive(Debug, Args)]
pub struct Training {
    /// The update rule, with PyTorch's defaults. Without it: a checkpoint's own, or else SGD at
    /// 0.01 with momentum 0.9
    #[arg(long, value_enum, requires = "learning_rate")]
    optimizer: Option<Rule>,

    /// The rate, before the schedule
    #[arg(long, value_name = "RATE", requires = "optimizer")]
    learning_rate: Option<f64>,

    /// For every rule
    #[arg(long, value_name = "FACTOR", requires = "optimizer")]
    weight_decay: Option<f64>,

    /// For sgd
    #[arg(long, value_name = "FACTOR", requires = "optimizer")]
    momentum: Option<f64>,

    /// For sgd, with --momentum
    #[arg(long, requires = "momentum")]
    nesterov: bool,

    /// For adam and adamw
    #[arg(long, num_args = 2, value_names = ["BETA1", "BETA2"], requires = "optimizer")]
    #[arg(action = clap::ArgAction::Set)]
    betas: Option<Vec<f64>>,

    /// For adam, adamw and adagrad
    #[arg(long, requires = "optimizer")]
    eps: Option<f64>,

    /// Scale each step's gradients to at most this joint L2 norm
    #[arg(long, value_name = "NORM")]
    clip_norm: Option<f64>,

    /// Clamp each value of a gradient to within this of zero
    #[arg(long, value_name = "VALUE", conflicts_with = "clip_norm")]
    clip_value: Option<f64>,

    /// Ramp the rate up over this many steps
    #[arg(long, value_name = "STEPS")]
    warmup_steps: Option<u64>,

    /// Lower the rate along a cosine over this many steps, those of the warm-up included
    #[arg(long, value_name = "STEPS")]
    cosine_steps: Option<u64>,

    /// The share of the rate that the cosine ends at
    #[arg(long, value_name = "FACTOR", default_value_t = 0.0, requires = "cosine_steps")]
    cosine_floor: f64,

    /// A tensor that takes no gradients. It may be given several times
    #[arg(long, value_name = "TENSOR")]
    freeze: Vec<String>,

    /// How committed gradients reach the weights
    #[arg(long, value_enum, default_value_t = Preset::Async)]
    mode: Preset,

    /// The batches in a step of sync, quorum or bulk, or the lead in stale [default: 4]
    #[arg(long, value_name = "BATCHES")]
    mode_size: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Rule {
    Sgd,
    Adam,
    Adamw,
    Adagrad,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Preset {
    Sync,
    Quorum,
    Bulk,
    Async,
    Stale,
}

/// What the flags give a store. One that is not given stays as a checkpoint has it.
pub struct Settings {
    optimizer: Option<Optimizer>,
    clip: Option<Clip>,
    schedule: Option<Schedule>,
    freeze: Vec<String>,
}

impl Settings {
    pub fn apply(&self, builder: StoreBuilder) -> StoreBuilder {
        let builder = self.optimizer.into_iter().fold(builder, StoreBuilder::optimizer);
        let builder = self.clip.into_iter().fold(builder, StoreBuilder::clip);
        self.schedule.clone().into_iter().fold(builder, StoreBuilder::schedule).freeze(&self.freeze)
    }
}

/// Applies each flag that was given to a rule, by the method of its name.
macro_rules! with {
    ($flags:ident, $rule:expr, $($setting:ident),*) => {{
        let rule = $rule;
        $(let rule = $flags.$setting.map_or(rule, |value| rule.$setting(value));)*
        rule.into()
    }};
}

impl Training {
    /// Refuses a bad value at once, even if there is no model yet.
    pub fn settings(&self) -> Result<Settings> {
        let cosine = self.cosine_steps.map(|steps| Schedule::cosine(steps, self.cosine_floor));
        let settings = Settings {
            optimizer: self.optimizer()?,
            clip: self.clip_norm.map(Clip::GlobalNorm).or(self.clip_value.map(Clip::Value)),
            schedule: match self.warmup_steps {
                Some(steps) => Some(cosine.unwrap_or_else(Schedule::constant).warmup(steps)),
                None => cosine,
            },
            freeze: Vec::new(),
        };
        settings.apply(Store::builder()).build()?;
        Ok(Settings { freeze: self.freeze.clone(), ..settings })
    }

    pub fn mode(&self) -> Result<Mode> {
        let size = self.mode_size.unwrap_or(4);
        Ok(match self.mode {
            Preset::Async if self.mode_size.is_some() => Err("--mode-size is not for async")?,
            Preset::Async => Mode::asynchronous(),
            Preset::Sync => Mode::sync(size),
            Preset::Quorum => Mode::quorum(size),
            Preset::Bulk => Mode::bulk(size),
            Preset::Stale => Mode::stale(size),
        })
    }

    fn optimizer(&self) -> Result<Option<Optimizer>> {
        let Some((rule, rate)) = self.optimizer.zip(self.learning_rate) else { return Ok(None) };
        let misplaced = [
            ("--momentum", self.momentum.is_some() && rule != Rule::Sgd),
            ("--betas", self.betas.is_some() && !matches!(rule, Rule::Adam | Rule::Adamw)),
            ("--eps", self.eps.is_some() && rule == Rule::Sgd),
        ];
        if let Some((flag, _)) = misplaced.into_iter().find(|it| it.1) {
            return Err(format!("{flag} is not for {}", format!("{rule:?}").to_lowercase()).into());
        }
        let betas = self.betas.iter().map(|betas| (betas[0], betas[1]));
        Ok(Some(match rule {
            Rule::Sgd => {
                with!(self, Sgd::new(rate).nesterov(self.nesterov), momentum, weight_decay)
            }
            Rule::Adagrad => with!(self, Adagrad::new(rate), eps, weight_decay),
            Rule::Adam => {
                with!(
                    self,
                    betas.fold(Adam::new(rate), |it, (a, b)| it.betas(a, b)),
                    eps,
                    weight_decay
                )
            }
            Rule::Adamw => {
                with!(
                    self,
                    betas.fold(AdamW::new(rate), |it, (a, b)| it.betas(a, b)),
                    eps,
                    weight_decay
                )
            }
        }))
    }
}
