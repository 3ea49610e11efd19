//! The flags that say how gradients are applied, and the store that they make of a model.

use clap::{Args, ValueEnum};
use paceline::Threads;
use paceline::optim::{Clip, Optimizer, Schedule, Sgd};
use paceline::params::{Store, StoreBuilder};
use paceline::pod::Mode;

use super::groups::GroupFlags;
use super::output::{Result, say};
use super::rule::RuleFlags;
use super::schedule::ScheduleFlags;

/// How to train on from a checkpoint's weights alone.
pub const NEW_STAGE: &str =
    "start from its weights with --model PATH --new-stage, and an empty --checkpoint folder";

#[derive(Clone, Debug, Args)]
pub struct Training {
    #[command(flatten)]
    rule: RuleFlags,

    /// Scale each step's gradients to at most this joint L2 norm
    #[arg(long, value_name = "NORM")]
    clip_norm: Option<f64>,

    /// Clamp each value of a gradient to within this of zero
    #[arg(long, value_name = "VALUE", conflicts_with = "clip_norm")]
    clip_value: Option<f64>,

    #[command(flatten)]
    pub schedule: ScheduleFlags,

    #[command(flatten)]
    groups: GroupFlags,

    /// How committed gradients reach the weights
    #[arg(long, value_enum, default_value_t = Preset::Async)]
    mode: Preset,

    /// The batches in a step of sync, quorum or bulk, or the lead in stale [default: 4]
    #[arg(long, value_name = "BATCHES")]
    mode_size: Option<usize>,

    /// The threads that share each step. The weights get the same bits with any number
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    threads: usize,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Preset {
    Sync,
    Quorum,
    Bulk,
    Async,
    Stale,
}

impl Training {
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

    /// Refuses flags that do not go together, whatever the model.
    pub fn check(&self) -> Result<()> {
        self.rule.check()?;
        Ok(self.schedule.change().check()?)
    }

    /// The optimizers of a model that is yet to come. It refuses now any value that
    /// [`begin`](Self::begin) would then.
    pub fn check_for_model(&self) -> paceline::Result<Vec<Optimizer>> {
        let mut optimizers = self.groups.optimizers(&self.rule)?;
        optimizers.push(self.rule.optimizer(None)?);
        let empty = self.settings(Store::builder(), None)?;
        optimizers.iter().fold(empty, |it, optimizer| it.group([""; 0], *optimizer)).build()?;
        Ok(optimizers)
    }

    /// The store of a model or of a checkpoint.
    pub fn open(&self, saved: StoreBuilder) -> Result<Store> {
        if saved.saved_optimizer().is_none() {
            return Ok(self.begin(saved)?);
        }
        self.resume(saved).map_err(|error| match error {
            paceline::Error::OptimizerChanged { .. } => {
                format!("{error}. To change the rule, {NEW_STAGE}").into()
            }
            error => error.into(),
        })
    }

    /// The store of weights that have no settings.
    pub fn begin(&self, model: StoreBuilder) -> paceline::Result<Store> {
        // Plain SGD allocates no moments.
        let weights = self.groups.freeze(model.optimizer(Sgd::new(0.0)))?;
        let groups = self.groups.groups(&weights, false, &self.rule)?;
        let builder = self.settings(weights.to_builder().new_stage(), None)?;
        groups.into_iter().fold(builder, |it, (names, rule)| it.group(names, rule)).build()
    }

    /// The flags are laid over the settings that the run began with, and that is the program with
    /// which it resumes. So a flag that is left out, or is as it was, changes nothing.
    fn resume(&self, saved: StoreBuilder) -> paceline::Result<Store> {
        let mut loaded = saved.clone();
        // No file holds a closure, so the flags must give a schedule in its place.
        if saved.saved_schedule().is_none() && self.schedule.are_given() {
            loaded = loaded.schedule(Schedule::constant());
        }
        let first = self.groups.freeze(loaded)?;
        first.reset_settings()?;
        let groups = self.groups.groups(&first, true, &self.rule)?;
        let builder = self.settings(first.to_builder(), Some(&first))?;
        let store =
            groups.iter().fold(builder, |it, (names, rule)| it.group(names, *rule)).build()?;
        let others = store.groups().len() - 1 - groups.len();
        if others > 0 && store.groups()[0].optimizer() != first.groups()[0].optimizer() {
            say(format_args!(
                "the flags change the default group, and leave {others} more as saved: choose \
                 their tensors with --group or --no-decay-below"
            ));
        }
        drop(first);
        store.resume(saved)?.iter().for_each(|difference| say(format_args!("{difference}")));
        Ok(store)
    }

    /// Gives `builder` the default rule, the clip and the schedule: the flags over those of `saved`.
    fn settings(
        &self,
        builder: StoreBuilder,
        saved: Option<&Store>,
    ) -> paceline::Result<StoreBuilder> {
        let clip = self.clip_norm.map(Clip::GlobalNorm).or(self.clip_value.map(Clip::Value));
        Ok(builder
            .threads(&Threads::new(self.threads)?)
            .optimizer(self.rule.optimizer(saved.map(|it| it.groups()[0].optimizer()))?)
            .clip(clip.or(saved.and_then(Store::clip)))
            .schedule(
                self.schedule
                    .change()
                    .applied_to(saved.map_or_else(Schedule::constant, Store::schedule)),
            ))
    }
}
