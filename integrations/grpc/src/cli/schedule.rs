//! The flags of the schedule. Each changes only the part that it names.

use clap::parser::ValueSource;
use clap::{ArgMatches, Args};

use crate::wire::proto::ScheduleChange;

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
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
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

    pub fn change(&self) -> ScheduleChange {
        let Self { warmup_steps, cosine_steps, linear_steps, decay_steps, global_steps, .. } =
            *self;
        let floor = self.cosine_floor.or(self.linear_floor);
        ScheduleChange {
            warmup_steps,
            cosine_steps,
            linear_steps,
            floor,
            decay_steps,
            global_steps,
        }
    }
}
