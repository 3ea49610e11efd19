//! How far a row moves, and whether that is safe. Nothing here reads the table.
//!
//! A push cannot rule out overflow by looking at a row, which another thread may change at any
//! moment. It need not: adding less than half the gap between the two largest floats to *any*
//! finite float rounds to a finite one. So a push whose every addition is below that limit keeps
//! the table finite whatever else happens to it, and any other push is refused.

use crate::error::{Error, Result, require};
use crate::optim::{MomentFormat, Optimizer, UpdateRule};

/// A little below half that gap, which is 2^103, to leave room for rounding.
const LIMIT: f64 = 1e31;

/// Refuses the rules that a table cannot follow: those that need more state than one number a row,
/// or whose step depends on the weights.
pub(super) fn check(optimizer: &Optimizer) -> Result<()> {
    optimizer.check()?;
    const NONE: &str = "0 for an embedding";
    match optimizer.rule {
        UpdateRule::Sgd { momentum, .. } => require(momentum == 0.0, "momentum", momentum, NONE)?,
        UpdateRule::Adagrad { rate_decay, initial_sum, .. } => {
            require(rate_decay == 0.0, "rate_decay", rate_decay, NONE)?;
            require(initial_sum == 0.0, "initial_sum", initial_sum, NONE)?;
        }
        _ => {
            let (family, expected) = (optimizer.family(), "SGD or Adagrad for an embedding");
            return Err(Error::setting("optimizer", format_args!("{family}"), expected));
        }
    }
    let Optimizer { maximize, moment_format, average_decay, .. } = *optimizer;
    require(!maximize, "maximize", maximize, "false for an embedding")?;
    let exact = moment_format == MomentFormat::F32;
    require(exact, "the moment format", moment_format, "F32 for an embedding")?;
    require(average_decay.is_none(), "average_decay", average_decay, "none for an embedding")?;
    require(optimizer.weight_decay == 0.0, "weight_decay", optimizer.weight_decay, NONE)
}

/// The coefficients of one push.
#[derive(Clone, Copy)]
pub(super) struct RowStep {
    rate: f32,
    /// Adagrad's, and `None` for SGD.
    eps: Option<f32>,
}

impl RowStep {
    pub(super) fn new(optimizer: &Optimizer) -> Self {
        let eps = if let UpdateRule::Adagrad { eps, .. } = optimizer.rule {
            Some(eps as f32)
        } else {
            None
        };
        Self { rate: optimizer.rate as f32, eps }
    }

    /// The mean square of a row's gradient, from the sum of its `width` squares: zero only if all
    /// of them are. `None` if the gradient is not finite, or its step could overflow.
    #[inline(always)]
    pub(super) fn admit(self, squares: f64, width: usize) -> Option<f32> {
        if squares == 0.0 {
            return Some(0.0);
        }
        let mean = squares / width as f64;
        // The floor keeps accumulators out of the slow subnormals, and divisors above zero.
        let growth = (mean as f32).max(f32::MIN_POSITIVE);
        // The accumulator will be at least `growth`, and a larger one shortens the step.
        let scale = f64::from(self.scale(growth));
        let safe = scale * scale * squares < LIMIT * LIMIT && (self.eps.is_none() || mean < LIMIT);
        safe.then_some(growth)
    }

    /// The multiple of its gradient that is added to a row, given the row's new accumulator.
    #[inline(always)]
    pub(super) fn scale(self, accumulator: f32) -> f32 {
        match self.eps {
            Some(eps) => -self.rate / (accumulator.sqrt() + eps),
            None => -self.rate,
        }
    }
}
