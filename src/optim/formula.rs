//! The arithmetic of each rule, written once for any lanes.
//!
//! There is no fused multiply-add and no approximate reciprocal here, so every instruction set
//! gives the same bits.

use super::optimizer::{Optimizer, Rule};
use crate::simd::{Isa, Lanes};

/// Subnormal operands are many times slower on some CPUs, and a moment decays into them whenever
/// its gradient stays zero. So every few steps, moments below 2^-100 become zero. That is far enough
/// above the subnormals for neither the steps in between nor a product with the rate to reach them.
const FLOOR: f32 = f32::from_bits((127 - 100) << 23);
const FLUSH_EVERY: u64 = 16;

/// One step of a rule, with its coefficients worked out.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Formula {
    /// The multiple of the weights that is added to the gradient.
    pub(super) l2: f32,
    /// Moments of a smaller magnitude are stored as zero.
    pub(super) floor: f32,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Descent(Descent),
    Momentum(Momentum),
    Adam(Adam),
    Adagrad(Adagrad),
}

impl Formula {
    /// The step of `optimizer`, at `rate`, that follows `taken` others.
    pub(crate) fn new(optimizer: &Optimizer, rate: f64, taken: u64) -> Self {
        let mut l2 = optimizer.weight_decay;
        let kind = match optimizer.rule {
            Rule::Sgd { momentum: 0.0, .. } => Kind::Descent(Descent { rate: rate as f32 }),
            Rule::Sgd { momentum, dampening, nesterov } => Kind::Momentum(Momentum {
                rate: rate as f32,
                keep: momentum as f32,
                take: if taken == 0 { 1.0 } else { (1.0 - dampening) as f32 },
                nesterov,
            }),
            Rule::Adam { beta1, beta2, eps, decoupled } => {
                let decay = if decoupled { std::mem::take(&mut l2) } else { 0.0 };
                let step = taken.saturating_add(1);
                // Both bias corrections fold into the rate and eps, which saves a division a value.
                let correction = (1.0 - power(beta2, step)).sqrt();
                Kind::Adam(Adam {
                    rate: (rate * correction / (1.0 - power(beta1, step))) as f32,
                    eps: (eps * correction) as f32,
                    shrink: (1.0 - rate * decay) as f32,
                    keep: [beta1 as f32, beta2 as f32],
                    take: [(1.0 - beta1) as f32, (1.0 - beta2) as f32],
                })
            }
            Rule::Adagrad { eps } => Kind::Adagrad(Adagrad { rate: rate as f32, eps: eps as f32 }),
        };
        let floor = if taken % FLUSH_EVERY == FLUSH_EVERY - 1 { FLOOR } else { 0.0 };
        Self { l2: l2 as f32, floor, kind }
    }

    /// Whether the coefficients are ordinary: with them, weights and gradients up to 1e12 can
    /// neither overflow anything nor divide by zero.
    pub(super) fn is_ordinary(&self) -> bool {
        let (rate, eps, shrink) = match self.kind {
            Kind::Descent(Descent { rate }) | Kind::Momentum(Momentum { rate, .. }) => {
                (rate, 1.0, 1.0)
            }
            Kind::Adam(Adam { rate, eps, shrink, .. }) => (rate, eps, shrink),
            Kind::Adagrad(Adagrad { rate, eps }) => (rate, eps, 1.0),
        };
        rate <= 100.0 && eps >= 1e-15 && shrink >= -1.0 && self.l2 <= 1.0
    }
}

/// `base` to the `exponent`, from exactly rounded products: `powi` differs between platforms.
/// Results too small to show in `1 - power` come out as zero.
fn power(mut base: f64, mut exponent: u64) -> f64 {
    let mut result = 1.0;
    while exponent > 0 {
        if base < 1e-20 {
            return 0.0;
        }
        if exponent & 1 == 1 {
            result *= base;
        }
        base *= base;
        exponent >>= 1;
    }
    result
}

/// A rule's arithmetic on one vector of weights, in three stages that the loop overlaps.
///
/// If a new first moment is not finite, the new weight must not be either: only weights and the
/// last moment are checked.
pub(super) trait Arithmetic: Copy {
    const MOMENTS: usize;

    /// Updates the first `MOMENTS` of `moments`. Gives the step, and the square that divides it.
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; 2]) -> [I::F32; 2];

    /// Turns that square into the divisor.
    #[inline(always)]
    fn divisor<I: Isa>(self, _isa: I, square: I::F32) -> I::F32 {
        square
    }

    /// The new weights. A rule that divides by nothing ignores the divisor.
    #[inline(always)]
    fn weights<I: Isa>(self, _isa: I, w: I::F32, [step, _divisor]: [I::F32; 2]) -> I::F32 {
        w - step
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Descent {
    rate: f32,
}

impl Arithmetic for Descent {
    const MOMENTS: usize = 0;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, _: &mut [I::F32; 2]) -> [I::F32; 2] {
        [isa.splat(self.rate) * g; 2]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Momentum {
    rate: f32,
    keep: f32,
    take: f32,
    nesterov: bool,
}

impl Arithmetic for Momentum {
    const MOMENTS: usize = 1;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; 2]) -> [I::F32; 2] {
        let velocity = isa.splat(self.keep) * moments[0] + isa.splat(self.take) * g;
        moments[0] = velocity;
        let direction = if self.nesterov { g + isa.splat(self.keep) * velocity } else { velocity };
        [isa.splat(self.rate) * direction; 2]
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Adam {
    rate: f32,
    eps: f32,
    shrink: f32,
    keep: [f32; 2],
    take: [f32; 2],
}

impl Arithmetic for Adam {
    const MOMENTS: usize = 2;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; 2]) -> [I::F32; 2] {
        let m = isa.splat(self.keep[0]) * moments[0] + isa.splat(self.take[0]) * g;
        let v = isa.splat(self.keep[1]) * moments[1] + isa.splat(self.take[1]) * g * g;
        *moments = [m, v];
        [isa.splat(self.rate) * m, v]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() + isa.splat(self.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, isa: I, w: I::F32, [step, divisor]: [I::F32; 2]) -> I::F32 {
        w * isa.splat(self.shrink) - step / divisor
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Adagrad {
    rate: f32,
    eps: f32,
}

impl Arithmetic for Adagrad {
    const MOMENTS: usize = 1;

    #[inline(always)]
    fn moments<I: Isa>(self, isa: I, g: I::F32, moments: &mut [I::F32; 2]) -> [I::F32; 2] {
        let sum = moments[0] + g * g;
        moments[0] = sum;
        [isa.splat(self.rate) * g, sum]
    }

    #[inline(always)]
    fn divisor<I: Isa>(self, isa: I, square: I::F32) -> I::F32 {
        square.sqrt() + isa.splat(self.eps)
    }

    #[inline(always)]
    fn weights<I: Isa>(self, _: I, w: I::F32, [step, divisor]: [I::F32; 2]) -> I::F32 {
        w - step / divisor
    }
}
