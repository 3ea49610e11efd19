//! How the learning rate changes with the step count.

use std::fmt;
use std::sync::Arc;

use crate::error::{Result, require};

/// A factor on the learning rate, as a function of the steps that a tensor has already taken.
///
/// Each tensor follows its own count, so one that sits pushes out is not hurried along.
///
/// ```
/// use paceline::optim::Schedule;
///
/// let schedule = Schedule::cosine(1_000, 0.1).warmup(100);
/// assert_eq!(schedule.factor(0), 0.01);
/// assert_eq!(schedule.factor(100), 1.0);
/// assert_eq!(schedule.factor(5_000), 0.1);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Schedule {
    pub(crate) warmup: u64,
    pub(crate) curve: Curve,
}

#[derive(Clone, Default)]
pub(crate) enum Curve {
    #[default]
    Constant,
    Cosine {
        steps: u64,
        floor: f64,
    },
    Custom(Arc<dyn Fn(u64) -> f64 + Send + Sync>),
}

impl Schedule {
    /// Always 1: the default.
    pub fn constant() -> Self {
        Self::default()
    }

    /// Half a cosine wave from 1 down to `floor`, which is reached after `steps` steps (those of
    /// the warm-up included) and then held.
    pub fn cosine(steps: u64, floor: f64) -> Self {
        Self { warmup: 0, curve: Curve::Cosine { steps, floor } }
    }

    /// Any function of the steps taken, which are 0 for the first. It may be called more than once
    /// for a step, from any pushing thread. A negative or non-finite result refuses the push.
    pub fn custom(factor: impl Fn(u64) -> f64 + Send + Sync + 'static) -> Self {
        Self { warmup: 0, curve: Curve::Custom(Arc::new(factor)) }
    }

    /// Also scales the first `steps` steps by a ramp from `1 / steps` up to 1.
    pub fn warmup(self, steps: u64) -> Self {
        Self { warmup: steps, ..self }
    }

    /// The factor for the step that follows `taken` others.
    pub fn factor(&self, taken: u64) -> f64 {
        let ramp = if taken < self.warmup { (taken + 1) as f64 / self.warmup as f64 } else { 1.0 };
        ramp * match self.curve {
            Curve::Constant => 1.0,
            Curve::Cosine { .. } if taken <= self.warmup => 1.0,
            Curve::Cosine { steps, floor } if taken >= steps => floor,
            Curve::Cosine { steps, floor } => {
                let done = (taken - self.warmup) as f64 / (steps - self.warmup) as f64;
                // The standard library's cosine differs between platforms.
                floor + (1.0 - floor) * 0.5 * (1.0 + libm::cos(std::f64::consts::PI * done))
            }
            Curve::Custom(ref factor) => factor(taken),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Curve::Cosine { steps, floor } = self.curve else { return Ok(()) };
        require(steps > self.warmup, "cosine steps", steps, "more than those of the warm-up")?;
        require((0.0..=1.0).contains(&floor), "cosine floor", floor, "a factor from 0 to 1")
    }
}

impl fmt::Debug for Curve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Constant => f.write_str("constant"),
            Self::Cosine { steps, floor } => write!(f, "cosine({steps}, {floor})"),
            Self::Custom(_) => f.write_str("custom"),
        }
    }
}
