//! The flags of the schedule. Each changes only the part that it names.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use paceline::optim::Schedule;

#[derive(Clone, Debug, Args)]
pub struct ScheduleFlags {
    /// Ramp the rate up over this many steps
    #[arg(long, value_name = "STEPS")]
    warmup_steps: Option<u64>,

    /// Lower the rate along a cosine over this many steps, those of the warm-up included
    #[arg(long, value_name = "STEPS")]
    cosine_steps: Option<u64>,

    /// The share of the rate that the cosine ends at, unless a checkpoint has another
    #[arg(long, value_name = "FACTOR", default_value = "0", requires = "cosine_steps")]
    cosine_floor: Option<f64>,

    /// Lower the rate along a straight line over this many steps, those of the warm-up included
    #[arg(long, value_name = "STEPS", conflicts_with = "cosine_steps")]
    linear_steps: Option<u64>,

    /// The share of the rate that the line ends at [default: a checkpoint's, or 0]
    #[arg(long, value_name = "FACTOR", requires = "linear_steps")]
    linear_floor: Option<f64>,

    /// Hold the rate until only this many of the --linear-steps are left: warm-up, stable, decay
    #[arg(long, value_name = "STEPS", requires = "linear_steps")]
    decay_steps: Option<u64>,

    /// Whether the schedule counts the run's steps, or each tensor's own [default: a checkpoint's,
    /// or true with --linear-steps]
    #[arg(long, value_name = "BOOL", hide_possible_values = true)]
    global_steps: Option<bool>,
}

impl ScheduleFlags {
    /// Forgets the default floor, which must not replace a checkpoint's.
    pub fn keep_given(&mut self, matches: &ArgMatches) {
        let given = matches.value_source("cosine_floor") == Some(ValueSource::CommandLine);
        self.cosine_floor = self.cosine_floor.filter(|_| given);
    }

    pub fn are_given(&self) -> bool {
        self.warmup_steps.or(self.cosine_steps).or(self.linear_steps).is_some()
    }

    pub fn check(&self) -> Result<(), String> {
        let phases = self.decay_steps.map(|it| it.saturating_add(self.warmup_steps.unwrap_or(0)));
        match phases > self.linear_steps {
            true => Err("--linear-steps must cover the warm-up and the decay".into()),
            false => Ok(()),
        }
    }

    /// `saved` with each flag that was given.
    pub fn schedule(&self, saved: Schedule) -> Schedule {
        let warmup = self.warmup_steps.unwrap_or(saved.warmup_steps());
        let saved_floor = saved.end().map_or(0.0, |(_, floor)| floor);
        let floor = self.cosine_floor.or(self.linear_floor).unwrap_or(saved_floor);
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
        let global = self.global_steps.unwrap_or(count.is_global());
        curve.warmup(warmup).global_steps(global)
    }
}
