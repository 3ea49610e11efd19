//! The stored forms of clips, schedules and ledgers, which several kinds of section have.

use std::ops::Not;

use serde::{Deserialize, Serialize};

use crate::error::{Result, require};
use crate::ledger::Ledger;
use crate::optim::{Clip, Curve, Schedule};

/// JSON has no infinity, so such a limit is `null`. Format 2.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ClipRecord {
    GlobalNorm(Option<f64>),
    TensorNorm(Option<f64>),
    Value(f64),
}

impl ClipRecord {
    pub(super) fn new(clip: Clip) -> Self {
        let finite = |limit: f64| limit.is_finite().then_some(limit);
        match clip {
            Clip::GlobalNorm(limit) => Self::GlobalNorm(finite(limit)),
            Clip::TensorNorm(limit) => Self::TensorNorm(finite(limit)),
            Clip::Value(limit) => Self::Value(limit),
        }
    }

    pub(super) fn needs_format_2(self) -> bool {
        matches!(self, Self::GlobalNorm(None) | Self::TensorNorm(None))
    }

    pub(super) fn decode(self) -> Result<Clip> {
        let clip = match self {
            Self::GlobalNorm(limit) => Clip::GlobalNorm(limit.unwrap_or(f64::INFINITY)),
            Self::TensorNorm(limit) => Clip::TensorNorm(limit.unwrap_or(f64::INFINITY)),
            Self::Value(limit) => Clip::Value(limit),
        };
        clip.check().map(|()| clip)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "lowercase")]
pub(super) enum ScheduleRecord {
    Constant {
        warmup: u64,
        #[serde(default, skip_serializing_if = "Not::not")]
        global: bool,
    },
    Cosine {
        warmup: u64,
        steps: u64,
        floor: f64,
        #[serde(default, skip_serializing_if = "Not::not")]
        global: bool,
    },
    Linear {
        warmup: u64,
        start: u64,
        steps: u64,
        floor: f64,
        global: bool,
    },
    /// A closure, which must be given again.
    Custom,
}

impl ScheduleRecord {
    pub(super) fn new(schedule: &Schedule) -> Self {
        let Schedule { warmup, global, .. } = *schedule;
        match schedule.curve {
            Curve::Constant => Self::Constant { warmup, global },
            Curve::Cosine { steps, floor } => Self::Cosine { warmup, steps, floor, global },
            Curve::Linear { start, steps, floor } => {
                Self::Linear { warmup, start, steps, floor, global }
            }
            Curve::Custom(_) | Curve::Unsaved => Self::Custom,
        }
    }

    pub(super) fn needs_format_2(self) -> bool {
        match self {
            Self::Constant { global, .. } | Self::Cosine { global, .. } => global,
            Self::Linear { .. } => true,
            Self::Custom => false,
        }
    }

    pub(super) fn decode(self) -> Result<Schedule> {
        let (warmup, global, curve) = match self {
            Self::Constant { warmup, global } => (warmup, global, Curve::Constant),
            Self::Cosine { warmup, steps, floor, global } => {
                (warmup, global, Curve::Cosine { steps, floor })
            }
            Self::Linear { warmup, start, steps, floor, global } => {
                (warmup, global, Curve::Linear { start, steps, floor })
            }
            Self::Custom => return Ok(Schedule { curve: Curve::Unsaved, ..Schedule::constant() }),
        };
        let schedule = Schedule { warmup, curve, global };
        schedule.check().map(|()| schedule)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LedgerRecord {
    max_runs: usize,
    /// Source, first number and last number, ascending.
    runs: Vec<(u64, u64, u64)>,
}

impl LedgerRecord {
    pub(super) fn new(ledger: &Ledger) -> Self {
        let runs = |source| ledger.runs(source).map(move |run| (source, *run.start(), *run.end()));
        Self { max_runs: ledger.max_runs(), runs: ledger.sources().flat_map(runs).collect() }
    }

    pub(super) fn decode(&self) -> Result<Ledger> {
        let mut ledger = Ledger::with_max_runs(self.max_runs)?;
        // In any other order, inserting them would take quadratic time.
        require(self.runs.is_sorted(), "a ledger", format_args!("out of order"), "ascending runs")?;
        for &(source, first, last) in &self.runs {
            require(first <= last, "a run of keys", first..=last, "it to ascend")?;
            ledger.insert(source, first..=last);
        }
        Ok(ledger)
    }
}
