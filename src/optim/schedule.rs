//! How the learning rate changes with the step count.

use std::fmt;
use std::sync::Arc;

use crate::error::{Error, Result, require};

/// A factor on the learning rate, as a function of the steps already taken.
///
/// Those are either each tensor's own steps or the whole run's: see
/// [`global_steps`](Self::global_steps). Schedules with a closure are equal only to their clones.
///
/// ```
/// use paceline::optim::Schedule;
///
/// let schedule = Schedule::cosine(1_000, 0.1).warmup(100);
/// assert_eq!(schedule.factor(0), 0.01);
/// assert_eq!(schedule.factor(100), 1.0);
/// assert_eq!(schedule.factor(5_000), 0.1);
/// assert_eq!((schedule.total_steps(), schedule.floor()), (Some(1_000), Some(0.1)));
/// ```
#[derive(Clone, Default, PartialEq)]
#[must_use]
pub struct Schedule {
    pub(crate) warmup: u64,
    pub(crate) curve: Curve,
    pub(crate) global: bool,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) enum Curve {
    #[default]
    Constant,
    Cosine {
        steps: u64,
        floor: f64,
    },
    /// It falls from `start` on, or from the end of the warm-up if that is later.
    Linear {
        start: u64,
        steps: u64,
        floor: f64,
    },
    Custom(ScheduleFn),
    /// What a file keeps of a closure. No store takes it.
    Unsaved,
}

#[derive(Clone)]
pub(crate) struct ScheduleFn(Arc<dyn Fn(u64) -> f64 + Send + Sync>);

impl PartialEq for ScheduleFn {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Schedule {
    /// Always 1: the default.
    pub fn constant() -> Self {
        Self::default()
    }

    /// Half a cosine wave from 1 down to `floor`, which is reached after `steps` steps (those of
    /// the warm-up included) and then held.
    pub fn cosine(steps: u64, floor: f64) -> Self {
        Self { curve: Curve::Cosine { steps, floor }, ..Self::default() }
    }

    /// A straight line from 1 down to `floor`, which is reached after `steps` of the run's steps
    /// (those of the warm-up included) and then held.
    pub fn linear(steps: u64, floor: f64) -> Self {
        Self { warmup: 0, curve: Curve::Linear { start: 0, steps, floor }, global: true }
    }

    /// Three phases, each of so many of the run's steps: a ramp up to 1, a stretch at 1, and a
    /// straight line down to `floor`, which is then held.
    pub fn warmup_stable_decay(warmup: u64, stable: u64, decay: u64, floor: f64) -> Self {
        let start = warmup.saturating_add(stable);
        let steps = start.saturating_add(decay);
        Self { warmup, curve: Curve::Linear { start, steps, floor }, global: true }
    }

    /// Any function of the steps taken, which are 0 for the first. It may be called more than once
    /// for a step, from any pushing thread. A negative or non-finite result refuses the push.
    pub fn custom(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self { curve: Curve::Custom(ScheduleFn(Arc::new(factor))), ..Self::default() }
    }

    /// Also scales the first `steps` steps by a ramp from `1 / steps` up to 1.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// Whether it follows the store's [global step](crate::params::Store::global_step), so that a
    /// late or rarely used tensor keeps pace. Otherwise each tensor follows its own count, and one
    /// that sits pushes out is not hurried along.
    ///
    /// It is on for [`linear`](Self::linear) and
    /// [`warmup_stable_decay`](Self::warmup_stable_decay), and off for the others.
    pub fn global_steps(self, global: bool) -> Self {
        Self { global, ..self }
    }

    /// Whether it follows the [global step](Self::global_steps).
    pub fn counts_global_steps(&self) -> bool {
        self.global
    }

    /// The steps of the warm-up.
    pub fn warmup_steps(&self) -> u64 {
        self.warmup
    }

    /// If it decays, the number of steps after which it reaches its floor.
    pub fn total_steps(&self) -> Option<u64> {
        self.end().map(|(steps, _)| steps)
    }

    /// If it decays, the factor that it ends at.
    pub fn floor(&self) -> Option<f64> {
        self.end().map(|(_, floor)| floor)
    }

    fn end(&self) -> Option<(u64, f64)> {
        match self.curve {
            Curve::Cosine { steps, floor } | Curve::Linear { steps, floor, .. } => {
                Some((steps, floor))
            }
            Curve::Constant | Curve::Custom(_) | Curve::Unsaved => None,
        }
    }

    /// The steps of the last phase, if it is a [`warmup_stable_decay`](Self::warmup_stable_decay).
    pub fn decay_steps(&self) -> Option<u64> {
        match self.curve {
            Curve::Linear { start: start @ 1.., steps, .. } => Some(steps.saturating_sub(start)),
            _ => None,
        }
    }

    /// The factor for the step that follows `taken` others.
    pub fn factor(&self, taken: u64) -> f64 {
        let ramp = if taken < self.warmup { (taken + 1) as f64 / self.warmup as f64 } else { 1.0 };
        ramp * match self.curve {
            Curve::Constant | Curve::Unsaved => 1.0,
            Curve::Cosine { steps, floor } => {
                self.decay(taken, self.warmup, steps, floor, |done| {
                    // The standard library's cosine differs between platforms.
                    (1.0 - floor) * 0.5 * (1.0 + libm::cos(std::f64::consts::PI * done))
                })
            }
            Curve::Linear { start, steps, floor } => {
                self.decay(taken, start, steps, floor, |done| (1.0 - floor) * (1.0 - done))
            }
            Curve::Custom(ref factor) => factor.0(taken),
        }
    }

    /// 1 up to `start`, `floor` from `end`, and between them `height` above the floor, for the
    /// share of the way that is done.
    fn decay(
        &self,
        taken: u64,
        start: u64,
        end: u64,
        floor: f64,
        height: impl Fn(f64) -> f64,
    ) -> f64 {
        let start = start.max(self.warmup);
        if taken <= start {
            1.0
        } else if taken >= end {
            floor
        } else {
            floor + height((taken - start) as f64 / (end - start) as f64)
        }
    }

    /// Whether the step after `taken` others, on any tensor, may change the factor for all tensors.
    #[inline]
    pub(crate) fn moves_after(&self, taken: u64) -> bool {
        self.global
            && (self.is_closure() || self.factor(taken) != self.factor(taken.saturating_add(1)))
    }

    pub(crate) fn is_closure(&self) -> bool {
        matches!(self.curve, Curve::Custom(_) | Curve::Unsaved)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (names, start, steps, floor) = match self.curve {
            Curve::Constant | Curve::Custom(_) => return Ok(()),
            Curve::Cosine { steps, floor } => (["cosine steps", "cosine floor"], 0, steps, floor),
            Curve::Linear { start, steps, floor } => {
                (["linear steps", "linear floor"], start, steps, floor)
            }
            Curve::Unsaved => {
                let expected = "it to be given again with `schedule(..)`, as no file can hold one";
                return Err(Error::setting(
                    "the saved schedule",
                    format_args!("a closure"),
                    expected,
                ));
            }
        };
        require(start == 0 || steps > start, "decay steps", 0, "at least 1")?;
        require(steps > self.warmup, names[0], steps, "more than those of the warm-up")?;
        require((0.0..=1.0).contains(&floor), names[1], floor, "a factor from 0 to 1")
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.curve {
            Curve::Constant => f.write_str("constant")?,
            Curve::Cosine { steps, floor } => write!(f, "cosine to {floor} at step {steps}")?,
            Curve::Linear { start, steps, floor } => {
                let start = start.max(self.warmup);
                write!(f, "linear from step {start} to {floor} at step {steps}")?;
            }
            Curve::Custom(_) | Curve::Unsaved => f.write_str("a closure")?,
        }
        if self.warmup > 0 {
            write!(f, " with {} steps of warm-up", self.warmup)?;
        }
        f.write_str(if self.global { " by the global step" } else { "" })
    }
}
